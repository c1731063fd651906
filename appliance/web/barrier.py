"""The barrier that brings every accepted request to the engines before a control command.

A frontend may hold requests that no engine knows: those of an engine that died, and those still in
its socket. A command from another process would overtake them.
"""

import asyncio
from collections.abc import Callable, Sized

from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.commands import Ack, Action, FlushCache
from appliance.protocol.replica_router import ReplicaRouting
from appliance.protocol.weights import (
    Continue,
    EndUpdate,
    Hold,
    Pause,
    Ping,
    ReleaseMemory,
    UpdateWeights,
)
from appliance.web.errors import ApiError, unavailable
from appliance.web.peers import Peers

_NAME = "barrier"
_AFFECTS_REQUESTS = Pause | Continue | Hold | UpdateWeights | EndUpdate | ReleaseMemory | FlushCache
_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.005


class BarrierClient(EngineClient):
    """An engine client whose control commands first wait for the barrier in every frontend."""

    def __init__(self, watchdog_seconds: float, routing: ReplicaRouting, peers: Peers) -> None:
        super().__init__(watchdog_seconds, routing)
        self._barrier = peers.lookup(_NAME)

    async def command(self, action: Action) -> Ack:
        if isinstance(action, _AFFECTS_REQUESTS):
            await self._wait_for_barrier()
        return await super().command(action)

    async def _wait_for_barrier(self) -> None:
        engines: list[str] = []
        # An engine that dies meanwhile leaves more requests to be sent again.
        while engines != self.available_addresses:
            engines = self.available_addresses
            try:
                await self._barrier.broadcast(engines, self.frontend)
            except ApiError as error:
                raise EngineUnavailableError(error.message) from None


def serve_barrier(
    peers: Peers, engine: EngineClient, unfinished_sequences: Sized, resend_lost: Callable[[], None]
) -> None:
    """Registers a frontend's side of the barrier.

    `resend_lost` sends the requests whose engine has died.
    """

    async def barrier(engines: list[str], caller: int) -> None:
        if not unfinished_sequences:
            return
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                # The caller may have heard of an engine's restart before this frontend has.
                while not set(engines) <= set(engine.available_addresses):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
            resend_lost()
            if caller != engine.frontend:  # Its own command follows the requests in one socket.
                await engine.command(Ping())
        except TimeoutError:
            message = f"frontend {peers.number} cannot reach the engine: try again"
            raise unavailable(message) from None
        except EngineUnavailableError as error:
            raise unavailable(str(error)) from None

    peers.register(barrier, _NAME)
