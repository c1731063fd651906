"""The reference of `serve`'s flags, for its help and the docs.

`python -m appliance.cli.reference` prints docs/flags.md.
"""

from collections import defaultdict
from typing import Literal, get_args, get_origin

from appliance.config.settings import SECRETS, Settings
from appliance.config.sglang_flags import ALIASES, SGLANG_FLAGS, Accepted, Refused
from appliance.config.sources import flag

SOURCES = """\
Each flag is also a variable (`--admin-port` is `APPLIANCE_ADMIN_PORT`) and a key of
`--config FILE.yaml`. A flag beats the environment, which beats `.env` (or `--env-file FILE`),
which beats the config file. An empty variable counts as unset.

The model may stand anywhere among the flags, without `--model-path`. A switch may be followed by
`true` or `false`. A repeatable flag takes one value each time, or several with commas between.
`--lora-paths` takes every word up to the next flag, so name the model before it.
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
    groups: defaultdict[Accepted | Refused, list[str]] = defaultdict(list)
    for name, sglang_flag in SGLANG_FLAGS.items():
        groups[sglang_flag.rule].append(f"`{flag(name)}`")
    lines = [
        "# Flags of `appliance serve`",
        "",
        "<!-- Written by `make generate`. -->",
        "",
        SOURCES,
    ]
    lines += ["| Flag | Meaning |", "|---|---|"]
    lines += [f"| `{name}` | {description} |" for name, description in describe_settings()]
    lines += ["", "## SGLang's other flags", "", "| Flags | What happens |", "|---|---|"]
    for rule, names in groups.items():
        if isinstance(rule, Accepted):
            effect = f"Accepted with a note: {rule.note}"
        else:
            unless = f", unless {' or '.join(rule.harmless)}" if rule.harmless else ""
            effect = f"Refused{unless}: {rule.reason}"
        lines.append(f"| {', '.join(names)} | {effect}. |")
    aliases = ", ".join(f"`{flag(name)}`" for name in ALIASES)
    return "\n".join([*lines, "", f"These other spellings are understood: {aliases}.", ""])


if __name__ == "__main__":
    print(flags_page(), end="")
