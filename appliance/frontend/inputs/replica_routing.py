"""Where a job runs: on which replica, and which half of it on a prefill or a decode worker."""

import dataclasses
from typing import Annotated, Protocol, TypeVar

from msgspec.structs import replace
from pydantic import Field, StrictInt

from appliance.config.frontend import FrontendConfig
from appliance.frontend.inputs.fields import Label, PerPrompt
from appliance.frontend.inputs.job import Job
from appliance.protocol.client import EngineClient
from appliance.protocol.request import BootstrapRoom
from appliance.web.errors import invalid
from appliance.web.exchange import Exchange

T = TypeVar("T")
Rank = Annotated[StrictInt, Field(ge=0)] | None
Hosts = PerPrompt[Label | None]
Ports = PerPrompt[Annotated[StrictInt, Field(ge=1, le=65535)] | None]
Rooms = PerPrompt[Annotated[StrictInt, Field(ge=0, lt=2**64)] | None]

# Every gateway splits these. Other routes, and the rows of batches, may run whole.
_SPLIT_ROUTES = "/generate", "/completions", "/Generate"
_DEFAULT_PORT = 8998
# With room 0, SGLang's way to say that nothing is handed over. It is a real host: never dial it.
_MARKER = "2.2.2.2"


class RankFields(Protocol):
    data_parallel_rank: Rank
    routed_dp_rank: Rank


class BootstrapFields(RankFields, Protocol):
    bootstrap_host: Hosts
    bootstrap_port: Ports
    bootstrap_room: Rooms


class JobRouter:
    def __init__(self, config: FrontendConfig, engine: EngineClient) -> None:
        self._mode = config.disaggregation_mode
        self._peers = config.peers
        self._engine = engine

    def pin(self, jobs: list[Job], body: RankFields) -> list[Job]:
        field = "data_parallel_rank" if body.routed_dp_rank is None else "routed_dp_rank"
        if (rank := getattr(body, field)) is None:
            return jobs
        if body.data_parallel_rank not in (None, rank):
            raise invalid(field, "it differs from data_parallel_rank: give one of them")
        check_rank(field, rank, len(self._engine.replicas))
        return [dataclasses.replace(j, request=replace(j.request, replica=rank)) for j in jobs]

    def place(self, jobs: list[Job], body: BootstrapFields, exchange: Exchange) -> list[Job]:
        jobs, fields = self.pin(jobs, body), ("bootstrap_room", "bootstrap_host", "bootstrap_port")
        given = [f for f in fields if any(value not in (None, "") for value in getattr(body, f))]
        if given and self._mode == "null":
            raise invalid(given[0], "it needs --disaggregation-mode prefill or decode")
        is_split = exchange.path.endswith(_SPLIT_ROUTES) and not exchange.is_proxied
        if not given and (self._mode == "null" or not is_split):
            return jobs
        if not (found := rooms(body, len(jobs), jobs[0].request.n)):
            return jobs
        if jobs[0].turn:
            raise invalid("session_params", "two workers cannot share a session: send the history")
        half = self._prefill if self._mode == "prefill" else self._decode
        return [*map(half, jobs, found)]

    def _prefill(self, job: Job, room: BootstrapRoom) -> Job:
        request, replica = job.request, room.number % len(self._engine.replicas)
        if request.replica not in (None, replica):
            message = f"the decode worker looks for room {room.number} at replica {replica}"
            raise invalid("data_parallel_rank", f"{message}: leave it out")
        sampling = replace(
            request.sampling,
            max_tokens=min(request.sampling.max_tokens, 1),
            min_tokens=min(request.sampling.min_tokens, 1),
        )
        request = replace(
            request,
            sampling=sampling,
            n=1,
            bootstrap_room=BootstrapRoom(room.number),
            replica=replica,
        )
        return dataclasses.replace(job, request=request, has_default_length=False)

    def _decode(self, job: Job, room: BootstrapRoom) -> Job:
        if room.peer not in self._peers:
            message = f"{room.peer[:80]!r} is no --disaggregation-peer of this worker"
            raise invalid("bootstrap_host", f"{message}: spell it there as the gateway does")
        return dataclasses.replace(job, request=replace(job.request, bootstrap_room=room))


def check_rank(field: str, rank: int, replicas: int) -> None:
    if not 0 <= rank < replicas:
        raise invalid(field, f"there is no replica {rank}: the last is {replicas - 1}")


def rooms(body: BootstrapFields, prompts: int, n: int) -> list[BootstrapRoom]:
    """One for each prompt; or none, if the caller says that nothing is handed over."""
    hosts = _each("bootstrap_host", body.bootstrap_host, prompts, n)
    ports = _each("bootstrap_port", body.bootstrap_port, prompts, n)
    numbers = _each("bootstrap_room", body.bootstrap_room, prompts, n)
    if set(zip(hosts, numbers, strict=True)) == {(_MARKER, 0)}:
        return []
    found = []
    for index, (host, port, number) in enumerate(zip(hosts, ports, numbers, strict=True)):
        if number is None:
            message = "this worker does half of each request: send it through a gateway"
            raise invalid("bootstrap_room", f"{message} that has --pd-disaggregation")
        host = (host or "").lower().strip("[]")
        peer = f"{f'[{host}]' if ':' in host else host}:{port or _DEFAULT_PORT}"
        found.append(
            BootstrapRoom((number + index * (len(body.bootstrap_room) == 1)) % 2**64, peer)
        )
    if len({room.number for room in found}) < prompts:
        raise invalid("bootstrap_room", "each prompt needs a room of its own")
    return found


def _each(field: str, values: list[T], prompts: int, n: int) -> list[T]:
    """Gateways may give one for each sample, but a prompt's samples share its KV."""
    if len(values) not in (1, prompts, prompts * n):
        raise invalid(field, f"{len(values):,} values for {prompts:,} prompts")
    return values * prompts if len(values) == 1 else values[:: len(values) // prompts]
