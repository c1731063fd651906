"""What can happen to a flag of SGLang's or vLLM's that is not a setting of ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from appliance.config.command_line import Arity

OFF = ("false",)


@dataclass(frozen=True)
class Accepted:
    """The rule for a flag that is ignored with a note: it is always on, or only a tuning hint."""

    note: str


@dataclass(frozen=True)
class Refused:
    """The rule for a flag that asks for behaviour that we lack, unless its value is harmless."""

    reason: str
    harmless: tuple[str, ...] = ()
    advice: str = "remove it"


@dataclass(frozen=True)
class Translated:
    """The rule for a flag that our settings express in another form.

    `translate` returns values by setting, and an `Accepted` for each JSON key that it ignores. It
    raises `ValueError` with the reason why a value cannot be honoured.
    """

    meaning: str
    translate: Callable[[Any], dict[str, Any]]
    note: str = ""  # How the setting differs from the flag.


Rule = Accepted | Refused | Translated


@dataclass(frozen=True)
class OtherFlag:
    """One flag of another server's: its rule, and how many values it takes."""

    rule: Rule
    arity: Arity


def flags(
    rule: Rule, *, switches: str = "", one_value: str = "", many_values: str = ""
) -> dict[str, OtherFlag]:
    """The flags that share a rule. Each keyword is a list of names, separated by spaces."""
    groups = {Arity.SWITCH: switches, Arity.ONE: one_value, Arity.MANY: many_values}
    return {
        name: OtherFlag(rule, arity) for arity, names in groups.items() for name in names.split()
    }
