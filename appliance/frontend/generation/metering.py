"""Reserves a call's tokens at admission, and settles them once, from the engine's counts."""

import asyncio
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from msgspec.structs import replace

from appliance.access.amounts import NOTHING, Amount
from appliance.access.counters import CACHED, COMPLETION, COUNTS_PER_CHOICE, PROMPT
from appliance.access.journal import Journal, RunningRequest, Started, Usage
from appliance.access.keys import Key, KeyRing
from appliance.access.quotas import QuotaTable, Reservation
from appliance.access.rate_limits import OverLimitError
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.job import Job
from appliance.protocol.output import FinishReason, Output
from appliance.web.errors import ApiError
from appliance.web.exchange import Exchange

_EXTENSION_TOKENS = 256


class _CountedChoice(NamedTuple):
    """A choice with its counters in shared memory, which outlast this process."""

    choice: Choice
    counter: memoryview
    prompt_counter: memoryview  # That of its first sample, which counts the prompt.


class _FinishedRow(NamedTuple):
    """A batch's row that has ended, and that admin has yet to charge for."""

    reservation: Reservation
    usages: list[Usage]


class Meter:
    """Takes each call through the quotas and the journal: `reserve`, `start`, `count`, `settle`.

    A job that names no length reserves only its first token, and `extend` reserves the others.
    """

    def __init__(self, quotas: QuotaTable, journal: Journal, keys: KeyRing) -> None:
        self._keys = keys
        self._quotas = quotas
        self._journal = journal
        self._running: dict[tuple[Generation, str], RunningRequest] = {}  # With the model.
        self._counted: dict[int, _CountedChoice] = {}  # By sequence id, like the next.
        self._decoding: dict[int, tuple[memoryview, list[int]]] = {}  # Its counter and tokens.
        self._rows: dict[Exchange, asyncio.Future[_FinishedRow]] = {}

    def reserve(
        self, key: Key, jobs: list[Job], is_offline: bool = False
    ) -> tuple[Reservation, list[Job]]:
        """Reserves what the jobs need to start, or raises 429.

        Returns the jobs too. Those that named no length are shortened to what the quota has left.
        """
        wanted = _upper_bound(jobs, cap=None)
        has_default_length = any(job.has_default_length for job in jobs)
        needed = _upper_bound(jobs, cap=1) if has_default_length else wanted
        try:
            reservation = self._quotas.reserve(key, needed, wanted, time.time(), is_offline)
        except OverLimitError as over:
            raise ApiError(429, str(over), over.limit, over.code, over.headers) from None
        if wanted.fits(reservation.ceiling):
            return reservation, jobs

        def is_too_large(cap: int) -> bool:
            return not _upper_bound(jobs, cap).fits(reservation.ceiling)

        caps = range(1, max(job.request.sampling.max_tokens for job in jobs) + 1)
        largest_cap = bisect_right(caps, 0, key=is_too_large)
        return reservation, [_shortened(job, largest_cap) for job in jobs]

    def start(self, generation: Generation, reservation: Reservation) -> None:
        """Journals a call's start, so that it is charged even if this process dies."""
        call = generation.call
        if reservation.is_growing:
            for choice in generation.choices:
                if choice.job.has_default_length:
                    choice.reserved_tokens = _capped_max_tokens(choice.job, cap=1)
        if call.is_offline:  # Admin would send the row again.
            self._rows[call.exchange] = asyncio.get_running_loop().create_future()
            return
        if call.jobs[0].is_prefill_only:  # Its decode worker may be charging for the prompt.
            return
        key = call.caller
        now = time.time()
        for model, choices in _by_model(generation).items():
            started = Started(
                time=now,
                key_id=key.id,
                tenant=key.tenant,
                model=model,
                choices=len(choices),
                prices=choices[0].job.prices,
                user=call.exchange.user,
            )
            if running := self._journal.start(started):
                self._running[generation, model] = running
                self._assign_counters(generation, choices, running.counters)

    def extend(self, reservation: Reservation, choice: Choice, output: Output) -> Output:
        """Reserves more for a choice that an output brings to the end of what it has.

        Returns the output, which is cut there if a budget has run out.
        """
        num_tokens = len(choice.tokens) + len(output.tokens)
        max_tokens = num_tokens if output.finish else choice.request.sampling.max_tokens
        needed = min(num_tokens + 1, max_tokens) - choice.reserved_tokens
        if needed <= 0:
            return output
        wanted = min(needed + _EXTENSION_TOKENS, max_tokens - choice.reserved_tokens)
        unit = choice.job.prices.upper_bound(0, 1)
        self._refresh_limits(reservation)
        count = self._quotas.extend(reservation, unit, needed, wanted, time.time())
        choice.reserved_tokens += count
        if count >= needed:
            return output
        tokens = output.tokens[: choice.reserved_tokens - len(choice.tokens)]
        return replace(output, tokens=tokens, finish=FinishReason.LENGTH)

    def count(self, outputs: list[Output]) -> None:
        """Updates the counters, once the choices have the outputs and before any is sent on."""
        decoding = self._decoding
        for output in outputs:
            if entry := decoding.get(output.id):
                counter, tokens = entry
                counter[COMPLETION] = len(tokens)
            elif output.id in self._counted:
                self._count_prompt(output.id)

    def settle(self, reservation: Reservation, generation: Generation) -> Usage:
        """Charges a call for what it used, and returns the total.

        A call that names several models gets a record for each.
        """
        self._refresh_limits(reservation)
        key = reservation.key
        now = time.time()
        user = generation.call.exchange.user
        by_model = _by_model(generation)
        usages = [_usage(key, choices, user, now) for choices in by_model.values()]
        total = usages[0] if len(usages) == 1 else _usage(key, generation.choices, user, now)
        if generation.is_charged_by_decode_worker:
            usages = []
        used = sum((usage.amount for usage in usages), NOTHING)
        if reservation.is_offline:
            self._quotas.shrink(reservation, used)
            self._rows[generation.call.exchange].set_result(_FinishedRow(reservation, usages))
            return total
        # The quota table comes first, since admin raises it to the usage in the journal.
        self._quotas.settle(reservation, used, now)
        for usage in usages:
            if running := self._running.pop((generation, usage.model), None):
                self._journal.end(running, usage)
            else:
                self._journal.write(usage)
        for choice in generation.choices:
            self._counted.pop(generation.sequence_id(choice), None)
            self._decoding.pop(generation.sequence_id(choice), None)
        return total

    @asynccontextmanager
    async def row_usage(self, exchange: Exchange) -> AsyncIterator[list[Usage]]:
        """The usage of a batch's row, for admin to charge. It stays reserved within the block."""
        if exchange not in self._rows:
            yield []
            return
        row = await asyncio.shield(self._rows[exchange])
        del self._rows[exchange]
        try:
            yield row.usages
        finally:
            self._quotas.settle(row.reservation, NOTHING, time.time())

    def _refresh_limits(self, reservation: Reservation) -> None:
        """Follows a change of the limits, unless the key has moved to other rows."""
        old = reservation.key
        new = self._keys.current(old.id)
        if new is None or new is old or new.tenant != old.tenant:
            return
        if [each.number for each in new.accounts] == [each.number for each in old.accounts]:
            reservation.key = new

    def _assign_counters(
        self, generation: Generation, choices: list[Choice], counters: memoryview
    ) -> None:
        by_choice = {
            choice: counters[index * COUNTS_PER_CHOICE : (index + 1) * COUNTS_PER_CHOICE]
            for index, choice in enumerate(choices)
        }
        for choice in choices:
            counted = _CountedChoice(choice, by_choice[choice], by_choice[choice.first_sample])
            self._counted[generation.sequence_id(choice)] = counted

    def _count_prompt(self, sequence_id: int) -> None:
        """Counts a choice up to its first tokens. After those, only its completion grows."""
        choice, counter, prompt_counter = self._counted[sequence_id]
        prompt_counter[PROMPT] = choice.first_sample.prompt_tokens
        prompt_counter[CACHED] = choice.first_sample.cached_tokens
        counter[COMPLETION] = len(choice.tokens)
        if choice.tokens:
            self._decoding[sequence_id] = counter, choice.tokens


