"""Linked lists of JSON values, which share their common prefixes and their equal values.

Whoever adds or frees a list holds the lock of its tenant's `StorageRow`.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlmodel import Session

from admin.db.database import Table
from admin.responses.models import ROW_BYTES, ContentRow, LinkRow, ResponseRow

_RESPONSES = Table.metadata.tables[str(ResponseRow.__tablename__)]
_LINKS = Table.metadata.tables[str(LinkRow.__tablename__)]
_CONTENTS = Table.metadata.tables[str(ContentRow.__tablename__)]
_DIGESTS_PER_QUERY = 500


class Entry(NamedTuple):
    """One element of a list: an item with its id, or a field with its name."""

    label: str
    data: bytes  # JSON.


class LinkedList:
    """A list with its digests, which are computed before any lock is taken."""

    def __init__(self, tenant: str, entries: Iterable[Entry]) -> None:
        self.last: str | None = None
        self._links: dict[str, dict[str, Any]] = {}
        self._contents: dict[str, bytes] = {}
        for label, data in entries:
            content = _digest(tenant.encode(), data)
            link = {
                "digest": _digest(f"{self.last or ''}{content}".encode(), label.encode()),
                "previous": self.last,
                "label": label,
                "content": content,
                "size": ROW_BYTES + len(label.encode()),
            }
            self.last = str(link["digest"])
            self._links[self.last] = link
            self._contents[content] = data

    def add(self, session: Session) -> int:
        """Stores the links and contents that are new, and returns their size."""
        connection = session.connection()
        links = [self._links[digest] for digest in _missing(connection, _LINKS, [*self._links])]
        wanted = list({link["content"] for link in links})
        contents = []
        for digest in _missing(connection, _CONTENTS, wanted):
            data = self._contents[digest]
            contents.append(
                {"digest": digest, "size": ROW_BYTES + len(data), "data": data.decode()}
            )
        for table, rows in (_CONTENTS, contents), (_LINKS, links):
            if rows:
                connection.execute(table.insert(), rows)
        return sum(row["size"] for row in (*contents, *links))


def read_list(session: Session, last: str | None, count: int | None = None) -> list[Entry]:
    """The list that ends at `last`, or its last `count` entries. It is empty if it was freed."""
    if last is None or count == 0:
        return []
    start = sa.select(_LINKS, sa.literal_column("1").label("depth")).filter_by(digest=last)
    walk = start.cte(recursive=True)
    step = sa.select(_LINKS, walk.c.depth + 1).where(_LINKS.c.digest == walk.c.previous)
    walk = walk.union_all(step if count is None else step.where(walk.c.depth < count))
    data = sa.select(_CONTENTS.c.data).where(_CONTENTS.c.digest == walk.c.content)
    query = sa.select(walk.c.depth, walk.c.label, data.scalar_subquery())
    rows = sorted(session.connection().execute(query), reverse=True)
    return [Entry(label, text.encode()) for _, label, text in rows]


def free_list(session: Session, last: str | None) -> int:
    """Deletes what no other list shares of the list that ends at `last`. Returns its size."""
    if last is None:
        return 0
    connection = session.connection()
    # Walk back from `last`, up to a link that ends another list or that another link follows.
    later = _LINKS.alias()
    has_later = sa.exists().where(later.c.previous == _LINKS.c.digest)
    ends_no_list = [
        ~sa.exists().where(column == _LINKS.c.digest)
        for column in (_RESPONSES.c.last_item, _RESPONSES.c.last_field)
    ]
    start = sa.select(_LINKS).filter_by(digest=last).where(~has_later, *ends_no_list)
    walk = start.cte(recursive=True)
    has_branch = has_later.where(later.c.digest != walk.c.digest).correlate(_LINKS, walk)
    step = sa.select(_LINKS).where(_LINKS.c.digest == walk.c.previous, ~has_branch, *ends_no_list)
    links = connection.execute(sa.select(walk.union_all(step))).all()

    freed: int = sum(link.size for link in links)
    for digests in _chunks([link.digest for link in links]):
        connection.execute(_LINKS.delete().where(_LINKS.c.digest.in_(digests)))
    is_unused = ~sa.exists().where(_LINKS.c.content == _CONTENTS.c.digest)
    for digests in _chunks(list({link.content for link in links})):
        unused = _CONTENTS.delete().where(_CONTENTS.c.digest.in_(digests), is_unused)
        freed += sum(connection.scalars(unused.returning(_CONTENTS.c.size)))
    return freed


def _digest(scope: bytes, data: bytes) -> str:
    hasher = hashlib.sha256(scope + b"\0")
    hasher.update(data)
    return hasher.hexdigest()[:32]


def _missing(connection: sa.Connection, table: sa.Table, digests: Sequence[str]) -> list[str]:
    stored: set[str] = set()
    for chunk in _chunks(digests):
        stored.update(
            connection.scalars(sa.select(table.c.digest).where(table.c.digest.in_(chunk)))
        )
    return [digest for digest in digests if digest not in stored]


def _chunks(digests: Sequence[str]) -> Iterator[Sequence[str]]:
    for first in range(0, len(digests), _DIGESTS_PER_QUERY):
        yield digests[first : first + _DIGESTS_PER_QUERY]
