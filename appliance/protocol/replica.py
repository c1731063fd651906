"""A front's, or admin's, end of the socket to one engine."""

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


class EngineUnavailableError(Exception):
    pass


class Replica:
    """Follows an engine through its restarts, and knows whether it makes progress."""

    def __init__(
        self,
        number: int,
        watchdog_seconds: float,
        on_report: Callable[["Replica", Report], None],
        on_loss: Callable[["Replica", str], None],
    ) -> None:
        self.number = number
        self.address = ""
        self.info: EngineInfo | None = None  # The last engine's.
        self.load = Load()
        self.rates = Rates()
        self.state = State()
        self._on_report = on_report
        self._on_loss = on_loss
        self._watchdog_seconds = watchdog_seconds
        self._socket: zmq.asyncio.Socket | None = None
        self._greeted = False
        self._silent_beats = 0
        self._unseen: deque[tuple[int, int]] = deque()  # The id and `n` of requests on their way.
        self._acks: dict[int, asyncio.Future[Ack]] = {}
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToFrontend).decode

    @property
    def is_frozen(self) -> bool:
        return self._greeted and self._silent_beats * HEARTBEAT_SECONDS >= self._watchdog_seconds

    @property
    def is_hung(self) -> bool:
        """Frozen for so long that waiting costs more than a restart."""
        return (
            self._greeted and self._silent_beats * HEARTBEAT_SECONDS >= 3 * self._watchdog_seconds
        )

    @property
    def unavailable_reason(self) -> str | None:
        """Why it takes no work now, if it takes none."""
        if not self._greeted:
            return "the engine is restarting" if self.info else "the server is starting"
        if self.is_frozen:
            return f"the engine has made no progress for {self._watchdog_seconds:g} s"
        return None

    @property
    def sequences(self) -> int:
        return self.load.running + self.load.waiting + sum(n for _, n in self._unseen)

    def follow(self, address: str, frontend: int, context: zmq.asyncio.Context) -> None:
        """A new address means that the engine at the old one has died."""
        if address == self.address:
            return
        if self._socket:
            self._socket.close()
        self.address, self._greeted, self.load, self.rates = address, False, Load(), Rates()
        self._unseen.clear()
        self._socket = context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # The queue limit bounds this, so sends never wait.
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.RECONNECT_IVL, 20)
        self._socket.connect(address)
        self.send(Hello(frontend))
        self._lose("the engine died")

    def send(self, message: ToEngine) -> None:
        if isinstance(message, Request):
            self._unseen.append((message.id, message.n))
        if self._socket:
            self._socket.send(self._encode(message))

    async def command(self, command: Command) -> Ack:
        self._acks[command.id] = asyncio.get_running_loop().create_future()
        try:
            self.send(command)
            return await self._acks[command.id]
        finally:
            del self._acks[command.id]

    async def listen(self) -> NoReturn:
        while True:
            socket = self._socket
            assert socket
            try:
                message = self._decode(await socket.recv())
            except asyncio.CancelledError:
                if socket is self._socket:  # Otherwise `follow` closed it under us.
                    raise
                continue
            if socket is not self._socket:
                continue
            self._silent_beats = 0
            if isinstance(message, Report):
                self.load, self.rates = message.load, message.rates or self.rates
                self.state = message.state or self.state
                while self._unseen and self._unseen[0][0] <= message.seen:
                    self._unseen.popleft()
                self._on_report(self, message)
            elif isinstance(message, EngineInfo):
                self.info, self._greeted = message, True
            elif (waiter := self._acks.get(message.id)) and not waiter.done():
                waiter.set_result(message)

    async def watch(self) -> NoReturn:
        """Counts beats, not seconds, so that a stall of our own does not blame the engine."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._silent_beats += 1
            if self.is_frozen:
                self._lose("the engine stopped making progress")

    def _lose(self, reason: str) -> None:
        for waiter in self._acks.values():
            if not waiter.done():
                waiter.set_exception(EngineUnavailableError(reason))
        self._on_loss(self, reason)
