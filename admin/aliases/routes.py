"""The routes of `/admin/v1/aliases`."""

from typing import Annotated

from fastapi import Path

from admin.aliases.models import AliasOut, AliasTarget
from admin.context import Admin
from admin.fields import Id, Name, Page, PagingQuery
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/aliases")


@router.get("", openapi_extra=needs(Scope.ADMIN))
def list_aliases(admin: Admin, paging: PagingQuery) -> Page[AliasOut]:
    """Lists the aliases, newest first."""
    return admin.aliases.page(paging)


@router.put("/{alias:path}", openapi_extra=needs(Scope.ADMIN, action="alias.set"))
def set_alias(
    alias: Annotated[Name, Path()], body: AliasTarget, admin: Admin, entry: AuditEntry
) -> AliasOut:
    """Makes an alias, or moves it in one step. Running requests finish on the old model."""
    return admin.aliases.point(alias, body.model, entry)


@router.delete(
    "/{alias:path}", status_code=204, openapi_extra=needs(Scope.ADMIN, action="alias.delete")
)
def delete_alias(alias: Id, admin: Admin, entry: AuditEntry) -> None:
    """Deletes an alias. Its model stays."""
    admin.aliases.delete(alias, entry)
