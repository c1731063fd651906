"""Stores each item of a tenant's responses once.

The digests and sizes are computed here as they were at this revision, so that later code cannot
change what this migration does.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from alembic import op
from msgspec import Raw
from msgspec.json import decode, encode

revision = "0006"
down_revision = "0005"

_ROW_BYTES = 256
_SHARED_FIELDS = ("tools", "text", "tool_choice", "instructions")
_DIGESTS_PER_QUERY = 500
_Object = dict[str, Raw]


def upgrade() -> None:
    responses = op.create_table(
        "stored_responses",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("tenant", sa.String(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("response", sa.String(), nullable=False),
        sa.Column("is_finished", sa.Boolean(), nullable=False),
        sa.Column("last_item", sa.String(), nullable=True),
        sa.Column("last_field", sa.String(), nullable=True),
        sa.Column("num_outputs", sa.Integer(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_stored_responses")),
    )
    links = op.create_table(
        "response_links",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("previous", sa.String(), nullable=True),
        sa.Column("label", sa.String(), nullable=False),
        sa.Column("content", sa.String(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_response_links")),
    )
    contents = op.create_table(
        "response_contents",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_response_contents")),
    )
    storage = op.create_table(
        "response_storage",
        sa.Column("tenant", sa.String(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", name=op.f("pk_response_storage")),
    )
    sizes = _copy_responses(responses, links, contents)
    op.bulk_insert(storage, [{"tenant": tenant, "size": size} for tenant, size in sizes.items()])
    for table, columns in (
        (responses, ("last_item", "last_field", "expires_at")),
        (links, ("previous", "content")),
    ):
        for column in columns:
            op.create_index(op.f(f"ix_{table.name}_{column}"), table.name, [column])
    op.drop_table("responses")


def _copy_responses(responses: sa.Table, links: sa.Table, contents: sa.Table) -> Counter[str]:
    """Reads one row at a time, since each may be large. Returns each tenant's size."""
    connection = op.get_bind()
    if connection.dialect.name == "postgresql":  # Older appliances may still be writing.
        connection.exec_driver_sql("LOCK TABLE responses IN ACCESS EXCLUSIVE MODE")
    following = sa.text("SELECT * FROM responses WHERE id > :id ORDER BY id LIMIT 1")
    sizes: Counter[str] = Counter()
    last_id = ""
    while old := connection.execute(following, {"id": last_id}).mappings().first():
        last_id, tenant = old["id"], old["tenant"]
        rest = decode(old["response"], type=_Object)
        fields = [(name, bytes(rest.pop(name))) for name in _SHARED_FIELDS if name in rest]
        is_finished = old["status"] not in ("queued", "in_progress")
        outputs = decode(rest.pop("output"), type=list[_Object]) if is_finished else []
        items = map(_entry, decode(old["items"], type=list[_Object]) + outputs)
        last_item, item_bytes = _add_list(links, contents, tenant, items)
        last_field, field_bytes = _add_list(links, contents, tenant, fields)
        data = encode(rest)
        row = {name: old[name] for name in ("id", "tenant", "status", "updated_at", "expires_at")}
        row |= {
            "response": data.decode(),
            "is_finished": is_finished,
            "last_item": last_item,
            "last_field": last_field,
            "num_outputs": len(outputs),
            "size": _ROW_BYTES + len(data),
        }
        connection.execute(responses.insert(), row)
        sizes[tenant] += row["size"] + item_bytes + field_bytes
    return sizes


def _entry(item: _Object) -> tuple[str, bytes]:
    label = bytes(item.pop("id")).decode()
    return label, encode(item, order="sorted")


def _add_list(
    links: sa.Table, contents: sa.Table, tenant: str, entries: Iterable[tuple[str, bytes]]
) -> tuple[str | None, int]:
    """Returns the digest of the last link, and the size of what was new."""
    last: str | None = None
    link_rows: dict[str, dict[str, Any]] = {}
    content_rows: dict[str, dict[str, Any]] = {}
    for label, data in entries:
        content = _digest(tenant.encode(), data)
        content_rows[content] = {"size": _ROW_BYTES + len(data), "data": data.decode()}
        previous = last
        last = _digest(f"{previous or ''}{content}".encode(), label.encode())
        size = _ROW_BYTES + len(label.encode())
        link_rows[last] = {"previous": previous, "label": label, "content": content, "size": size}
    return last, _insert_new(links, link_rows) + _insert_new(contents, content_rows)


def _insert_new(table: sa.Table, rows: dict[str, dict[str, Any]]) -> int:
    connection, digests = op.get_bind(), list(rows)
    stored: set[str] = set()
    for first in range(0, len(digests), _DIGESTS_PER_QUERY):
        among = table.c.digest.in_(digests[first : first + _DIGESTS_PER_QUERY])
        stored.update(connection.scalars(sa.select(table.c.digest).where(among)))
    new = [{"digest": digest, **row} for digest, row in rows.items() if digest not in stored]
    if new:
        connection.execute(table.insert(), new)
    return sum(row["size"] for row in new)


def _digest(scope: bytes, data: bytes) -> str:
    return hashlib.sha256(scope + b"\0" + data).hexdigest()[:32]
