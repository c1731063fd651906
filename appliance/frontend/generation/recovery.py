"""Sends requests again after their engine has died, each from the last token that we have.

They go one at a time, each when the one before has given a token. So if one of them is what
kills the engine, we know which. A control command must see them all, and sends them at once.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from weakref import WeakSet

from msgspec.structs import replace

from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.protocol.client import EngineClient
from appliance.protocol.output import FinishReason
from appliance.protocol.replica import Replica
from appliance.protocol.request import Request

_CRASHES = 2
_TRIAL_SECONDS = 2  # Then the rest go at once, and it stays the suspect until it gives a token.
_WAIT_SECONDS = 600
Failure = tuple[Generation, str]


@dataclass(eq=False)
class _Orphan:
    generation: Generation
    choices: list[Choice]  # Of one prompt, the finished ones too.
    version_id: str
    since: float = field(default_factory=time.monotonic)
    tokens: int = 0  # When it was sent again.

    @property
    def is_over(self) -> bool:
        return bool(self.generation.ended_at) or all(
            choice.finish_reason for choice in self.choices
        )

    @property
    def has_passed(self) -> bool:
        return self.is_over or sum(len(choice.tokens) for choice in self.choices) > self.tokens


class Recovery:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._waiting: deque[_Orphan] = deque()
        self._on_trial: _Orphan | None = None
        self._spared: WeakSet[Generation] = WeakSet()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def adopt(self, lost: Iterable[Generation], replica: Replica) -> Iterator[Failure]:
        """Yields those that cannot go on."""
        trial, suspect = self._on_trial, None
        if trial and any(choice.replica == replica.number for choice in trial.choices):
            self._on_trial, suspect = None, None if trial.has_passed else trial.generation
        for generation in lost:
            is_cleared = generation.num_engine_crashes and suspect and generation is not suspect
            generation.num_engine_crashes += not is_cleared
            if generation.num_engine_crashes >= _CRASHES:
                yield generation, "the engine died twice"
            elif any(
                job.request.bootstrap_room and not job.request.bootstrap_room.peer
                for job in generation.call.jobs
            ):
                yield generation, "the engine died"  # Its decode worker has given up by now.
            else:
                self._keep(generation, replica)

    def advance(self, at_once: bool = False) -> Iterator[Failure]:
        """Sends what is due, and yields those that cannot go on."""
        engine, now = self._engine, time.monotonic()
        for _ in range(len(self._waiting)):
            trial = self._on_trial
            is_open = bool(trial and not trial.has_passed)
            if not at_once and trial and is_open and now < trial.since + _TRIAL_SECONDS:
                return
            if (orphan := self._waiting.popleft()).is_over:
                continue
            pinned = orphan.choices[0].request.replica
            target = engine if pinned is None else engine.replicas[pinned]
            has_tokens = any(choice.tokens for choice in orphan.choices)
            if (
                not target.unavailable_reason
                and has_tokens
                and target.state.version_id != orphan.version_id
            ):
                fate = "lost its weights" if target.state.warning else "the weights were replaced"
                yield orphan.generation, f"the engine died and {fate}"
            elif not target.unavailable_reason:
                if at_once:
                    self._spare(orphan.generation)
                self._send(orphan)
                self._on_trial = trial if is_open else orphan
            elif engine.supervisor_status.is_engine_lost or now > orphan.since + _WAIT_SECONDS:
                yield orphan.generation, "the engine died for good"
            else:
                self._waiting.append(orphan)
        if self._on_trial and self._on_trial.has_passed:
            self._on_trial = None

    def _spare(self, generation: Generation) -> None:
        """Forgives one crash, since a request that is sent with others may die of their fault."""
        if generation not in self._spared:
            self._spared.add(generation)
            generation.num_engine_crashes -= 1

    def _keep(self, generation: Generation, replica: Replica) -> None:
        for _, group in groupby(generation.choices, key=lambda choice: choice.first_sample):
            choices = list(group)
            if lost := [c for c in choices if not c.finish_reason and c.replica == replica.number]:
                self._waiting.append(_Orphan(generation, choices, replica.state.version_id))
            for choice in lost:
                choice.replica = None

    def _send(self, orphan: _Orphan) -> None:
        choices, first_id = orphan.choices, orphan.generation.first_id
        orphan.since, orphan.tokens = time.monotonic(), sum(len(c.tokens) for c in choices)
        request = replace(choices[0].request, bootstrap_room=None)
        lost = [choice for choice in choices if choice.replica is None and not choice.finish_reason]
        if not orphan.tokens and not any(c.finish_reason is FinishReason.LENGTH for c in choices):
            for choice in choices:  # The prompt's scores are not whole, so it all begins again.
                choice.prompt_logprobs = []
            replica = self._engine.submit(request)
            self._engine.abort(
                [first_id + choice.index for choice in choices if choice.finish_reason]
            )
            for choice in lost:
                choice.resume(replica)
            return
        for choice in lost:
            own = _rest_of(request, choice, choice.index - choice.first_sample.index)
            choice.resume(self._engine.submit(replace(own, id=first_id + choice.index)))


def _rest_of(request: Request, choice: Choice, sample: int) -> Request:
    logprob_options = request.logprob_options and replace(request.logprob_options, prompt_from=None)
    hidden_from = request.hidden_from
    if hidden_from is not None and choice.tokens:
        hidden_from = len(request.prompt) + len(choice.tokens) - 1
    return replace(
        request,
        n=1,
        sample=sample,
        resumed=choice.tokens[:],
        logprob_options=logprob_options,
        hidden_from=hidden_from,
    )
