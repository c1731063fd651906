"""The routes of `/admin/v1/people`."""

from admin.context import Admin
from admin.fields import Id, Page, PagingQuery, Text
from admin.people.models import PersonOut
from admin.tenants.reach import ManagingReach
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/people")
_LEADS = Scope.ADMIN, Scope.TENANT


@router.get("", openapi_extra=needs(*_LEADS))
def list_people(
    admin: Admin,
    reach: ManagingReach,
    paging: PagingQuery,
    tenant: Text | None = None,
    search: Text | None = None,
) -> Page[PersonOut]:
    """Lists the people who have signed in, newest first. `search` looks in their names.

    A lead gets those with a key or a session in their tenant.
    """
    return admin.people.search(search, tenant, reach, paging)


@router.delete(
    "/{person_id}/keys", status_code=204, openapi_extra=needs(*_LEADS, action="person.revoke_keys")
)
def revoke_keys_of_person(
    person_id: Id, admin: Admin, reach: ManagingReach, entry: AuditEntry, tenant: Text | None = None
) -> None:
    """Revokes all of a person's own keys and sessions, or those in one tenant."""
    admin.people.revoke_keys(person_id, tenant, reach, entry)
