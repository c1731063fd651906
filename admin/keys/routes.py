"""The routes of `/admin/v1/keys`."""

from admin.context import Admin
from admin.fields import Id, Page, PagingQuery, Text
from admin.keys.models import KeyChange, KeyOut, KeyWithSecret, NewKey, Rotation
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/keys")


@router.post("", status_code=201, openapi_extra=needs(Scope.ADMIN, action="key.create"))
def create_key(body: NewKey, admin: Admin, entry: AuditEntry) -> KeyWithSecret:
    """Creates a key. Its secret is in this response alone."""
    return admin.keys.create(body, entry)


@router.get("", openapi_extra=needs(Scope.ADMIN))
def list_keys(
    admin: Admin,
    paging: PagingQuery,
    search: Text | None = None,
    name: Text | None = None,
    tenant: Text | None = None,
) -> Page[KeyOut]:
    """Lists the keys, newest first. `search` looks in names, tenants, ids and prefixes."""
    filters = {"name": name, "tenant": admin.tenants.for_filter(tenant)}
    return admin.keys.search(search, filters, paging)


@router.get("/{key_id}", openapi_extra=needs(Scope.ADMIN))
def get_key(key_id: Id, admin: Admin) -> KeyOut:
    """Returns a key, with what it has used of its budget."""
    return admin.keys.get(key_id)


@router.patch("/{key_id}", openapi_extra=needs(Scope.ADMIN, action="key.update"))
def update_key(key_id: Id, body: KeyChange, admin: Admin, entry: AuditEntry) -> KeyOut:
    """Changes the fields that are sent. The change holds once this call returns."""
    return admin.keys.update(key_id, body, entry)


@router.post("/{key_id}/rotate", openapi_extra=needs(Scope.ADMIN, action="key.rotate"))
def rotate_key(
    key_id: Id, admin: Admin, entry: AuditEntry, body: Rotation | None = None
) -> KeyWithSecret:
    """Gives a key a new secret. Its id, limits and usage stay."""
    return admin.keys.rotate(key_id, (body or Rotation()).grace_seconds, entry)


@router.delete("/{key_id}", status_code=204, openapi_extra=needs(Scope.ADMIN, action="key.revoke"))
def revoke_key(key_id: Id, admin: Admin, entry: AuditEntry) -> None:
    """Revokes a key, and aborts its running requests."""
    admin.keys.revoke(key_id, entry)
