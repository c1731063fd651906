"""Where a job runs: on which replica, and which part of it on a prefill or a decode worker."""

import dataclasses
from typing import Annotated, Protocol

from msgspec.structs import replace
from pydantic import Field, StrictInt

from appliance.config.frontend import FrontendConfig
from appliance.frontend.inputs.bootstrap_rooms import (
    BootstrapFields,
    bootstrap_rooms,
    first_given_field,
)
from appliance.frontend.inputs.job import Job
from appliance.protocol.client import EngineClient
from appliance.protocol.request import BootstrapRoom
from appliance.web.errors import invalid
from appliance.web.exchange import Exchange

Rank = Annotated[StrictInt, Field(ge=0)] | None

# Every gateway disaggregates these. Other routes, and the rows of batches, may run on one worker.
_DISAGGREGATED_ROUTES = "/generate", "/completions", "/Generate"


class RankFields(Protocol):
    """A body that can pin its request to a replica."""

    data_parallel_rank: Rank
    routed_dp_rank: Rank


class RoutingFields(RankFields, BootstrapFields, Protocol):
    """A body that can also be disaggregated."""


class JobRouter:
    """Applies a request's routing fields to its jobs."""

    def __init__(self, config: FrontendConfig, engine: EngineClient) -> None:
        self._mode = config.disaggregation_mode
        self._peers = config.peers
        self._engine = engine

    def pin_replica(self, jobs: list[Job], body: RankFields) -> list[Job]:
        """The jobs, bound to the replica that the body names, if it names one."""
        field = "data_parallel_rank" if body.routed_dp_rank is None else "routed_dp_rank"
        rank = getattr(body, field)
        if rank is None:
            return jobs
        if body.data_parallel_rank not in (None, rank):
            raise invalid(field, "it differs from data_parallel_rank: give one of them")
        check_rank(field, rank, len(self._engine.replicas))
        return [job.with_request(replica=rank) for job in jobs]

    def route(self, jobs: list[Job], body: RoutingFields, exchange: Exchange) -> list[Job]:
        """The jobs, pinned, and reduced to this worker's part if they are disaggregated."""
        jobs = self.pin_replica(jobs, body)
        given_field = first_given_field(body)
        if self._mode == "null":
            if given_field:
                raise invalid(given_field, "it needs --disaggregation-mode prefill or decode")
            return jobs
        needs_rooms = exchange.path.endswith(_DISAGGREGATED_ROUTES) and not exchange.is_proxied
        if not (given_field or needs_rooms):
            return jobs
        rooms = bootstrap_rooms(body, len(jobs), jobs[0].request.n)
        if not rooms:
            return jobs
        if jobs[0].session_turn:
            raise invalid("session_params", "two workers cannot share a session: send the history")
        own_part = self._prefill_part if self._mode == "prefill" else self._decode_part
        return [*map(own_part, jobs, rooms)]

    def _prefill_part(self, job: Job, room: BootstrapRoom) -> Job:
        request = job.request
        replica = room.number % len(self._engine.replicas)
        if request.replica not in (None, replica):
            message = f"the decode worker looks for room {room.number} at replica {replica}"
            raise invalid("data_parallel_rank", f"{message}: leave it out")
        sampling = replace(
            request.sampling,
            max_tokens=min(request.sampling.max_tokens, 1),
            min_tokens=min(request.sampling.min_tokens, 1),
        )
        job = job.with_request(
            sampling=sampling, n=1, bootstrap_room=BootstrapRoom(room.number), replica=replica
        )
        return dataclasses.replace(job, has_default_length=False)

    def _decode_part(self, job: Job, room: BootstrapRoom) -> Job:
        if room.peer not in self._peers:
            message = f"{room.peer[:80]!r} is no --disaggregation-peer of this worker"
            raise invalid("bootstrap_host", f"{message}: spell it there as the gateway does")
        return job.with_request(bootstrap_room=room)


def check_rank(field: str, rank: int, num_replicas: int) -> None:
    if not 0 <= rank < num_replicas:
        raise invalid(field, f"there is no replica {rank}: the last is {num_replicas - 1}")
