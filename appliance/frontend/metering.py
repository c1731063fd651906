"""Reserves a call's tokens at admission, and settles them once, from the engine's counts."""

import dataclasses
import time
from bisect import bisect_right
from collections import defaultdict

from msgspec.structs import replace

from appliance.access.journal import Journal, Usage
from appliance.access.keys import Key
from appliance.access.quotas import OverLimitError, QuotaTable, Reservation
from appliance.frontend.asks import Job
from appliance.frontend.generation import Choice, Generation
from appliance.protocol.output import Finish
from appliance.web.errors import ApiError


class Meter:
    def __init__(self, quotas: QuotaTable, journal: Journal) -> None:
        self._quotas = quotas
        self._journal = journal

    def reserve(
        self, key: Key, jobs: list[Job], is_offline: bool = False
    ) -> tuple[Reservation, list[Job]]:
        """Returns the jobs too, shortened to what is left if they named no length."""
        least, most = (sum(_tokens(job, cap) for job in jobs) for cap in (1, None))
        try:
            reservation = self._quotas.reserve(key, least, most, time.time(), is_offline)
        except OverLimitError as over:
            code = "insufficient_quota" if over.limit == "token_budget" else "rate_limit_exceeded"
            raise ApiError(429, str(over), over.limit, code, over.headers) from None
        if reservation.tokens == most:
            return reservation, jobs
        caps = range(1, max(job.request.sampling.max_tokens for job in jobs) + 1)
        cap = bisect_right(caps, reservation.tokens, key=lambda c: sum(_tokens(j, c) for j in jobs))
        return reservation, [_shortened(job, cap) for job in jobs]

    def settle(self, reservation: Reservation, generation: Generation) -> Usage:
        """Returns the total. A batch that names several models gets a record for each."""
        key, now = reservation.key, time.time()
        if generation.is_handed_over:
            self._quotas.settle(reservation, 0, now)
            return _usage(key, "", generation.choices, now)
        by_model: defaultdict[str, list[Choice]] = defaultdict(list)
        for choice in generation.choices:
            by_model[choice.model].append(choice)
        for model, choices in by_model.items():
            self._journal.write(total := _usage(key, model, choices, now))
        if len(by_model) > 1:
            total = _usage(key, "", generation.choices, now)
        self._quotas.settle(reservation, total.prompt_tokens + total.completion_tokens, now)
        return total


def _usage(key: Key, model: str, choices: list[Choice], now: float) -> Usage:
    leaders = [choice for choice in choices if choice.leader is choice]
    prompt_tokens = sum(leader.prompt_tokens for leader in leaders)
    return Usage(
        time=now,
        key_id=key.id,
        tenant=key.tenant,
        model=model,
        prompt_tokens=prompt_tokens,
        cached_tokens=min(sum(leader.cached_tokens for leader in leaders), prompt_tokens),
        completion_tokens=sum(len(choice.tokens) for choice in choices),
        aborted=any(choice.finish not in (Finish.STOP, Finish.LENGTH) for choice in choices),
    )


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
