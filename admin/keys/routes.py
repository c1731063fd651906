"""The routes of `/admin/v1/keys`."""

from admin.context import Admin
from admin.fields import Id, Page, PagingQuery, Text
from admin.keys.models import KeyChange, KeyOut, KeyWithSecret, NewKey, Rotation
from admin.tenants.reach import ManagingReach
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/keys")
_LEADS = Scope.ADMIN, Scope.TENANT
_MEMBERS = *_LEADS, Scope.MEMBER


@router.post("", status_code=201, openapi_extra=needs(*_MEMBERS, action="key.create"))
def create_key(
    body: NewKey, admin: Admin, reach: ManagingReach, entry: AuditEntry
) -> KeyWithSecret:
    """Creates a key. Its secret is in this response alone."""
    return admin.keys.create(body, reach, entry)


@router.get("", openapi_extra=needs(*_MEMBERS))
def list_keys(
    admin: Admin,
    reach: ManagingReach,
    paging: PagingQuery,
    search: Text | None = None,
    name: Text | None = None,
    tenant: Text | None = None,
    owner: Text | None = None,
) -> Page[KeyOut]:
    """Lists the keys, newest first. `search` looks in names, tenants, owners, ids and prefixes.

    A lead gets their tenant's inference keys, and a member their own.
    """
    tenant = reach.confine(tenant) if reach.tenant else admin.tenant_names.for_filter(tenant)
    filters = {"name": name, "tenant": tenant, "owner": owner}
    return admin.keys.search(search, filters, reach, paging)


@router.get("/{key_id}", openapi_extra=needs(*_MEMBERS))
def get_key(key_id: Id, admin: Admin, reach: ManagingReach) -> KeyOut:
    """Returns a key, with what it has used of its budget."""
    return admin.keys.get(key_id, reach)


@router.patch("/{key_id}", openapi_extra=needs(*_LEADS, action="key.update"))
def update_key(
    key_id: Id, body: KeyChange, admin: Admin, reach: ManagingReach, entry: AuditEntry
) -> KeyOut:
    """Changes the fields that are sent. The change holds once this call returns."""
    return admin.keys.update(key_id, body, reach, entry)


@router.post("/{key_id}/rotate", openapi_extra=needs(*_LEADS, action="key.rotate"))
def rotate_key(
    key_id: Id, admin: Admin, reach: ManagingReach, entry: AuditEntry, body: Rotation | None = None
) -> KeyWithSecret:
    """Gives a key a new secret. Its id, limits and usage stay."""
    return admin.keys.rotate(key_id, (body or Rotation()).grace_seconds, reach, entry)


@router.delete("/{key_id}", status_code=204, openapi_extra=needs(*_MEMBERS, action="key.revoke"))
def revoke_key(key_id: Id, admin: Admin, reach: ManagingReach, entry: AuditEntry) -> None:
    """Revokes a key, and aborts its running requests."""
    admin.keys.revoke(key_id, reach, entry)
