"""The routes of `/admin/v1/profiles`."""

from fastapi.responses import FileResponse

from admin.context import Admin
from admin.fields import Id, Page, PagingQuery
from admin.profiles.models import NewProfile, ProfileOut, Stage
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/profiles")


@router.post("", status_code=201, openapi_extra=needs(Scope.ADMIN, action="profile.start"))
async def start_profile(
    admin: Admin, entry: AuditEntry, body: NewProfile | None = None
) -> ProfileOut:
    """Starts profiling the engine while it serves. One session runs at a time."""
    return await admin.profiles.start(body or NewProfile(), entry)


@router.get("", openapi_extra=needs(Scope.ADMIN))
def list_profiles(admin: Admin, paging: PagingQuery) -> Page[ProfileOut]:
    """Lists the sessions, newest first."""
    return admin.profiles.page(paging)


@router.get("/{profile_id}", openapi_extra=needs(Scope.ADMIN))
def get_profile(profile_id: Id, admin: Admin) -> ProfileOut:
    """Returns a session and its summary."""
    return admin.profiles.get(profile_id)


@router.post("/{profile_id}/stop", openapi_extra=needs(Scope.ADMIN, action="profile.stop"))
async def stop_profile(profile_id: Id, admin: Admin, entry: AuditEntry) -> ProfileOut:
    """Stops a session. The id `current` names the one that is running."""
    return await admin.profiles.stop(profile_id, entry)


@router.get("/{profile_id}/trace", openapi_extra=needs(Scope.ADMIN))
def get_trace(profile_id: Id, admin: Admin, stage: Stage | None = None) -> FileResponse:
    """Returns a session's trace as gzipped Chrome JSON, which Perfetto opens."""
    path = admin.profiles.trace(profile_id, stage)
    return FileResponse(path, media_type="application/gzip", filename=f"{profile_id}-{path.name}")


@router.delete(
    "/{profile_id}", status_code=204, openapi_extra=needs(Scope.ADMIN, action="profile.delete")
)
async def delete_profile(profile_id: Id, admin: Admin, entry: AuditEntry) -> None:
    """Deletes a session and its trace."""
    await admin.profiles.delete(profile_id, entry)
