"""What tenants store through the data port. Only a front may call these routes."""

from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Depends, Query, Request
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from admin.fields import Text
from appliance.web.auth import PROXIED
from appliance.web.errors import ApiError, invalid
from appliance.web.routing import GuardedRoute, caller_of

T = TypeVar("T")


async def _only_relayed(request: Request) -> None:
    if PROXIED not in request.scope:
        raise ApiError(404, "Not Found")


def stored_router(name: str) -> APIRouter:
    return APIRouter(
        prefix=f"/admin/v1/stored/{name}",
        route_class=GuardedRoute,
        strict_content_type=False,
        include_in_schema=False,
        dependencies=[Depends(_only_relayed)],
    )


async def _tenant(request: Request) -> str:
    return caller_of(request).tenant


Tenant = Annotated[str, Depends(_tenant)]


class Listing:
    """OpenAI's paging, over a table with `number`, `id` and `tenant`."""

    def __init__(
        self,
        tenant: Tenant,
        after: Annotated[Text | None, Query()] = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
        order: Literal["asc", "desc"] = "desc",
    ) -> None:
        self.tenant, self.after, self.limit, self.order = tenant, after, limit, order

    def fetch(self, session: Session, table: Any, query: SelectOfScalar[Any]) -> dict[str, Any]:
        number, is_rising = col(table.number), self.order == "asc"
        if self.after:
            last = select(table.number).filter_by(id=self.after, tenant=self.tenant)
            if (start := session.exec(last).first()) is None:
                raise invalid("after", "there is nothing with this id")
            query = query.where(number > start if is_rising else number < start)
        query = query.filter_by(tenant=self.tenant).order_by(number if is_rising else number.desc())
        rows = session.exec(query.limit(self.limit + 1)).all()
        data = [row.out() for row in rows[: self.limit]]
        first, final = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        more = len(rows) > self.limit
        return {
            "object": "list",
            "data": data,
            "first_id": first,
            "last_id": final,
            "has_more": more,
        }


ListOf = Annotated[Listing, Depends()]
