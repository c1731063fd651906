"""Reads settings from flags, the environment and a file, remembering where each came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from io import StringIO
from pathlib import Path
from typing import Any, get_origin

import yaml
from dotenv.parser import parse_stream
from pydantic import ValidationError

from appliance.config.errors import StartError, first_line
from appliance.config.files import read_text
from appliance.config.settings import SECRETS, Settings
from appliance.config.sglang_flags import ALIASES, SGLANG_FLAGS, Refused

ENV_PREFIX = "APPLIANCE_"
_SECRET_FILES = tuple(f"{name}_file" for name in SECRETS)
_SOURCES = ("config", "env_file")
_CLIENT_VARIABLES = ("url", "admin_url")
_KNOWN = frozenset([*Settings.model_fields, *SGLANG_FLAGS, *_SECRET_FILES, *_SOURCES])


@dataclass(frozen=True)
class Given:
    name: str
    value: Any
    origin: str  # As the user would look for it: "--port", "APPLIANCE_PORT", "a.yaml line 3".


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(args: list[str], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, and notes for the user. In order: flags, the environment, .env, the file."""
    notes: list[str] = []
    flags = _layer(_from_flags(args))
    given = _layer(_from_environment({name: (text, name) for name, text in environ.items()}, notes))
    env_file = flags.pop("env_file", None) or given.pop("env_file", None)
    given.pop("env_file", None)
    if env_file or Path(".env").is_file():
        variables = _read_env_file(Path(str(env_file.value) if env_file else ".env"))
        given = _layer(_from_environment(variables, notes)) | given
    given |= flags
    if config := given.pop("config", None):
        given = _layer(_from_file(Path(str(config.value)))) | given
    for name in [name for name in given if name in SGLANG_FLAGS]:
        item, rule = given.pop(name), SGLANG_FLAGS[name]
        if not isinstance(rule, Refused):
            notes.append(f"{item.origin} has no effect: {rule.note}")
        elif str(item.value).lower() not in rule.harmless:
            raise StartError(f"{item.origin} cannot be honoured, as {rule.reason}: remove it")
    try:
        return Settings(**{name: item.value for name, item in given.items()}), notes
    except ValidationError as error:
        fault = error.errors()[0]
        item = given[str(fault["loc"][0])]
        shown = "" if item.name in SECRETS else f" is {item.value!r}"
        raise StartError(
            f"{item.origin}{shown}: {fault['msg'].removeprefix('Value error, ')}"
        ) from None


def _layer(items: Iterator[Given]) -> dict[str, Given]:
    layer: dict[str, Given] = {}
    for item in items:
        name, value = item.name, item.value
        if name in _SECRET_FILES:
            name, value = name.removesuffix("_file"), read_text(Path(str(value)), "the key").strip()
        field = Settings.model_fields.get(name)
        if field and get_origin(field.annotation) is list:
            is_one = isinstance(value, dict) or str(value).startswith("{")
            values = value if isinstance(value, list) else [value] if is_one else value.split(",")
            earlier = layer[name].value if name in layer else []
            value = earlier + [one if isinstance(one, dict) else str(one).strip() for one in values]
        layer[name] = Given(name, value, item.origin)
    return layer


def _canonical(spelling: str) -> str:
    name = spelling.strip().lower().replace("-", "_")
    return ALIASES.get(name, name)


def _unknown(origin: str, name: str) -> str:
    close = get_close_matches(name, sorted(_KNOWN), n=1)
    advice = f"did you mean {flag(close[0])}?" if close else "see `appliance serve --help`"
    return f"{origin} is not a setting: {advice}"


def _from_flags(args: list[str]) -> Iterator[Given]:
    """A flag's values are the words up to the next flag, so that SGLang's need no declaring."""
    groups: list[list[str]] = []
    for word in args:
        if word.startswith("--"):
            groups.append(word.split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            groups.append(["--model-path", word])
    for origin, *values in groups:
        name = _canonical(origin[2:])
        if name not in _KNOWN:
            raise StartError(_unknown(origin, name))
        field = Settings.model_fields.get(name)
        is_switch = name in SGLANG_FLAGS or (field and field.annotation is bool)
        takes_many = name in SGLANG_FLAGS or (field and get_origin(field.annotation) is list)
        if not values and not is_switch:
            raise StartError(f"{origin} needs a value")
        if len(values) > 1 and not takes_many:
            raise StartError(f"{origin} takes one value but got {len(values)}: quote it")
        yield Given(name, values if len(values) > 1 else (values or ["true"])[0], origin)


def _read_env_file(path: Path) -> dict[str, tuple[str, str]]:
    variables = {}
    for binding in parse_stream(StringIO(read_text(path, "the variables file"))):
        text = binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        if (
            binding.error or (binding.key and binding.value is None)
        ) and ENV_PREFIX in text.upper():
            raise StartError(f"{path} line {line}: write each variable as NAME=value")
        if binding.key and binding.value:
            variable = binding.key.upper().replace("-", "_")
            variables[variable] = binding.value, f"{binding.key} ({path} line {line})"
    return variables


def _from_environment(
    variables: Mapping[str, tuple[str, str]], notes: list[str]
) -> Iterator[Given]:
    """Takes each variable's text and origin."""
    for variable, (text, origin) in sorted(variables.items()):
        name, value = _canonical(variable.removeprefix(ENV_PREFIX)), text.strip()
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]  # `docker run --env-file` keeps the quotes.
        # Kubernetes sets APPLIANCE_PORT=tcp://... beside a service of that name.
        if not variable.startswith(ENV_PREFIX) or not value or value.startswith("tcp://"):
            continue
        if name in _KNOWN:
            yield Given(name, value, origin)
        elif name not in _CLIENT_VARIABLES:  # Only a note, since others may use the prefix too.
            notes.append(_unknown(origin, name))


def _from_file(path: Path) -> Iterator[Given]:
    try:
        root = yaml.SafeLoader(read_text(path, "the config file")).get_single_node()
        if root is None:
            return
        if not isinstance(root, yaml.MappingNode):
            line = root.start_mark.line + 1
            raise StartError(f"{path} line {line}: write each setting as `name: value`")
        for key, node in root.value:
            name = _canonical(str(key.value).lstrip("-"))
            origin = f"{key.value} ({path} line {key.start_mark.line + 1})"
            if name not in _KNOWN or name in _SOURCES:
                raise StartError(_unknown(origin, name))
            value = _plain(node, typed=name in SGLANG_FLAGS)
            if value is not None and value != "":
                yield Given(name, value, origin)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartError(f"{path} line {line} is not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise StartError(f"{path} is not valid YAML: {first_line(error)}") from None


def _plain(node: yaml.Node, typed: bool) -> Any:
    """A scalar stays as it was written: YAML would read 0123 as 83, and 1.10 as 1.1."""
    if isinstance(node, yaml.ScalarNode) and not typed and not node.tag.endswith(":null"):
        return node.value
    try:
        return yaml.SafeLoader("").construct_object(node, deep=True)
    except ValueError as error:
        raise yaml.MarkedYAMLError(problem=str(error), problem_mark=node.start_mark) from None
