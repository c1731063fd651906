"""Pages of a list that is all in memory."""

from typing import Any, Literal

from appliance.web.errors import invalid


def list_page(
    items: list[dict[str, Any]], after: str | None, limit: int, order: Literal["asc", "desc"]
) -> dict[str, Any]:
    """One page of items that each have an `id`, as OpenAI's list object."""
    if order == "desc":
        items = items[::-1]
    if after is not None:
        indices = {item["id"]: index for index, item in enumerate(items)}  # The last, if repeated.
        if after not in indices:
            raise invalid("after", "no item of this list has this id")
        items = items[indices[after] + 1 :]
    page = items[:limit]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": len(items) > limit,
    }
