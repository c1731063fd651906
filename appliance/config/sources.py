"""Reads settings from flags, the environment and files, remembering where each came from."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError

from appliance.config.command_line import Arity, CommandLine, split_command_line
from appliance.config.errors import StartError
from appliance.config.files import read_text
from appliance.config.settings import SECRETS, Settings
from appliance.config.settings_files import Entry, read_env_file, read_yaml_file
from appliance.config.sglang_flags import ALIASES, SGLANG_FLAGS, Accepted

ENV_PREFIX = "APPLIANCE_"
_CLIENT_VARIABLES = ("url", "admin_url")  # Read by the other commands, not by `serve`.
_SOURCES = ("config", "env_file")  # The flags that name a file of settings.
_SECRET_FILES = {f"{name}_file": name for name in SECRETS}
_FIELDS = Settings.model_fields
_LISTS = {name for name, field in _FIELDS.items() if get_origin(field.annotation) is list}
_ARITIES = (
    dict.fromkeys([*_FIELDS, *_SECRET_FILES, *_SOURCES], Arity.ONE)
    | {name: Arity.SWITCH for name, field in _FIELDS.items() if field.annotation is bool}
    | {"lora_paths": Arity.MANY}
    | {name: sglang_flag.arity for name, sglang_flag in SGLANG_FLAGS.items()}
)
# Values of `Arity.MANY` flags that cannot be a model: NAME=SOURCE, JSON, ports and LoRA targets.
_NOT_A_MODEL = re.compile(r".+=.+|\{.*|\d+|[\w,]+_proj\w*|all|embed_tokens|lm_head", re.DOTALL)


@dataclass(frozen=True)
class Given:
    """A value that the user gave for a setting."""

    name: str
    value: Any
    origin: str  # As the user would look for it: "--port", "APPLIANCE_PORT", "a.yaml line 3".


def flag(name: str) -> str:
    """The flag of a setting: `--admin-port` for `admin_port`."""
    return "--" + name.replace("_", "-")


def read_settings(args: Sequence[str], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings of `serve` with these arguments, and notes for the user."""
    return resolve_settings(parse_command_line(args), environ)


def parse_command_line(args: Sequence[str]) -> CommandLine:
    """The flags of `serve` in `args`. The other words are all positional arguments."""
    arities = {flag(name): _ARITIES[_canonical(name)] for name in [*_ARITIES, *ALIASES]}
    line = split_command_line(args, arities)
    for word in line.others:
        if unknown := re.match(r"-[\w-]*", word):  # Not its value, which may be a secret.
            raise StartError(_describe_unknown(unknown[0], _canonical(unknown[0])))
    return line


