"""Admin's side of the supervisor's deployments: tells it which to run, and talks to each."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from appliance.config.deployments import Deployment
from appliance.launch.channel import Deploy, Sleep, ToSupervisor, Wanted
from appliance.protocol.supervisor_status import DEFAULT_MODEL, ModelStatus, SupervisorStatus

_POLL_SECONDS = 0.02


class _Stored(NamedTuple):
    """What the database wants of this appliance."""

    by_name: dict[str, Deployment]
    is_default_pinned: bool


class Deployments:
    """The stored models of this appliance, and those on trial, which no request can name yet."""

    def __init__(self, send: Callable[[ToSupervisor], None]) -> None:
        self.supervisor_status = SupervisorStatus()
        self._send = send
        self._lock = threading.Lock()
        self._stored: _Stored | None = None  # Until it is read, the supervisor keeps what it has.
        self._on_trial: dict[str, Deployment] = {}
        self._sent: Deploy | None = None

    @property
    def stored(self) -> dict[str, Deployment]:
        """By name."""
        return self._stored.by_name if self._stored else {}

    def id_of(self, name: str) -> str | None:
        """The deployment that serves a model, which is named as it is stored."""
        if name == DEFAULT_MODEL:
            return DEFAULT_MODEL
        deployment = self.stored.get(name)
        return deployment.id if deployment else None

    def status_of(self, deployment: str | None) -> ModelStatus | None:
        return self.supervisor_status.models.get(deployment or "")

    def set_stored(self, by_name: dict[str, Deployment], is_default_pinned: bool) -> None:
        self._stored = _Stored(by_name, is_default_pinned)
        self._deploy()

    @contextmanager
    def trying(self, deployment: Deployment) -> Iterator[None]:
        """Runs a deployment for as long as the block lasts, and then on if it has been stored."""
        self._on_trial[deployment.id] = deployment
        try:
            self._deploy()
            yield
        finally:
            del self._on_trial[deployment.id]
            self._deploy()

    def wake(self, deployment: str) -> None:
        self._send(Wanted(deployment, retries=True))

    def sleep(self, deployment: str) -> None:
        self._send(Sleep(deployment))

    async def until(
        self, deployment: str, is_reached: Callable[[ModelStatus], bool]
    ) -> ModelStatus:
        while not ((status := self.status_of(deployment)) and is_reached(status)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return status

    async def until_gone(self, deployment: str) -> None:
        while self.status_of(deployment):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    def _deploy(self) -> None:
        with self._lock:
            if self._stored is None:
                return
            by_id = self._on_trial | {each.id: each for each in self._stored.by_name.values()}
            message = Deploy([*by_id.values()], self._stored.is_default_pinned)
            if message != self._sent:
                self._send(message)
                self._sent = message
