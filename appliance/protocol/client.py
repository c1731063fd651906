"""The client through which a frontend, or admin, talks to all of a server's engines."""

import asyncio
import secrets
from collections.abc import Callable

import zmq.asyncio
from msgspec.structs import replace

from appliance.protocol.commands import Ack, Action, Command, CompileGrammar, RefusedError
from appliance.protocol.merging import merge_infos, merge_loads, merge_rates, merge_results
from appliance.protocol.messages import Abort, EngineInfo, Load, Rates, Report
from appliance.protocol.replica import EngineUnavailableError as EngineUnavailableError
from appliance.protocol.replica import Replica
from appliance.protocol.replica_router import ReplicaRouter, ReplicaRouting
from appliance.protocol.request import Request
from appliance.protocol.supervisor_status import SupervisorStatus
from appliance.protocol.weights import AllReplicasAction, JoinGroup, ListVersions, ReadWeight, State

_DEFAULT_ROUTING = ReplicaRouting()
_POLL_SECONDS = 0.01
# A request's id begins with its client's, and so is unique among all of an engine's clients.
_CLIENT_ID_BITS = 22
_COUNTER_BITS = 40
_NEEDS_ONE_REPLICA = CompileGrammar | ListVersions | ReadWeight


class EngineClient:
    """The data-parallel replicas of the engine, presented as one.

    A request goes to one replica, and a command to all.
    """

    def __init__(self, watchdog_seconds: float, routing: ReplicaRouting = _DEFAULT_ROUTING) -> None:
        self.frontend = secrets.randbits(_CLIENT_ID_BITS)  # The engines know this client by it.
        self.supervisor_status = SupervisorStatus()
        self.replicas: list[Replica] = []  # Empty until the first `update_status`.
        self.on_report: Callable[[Replica, Report], None] = lambda replica, report: None
        # Called with the reason when a replica's engine has died, and repeatedly while it hangs.
        self.on_loss: Callable[[Replica, str], None] = lambda replica, reason: None
        self._watchdog_seconds = watchdog_seconds
        self._router = ReplicaRouter(routing)
        self._next_id = self.frontend << _COUNTER_BITS
        self._context = zmq.asyncio.Context()
        self._has_replicas = asyncio.Event()

    @property
    def info(self) -> EngineInfo | None:
        """The limits of all replicas together, or None if none has answered yet."""
        infos = [replica.info for replica in self.replicas if replica.info]
        return merge_infos(infos) if infos else None

    @property
    def load(self) -> Load:
        return merge_loads([replica.load for replica in self.replicas] or [Load()])

    @property
    def rates(self) -> Rates:
        return merge_rates([replica.rates for replica in self.replicas] or [Rates()])

    @property
    def state(self) -> State:
        """The state of the replica that has the newest weights."""
        return self._newest_first()[0].state if self.replicas else State()

    @property
    def is_frozen(self) -> bool:
        return any(replica.is_frozen for replica in self.replicas)

    @property
    def unavailable_reason(self) -> str | None:
        """Why no replica takes requests now, or None if one does."""
        if not self.replicas:
            return "the server is starting"
        return self._newest_first()[0].unavailable_reason

    @property
    def address(self) -> str:
        """The addresses of all engines as one string, which changes whenever an engine dies."""
        return " ".join(self.supervisor_status.engines)

    @property
    def available_addresses(self) -> list[str]:
        """The addresses of the engines that a command reaches now."""
        return [replica.address for replica in self.replicas if not replica.unavailable_reason]

    def update_status(self, status: SupervisorStatus) -> None:
        """Takes the supervisor's status, and connects to any engine that has a new address."""
        self.supervisor_status = status
        if not self.replicas:
            self.replicas = [
                Replica(number, self._watchdog_seconds, self._forward_report, self._forward_loss)
                for number in range(len(status.engines))
            ]
        for replica, address in zip(self.replicas, status.engines, strict=True):
            replica.connect(address, self.frontend, self._context)
        self._has_replicas.set()

    def close(self) -> None:
        """Follows the end of `run`, for a model that has gone. Commands that wait fail."""
        for replica in self.replicas:
            replica.close()
        self._context.term()

    def reserve_ids(self, count: int) -> int:
        """Reserves `count` consecutive ids, and returns the first."""
        first_id = self._next_id
        self._next_id += count
        return first_id

    def submit(self, request: Request) -> Replica:
        """Sends a request to a replica, and returns that."""
        replica = self._choose_replica(request)
        replica.send(request)
        return replica

    def abort(self, ids: list[int]) -> None:
        for replica in self.replicas:
            replica.send(Abort(ids))

    async def wait_until_available(self, seconds: float) -> None:
        """Waits up to `seconds` for an engine.

        A restarted process calls this first, so that the requests queued for it get no 503.
        """
        for _ in range(int(seconds / _POLL_SECONDS)):
            if not self.unavailable_reason:
                return
            await asyncio.sleep(_POLL_SECONDS)

    def notify(self, action: Action) -> None:
        """Sends a command to every replica, without waiting for an acknowledgement."""
        command = Command(self.reserve_ids(1), action)
        for replica in self.replicas:
            replica.send(command)

    async def command(self, action: Action) -> Ack:
        """Runs a command on the replicas, and merges their results.

        Raises `EngineUnavailableError` or `RefusedError`.
        """
        targets = self._targets(action)
        command = Command(self.reserve_ids(1), action, nonce=secrets.token_hex(8))
        calls = [replica.command(_for_replica(command, replica, targets[0])) for replica in targets]
        acks = await asyncio.gather(*calls)
        for replica, ack in zip(targets, acks, strict=True):
            if ack.refusal:
                message, kind = ack.refusal
                if not all(other.refusal for other in acks):
                    message = f"replica {replica.number} refused, and others did not: {message}"
                raise RefusedError(message, kind)
        return Ack(command.id, merge_results(action, [ack.value for ack in acks]))

    async def run(self) -> None:
        """Receives from every replica, and watches its heartbeat, until cancelled."""
        await self._has_replicas.wait()
        async with asyncio.TaskGroup() as tasks:
            for replica in self.replicas:
                tasks.create_task(replica.listen())
                tasks.create_task(replica.run_watchdog())

    def _choose_replica(self, request: Request) -> Replica:
        """Picks a replica among those with the newest weights, so that replies mix no versions."""
        if request.replica is not None:
            return self.replicas[request.replica]
        if len(self.replicas) == 1:
            return self.replicas[0]
        newest = self._newest_first()[0]
        loads = {
            replica.number: replica.num_sequences
            for replica in self.replicas
            if replica is newest
            or (not replica.unavailable_reason and _have_same_weights(replica, newest))
        }
        return self.replicas[self._router.choose(request, loads)]

    def _targets(self, action: Action) -> list[Replica]:
        """The replicas to send a command to, the one with the newest weights first.

        An `AllReplicasAction` needs every replica. Any other goes to those that are available.
        """
        if reason := self.unavailable_reason:
            raise EngineUnavailableError(reason)
        if isinstance(action, AllReplicasAction):
            for replica in self.replicas:
                if reason := replica.unavailable_reason:
                    raise EngineUnavailableError(f"replica {replica.number}: {reason}")
        available = [replica for replica in self._newest_first() if not replica.unavailable_reason]
        return available[:1] if isinstance(action, _NEEDS_ONE_REPLICA) else available

    def _newest_first(self) -> list[Replica]:
        """The replicas: the available ones first, and among those the last to change weights."""
        if len(self.replicas) == 1:
            return self.replicas
        return sorted(
            self.replicas,
            key=lambda replica: (bool(replica.unavailable_reason), -replica.state.changed_at),
        )

    # The two callbacks may be replaced after the replicas were made.
    def _forward_report(self, replica: Replica, report: Report) -> None:
        self.on_report(replica, report)

    def _forward_loss(self, replica: Replica, reason: str) -> None:
        self.on_loss(replica, reason)


def _have_same_weights(first: Replica, second: Replica) -> bool:
    return first.state.version_id == second.state.version_id


def _for_replica(command: Command, replica: Replica, newest: Replica) -> Command:
    """The command with the fields that differ between replicas."""
    action = command.action
    if isinstance(action, JoinGroup) and replica.info:
        # Each rank of each replica is a member of the trainer's process group.
        rank_offset = action.rank_offset + replica.number * replica.info.ranks
        action = replace(action, rank_offset=rank_offset)
    is_stale = not _have_same_weights(replica, newest)
    return replace(command, action=action, has_stale_weights=is_stale)
