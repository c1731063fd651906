"""The messages by which admin has a frontend run one row of a batch.

Each row has a connection of its own. Admin sends a `RowRequest`, and the frontend a `RowReply`.
The frontend charges nothing: admin adds the usage to the ledger in the transaction that stores the
row's result, so a row that runs twice is charged once. Until admin closes the connection, the
row's tokens stay reserved against its key's budget.
"""

import asyncio
from typing import TypeVar

from msgspec import Struct, msgpack

from appliance.access.journal import Usage

Message = TypeVar("Message", bound=Struct)
STOP = b"."  # Admin sends this to end a row early, and still gets its usage.
_LENGTH_BYTES = 8


class RowRequest(Struct, frozen=True):
    """A request to run one row of a batch in the name of the batch's key."""

    key_id: str
    path: str
    body: bytes


class RowReply(Struct, frozen=True, kw_only=True):
    """The HTTP response to one row of a batch, and the usage to charge for it."""

    status: int
    request_id: str
    body: bytes  # Empty if the row was stopped before it had a response.
    usages: list[Usage]  # One for each model. Empty if the row never reached the engine.
    headers: dict[str, str] = {}  # They name what was ignored or truncated.


def write_message(writer: asyncio.StreamWriter, message: Struct) -> None:
    """Writes a message as msgpack, after its length."""
    data = msgpack.encode(message)
    writer.writelines([len(data).to_bytes(_LENGTH_BYTES), data])


async def read_message(reader: asyncio.StreamReader, kind: type[Message]) -> Message:
    """Reads the next message. Raises `EOFError` or `OSError` if the other end has gone."""
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return msgpack.decode(await reader.readexactly(length), type=kind)
