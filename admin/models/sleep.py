"""Has models sleep and wake at an admin's word. Requests wake them without admin."""

import asyncio

from msgspec.structs import replace

from admin.models.models import ModelOut
from admin.models.served import ServedModels
from admin.models.service import Models
from appliance.access.journal import Audit, Journal
from appliance.protocol.supervisor_status import DEFAULT_MODEL, ModelStatus
from appliance.web.errors import ApiError, conflict

_SLEEP_SECONDS = 120
_WAKE_SECONDS = 600


class ModelSleep:
    """Asks the supervisor, and waits until it has done so."""

    def __init__(self, models: Models, served: ServedModels, journal: Journal) -> None:
        self._models = models
        self._served = served
        self._deployments = served.deployments
        self._journal = journal

    async def sleep(self, name: str, entry: Audit) -> ModelOut:
        deployment, status = await self._running(name)
        if status.is_pinned:
            raise conflict(f"{name!r} is pinned: unpin it first")
        if status.state not in ("ready", "asleep", "unloaded"):
            raise conflict(f"{name!r} is {status.state}, and cannot sleep")
        if status.state == "ready":
            self._deployments.sleep(deployment)
            before = status.num_sleeps, status.num_refusals
            try:
                async with asyncio.timeout(_SLEEP_SECONDS):
                    after = await self._deployments.until(
                        deployment, lambda now: (now.num_sleeps, now.num_refusals) != before
                    )
            except TimeoutError:
                raise ApiError(504, f"{name!r} has not fallen asleep: see the log") from None
            if after.num_sleeps == status.num_sleeps:
                raise conflict(
                    f"{name!r} cannot sleep: it is paused, a trainer is at work on it, or its "
                    "weights must stay in memory and --max-sleeping-bytes is too small for them"
                )
        self._journal.write(replace(entry, target=name))
        return await self._models.get(name)

    async def wake(self, name: str, entry: Audit) -> ModelOut:
        """A model that has failed is tried again."""
        await self._wake(name, *await self._running(name))
        self._journal.write(replace(entry, target=name))
        return await self._models.get(name)

    async def load(self, name: str) -> None:
        """Starts the engine of a model that has been unloaded, for a call that needs one."""
        deployment = self._deployments.id_of(name)
        status = self._deployments.status_of(deployment)
        if deployment and status and status.state == "unloaded":
            await self._wake(name, deployment, status)

    async def _wake(self, name: str, deployment: str, before: ModelStatus) -> None:
        self._deployments.wake(deployment)
        try:
            async with asyncio.timeout(_WAKE_SECONDS):
                if before.state == "failed" and deployment != DEFAULT_MODEL:
                    await self._deployments.until(deployment, lambda now: now.state != "failed")

                def has_ended(status: ModelStatus) -> bool:
                    if status.state in ("unloaded", "asleep"):
                        self._deployments.wake(deployment)
                    return status.state in ("ready", "failed")

                status = await self._deployments.until(deployment, has_ended)
        except TimeoutError:
            raise ApiError(504, f"{name!r} is not awake yet: see the log") from None
        if status.state == "failed":
            raise conflict(f"{name!r} cannot start: {status.error or 'see the log'}")
        await self._served.until_connected(deployment)

    async def _running(self, name: str) -> tuple[str, ModelStatus]:
        deployment = self._deployments.id_of(self._served.stored_name(name))
        status = self._deployments.status_of(deployment)
        if not (deployment and status):
            raise conflict(f"{name!r} is {(await self._models.get(name)).status}")
        return deployment, status