def _by_model(generation: Generation) -> dict[str, list[Choice]]:
    by_model: defaultdict[str, list[Choice]] = defaultdict(list)
    for choice in generation.choices:
        by_model[choice.model].append(choice)
    return by_model


def _usage(key: Key, choices: list[Choice], user: str, now: float) -> Usage:
    """The choices' usage. Those of one call have one base model, and so the same prices."""
    first_samples = [choice for choice in choices if choice.first_sample is choice]
    prompt_tokens = sum(choice.prompt_tokens for choice in first_samples)
    cached_tokens = min(sum(choice.cached_tokens for choice in first_samples), prompt_tokens)
    completion_tokens = sum(len(choice.tokens) for choice in choices)
    return Usage(
        time=now,
        key_id=key.id,
        tenant=key.tenant,
        model=choices[0].model,
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens,
        completion_tokens=completion_tokens,
        cost=choices[0].job.prices.cost(prompt_tokens, cached_tokens, completion_tokens),
        user=user,
        aborted=not all(choice.is_completed for choice in choices),
    )


def _capped_max_tokens(job: Job, cap: int | None) -> int:
    """A job's `max_tokens` under a cap, which binds only a job that named no length."""
    sampling = job.request.sampling
    if cap is None or not job.has_default_length:
        return sampling.max_tokens
    return min(sampling.max_tokens, max(cap, sampling.min_tokens))


def _upper_bound(jobs: list[Job], cap: int | None) -> Amount:
    total = NOTHING
    for job in jobs:
        completion_tokens = job.request.n * _capped_max_tokens(job, cap)
        total += job.prices.upper_bound(len(job.request.prompt), completion_tokens)
    return total


def _shortened(job: Job, cap: int) -> Job:
    sampling = replace(job.request.sampling, max_tokens=_capped_max_tokens(job, cap))
    return job.with_request(sampling=sampling)
