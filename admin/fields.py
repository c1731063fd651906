"""Field types, base models and paging that all resources share.

Times are stored as seconds since 1970.
"""

import re
import secrets
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, Path, Query
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, field_validator
from sqlalchemy import BigInteger, literal
from sqlmodel import Session, col
from sqlmodel.sql.expression import SelectOfScalar

from appliance.access.amounts import plain
from appliance.web.errors import invalid
from appliance.web.fields import Text as Text
from appliance.web.fields import printable

T = TypeVar("T")


def addressable(name: str) -> str:
    """Refuses a name that a URL's path could not carry."""
    if name != name.strip() or {".", ".."} & set(name.split("/")[1:]) or name in (".", ".."):
        raise ValueError("it cannot begin or end with a space, or be or hold a `..`")
    return name


def _in_range(time: datetime) -> datetime:
    if not 1970 <= time.year <= 9000:
        raise ValueError("the year must be from 1970 to 9000")
    return time if time.tzinfo else time.replace(tzinfo=UTC)


Name = Annotated[Text, AfterValidator(addressable)]
Source = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(printable)]
Time = Annotated[datetime, AfterValidator(_in_range)]
AS_TEXT = PlainSerializer(plain, str)  # For a decimal, which JSON's numbers would not keep exact.
Money = Annotated[Decimal, AS_TEXT]
Id = Annotated[Text, Path()]


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(8)}"


def is_id(kind: str, text: str) -> bool:
    return re.fullmatch(f"{kind}_[0-9a-f]{{16}}", text) is not None


class Input(BaseModel):
    """The base of request bodies.

    Unknown fields are refused, so that a misspelt limit cannot pass for no limit.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Output(BaseModel):
    """The base of response bodies, which turns stored seconds into datetimes."""

    model_config = ConfigDict(from_attributes=True)

    @field_validator("*", mode="before")
    @classmethod
    def _from_seconds(cls, value: Any, info: Any) -> Any:
        is_time = info.field_name == "time" or info.field_name.endswith("_at")
        if is_time and isinstance(value, int | float):
            return datetime.fromtimestamp(value, UTC)
        return value


class Page(BaseModel, Generic[T]):
    """One page of a list. `next_cursor` fetches the next one, and is null on the last."""

    data: list[T]
    next_cursor: str | None = None


class Paging:
    """The `limit` and `cursor` of a request for a page."""

    def __init__(self, limit: int, cursor: int | None) -> None:
        self.limit = limit
        self.cursor = cursor

    def fetch(
        self, session: Session, query: SelectOfScalar[T], number: Any
    ) -> tuple[list[T], str | None]:
        """Returns a page of rows, and the next cursor.

        Rows go newest first, by the column `number`, so that new rows do not shift later pages.
        """
        if self.cursor is not None:
            query = query.where(col(number) < literal(self.cursor, BigInteger))
        rows = list(session.exec(query.order_by(col(number).desc()).limit(self.limit + 1)))
        page = rows[: self.limit]
        has_more = len(rows) > self.limit
        next_cursor = str(getattr(page[-1], number.key)) if has_more else None
        return page, next_cursor


async def _paging(
    limit: Annotated[int, Query(ge=1, le=1000)] = 100, cursor: str | None = None
) -> Paging:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise invalid("cursor", "pass the next_cursor of the page before")
    return Paging(limit, int(cursor) if cursor else None)


PagingQuery = Annotated[Paging, Depends(_paging)]
