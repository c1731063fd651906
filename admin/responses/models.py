"""The tables of stored responses, which hold stored chat completions too.

A response names the last links of two lists: its items, and its request's large fields. Lists with
a common prefix share those links, and equal contents share one row. Every digest covers the tenant,
so tenants share nothing. Each `size` is what the row counts towards the tenant's limit.
A chat completion's items are its messages, and its output is its choices.
"""

import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table

ROW_BYTES = 256  # Counted for each row's digests and indexes.
DELETED = "deleted"  # The status of an empty row that keeps a late save from undoing a deletion.


class ResponseRow(Table, table=True):
    """A stored response or chat completion."""

    __tablename__ = "stored_responses"
    __table_args__ = (sa.Index(None, "tenant", "kind", "created_at", "id"),)

    id: str = Field(primary_key=True)
    tenant: str
    status: str
    response: str = ""  # JSON, without what the lists hold.
    is_finished: bool = False  # Its output is then the end of its items, and it changes no more.
    last_item: str | None = Field(default=None, index=True)
    last_field: str | None = Field(default=None, index=True)
    num_outputs: int = 0
    size: int = Field(default=0, sa_type=sa.BigInteger)
    updated_at: float = Field(sa_type=sa.Double)
    expires_at: float = Field(sa_type=sa.Double, index=True)
    kind: str = Field(default="response", sa_column_kwargs={"server_default": "response"})
    # Only chat completions have these, by which they are listed:
    created_at: float | None = Field(default=None, sa_type=sa.Double)
    model: str | None = None
    labels: str | None = None  # OpenAI's `metadata`, with each pair as a line of JSON.


class LinkRow(Table, table=True):
    """One element of a linked list, which points to the element before it."""

    __tablename__ = "response_links"

    digest: str = Field(primary_key=True)  # Of the three fields that follow.
    previous: str | None = Field(index=True)
    label: str  # An item's id as JSON, or a field's name. A chat's items have none.
    content: str = Field(index=True)
    size: int


class ContentRow(Table, table=True):
    """A JSON value, which any number of a tenant's links may share."""

    __tablename__ = "response_contents"

    digest: str = Field(primary_key=True)
    size: int = Field(sa_type=sa.BigInteger)
    data: str  # JSON.


class StorageRow(Table, table=True):
    """The sum of a tenant's sizes. Its lock orders all changes to that tenant's lists."""

    __tablename__ = "response_storage"

    tenant: str = Field(primary_key=True)
    size: int = Field(sa_type=sa.BigInteger)
