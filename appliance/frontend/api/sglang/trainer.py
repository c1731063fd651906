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
    """Wherever an update fails, the engine must not commit the rest of its transaction."""

    async def failed(self, request: Request, error: Exception) -> None:
        if self.action in ("weights.update", "weights.label"):
            frontend: FrontendContext = request.app.state.frontend
            order = FailUpdate(public_reason(error))
            try:
                await frontend.service.engine.command(order)
            except EngineUnavailableError:  # One that is only stalled reads it later.
                frontend.service.engine.notify(order)


class TrainerCall:
    def __init__(self, request: Request, frontend: Frontend, entry: AuditEntry) -> None:
        self._request = request
        self._frontend = frontend
        self._entry = entry

    async def ask(self, action: TrainerAction) -> Any:
        try:
            return (await self._frontend.service.engine.command(action)).value
        except RefusedError as error:
            raise ApiError(400, str(error)).as_sglang_result() from None
        except EngineUnavailableError as error:
            raise unavailable(str(error)).as_sglang_result() from None

    async def json(self, action: TrainerAction) -> Response:
        body = await asyncio.to_thread(msgspec.json.encode, await self.ask(action))
        return Response(body, media_type="application/json")

    async def change(self, action: TrainerAction, detail: str = "") -> None:
        await self.ask(action)
        self._frontend.journal.write(replace(self._entry, target="engine", detail=detail))

    async def update(self, action: TrainerAction, detail: str = "") -> str | None:
        """Returns the label, if a version was committed."""
        version = msgspec.convert(await self.ask(action), Version | None)
        target = f"{version.label} {version.id}" if version else "engine"
        self._frontend.journal.write(replace(self._entry, target=target, detail=detail))
        return version.label if version else None

    async def proxy(self, path: str, body: object, method: str = "POST") -> dict[str, Any]:
        try:
            return await self._frontend.admin.call(self._request, path, body, method)
        except ApiError as error:
            raise error.as_sglang_result() from None


async def _call(request: Request, frontend: Frontend, entry: AuditEntry) -> TrainerCall:
    return TrainerCall(request, frontend, entry)


Trainer = Annotated[TrainerCall, Depends(_call)]


def succeeded(message: str) -> dict[str, Any]:
    return {"success": True, "message": message}
