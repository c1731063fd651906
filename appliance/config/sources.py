"""Reads settings from flags, the environment and files, remembering where each came from."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError

from appliance.config.command_line import Arity, CommandLine, split_command_line
from appliance.config.errors import StartError
from appliance.config.files import read_text
from appliance.config.flag_names import (
    ARITIES,
    OTHER_FLAGS,
    SECRET_FILES,
    SOURCE_FLAGS,
    arities_by_spelling,
    canonical,
    describe_unknown,
    flag,
)
from appliance.config.flag_rules import Accepted, Refused, Translated
from appliance.config.oidc import oidc_config
from appliance.config.ranks import local_ranks
from appliance.config.settings import SECRETS, Settings
from appliance.config.settings_files import Entry, read_env_file, read_yaml_file
from appliance.config.vllm_values import json_object

ENV_PREFIX = "APPLIANCE_"
_CLIENT_VARIABLES = ("url", "admin_url")  # Read by the other commands, not by `serve`.
_FIELDS = Settings.model_fields
_LISTS = {name for name, field in _FIELDS.items() if get_origin(field.annotation) is list}
# Values of `Arity.MANY` flags that cannot be a model: NAME=SOURCE, JSON, ports and LoRA targets.
_NOT_A_MODEL = re.compile(r".+=.+|\{.*|\d+|[\w,]+_proj\w*|all|embed_tokens|lm_head", re.DOTALL)

Check = Callable[[Settings], object]  # It raises `StartError`.
_JSON_OBJECTS = "json_model_override_args", "preferred_sampling_params"


@dataclass(frozen=True)
class Given:
    """A value that the user gave for a setting."""

    name: str
    value: Any
    origin: str  # As the user would look for it: "--port", "APPLIANCE_PORT", "a.yaml line 3".


@dataclass
class _Report:
    """What the user is told about the settings. Refusals are gathered, and raised together."""

    notes: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except StartError as error:
            self.refusals.append(str(error))

    def raise_refusals(self) -> None:
        refusals = list(dict.fromkeys(self.refusals))
        if len(refusals) > 1:
            raise StartError("\n- ".join([f"the settings have {len(refusals)} faults:", *refusals]))
        if refusals:
            raise StartError(refusals[0])


def read_settings(
    args: Sequence[str], environ: Mapping[str, str], checks: Sequence[Check] = ()
) -> tuple[Settings, list[str]]:
    """The settings of `serve` with these arguments, and notes for the user."""
    return resolve_settings(parse_command_line(args), environ, checks)


def parse_command_line(args: Sequence[str]) -> CommandLine:
    """The flags of `serve` in `args`, and its positional arguments."""
    return split_command_line(args, arities_by_spelling())


def resolve_settings(
    line: CommandLine, environ: Mapping[str, str], checks: Sequence[Check] = ()
) -> tuple[Settings, list[str]]:
    """Merges the sources. Flags beat the environment, which beats .env, which beats --config.

    One `StartError` names every fault, with those that `checks` find in the valid settings.
    """
    report = _Report()
    flags = _collect(_from_flags(line, report), report)
    variables = [Entry(name, text, origin=name) for name, text in sorted(environ.items())]
    given = _collect(_from_variables(variables, report), report) | flags
    env_file = given.get("env_file")
    if env_file or Path(".env").is_file():
        with report.gathering():
            variables = read_env_file(Path(str(env_file.value) if env_file else ".env"), ENV_PREFIX)
            given = _collect(_from_variables(variables, report), report) | given
    if config := given.get("config"):
        with report.gathering():
            given = _collect(_from_config(Path(config.value), report), report) | given
    if "model_path" not in flags and not line.unknown:  # An unknown flag may hide the model.
        report.refusals += _models_in_lists(line, has_model="model_path" in given)
    for item in given.values():
        if item.name in OTHER_FLAGS:
            _check_other_flag(item, report)
    num_refusals = len(report.refusals)
    settings = _validate(given, report).with_expert_parallel_sizes()
    if num_refusals and num_refusals == len(report.refusals):
        checks = [*checks, local_ranks]  # Its faults would otherwise come at the next try.
    for check in (*checks, oidc_config):
        with report.gathering():
            check(settings)
    report.raise_refusals()
    return settings, report.notes


def _from_flags(line: CommandLine, report: _Report) -> list[Given]:
    report.refusals += [describe_unknown(spelling, spelling) for spelling in line.unknown]
    items = [Given("model_path", word, "the model") for word in line.others]
    for spelling, values in line.flags:
        name = canonical(spelling)
        may_be_empty = ARITIES[name] is Arity.MANY and name in OTHER_FLAGS
        if values or may_be_empty:
            items.append(Given(name, values[0] if len(values) == 1 else values, spelling))
        else:
            report.refusals.append(f"{spelling} needs a value")
    models = dict.fromkeys(item.value for item in items if item.name == "model_path")
    if len(models) > 1:
        # A stray word may be part of a secret.
        has_secret = any(canonical(each.spelling) in (*SECRETS, "hf_token") for each in line.flags)
        shown = "" if has_secret else f" ({', '.join(map(repr, models))})"
        report.refusals.append(
            f"more than one word reads as the model{shown}: name one model, quote a value that "
            "has spaces, and repeat a flag for each of its values"
        )
    return items


def _models_in_lists(line: CommandLine, has_model: bool) -> Iterator[str]:
    """A refusal for each flag with many values whose last word may have been meant as the model."""
    for spelling, values in line.flags:
        name = canonical(spelling)
        if ARITIES[name] is not Arity.MANY or not values:
            continue
        last = values[-1]
        if name == "served_model_name":
            is_ambiguous = len(values) > 1 and (not has_model or "/" in last)
        elif name == "lora_paths" and has_model:  # The start fails if the word is no adapter.
            is_ambiguous = False
        else:
            is_ignored_path = name in OTHER_FLAGS and "/" in last
            is_ambiguous = is_ignored_path or (len(values) > 1 and not _NOT_A_MODEL.fullmatch(last))
        if is_ambiguous:
            yield (
                f"{last!r} may be the model or a value of {spelling}, which is ambiguous: name "
                f"the model first, or repeat {spelling} for each value"
            )


def _from_variables(variables: Iterable[Entry], report: _Report) -> Iterator[Given]:
    for variable, text, origin in variables:
        name = canonical(variable.removeprefix(ENV_PREFIX))
        value = text.strip()
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        if is_quoted:
            value = value[1:-1]  # `docker run --env-file` keeps the quotes.
        # Kubernetes sets APPLIANCE_PORT=tcp://... beside a service of that name.
        if not variable.startswith(ENV_PREFIX) or not value or value.startswith("tcp://"):
            continue
        if name in ARITIES:
            yield Given(name, value, origin)
        elif name not in _CLIENT_VARIABLES:  # Only a note, since others may use the prefix too.
            report.notes.append(describe_unknown(origin, name))


def _from_config(path: Path, report: _Report) -> Iterator[Given]:
    for key, value, origin in read_yaml_file(path):
        name = canonical(key)
        if name not in ARITIES or name in SOURCE_FLAGS:
            report.refusals.append(describe_unknown(origin, name))
        elif value not in (None, ""):
            yield Given(name, value, origin)


def _collect(items: Iterable[Given], report: _Report) -> dict[str, Given]:
    """One source's values by setting. A list gathers its repeats, and otherwise the last wins."""
    given: dict[str, Given] = {}
    for item in (ours for each in items for ours in _translate(each, report)):
        earlier = given.get(item.name)
        value = item.value
        if item.name in _LISTS:
            earlier_values = earlier.value if earlier else []
            value = earlier_values + _as_list(value)
        elif earlier and (merged := _merged_objects(earlier, item)):
            value = merged
        elif earlier and earlier.value not in (value, None):
            report.notes.append(
                f"{earlier.origin} has no effect: a later {item.origin} replaces it"
            )
        given[item.name] = Given(item.name, value, item.origin)
    return given


