"""The reference of `serve`'s flags, for its help and the docs.

`python -m appliance.cli.reference` prints docs/flags.md.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, get_args, get_origin

from appliance.config.flag_names import flag
from appliance.config.flag_rules import Accepted, OtherFlag, Rule, Translated
from appliance.config.settings import SECRETS, Settings
from appliance.config.sglang_flags import SGLANG_ALIASES, SGLANG_FLAGS
from appliance.config.vllm_flags import SHORT_FLAGS, VLLM_ALIASES, VLLM_FLAGS

SOURCES = """\
Each flag is also a variable (`--admin-port` is `APPLIANCE_ADMIN_PORT`) and a key of
`--config FILE.yaml`. A flag beats the environment, which beats `.env` (or `--env-file FILE`),
which beats the config file. An empty variable counts as unset.

The model may stand anywhere among the flags, without `--model-path`. A switch may be followed by
`true` or `false`, and `--no-` before its name turns it off. A repeatable flag takes one value each
time, or several with commas between. `--lora-paths` and `--served-model-name` take every word up
to the next flag, so name the model before them. On the command line, `--FLAG.KEY VALUE` sets one
key of a flag's JSON.

SGLang's and vLLM's common flags are understood too.
"""


def describe_settings() -> list[tuple[str, str]]:
    """Each flag with its description, choices and default."""
    rows = []
    for name, field in Settings.model_fields.items():
        description = field.description or ""
        if get_origin(field.annotation) is Literal:
            description += f" One of {', '.join(get_args(field.annotation))}."
        if field.default and isinstance(field.default, str | int | float):
            description += f" Default: {field.default}."
        if name in SECRETS:
            description += f" `{flag(name)}-file` reads it from a file."
        rows.append((flag(name), description))
    return rows


def flags_page() -> str:
    """The Markdown of docs/flags.md."""
    lines = ["# Flags of `appliance serve`", "", "<!-- Written by `make generate`. -->", ""]
    lines += [f"{SOURCES}See [moving from vLLM or SGLang](guides/migrating.md).", ""]
    lines += ["| Flag | Meaning |", "|---|---|"]
    lines += [f"| `{name}` | {description} |" for name, description in describe_settings()]
    lines += _other_flags_section("SGLang", SGLANG_ALIASES, SGLANG_FLAGS)
    lines += _other_flags_section("vLLM", VLLM_ALIASES, VLLM_FLAGS)
    shorts = ", ".join(f"`{short}` is `{flag(name)}`" for short, name in SHORT_FLAGS.items())
    return "\n".join([*lines, "", f"On the command line, {shorts}.", ""])


def _other_flags_section(
    server: str, aliases: Mapping[str, str], table: Mapping[str, OtherFlag]
) -> list[str]:
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for alias, name in aliases.items():
        groups[f"`{flag(name)}`"].append(f"`{flag(alias)}`")
    for name, other in table.items():
        groups[_describe_rule(other.rule)].append(f"`{flag(name)}`")
    rows = [f"| {', '.join(names)} | {effect}. |" for effect, names in groups.items()]
    return ["", f"## {server}'s other flags", "", "| Flags | Meaning |", "|---|---|", *rows]


def _describe_rule(rule: Rule) -> str:
    if isinstance(rule, Translated):
        return rule.meaning
    if isinstance(rule, Accepted):
        return f"Accepted with a note: {rule.note}"
    unless = f", unless {' or '.join(rule.harmless)}" if rule.harmless else ""
    return f"Refused{unless}, as {rule.reason}: {rule.advice}"


if __name__ == "__main__":
    print(flags_page(), end="")
