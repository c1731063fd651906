"""The routes of `/admin/v1/weight-groups`."""

from fastapi import Response

from admin.context import Admin
from admin.fields import Id, Page, PagingQuery
from admin.groups.models import GroupOut, NewGroup
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/weight-groups")


@router.post("", status_code=201, openapi_extra=needs(Scope.WEIGHTS, action="group.join"))
async def join_group(
    body: NewGroup, response: Response, admin: Admin, entry: AuditEntry, wait: bool = True
) -> GroupOut:
    """Joins a trainer's process group. If the trainer does not join in time, the status is 504."""
    row = await admin.groups.register(body)
    if wait:
        return await admin.groups.join(row, entry)
    admin.group_joins.start(row.name, admin.groups.join(row, entry), entry)
    response.status_code = 202
    return GroupOut.model_validate(row)


@router.get("", openapi_extra=needs(Scope.WEIGHTS))
async def list_groups(admin: Admin, paging: PagingQuery) -> Page[GroupOut]:
    """Lists this appliance's groups, newest first."""
    return await admin.groups.page(paging)


@router.get("/{name:path}", openapi_extra=needs(Scope.WEIGHTS))
async def get_group(name: Id, admin: Admin) -> GroupOut:
    """Returns a group and its status."""
    return await admin.groups.get(name)


@router.delete(
    "/{name:path}", status_code=204, openapi_extra=needs(Scope.WEIGHTS, action="group.leave")
)
async def leave_group(name: Id, admin: Admin, entry: AuditEntry) -> None:
    """Leaves a group, and frees its name."""
    await admin.groups.delete(name, entry)
