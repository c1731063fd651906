from typing import Annotated, Any, Literal

import pydantic
import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input

KEPT_SECONDS = 30 * 86400  # For a batch's files, unless they say otherwise.
Lifetime = Annotated[int, pydantic.Field(ge=1, le=KEPT_SECONDS)]


class FileRow(Table, table=True):
    __tablename__ = "files"

    number: int | None = Field(default=None, primary_key=True)
    id: str = Field(unique=True)
    tenant: str = Field(index=True)
    filename: str
    purpose: str
    bytes: int = Field(sa_type=sa.BigInteger)
    created_at: float = Field(sa_type=sa.Double)
    expires_at: float | None = Field(sa_type=sa.Double)
    is_deleted: bool = False  # The row stays until no batch reads the file, and as a cursor.

    def out(self) -> dict[str, Any]:
        return {
            **self.model_dump(include={"id", "filename", "purpose", "bytes"}),
            "object": "file",
            "status": "processed",
            "created_at": int(self.created_at),
            "expires_at": self.expires_at and int(self.expires_at),
        }


class NewFile(Input):
    purpose: Literal["batch", "user_data", "assistants", "fine-tune", "vision", "evals"]
    anchor: Literal["created_at"] = pydantic.Field("created_at", alias="expires_after[anchor]")
    seconds: Lifetime | None = pydantic.Field(None, alias="expires_after[seconds]")
