"""The table and API model of the audit log."""

from datetime import datetime

import sqlalchemy as sa
from msgspec.structs import asdict
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Output
from appliance.access.journal import Audit


class AuditRow(Table, table=True):
    """A stored entry of the audit log."""

    __tablename__ = "audit"

    id: int | None = Field(default=None, primary_key=True)
    time: float = Field(sa_type=sa.Double, index=True)
    actor: str = Field(index=True)
    actor_name: str
    action: str
    target: str = Field(index=True)
    target_name: str = Field(default="", index=True)
    tenant: str = Field(default="", index=True)
    outcome: str
    detail: str
    port: str
    count: int

    @classmethod
    def of(cls, entry: Audit, **changes: str) -> "AuditRow":
        """The row for a journal record, with some fields changed.

        A caller's text must not make it unstorable: Postgres takes no NUL, and no long index key.
        """
        values = asdict(entry) | changes
        values["target"] = values["target"][:256]
        texts = {
            name: value.replace("\0", "\ufffd")
            for name, value in values.items()
            if isinstance(value, str)
        }
        return cls.model_validate(values | texts)


class AuditOut(Output):
    """An entry of the audit log. `count` is over 1 where similar entries were coalesced."""

    time: datetime
    actor: str
    actor_name: str
    action: str
    target: str
    target_name: str
    tenant: str
    outcome: str
    detail: str
    port: str
    count: int
