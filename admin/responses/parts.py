"""Takes a response apart into what is stored, and puts it together again. No value is parsed."""

from dataclasses import dataclass

from msgspec import Raw
from msgspec.json import decode, encode

from admin.responses.lists import Entry, LinkedList
from appliance.protocol.responses import OPEN_STATUSES, ResponseState

# A response repeats these from its request. They may be large, and seldom change between calls.
_SHARED_FIELDS = ("tools", "text", "tool_choice", "instructions")
_Object = dict[str, Raw]


@dataclass(frozen=True, kw_only=True)
class Parts:
    """A response in the form in which it is stored."""

    items: LinkedList  # The input, and then the output once the response has finished.
    num_outputs: int
    fields: LinkedList
    rest: bytes  # JSON.


def split(tenant: str, state: ResponseState) -> Parts:
    """Splits a response into its items, its shared fields and the rest."""
    rest = decode(state.response, type=_Object)
    fields = [Entry(name, bytes(rest.pop(name))) for name in _SHARED_FIELDS if name in rest]
    items = decode(state.items, type=list[_Object])
    outputs = []
    if state.status not in OPEN_STATUSES:
        outputs = decode(rest.pop("output"), type=list[_Object])
    return Parts(
        items=LinkedList(tenant, map(_entry, items + outputs)),
        num_outputs=len(outputs),
        fields=LinkedList(tenant, fields),
        rest=encode(rest),
    )


def join_response(rest: str, fields: list[Entry], outputs: list[Entry]) -> Raw:
    """Rebuilds a response's JSON. One that has not finished has its output so far in `rest`."""
    response = decode(rest, type=_Object) | {name: Raw(data) for name, data in fields}
    response.setdefault("output", join_items(outputs))
    return Raw(encode(response))


def join_items(entries: list[Entry]) -> Raw:
    """Rebuilds the JSON list of items."""
    items = [{"id": Raw(label), **decode(data, type=_Object)} for label, data in entries]
    return Raw(encode(items))


def _entry(item: _Object) -> Entry:
    """An item with its id kept apart, so that one sent again under another id is stored once."""
    label = bytes(item.pop("id")).decode()
    return Entry(label, encode(item, order="sorted"))
