"""What the routes for tenants' files, batches and responses share.

Tenants call them on the data port, and only a frontend may proxy them to admin.
"""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from admin.fields import Text
from appliance.web.auth import PROXIED
from appliance.web.errors import ApiError, invalid
from appliance.web.routing import GuardedRoute, caller_of


async def _require_proxied(request: Request) -> None:
    if PROXIED not in request.scope:
        raise ApiError(404, "Not Found")


def tenant_router(name: str) -> APIRouter:
    """A router that answers only proxied calls, and is left out of admin's OpenAPI document."""
    return APIRouter(
        prefix=f"/admin/v1/stored/{name}",
        route_class=GuardedRoute,
        strict_content_type=False,
        include_in_schema=False,
        dependencies=[Depends(_require_proxied)],
    )


async def _tenant(request: Request) -> str:
    return caller_of(request).tenant


Tenant = Annotated[str, Depends(_tenant)]


class OpenAIPaging:
    """The query of OpenAI's list routes, for a table with `number`, `id` and `tenant`."""

    def __init__(
        self,
        tenant: Tenant,
        after: Annotated[Text | None, Query()] = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
        order: Literal["asc", "desc"] = "desc",
    ) -> None:
        self.tenant = tenant
        self.after = after
        self.limit = limit
        self.order = order

    def fetch(self, session: Session, table: Any, query: SelectOfScalar[Any]) -> dict[str, Any]:
        """A page of the tenant's rows, as OpenAI's list object."""
        number = col(table.number)
        is_ascending = self.order == "asc"
        if self.after:
            after = select(table.number).filter_by(id=self.after, tenant=self.tenant)
            start = session.exec(after).first()
            if start is None:
                raise invalid("after", "there is nothing with this id")
            query = query.where(number > start if is_ascending else number < start)
        query = query.filter_by(tenant=self.tenant)
        query = query.order_by(number if is_ascending else number.desc())
        rows = session.exec(query.limit(self.limit + 1)).all()
        data = [row.to_openai() for row in rows[: self.limit]]
        return {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": len(rows) > self.limit,
        }


OpenAIPagingQuery = Annotated[OpenAIPaging, Depends()]
