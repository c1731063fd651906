"""The engines of one appliance, as if they were one."""

import asyncio
import secrets
from collections.abc import Callable

import zmq.asyncio
from msgspec.structs import replace

from appliance.protocol.commands import Ack, Action, Command, CompileGrammar, RefusedError
from appliance.protocol.merging import whole_info, whole_load, whole_rates, whole_value
from appliance.protocol.messages import Abort, EngineInfo, Load, Rates, Report
from appliance.protocol.replica import EngineUnavailableError as EngineUnavailableError
from appliance.protocol.replica import Replica
from appliance.protocol.replica_router import ReplicaRouter, ReplicaRouting
from appliance.protocol.request import Request
from appliance.protocol.supervisor_status import SupervisorStatus
from appliance.protocol.weights import Change, JoinGroup, ListVersions, ReadWeight, State

_ROUTING = ReplicaRouting()


class EngineClient:
    """Requests go to one replica, and commands to all."""

    def __init__(self, watchdog_seconds: float, routing: ReplicaRouting = _ROUTING) -> None:
        self.frontend = secrets.randbits(22)
        self.supervisor_status = SupervisorStatus()
        self.replicas: list[Replica] = []
        self.on_report: Callable[[Replica, Report], None] = lambda replica, report: None
        self.on_loss: Callable[[Replica, str], None] = lambda replica, reason: None
        self._watchdog_seconds = watchdog_seconds
        self._router = ReplicaRouter(routing)
        self._next_id = self.frontend << 40  # Ids are unique among all of an engine's fronts.
        self._context = zmq.asyncio.Context()
        self._known = asyncio.Event()

    @property
    def info(self) -> EngineInfo | None:
        infos = [replica.info for replica in self.replicas if replica.info]
        return whole_info(infos) if infos[1:] else next(iter(infos), None)

    @property
    def load(self) -> Load:
        loads = [replica.load for replica in self.replicas] or [Load()]
        return whole_load(loads) if loads[1:] else loads[0]

    @property
    def rates(self) -> Rates:
        rates = [replica.rates for replica in self.replicas] or [Rates()]
        return whole_rates(rates) if rates[1:] else rates[0]

    @property
    def state(self) -> State:
        return self._ahead_first()[0].state if self.replicas else State()

    @property
    def is_frozen(self) -> bool:
        return any(replica.is_frozen for replica in self.replicas)

    @property
    def unavailable_reason(self) -> str | None:
        """Why no engine takes work now, if none does."""
        return (
            self._ahead_first()[0].unavailable_reason if self.replicas else "the server is starting"
        )

    @property
    def address(self) -> str:
        """It changes whenever an engine dies."""
        return " ".join(self.supervisor_status.engines)

    @property
    def available_addresses(self) -> list[str]:
        """The engines that a command reaches now."""
        return [replica.address for replica in self.replicas if not replica.unavailable_reason]

    def update_status(self, supervisor_status: SupervisorStatus) -> None:
        self.supervisor_status = supervisor_status
        self.replicas = self.replicas or [
            Replica(number, self._watchdog_seconds, self._report, self._lose)
            for number in range(len(supervisor_status.engines))
        ]
        for replica, address in zip(self.replicas, supervisor_status.engines, strict=True):
            replica.follow(address, self.frontend, self._context)
        self._known.set()

    def reserve_ids(self, count: int) -> int:
        """The first of `count` ids in a row."""
        self._next_id += count
        return self._next_id - count

    def submit(self, request: Request) -> Replica:
        """Only replicas with the newest weights serve, so that no two replies mix versions."""
        chosen = request.replica or 0
        if request.replica is None and len(self.replicas) > 1:
            ahead, *others = self._ahead_first()
            fit = [
                r for r in others if not r.unavailable_reason and _is_level(r.state, ahead.state)
            ]
            loads = {r.number: r.sequences for r in self.replicas if r is ahead or r in fit}
            chosen = self._router.choose(request, loads)
        self.replicas[chosen].send(request)
        return self.replicas[chosen]

    def abort(self, ids: list[int]) -> None:
        for replica in self.replicas:
            replica.send(Abort(ids))

    async def wait_until_available(self, seconds: float) -> None:
        """A restarted child waits a moment for the engine, so that queued calls meet no 503."""
        for _ in range(int(seconds / 0.01)):
            if not self.unavailable_reason:
                return
            await asyncio.sleep(0.01)

    def notify(self, action: Action) -> None:
        """A command whose acknowledgement nobody awaits."""
        command = Command(self.reserve_ids(1), action)
        for replica in self.replicas:
            replica.send(command)

    async def command(self, action: Action) -> Ack:
        """A change needs every replica. Anything else goes to those that are up."""
        if unavailable_reason := self.unavailable_reason:
            raise EngineUnavailableError(unavailable_reason)
        up = [replica for replica in self._ahead_first() if not replica.unavailable_reason]
        if isinstance(action, Change) and (down := [r for r in self.replicas if r not in up]):
            raise EngineUnavailableError(f"replica {down[0].number}: {down[0].unavailable_reason}")
        asked = up[:1] if isinstance(action, CompileGrammar | ListVersions | ReadWeight) else up
        command = Command(self.reserve_ids(1), action, secrets.token_hex(8))
        calls = (replica.command(_own(command, replica, up[0])) for replica in asked)
        acks = await asyncio.gather(*calls)
        if refused := [(r, ack.refusal) for r, ack in zip(asked, acks, strict=True) if ack.refusal]:
            replica, (message, kind) = refused[0]
            if len(refused) < len(asked):
                message = f"replica {replica.number} refused, and others did not: {message}"
            raise RefusedError(message, kind)
        return Ack(command.id, whole_value(action, [ack.value for ack in acks]))

    async def run(self) -> None:
        await self._known.wait()
        async with asyncio.TaskGroup() as tasks:
            for replica in self.replicas:
                tasks.create_task(replica.listen())
                tasks.create_task(replica.watch())

    def _ahead_first(self) -> list[Replica]:
        if len(self.replicas) == 1:
            return self.replicas
        return sorted(
            self.replicas, key=lambda r: (bool(r.unavailable_reason), -r.state.changed_at)
        )

    def _report(self, replica: Replica, report: Report) -> None:
        self.on_report(replica, report)

    def _lose(self, replica: Replica, reason: str) -> None:
        self.on_loss(replica, reason)


def _is_level(state: State, ahead: State) -> bool:
    return state.version_id == ahead.version_id


def _own(command: Command, replica: Replica, ahead: Replica) -> Command:
    """In a trainer's group, each rank of each replica is a member."""
    command = replace(command, has_stale_weights=not _is_level(replica.state, ahead.state))
    if not (isinstance(order := command.action, JoinGroup) and replica.info):
        return command
    offset = order.rank_offset + replica.number * replica.info.ranks
    return replace(command, action=replace(order, rank_offset=offset))
