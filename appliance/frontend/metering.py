"""Reserves a call's tokens at admission, and settles them once, from the engine's counts."""

import dataclasses
import time
from bisect import bisect_right

from msgspec.structs import replace

from appliance.access.journal import Journal, Usage
from appliance.access.keys import Key
from appliance.access.quotas import OverLimitError, QuotaTable, Reservation
from appliance.frontend.generation import Generation
from appliance.frontend.jobs import Job
from appliance.protocol.output import Finish
from appliance.web.errors import ApiError


class Meter:
    def __init__(self, quotas: QuotaTable, journal: Journal, model: str) -> None:
        self._quotas = quotas
        self._journal = journal
        self._model = model

    def reserve(self, key: Key, jobs: list[Job]) -> tuple[Reservation, list[Job]]:
        """Returns the jobs too, shortened to what is left if they named no length."""
        least, most = (sum(_tokens(job, cap) for job in jobs) for cap in (1, None))
        try:
            reservation = self._quotas.reserve(key, least, most, time.time())
        except OverLimitError as over:
            code = "insufficient_quota" if over.limit == "token_budget" else "rate_limit_exceeded"
            raise ApiError(429, str(over), over.limit, code, over.headers) from None
        if reservation.tokens == most:
            return reservation, jobs
        caps = range(1, max(job.request.sampling.max_tokens for job in jobs) + 1)
        cap = bisect_right(caps, reservation.tokens, key=lambda c: sum(_tokens(j, c) for j in jobs))
        return reservation, [_shortened(job, cap) for job in jobs]

    def settle(self, reservation: Reservation, generation: Generation) -> Usage:
        key = reservation.key
        usage = Usage(
            time=time.time(),
            key_id=key.id,
            tenant=key.tenant,
            model=self._model,
            prompt_tokens=generation.prompt_tokens,
            cached_tokens=min(generation.cached_tokens, generation.prompt_tokens),
            completion_tokens=generation.completion_tokens,
            aborted=any(c.finish not in (Finish.STOP, Finish.LENGTH) for c in generation.choices),
        )
        self._journal.write(usage)
        self._quotas.settle(reservation, usage.prompt_tokens + usage.completion_tokens, usage.time)
        return usage


def _length(job: Job, cap: int | None) -> int:
    sampling = job.request.sampling
    if cap is None or not job.elastic:
        return sampling.max_tokens
    return min(sampling.max_tokens, max(cap, sampling.min_tokens))


def _tokens(job: Job, cap: int | None) -> int:
    return len(job.request.prompt) + job.request.n * _length(job, cap)


def _shortened(job: Job, cap: int) -> Job:
    sampling = replace(job.request.sampling, max_tokens=_length(job, cap))
    return dataclasses.replace(job, request=replace(job.request, sampling=sampling))
