"""How SGLang's bodies give one prompt or a batch, and a value or an id for each prompt."""

from types import MappingProxyType
from typing import Any, TypeVar

from appliance.frontend.inputs.job import FieldValue
from appliance.web.errors import invalid

T = TypeVar("T")
# How many lists deep a single prompt is, in each field.
_PROMPT_DEPTHS = MappingProxyType({"text": 0, "input_ids": 1, "input_embeds": 2})


def prompt_field(**fields: Any) -> FieldValue:
    """The one of these fields that holds the prompts. Raises 400 unless there is exactly one."""
    given = [FieldValue(name, value) for name, value in fields.items() if value is not None]
    if len(given) != 1:
        raise invalid("text", f"give one of {', '.join(fields)}")
    field, value = given[0]
    first = value[0] if value and isinstance(value, list) else value
    if isinstance(first, str) != (field == "text"):
        kinds = {"text": "a string", "input_ids": "a list of token ids"}
        raise invalid(field, f"give {kinds.get(field, 'a list of vectors')}, or a list of those")
    return given[0]


def is_batch(prompts: FieldValue) -> bool:
    """Whether a field holds a list of prompts, and not a single one."""
    value = prompts.value
    for _ in range(_PROMPT_DEPTHS[prompts.field]):
        value = value[0] if isinstance(value, list) and value else None
    return isinstance(value, list)


def per_prompt(field: str, values: list[T], num_prompts: int) -> list[T]:
    """A value for each prompt, from a field that has that, or one for all."""
    if len(values) not in (1, num_prompts):
        raise invalid(field, f"{len(values):,} values for {num_prompts:,} prompts")
    return values * num_prompts if len(values) == 1 else values


def request_ids(
    rids: list[str] | None, default: str, num_prompts: int, n: int
) -> tuple[str, list[tuple[str, ...]]]:
    """The call's id; and for each sample, the id of its prompt, if that has one, then its own."""
    given = rids or [default]
    call_id = given[0] if len(given) == 1 else default
    if len(given) == 1 and num_prompts > 1:
        return call_id, [(f"{call_id}_{index}",) for index in range(num_prompts * n)]
    prompt_ids = per_prompt("rid", given, num_prompts)
    if n == 1:
        return call_id, [(rid,) for rid in prompt_ids]
    return call_id, [(rid, f"{rid}_{index}") for rid in prompt_ids for index in range(n)]
