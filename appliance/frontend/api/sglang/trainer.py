"""What the routes for trainers share. They reach the engine without admin or its database."""

import asyncio
from typing import Annotated, Any

import msgspec
from fastapi import Depends, Request, Response
from msgspec.structs import replace

from appliance.frontend.context import Frontend, FrontendContext
from appliance.protocol.client import EngineUnavailableError
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import FailUpdate, TrainerAction, Version
from appliance.web.errors import ApiError, unavailable
from appliance.web.routing import AuditEntry, GuardedRoute, public_reason


class UpdateRoute(GuardedRoute):
    """A route whose failure tells the engine not to commit the rest of its transaction."""

    async def failed(self, request: Request, error: Exception) -> None:
        if self.action in ("weights.update", "weights.label"):
            frontend: FrontendContext = request.app.state.frontend
            action = FailUpdate(public_reason(error))
            try:
                await frontend.service.engine.command(action)
            except EngineUnavailableError:  # One that is only stalled reads it later.
                frontend.service.engine.notify(action)


class TrainerCall:
    """One call of a trainer's: sends its commands, and audits those that change something."""

    def __init__(self, request: Request, frontend: Frontend, entry: AuditEntry) -> None:
        self._request = request
        self._frontend = frontend
        self._entry = entry

    async def command(self, action: TrainerAction) -> Any:
        """Sends a command to the engines, and returns their answer."""
        try:
            return (await self._frontend.service.engine.command(action)).value
        except RefusedError as error:
            raise ApiError(400, str(error)).as_sglang_result() from None
        except EngineUnavailableError as error:
            raise unavailable(str(error)).as_sglang_result() from None

    async def json_response(self, action: TrainerAction) -> Response:
        """The answer to a command, which may be large, and so is encoded in a thread."""
        body = await asyncio.to_thread(msgspec.json.encode, await self.command(action))
        return Response(body, media_type="application/json")

    async def change(self, action: TrainerAction, detail: str = "") -> None:
        """Sends a command, and audits it."""
        await self.command(action)
        self._frontend.journal.write(replace(self._entry, target="engine", detail=detail))

    async def update(self, action: TrainerAction, detail: str = "") -> str | None:
        """Sends and audits a command that may commit a version. Returns that version's label."""
        version = msgspec.convert(await self.command(action), Version | None)
        target = f"{version.label} {version.id}" if version else "engine"
        self._frontend.journal.write(replace(self._entry, target=target, detail=detail))
        return version.label if version else None

    async def call_admin(self, path: str, body: object, method: str = "POST") -> dict[str, Any]:
        try:
            return await self._frontend.admin.call(self._request, path, body, method)
        except ApiError as error:
            raise error.as_sglang_result() from None


async def _call(request: Request, frontend: Frontend, entry: AuditEntry) -> TrainerCall:
    return TrainerCall(request, frontend, entry)


Trainer = Annotated[TrainerCall, Depends(_call)]


def succeeded(message: str) -> dict[str, Any]:
    return {"success": True, "message": message}
