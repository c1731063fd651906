"""Takes a response or a chat completion apart into what is stored, and puts it together again."""

from dataclasses import dataclass

from msgspec import Raw
from msgspec.json import decode, encode
from sqlmodel import Session

from admin.responses.lists import Entry, LinkedList, read_list
from admin.responses.models import ResponseRow
from appliance.protocol.responses import COMPLETION, OPEN_STATUSES, ResponseState, SavedResponse

# A response repeats these from its request. They may be large, and seldom change between calls.
_SHARED_FIELDS = ("tools", "text", "tool_choice", "instructions", "response_format")
_Object = dict[str, Raw]


@dataclass(frozen=True, kw_only=True)
class Parts:
    """A response in the form in which it is stored."""

    items: LinkedList  # The input, and then the output once the response has finished.
    num_outputs: int
    fields: LinkedList
    rest: bytes  # JSON.
    model: str | None
    labels: str | None


def split(saved: SavedResponse) -> Parts:
    """Splits a response into its items, its shared fields and the rest."""
    state = saved.state
    rest = decode(state.response, type=_Object)
    fields = [Entry(name, bytes(rest.pop(name))) for name in _SHARED_FIELDS if name in rest]
    items = decode(state.items, type=list[_Object])
    outputs = []
    model = labels = None
    if saved.kind == COMPLETION:
        outputs = decode(rest.pop("choices"), type=list[_Object])
        entries = [Entry("", encode(item)) for item in items + outputs]
        model = decode(rest["model"])
        labels = encode_labels(decode(rest.pop("metadata")))
    else:
        if state.status not in OPEN_STATUSES:
            outputs = decode(rest.pop("output"), type=list[_Object])
        entries = [*map(_entry, items + outputs)]
    return Parts(
        items=LinkedList(saved.tenant, entries),
        num_outputs=len(outputs),
        fields=LinkedList(saved.tenant, fields),
        rest=encode(rest),
        model=model,
        labels=labels,
    )


def read_state(session: Session, row: ResponseRow, with_items: bool) -> ResponseState:
    """Reads a row's lists, and rebuilds what was saved."""
    fields = read_list(session, row.last_field)
    entries = read_list(session, row.last_item, None if with_items else row.num_outputs)
    num_inputs = len(entries) - row.num_outputs
    response = decode(row.response, type=_Object) | {name: Raw(data) for name, data in fields}
    if row.kind == COMPLETION:
        items = [Raw(data) for _, data in entries]
        response["choices"] = Raw(encode(items[num_inputs:]))
        response["metadata"] = Raw(encode(_decode_labels(row.labels or "")))
    else:
        items = [*map(_item, entries)]
        # One that has not finished has its output so far in the row.
        response.setdefault("output", Raw(encode(items[num_inputs:])))
    return ResponseState(row.status, Raw(encode(response)), Raw(encode(items[:num_inputs])))


def encode_labels(metadata: dict[str, str]) -> str:
    """Each pair as JSON between line breaks, so that a search for a substring finds a pair."""
    return "".join(f"\n{encode(pair).decode()}\n" for pair in metadata.items())


def _decode_labels(labels: str) -> dict[str, str]:
    return dict(decode(line) for line in labels.split("\n") if line)


def _entry(item: _Object) -> Entry:
    """An item with its id kept apart, so that one sent again under another id is stored once."""
    label = bytes(item.pop("id")).decode()
    return Entry(label, encode(item, order="sorted"))


def _item(entry: Entry) -> Raw:
    return Raw(encode({"id": Raw(entry.label), **decode(entry.data, type=_Object)}))