def _merged_objects(earlier: Given, later: Given) -> dict[str, Any] | None:
    """The keys that two different flags set in one JSON setting, if both are valid."""
    if later.name not in _JSON_OBJECTS or earlier.origin == later.origin:
        return None
    try:
        return json_object(earlier.value) | json_object(later.value)
    except ValueError:
        return None


def _translate(item: Given, report: _Report) -> Iterator[Given]:
    """The settings that a value stands for. It comes before merging, so that precedence holds."""
    rule = OTHER_FLAGS[item.name].rule if item.name in OTHER_FLAGS else None
    if item.name in SECRET_FILES:
        with report.gathering():
            yield Given(SECRET_FILES[item.name], _read_secret(item), item.origin)
        return
    if not isinstance(rule, Translated):
        yield item
        return
    try:
        values = rule.translate(item.value)
    except ValueError as error:
        report.refusals.append(f"{item.origin} cannot be honoured, as {error}")
        return
    for name, value in values.items():
        if isinstance(value, Accepted):
            report.notes.append(f"{name} in {item.origin} has no effect: {value.note}")
            continue
        if rule.note:
            report.notes.append(f"{item.origin} is read as {flag(name)}: {rule.note}")
        origin = item.origin if len(values) == 1 else f"{flag(name)} (from {item.origin})"
        yield from _translate(Given(name, value, origin), report)


def _read_secret(item: Given) -> str:
    path = os.path.expanduser(str(item.value))
    if not os.path.exists(path):  # The path is not shown, since it may be the secret itself.
        raise StartError(f"{item.origin} names a file that cannot be found")
    return read_text(Path(path), "the key").strip()


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(ValueError):
            value = json.loads(value)
    elif isinstance(value, str) and not value.startswith("{"):
        value = value.split(",")
    values = value if isinstance(value, list) else [value]
    return [one if isinstance(one, dict) else str(one).strip() for one in values]


def _check_other_flag(item: Given, report: _Report) -> None:
    """Notes a flag of another server's that is accepted, and refuses one that is not."""
    rule = OTHER_FLAGS[item.name].rule
    if isinstance(rule, Accepted):
        report.notes.append(f"{item.origin} has no effect: {rule.note}")
    value = str(item.value).lower()
    if value in ("no", "off"):
        value = "false"
    if isinstance(rule, Refused) and value not in rule.harmless:
        report.refusals.append(f"{item.origin} cannot be honoured, as {rule.reason}: {rule.advice}")


def _validate(given: Mapping[str, Given], report: _Report) -> Settings:
    """The settings whose values are valid. The others are refused."""
    values = {name: item.value for name, item in given.items() if name in _FIELDS}
    try:
        return Settings(**values)
    except ValidationError as error:
        for fault in error.errors():
            item = given[str(fault["loc"][0])]
            if item.name in values:
                del values[item.name]
                shown = "" if item.name in SECRETS else f" is {item.value!r}"
                reason = fault["msg"].removeprefix("Value error, ")
                if len(fault["loc"]) > 2:  # A field of one of a list's mappings.
                    reason = f"{fault['loc'][2]}: {reason}"
                report.refusals.append(f"{item.origin}{shown}: {reason}")
    return Settings(**values)
