"""Finds the stored output items that a request names by `item_reference`."""

import re

from fastapi import Request
from msgspec.json import encode

from appliance.frontend.api.responses.items import Item
from appliance.frontend.api.responses.records import MAX_INPUT_BYTES, ResponseRecord
from appliance.frontend.api.responses.store import ResponseStore
from appliance.web.errors import ApiError, invalid

_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32})[0-9a-f]{2,}")


async def load_referenced(
    ids: list[str], store: ResponseStore, request: Request
) -> dict[str, Item]:
    """Returns the output items of the tenant's responses that have these ids, by their ids."""
    if len(set(ids)) < len(ids):  # A small body would stand for a vast one.
        raise invalid("input", "two references name the same item")
    items: dict[str, Item] = {}
    num_bytes = 0
    for item_id in ids:
        if item_id in items:
            continue
        output = await _output_with(item_id, store, request)
        items |= {item["id"]: item for item in output}
        num_bytes += len(encode(output))
        if item_id not in items:
            message = (
                f"input: no stored response has the item {item_id[:80]!r}: send the item itself"
            )
            raise ApiError(404, message, "input", "not_found")
        if num_bytes > MAX_INPUT_BYTES:
            message = f"input: the items that it refers to pass {MAX_INPUT_BYTES:,} bytes"
            raise ApiError(413, message, "input")
    return items


async def _output_with(item_id: str, store: ResponseStore, request: Request) -> list[Item]:
    """The output of the response that an item's id names. It is empty if there is none."""
    found = _ITEM_ID.fullmatch(item_id)
    if not found:
        return []
    try:
        response, _ = await ResponseRecord(store, request, f"resp_{found['response']}").load()
    except ApiError as error:
        if error.status == 404:
            return []
        raise
    return list(response["output"])
