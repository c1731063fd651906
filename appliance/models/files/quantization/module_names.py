"""The lists of names and patterns by which quantization configs select modules."""

import re
from collections.abc import Iterable, Iterator

from appliance.models.files.quantization.rules import Config

IGNORE_LIST_KEYS = frozenset({"modules_to_not_convert", "ignored_layers", "ignore"})
_REGEX_SYNTAX = re.compile(r"[*+?^$|()\[\]\\]")


class ModuleSet:
    """Modules that are given by whole parts of their names, or by regular expressions.

    The part "mlp.gate" selects "model.layers.0.mlp.gate", and not "model.layers.0.mlp.gate_proj".
    An expression matches from the name's start. Parts are looked up, and not searched, since a
    config may list each expert of each layer.
    """

    def __init__(self, parts: Iterable[str], patterns: Iterable[str] = ()) -> None:
        self._parts = frozenset(parts)
        self._patterns = [re.compile(pattern) for pattern in patterns]

    def __contains__(self, name: str) -> bool:
        if self._parts and not self._parts.isdisjoint(_name_parts(name)):
            return True
        return any(pattern.match(name) for pattern in self._patterns)


def _name_parts(name: str) -> Iterator[str]:
    """Yields each run of a dotted name's components, the longest first."""
    components = name.split(".")
    for length in range(len(components), 0, -1):
        for start in range(len(components) - length + 1):
            yield ".".join(components[start : start + length])


def ignored_modules(config: Config) -> ModuleSet:
    """The modules that a config's `modules_to_not_convert`, or a list like it, leaves alone."""
    parts = []
    patterns = []
    for key in IGNORE_LIST_KEYS:
        for entry in as_list(config.get(key)):
            if entry.startswith("re:"):
                patterns.append(entry.removeprefix("re:"))
            elif _REGEX_SYNTAX.search(entry):
                # As in `transformers`, a match ends where a component does.
                wildcard = "." if entry.startswith("*") else ""
                patterns.append(rf"(?:{wildcard}{entry})(?:\.|$)")
            else:
                parts.append(entry.strip("."))
    return ModuleSet(parts, patterns)


def as_list(names: str | list[str] | list[list[str]] | None) -> list[str]:
    """Flattens names that a config gives as a list, a list of lists, or a string with commas."""
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    flat = []
    for entry in names or ():
        flat += [entry] if isinstance(entry, str) else entry
    return flat
