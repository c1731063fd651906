"""The table and upload fields of the Files API."""

from typing import Annotated, Any, Literal

import pydantic
import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input

KEPT_SECONDS = 30 * 86400  # For a batch's files, unless they say otherwise.
Lifetime = Annotated[int, pydantic.Field(ge=1, le=KEPT_SECONDS)]


class FileRow(Table, table=True):
    """A tenant's file. Its content is in the shared folder, under its id."""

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

    def to_openai(self) -> dict[str, Any]:
        """The file as OpenAI's `file` object."""
        return {
            **self.model_dump(include={"id", "filename", "purpose", "bytes"}),
            "object": "file",
            "status": "processed",
            "created_at": int(self.created_at),
            "expires_at": None if self.expires_at is None else int(self.expires_at),
        }


class NewFile(Input):
    """The form fields of an upload."""

    purpose: Literal["batch", "user_data", "assistants", "fine-tune", "vision", "evals"]
    anchor: Literal["created_at"] = pydantic.Field("created_at", alias="expires_after[anchor]")
    seconds: Lifetime | None = pydantic.Field(None, alias="expires_after[seconds]")
