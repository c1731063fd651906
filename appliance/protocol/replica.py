"""A client's connection to one data-parallel replica of the engine."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import msgspec
import zmq
import zmq.asyncio

from appliance.protocol.commands import Ack, Command
from appliance.protocol.messages import (
    HEARTBEAT_SECONDS,
    EngineInfo,
    Hello,
    Load,
    Rates,
    Report,
    ToEngine,
    ToFrontend,
)
from appliance.protocol.request import Request
from appliance.protocol.weights import State

_HUNG_AFTER_TIMEOUTS = 3


class EngineUnavailableError(Exception):
    """The engine is starting, has died, or makes no progress. The message says which."""


class Replica:
    """The connection to one engine across its restarts, with its last report and a watchdog."""

    def __init__(
        self,
        number: int,
        watchdog_seconds: float,
        on_report: Callable[["Replica", Report], None],
        on_loss: Callable[["Replica", str], None],
    ) -> None:
        self.number = number
        self.address = ""
        self.info: EngineInfo | None = None  # It is kept while the engine restarts.
        self.load = Load()
        self.rates = Rates()
        self.state = State()
        self._on_report = on_report
        self._on_loss = on_loss
        self._watchdog_seconds = watchdog_seconds
        self._socket: zmq.asyncio.Socket | None = None
        self._is_connected = False  # The engine at `address` has answered our `Hello`.
        self._num_missed_heartbeats = 0
        # The id and `n` of each request that was sent, and that `load` does not count yet.
        self._unreported: deque[tuple[int, int]] = deque()
        self._pending_acks: dict[int, asyncio.Future[Ack]] = {}
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToFrontend).decode

    @property
    def is_frozen(self) -> bool:
        """Whether the engine has been silent for the watchdog's timeout."""
        return self._is_silent_for(self._watchdog_seconds)

    @property
    def is_hung(self) -> bool:
        """Whether the engine has been frozen for so long that waiting costs more than a restart."""
        return self._is_silent_for(_HUNG_AFTER_TIMEOUTS * self._watchdog_seconds)

    @property
    def unavailable_reason(self) -> str | None:
        """Why the engine takes no requests now, or None if it does."""
        if not self._is_connected:
            return "the engine is restarting" if self.info else "the server is starting"
        if self.is_frozen:
            return f"the engine has made no progress for {self._watchdog_seconds:g} s"
        return None

    @property
    def num_sequences(self) -> int:
        """The sequences that run, wait, or are on their way to the engine."""
        return self.load.running + self.load.waiting + sum(n for _, n in self._unreported)

    def connect(self, address: str, frontend: int, context: zmq.asyncio.Context) -> None:
        """Connects to an address, if it is new. The engine at the old one has then died."""
        if address == self.address:
            return
        if self._socket:
            self._socket.close()
        self.address = address
        self.load = Load()
        self.rates = Rates()
        self._is_connected = False
        self._unreported.clear()
        self._socket = context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # The queue limit bounds this, so sends never wait.
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.RECONNECT_IVL, 20)
        self._socket.connect(address)
        self.send(Hello(frontend))
        self._fail_pending("the engine died")

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._is_connected = False
        self._fail_pending("the model has stopped")

    def send(self, message: ToEngine) -> None:
        if isinstance(message, Request):
            self._unreported.append((message.id, message.n))
        if self._socket and not self._socket.closed:
            self._socket.send(self._encode(message))

    async def command(self, command: Command) -> Ack:
        """Sends a command, and waits for its acknowledgement."""
        ack: asyncio.Future[Ack] = asyncio.get_running_loop().create_future()
        self._pending_acks[command.id] = ack
        try:
            self.send(command)
            return await ack
        finally:
            del self._pending_acks[command.id]

    async def listen(self) -> NoReturn:
        """Handles the engine's messages, on whichever socket is current."""
        while True:
            socket = self._socket
            assert socket
            try:
                message = self._decode(await socket.recv())
            except asyncio.CancelledError:
                if socket is self._socket:  # Otherwise `connect` closed it, which cancels `recv`.
                    raise
                continue
            if socket is self._socket:
                self._handle(message)

    async def run_watchdog(self) -> NoReturn:
        """Counts missed heartbeats, not seconds, so that our own stall is not the engine's."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._num_missed_heartbeats += 1
            if self.is_frozen:
                self._fail_pending("the engine stopped making progress")

    def _handle(self, message: ToFrontend) -> None:
        self._num_missed_heartbeats = 0
        if isinstance(message, Report):
            self.load = message.load
            self.rates = message.rates or self.rates
            self.state = message.state or self.state
            while self._unreported and self._unreported[0][0] <= message.seen:
                self._unreported.popleft()
            self._on_report(self, message)
        elif isinstance(message, EngineInfo):
            self.info = message
            self._is_connected = True
        else:
            ack = self._pending_acks.get(message.id)
            if ack and not ack.done():
                ack.set_result(message)

    def _is_silent_for(self, seconds: float) -> bool:
        return self._is_connected and self._num_missed_heartbeats * HEARTBEAT_SECONDS >= seconds

    def _fail_pending(self, reason: str) -> None:
        for ack in self._pending_acks.values():
            if not ack.done():
                ack.set_exception(EngineUnavailableError(reason))
        self._on_loss(self, reason)