def resolve_settings(line: CommandLine, environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Merges the sources. Flags beat the environment, which beats .env, which beats --config."""
    notes: list[str] = []
    flags = _collect(_from_flags(line), notes)
    variables = [Entry(name, text, origin=name) for name, text in sorted(environ.items())]
    given = _collect(_from_variables(variables, notes), notes) | flags
    env_file = given.get("env_file")
    if env_file or Path(".env").is_file():
        variables = read_env_file(Path(env_file.value if env_file else ".env"), ENV_PREFIX)
        given = _collect(_from_variables(variables, notes), notes) | given
    if config := given.get("config"):
        given = _collect(_from_config(Path(config.value)), notes) | given
    if "model_path" not in flags:
        _refuse_model_in_list(line, has_model="model_path" in given)
    for item in given.values():
        if item.name in SGLANG_FLAGS:
            _check_sglang_flag(item, notes)
    return _validate(given), notes


def _canonical(spelling: str) -> str:
    """The setting that a flag, a variable without its prefix, or a config key names."""
    name = spelling.strip().lstrip("-").lower().replace("-", "_")
    return ALIASES.get(name, name)


def _describe_unknown(origin: str, name: str) -> str:
    close = get_close_matches(name, sorted(_ARITIES), n=1)
    advice = f"did you mean {flag(close[0])}?" if close else "see `appliance serve --help`"
    return f"{origin} is not a setting: {advice}"


def _from_flags(line: CommandLine) -> list[Given]:
    items = [Given("model_path", word, "the model") for word in line.others]
    for spelling, values in line.flags:
        name = _canonical(spelling)
        if not values and name not in SGLANG_FLAGS:
            raise StartError(f"{spelling} needs a value")
        items.append(Given(name, values[0] if len(values) == 1 else values, spelling))
    models = dict.fromkeys(item.value for item in items if item.name == "model_path")
    if len(models) > 1:
        has_secret = any(item.name in SECRETS for item in items)  # A stray word may be part of it.
        shown = "" if has_secret else f" ({', '.join(map(repr, models))})"
        raise StartError(
            f"more than one word reads as the model{shown}: name one model, quote a value that "
            "has spaces, and repeat a flag for each of its values"
        )
    return items


def _refuse_model_in_list(line: CommandLine, has_model: bool) -> None:
    """Refuses a flag with many values whose last word may have been meant as the model."""
    for spelling, values in line.flags:
        name = _canonical(spelling)
        if _ARITIES[name] is not Arity.MANY or not values:
            continue
        if name == "lora_paths" and has_model:  # The start fails if the word is no adapter.
            continue
        is_ambiguous = len(values) > 1 and not _NOT_A_MODEL.fullmatch(values[-1])
        is_ignored_path = name in SGLANG_FLAGS and "/" in values[-1]
        if is_ambiguous or is_ignored_path:
            raise StartError(
                f"{values[-1]!r} may be the model or a value of {spelling}: name the model "
                f"first, or repeat {spelling} for each value"
            )


def _from_variables(variables: Iterable[Entry], notes: list[str]) -> Iterator[Given]:
    for variable, text, origin in variables:
        name = _canonical(variable.removeprefix(ENV_PREFIX))
        value = text.strip()
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        if is_quoted:
            value = value[1:-1]  # `docker run --env-file` keeps the quotes.
        # Kubernetes sets APPLIANCE_PORT=tcp://... beside a service of that name.
        if not variable.startswith(ENV_PREFIX) or not value or value.startswith("tcp://"):
            continue
        if name in _ARITIES:
            yield Given(name, value, origin)
        elif name not in _CLIENT_VARIABLES:  # Only a note, since others may use the prefix too.
            notes.append(_describe_unknown(origin, name))


def _from_config(path: Path) -> Iterator[Given]:
    for key, value, origin in read_yaml_file(path):
        name = _canonical(key)
        if name not in _ARITIES or name in _SOURCES:
            raise StartError(_describe_unknown(origin, name))
        if value not in (None, ""):
            yield Given(name, value, origin)


def _collect(items: Iterable[Given], notes: list[str]) -> dict[str, Given]:
    """One source's values by setting. A list gathers its repeats, and otherwise the last wins."""
    given: dict[str, Given] = {}
    for item in items:
        name = _SECRET_FILES.get(item.name, item.name)
        value = _read_secret(item) if item.name in _SECRET_FILES else item.value
        earlier = given.get(name)
        if name in _LISTS:
            earlier_values = earlier.value if earlier else []
            value = earlier_values + _as_list(value)
        elif earlier and earlier.value != value:
            notes.append(f"{earlier.origin} has no effect: a later {item.origin} replaces it")
        given[name] = Given(name, value, item.origin)
    return given


def _read_secret(item: Given) -> str:
    path = os.path.expanduser(str(item.value))
    if not os.path.exists(path):  # The path is not shown, since it may be the secret itself.
        raise StartError(f"{item.origin} names a file that cannot be found")
    return read_text(Path(path), "the key").strip()


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and not value.startswith("{"):
        value = value.split(",")
    values = value if isinstance(value, list) else [value]
    return [one if isinstance(one, dict) else str(one).strip() for one in values]


def _check_sglang_flag(item: Given, notes: list[str]) -> None:
    """Adds a note for a flag of SGLang's that is accepted, and raises for one that is not."""
    rule = SGLANG_FLAGS[item.name].rule
    if isinstance(rule, Accepted):
        notes.append(f"{item.origin} has no effect: {rule.note}")
        return
    value = str(item.value).lower()
    if value in ("no", "off"):
        value = "false"
    if value not in rule.harmless:
        raise StartError(f"{item.origin} cannot be honoured, as {rule.reason}: remove it")


def _validate(given: Mapping[str, Given]) -> Settings:
    try:
        return Settings(**{name: item.value for name, item in given.items() if name in _FIELDS})
    except ValidationError as error:
        first = error.errors()[0]
        item = given[str(first["loc"][0])]
        shown = "" if item.name in SECRETS else f" is {item.value!r}"
        reason = first["msg"].removeprefix("Value error, ")
        raise StartError(f"{item.origin}{shown}: {reason}") from None
