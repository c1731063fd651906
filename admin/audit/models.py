from datetime import datetime

import sqlalchemy as sa
from msgspec.structs import asdict
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Output
from appliance.access.journal import Audit


class AuditRow(Table, table=True):
    __tablename__ = "audit"

    id: int | None = Field(default=None, primary_key=True)
    time: float = Field(sa_type=sa.Double, index=True)
    actor: str = Field(index=True)
    actor_name: str
    action: str
    target: str = Field(index=True)
    outcome: str
    detail: str
    port: str
    count: int

    @classmethod
    def of(cls, entry: Audit, **changes: str) -> "AuditRow":
        """A caller's text must not make it unstorable: Postgres takes no NUL, or long index key."""
        values = asdict(entry) | changes
        values["target"] = values["target"][:256]
        texts = {k: v.replace("\0", "\ufffd") for k, v in values.items() if isinstance(v, str)}
        return cls.model_validate(values | texts)


class AuditOut(Output):
    time: datetime
    actor: str
    actor_name: str
    action: str
    target: str
    outcome: str
    detail: str
    port: str
    count: int
