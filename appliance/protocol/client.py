"""A front's, or admin's, end of the socket to the engine."""

import asyncio
import secrets
from collections.abc import Callable
from typing import NoReturn

import msgspec
import zmq
import zmq.asyncio

from appliance.protocol.commands import Ack, Action, Command, RefusedError
from appliance.protocol.messages import (
    HEARTBEAT_SECONDS,
    EngineInfo,
    Hello,
    Load,
    Rates,
    Report,
    ToEngine,
    ToFront,
)
from appliance.protocol.roster import Roster
from appliance.protocol.weights import State


class EngineUnavailableError(Exception):
    pass


class EngineClient:
    """Follows the engine through its restarts, and knows whether it makes progress."""

    def __init__(self, watchdog_seconds: float) -> None:
        self.front = secrets.randbits(22)
        self.info: EngineInfo | None = None  # The last engine's.
        self.load = Load()
        self.rates = Rates()
        self.state = State()
        self.roster = Roster()
        self.on_report: Callable[[Report], None] = lambda report: None
        self.on_loss: Callable[[str], None] = lambda reason: None
        self._watchdog_seconds = watchdog_seconds
        self._next_id = self.front << 40  # Ids are unique among all of an engine's fronts.
        self._context = zmq.asyncio.Context()
        self._socket: zmq.asyncio.Socket | None = None
        self._connected = asyncio.Event()
        self._greeted = False
        self._silent_beats = 0
        self._acks: dict[int, asyncio.Future[Ack]] = {}
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToFront).decode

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
    def obstacle(self) -> str | None:
        """Why the engine takes no work now, if it takes none."""
        if not self._greeted:
            return "the engine is restarting" if self.info else "the server is starting"
        if self.is_frozen:
            return f"the engine has made no progress for {self._watchdog_seconds:g} s"
        return None

    @property
    def address(self) -> str:
        return self.roster.engine_address

    def follow(self, roster: Roster) -> None:
        """A new address means that the engine at the old one has died."""
        earlier, self.roster = self.address, roster
        if earlier == self.address:
            return
        if self._socket:
            self._socket.close()
        self._greeted, self.load, self.rates = False, Load(), Rates()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # The queue limit bounds this, so sends never wait.
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.RECONNECT_IVL, 20)
        self._socket.connect(self.address)
        self._connected.set()
        self.send(Hello(self.front))
        self._lose("the engine died")

    def reserve_ids(self, count: int) -> int:
        """The first of `count` ids in a row."""
        self._next_id += count
        return self._next_id - count

    def send(self, message: ToEngine) -> None:
        if self._socket:
            self._socket.send(self._encode(message))

    async def greeting(self, seconds: float) -> None:
        """A restarted child waits a moment for the engine, so that queued calls meet no 503."""
        for _ in range(int(seconds / 0.01)):
            if self._greeted:
                return
            await asyncio.sleep(0.01)

    def notify(self, action: Action) -> None:
        """A command whose acknowledgement nobody awaits."""
        self.send(Command(self.reserve_ids(1), action))

    async def command(self, action: Action) -> Ack:
        if obstacle := self.obstacle:
            raise EngineUnavailableError(obstacle)
        command = Command(self.reserve_ids(1), action)
        self._acks[command.id] = asyncio.get_running_loop().create_future()
        try:
            self.send(command)
            ack = await self._acks[command.id]
        finally:
            del self._acks[command.id]
        if ack.refusal:
            raise RefusedError(*ack.refusal)
        return ack

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            tasks.create_task(self._watch())

    async def _listen(self) -> NoReturn:
        await self._connected.wait()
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
                self.on_report(message)
            elif isinstance(message, EngineInfo):
                self.info, self._greeted = message, True
            elif (waiter := self._acks.get(message.id)) and not waiter.done():
                waiter.set_result(message)

    async def _watch(self) -> NoReturn:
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
        self.on_loss(reason)
