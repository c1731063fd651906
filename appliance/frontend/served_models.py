"""The models that a frontend serves, and the choice among them for each call."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from appliance.access.keys import Key
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.client import EngineClient
from appliance.protocol.supervisor_status import DEFAULT_MODEL, ModelStatus, SupervisorStatus
from appliance.web.errors import unavailable

if TYPE_CHECKING:
    from appliance.frontend.context import FrontendContext

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.02
_TICK_SECONDS = 0.1
_MAX_WAIT_SECONDS = 600  # For a model's engine to start.
_MAX_WAITING_CALLS = 4096  # For one model, each with its body in memory.


@dataclass(eq=False)
class ServedModel:
    """One deployment's tokenizer, job builder and engine client, with the calls that use them."""

    context: "FrontendContext"
    telemetry: TelemetryConfig
    num_calls: int = 0
    tasks: list[asyncio.Task[None]] = field(default_factory=list)

    @property
    def engine(self) -> EngineClient:
        return self.context.service.engine

    @property
    def is_in_use(self) -> bool:
        return bool(self.num_calls or self.context.service.has_generations)


class ServedModels:
    """Follows the supervisor's deployments: opens each, and closes it when it has retired."""

    def __init__(self) -> None:
        self.by_deployment: dict[str, ServedModel] = {}  # The default comes first.
        self._status = SupervisorStatus()
        self._opening: dict[str, asyncio.Task[ServedModel]] = {}
        self._num_waiting: dict[str, int] = {}
        self._is_draining = False

    @property
    def default(self) -> ServedModel:
        return self.by_deployment[DEFAULT_MODEL]

    def named(self, base: str) -> ServedModel | None:
        """The model that serves a name of the catalog's, once it is open."""
        contents = self.default.context.models.contents
        return self.by_deployment.get(contents.deployment_of(base))

    def engines(self) -> list[tuple[TelemetryConfig, EngineClient]]:
        """One for each name, though a model whose settings change has two for a while."""
        names = DEFAULT_MODEL, *self.default.context.models.contents.models
        return [(model.telemetry, model.engine) for name in names if (model := self.named(name))]

    def update_status(self, status: SupervisorStatus) -> None:
        self._status = status
        for deployment, model in list(self.by_deployment.items()):
            if deployment == DEFAULT_MODEL or deployment in status.models:
                model.engine.update_status(status.of(deployment))
            else:
                self._close(deployment)

    @asynccontextmanager
    async def serving(self, caller: Key, name: str) -> AsyncIterator["FrontendContext"]:
        """The services of the model that a name stands for, which stays for as long as the block.

        Among several models, a call waits for an engine that is starting.
        """
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while True:
            selector = self.default.context.models.for_model(name)
            deployment = selector.contents.deployment_of(selector.base)
            if deployment != DEFAULT_MODEL:
                selector.check_any(caller, name)
            model = self.by_deployment.get(deployment)
            if model and not (model.engine.unavailable_reason and self._has_several):
                break
            await self._wait_for(deployment, name, deadline)
        model.num_calls += 1
        try:
            yield dataclasses.replace(model.context, models=selector)
        finally:
            model.num_calls -= 1

    def is_plain(self, name: str) -> bool:
        """Whether a call can go to the default model with no look at the catalog, and no wait."""
        default = self.default
        if not default.context.models.names_default(name):
            return False
        return not (self._has_several and default.engine.unavailable_reason)

    async def run(
        self,
        open_model: Callable[[str], Awaitable[ServedModel]],
        want: Callable[[str], None],
        release: Callable[[str], None],
    ) -> None:
        """`want` asks the supervisor to load a deployment, and `release` lets it stop one."""
        self._start(self.default)
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for deployment, status in self._status.models.items():
                model = self.by_deployment.get(deployment)
                is_in_use = bool(model and model.is_in_use)
                if status.is_retiring and not is_in_use:
                    release(deployment)
                elif status.state == "unloaded" and (is_in_use or deployment in self._num_waiting):
                    want(deployment)
                if status.is_described and not (model or status.is_retiring):
                    self._open(deployment, open_model)
            for model in self.by_deployment.values():
                for task in model.tasks:
                    if task.done():  # Its error ends the frontend, which then restarts.
                        task.result()

    async def drain(self, seconds: float) -> None:
        self._is_draining = True
        services = [model.context.service for model in self.by_deployment.values()]
        await asyncio.gather(*(service.drain(seconds) for service in services))

    @property
    def _has_several(self) -> bool:
        return len(self._status.models) > 1

    async def _wait_for(self, deployment: str, name: str, deadline: float) -> None:
        """Waits a moment, or raises 503 if the model is not about to be there."""
        status = self._status.models.get(deployment)
        if self._is_draining:
            raise unavailable("the server is shutting down")
        if status and (reason := _hopeless(status)):
            raise unavailable(f"the model {name!r} {reason}")
        num_waiting = self._num_waiting.get(deployment, 0)
        if time.monotonic() > deadline or num_waiting >= _MAX_WAITING_CALLS:
            raise unavailable(f"the model {name!r} is still starting: try again")
        self._num_waiting[deployment] = num_waiting + 1
        try:
            await asyncio.sleep(_POLL_SECONDS + _TICK_SECONDS * (num_waiting > 100))
        finally:
            self._num_waiting[deployment] -= 1
            if not self._num_waiting[deployment]:
                del self._num_waiting[deployment]

    def _open(self, deployment: str, open_model: Callable[[str], Awaitable[ServedModel]]) -> None:
        """Begins to open a model, or takes in one that has been opened."""
        if deployment not in self._opening:
            self._opening[deployment] = asyncio.ensure_future(open_model(deployment))
        task = self._opening[deployment]
        if not task.done():
            return
        del self._opening[deployment]
        if error := task.exception():  # Its files have gone, most likely. The others go on.
            log.error("Cannot open %s: %s", self._status.models[deployment].name, error)
            self._opening[deployment] = asyncio.create_task(_later(open_model, deployment))
            return
        model = self.by_deployment[deployment] = task.result()
        model.engine.update_status(self._status.of(deployment))
        self._start(model)

    def _start(self, model: ServedModel) -> None:
        model.tasks = [
            asyncio.create_task(model.context.service.run()),
            asyncio.create_task(model.engine.run()),
        ]

    def _close(self, deployment: str) -> None:
        model = self.by_deployment.pop(deployment)
        for task in model.tasks:
            task.cancel()
        model.context.service.abandon("the model was deleted")
        model.context.peers.unregister()
        model.engine.close()


async def _later(
    open_model: Callable[[str], Awaitable[ServedModel]], deployment: str
) -> ServedModel:
    await asyncio.sleep(10)
    return await open_model(deployment)


def _hopeless(status: ModelStatus) -> str | None:
    """Why a call should not wait. The cause of a failure is for admins alone."""
    if status.state == "failed":
        return "has failed to start: an admin can see why"
    if status.state == "downloading":
        return f"is being downloaded ({status.progress or 0:.0%}): try again later"
    return None
