"""Sends requests again after their engine has died, each from the last token that we have.

They go one at a time, each when the one before has given a token. So if one of them is what
kills the engine, we know which. A control command must see them all, and sends them at once.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple
from weakref import WeakSet

from msgspec.structs import replace

from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.protocol.client import EngineClient
from appliance.protocol.output import FinishReason
from appliance.protocol.replica import Replica
from appliance.protocol.request import Request

_MAX_CRASHES = 2  # A request fails once it may have caused so many.
_TRIAL_SECONDS = 2  # Then the rest go at once, and it stays the suspect until it gives a token.
_MAX_WAIT_SECONDS = 600  # For an engine to come back.


class Failure(NamedTuple):
    """A generation that cannot go on, and why."""

    generation: Generation
    reason: str


@dataclass(eq=False)
class _LostRequest:
    """One prompt's request, whose engine has died."""

    generation: Generation
    choices: list[Choice]  # The finished ones too.
    version_id: str  # Of the weights that gave its tokens.
    since: float = field(default_factory=time.monotonic)  # It was lost, or sent again.
    num_tokens_at_resend: int = 0

    @property
    def num_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def has_ended(self) -> bool:
        if self.generation.ended_at:
            return True
        return all(choice.finish_reason for choice in self.choices)

    @property
    def has_survived(self) -> bool:
        """Whether it has given a token or ended since it was sent again."""
        return self.has_ended or self.num_tokens > self.num_tokens_at_resend


class Recovery:
    """The queue of lost requests, and the one that is on trial as the cause of the crash."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._waiting: deque[_LostRequest] = deque()
        self._on_trial: _LostRequest | None = None
        self._forgiven: WeakSet[Generation] = WeakSet()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add_lost(self, lost: Iterable[Generation], replica: Replica) -> Iterator[Failure]:
        """Queues the generations of a replica that has died, and yields those that cannot go on."""
        suspect = self._end_trial(replica)
        for generation in lost:
            # A later crash does not count against a request if another one was on trial.
            is_cleared = generation.num_engine_crashes and suspect and generation is not suspect
            if not (is_cleared or self._engine.supervisor_status.is_engine_unloaded):
                generation.num_engine_crashes += 1
            if generation.num_engine_crashes >= _MAX_CRASHES:
                yield Failure(generation, "the engine died twice")
            elif any(job.is_prefill_only for job in generation.call.jobs):
                yield Failure(generation, "the engine died")  # Its decode worker has given up.
            else:
                self._enqueue(generation, replica)

    def advance(self, at_once: bool = False) -> Iterator[Failure]:
        """Sends the requests that are due, and yields those that cannot go on."""
        now = time.monotonic()
        for _ in range(len(self._waiting)):
            trial = self._on_trial
            if trial and trial.has_survived:
                trial = None
            if trial and not at_once and now < trial.since + _TRIAL_SECONDS:
                return
            lost = self._waiting.popleft()
            if lost.has_ended:
                continue
            pinned = lost.choices[0].request.replica
            target = self._engine if pinned is None else self._engine.replicas[pinned]
            if target.unavailable_reason:
                is_lost = self._engine.supervisor_status.is_engine_lost
                if is_lost or now > lost.since + _MAX_WAIT_SECONDS:
                    yield Failure(lost.generation, "the engine died for good")
                else:
                    self._waiting.append(lost)
            elif lost.num_tokens and target.state.version_id != lost.version_id:
                fate = "lost its weights" if target.state.warning else "the weights were replaced"
                yield Failure(lost.generation, f"the engine died and {fate}")
            else:
                if at_once:
                    self._forgive_one_crash(lost.generation)
                self._resend(lost)
                self._on_trial = trial or lost
        if self._on_trial and self._on_trial.has_survived:
            self._on_trial = None

    def _end_trial(self, dead_replica: Replica) -> Generation | None:
        """Ends any trial on that replica, and returns its generation if that gave no token."""
        trial = self._on_trial
        if not trial or all(choice.replica != dead_replica.number for choice in trial.choices):
            return None
        self._on_trial = None
        return None if trial.has_survived else trial.generation

    def _forgive_one_crash(self, generation: Generation) -> None:
        """Forgives a crash, once, since a request that is sent with others may die of them."""
        if generation not in self._forgiven:
            self._forgiven.add(generation)
            generation.num_engine_crashes -= 1

    def _enqueue(self, generation: Generation, replica: Replica) -> None:
        for _, group in groupby(generation.choices, key=lambda choice: choice.first_sample):
            choices = list(group)
            running = [c for c in choices if not c.finish_reason and c.replica == replica.number]
            if running:
                self._waiting.append(_LostRequest(generation, choices, replica.state.version_id))
            for choice in running:
                choice.replica = None

    def _resend(self, lost: _LostRequest) -> None:
        generation = lost.generation
        choices = lost.choices
        lost.since = time.monotonic()
        lost.num_tokens_at_resend = lost.num_tokens
        request = replace(choices[0].request, bootstrap_room=None)
        unsent = [c for c in choices if c.replica is None and not c.finish_reason]
        has_full_prefill = lost.num_tokens or any(
            choice.finish_reason is FinishReason.LENGTH for choice in choices
        )
        if has_full_prefill:
            for choice in unsent:
                continuation = _continuation(request, choice, generation.sequence_id(choice))
                choice.resume(self._engine.submit(continuation))
            return
        for choice in choices:  # The prompt's logprobs are incomplete, so it all begins again.
            choice.prompt_logprobs = []
        replica = self._engine.submit(request)
        self._engine.abort([generation.sequence_id(c) for c in choices if c.finish_reason])
        for choice in unsent:
            choice.resume(replica)


def _continuation(request: Request, choice: Choice, sequence_id: int) -> Request:
    """The request for the rest of one choice, which reports nothing of the prompt again."""
    logprob_options = request.logprob_options
    if logprob_options:
        logprob_options = replace(logprob_options, prompt_from=None)
    hidden_from = request.hidden_from
    if hidden_from is not None and choice.tokens:
        hidden_from = len(request.prompt) + len(choice.tokens) - 1
    return replace(
        request,
        id=sequence_id,
        n=1,
        sample=choice.index - choice.first_sample.index,
        resumed=choice.tokens[:],
        logprob_options=logprob_options,
        hidden_from=hidden_from,
    )
