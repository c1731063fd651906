"""Stored responses, as a frontend sends them to admin."""

import sqlalchemy as sa
from msgspec import Raw
from msgspec.json import decode, encode

from admin.responses.models import ContentRow, LinkRow, ResponseRow, StorageRow
from appliance.protocol.responses import COMPLETION, ResponseState, SavedResponse


def item(name, text):
    return {"type": "message", "id": name, "content": [{"type": "input_text", "text": text}]}


def saved(name, items, output=(), status="completed", tenant="a", is_first=True, **fields):
    response = {"id": name, "output": output, "instructions": None, "tools": [], **fields}
    state = ResponseState(status, Raw(encode(response)), Raw(encode(items)))
    return SavedResponse(name, tenant, state, is_first)


def saved_completion(name, created_at, text="hi", tenant="a", **metadata):
    message = {"role": "assistant", "content": name, "reasoning_content": None, "tool_calls": None}
    completion = {"id": name, "model": "m", "choices": [{"message": message}], "metadata": metadata}
    messages = [{"role": "user", "content": text}]
    state = ResponseState("completed", Raw(encode(completion)), Raw(encode(messages)))
    return SavedResponse(name, tenant, state, is_first=True, kind=COMPLETION, created_at=created_at)


def parsed(state):
    return state.status, decode(state.response), decode(state.items)


def total_size(database):
    """The size of all rows, which the tenants' counts must add up to."""
    with database.read() as session:
        *sizes, counted = (
            session.scalar(sa.select(sa.func.sum(table.size))) or 0
            for table in (ResponseRow, LinkRow, ContentRow, StorageRow)
        )
    assert sum(sizes) == counted
    return counted
