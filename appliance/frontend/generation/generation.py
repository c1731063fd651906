"""The state of a call that runs. Full and streamed replies are both read from it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import pairwise

from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.choice import Choice
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.output import FinishReason, Output
from appliance.telemetry.metrics import STAGES
from appliance.web.errors import ApiError, invalid

log = logging.getLogger(__name__)
_TIMING_NAMES = "tokenize_ms", "queue_ms", "prefill_ms", "decode_ms"  # One for each of STAGES.


class Generation:
    """All choices of one call, to which the engine's outputs are added while a response reads.

    A reader that falls behind finds more tokens at once: none is lost, and none is queued twice.
    """

    def __init__(self, call: ApiCall, vocabulary: Vocabulary | None, first_id: int) -> None:
        self.call = call
        self.first_id = first_id  # The engine's sequence id of the first choice.
        self.choices: list[Choice] = []
        for job in call.jobs:
            first_sample = Choice(len(self.choices), job, vocabulary, None)
            self.choices.append(first_sample)
            for _ in range(job.request.n - 1):
                self.choices.append(Choice(len(self.choices), job, vocabulary, first_sample))
        self.num_unfinished = len(self.choices)
        self.headers: dict[str, str] = {}  # For the reply.
        self.error: ApiError | None = None
        self.num_engine_crashes = 0
        self.submitted_at = time.monotonic()
        self.admitted_at = self.first_token_at = self.ended_at = 0.0  # 0 until they happen.
        self._changed: dict[Choice, None] = {}  # An ordered set of those with something to send.
        self._unchecked: deque[Choice] = deque()  # They have stopped, and have schemas.
        self._wake = asyncio.Event()
        self._is_stalled = False
        self._session_recording: asyncio.Future[None] | None = None

    @property
    def is_completed(self) -> bool:
        return all(choice.is_completed for choice in self.choices)

    @property
    def is_charged_by_decode_worker(self) -> bool:
        """Whether this is a prefill that succeeded, whose decode worker charges for all of it."""
        return self.call.jobs[0].is_prefill_only and not self.error and self.is_completed

    @property
    def prompt_tokens(self) -> int:
        return sum(c.prompt_tokens for c in self.choices if c.first_sample is c)

    @property
    def cached_tokens(self) -> int:
        return sum(c.cached_tokens for c in self.choices if c.first_sample is c)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def sequence_id(self, choice: Choice) -> int:
        """The engine's id of a choice."""
        return self.first_id + choice.index

    def stages(self) -> dict[str, tuple[float, float]]:
        """When each stage that the call has reached began and ended."""
        end = self.ended_at or time.monotonic()
        moments = [self.call.exchange.arrived_at, self.submitted_at]
        if self.admitted_at:
            moments.append(max(self.admitted_at, self.submitted_at))
        if self.admitted_at and (self.first_token_at or not self.num_unfinished):
            moments.append(self.first_token_at or end)
        return dict(zip(STAGES, pairwise([*moments, end]), strict=False))

    def timings(self) -> dict[str, float]:
        """The reply's `timings`: the milliseconds of each stage, or 0 if it was not reached."""
        timings = dict.fromkeys(_TIMING_NAMES, 0.0)
        for name, (start, end) in zip(_TIMING_NAMES, self.stages().values(), strict=False):
            timings[name] = round(1e3 * (end - start), 2)
        return timings

    def add_output(self, choice: Choice, output: Output) -> None:
        """Adds an engine's output to a choice, and wakes the reader if an event is due."""
        if output.is_refusal and choice.job.grammar:
            self.fail(invalid(choice.job.grammar.field, output.error))
        elif output.is_partners:
            self.fail(ApiError(502, output.error))
        elif output.finish is FinishReason.ERROR:
            message = output.error or "the model gave no finite logit for this request"
            self.fail(ApiError(500, message))
        try:
            choice.add_output(output)
        except Exception:  # All requests share the caller's loop, and must not share this failure.
            log.exception("A reply could not be read")
            self.fail(ApiError(500, "internal error: see the server's log"))
        patterns = choice.job.text_options.patterns
        if patterns and patterns.is_out_of_time:
            self.fail(invalid("stop_regex", "it takes too long to match: simplify it"))
        if choice.finish_reason:
            self._on_choice_finished(choice)
        if interval := self.call.stream_interval:
            # An event is due at the first token, and at every `interval` tokens after it.
            is_due = (len(choice.tokens) - 1) % interval < len(output.tokens)
            if is_due or choice.finish_reason:
                self._changed[choice] = None
        if self._changed or not self.num_unfinished:
            self._wake.set()

    def fail(self, error: ApiError) -> None:
        """Gives the reader an error, unless the call has finished or failed already."""
        if self.num_unfinished and not self.error:
            self.error = error
            self._wake.set()

    def notify_stalled(self) -> None:
        """Tells the reader that the engine is away, so that it can keep its connection alive."""
        self._is_stalled = True
        self._wake.set()

    async def changes(self, on_stall: Callable[[], Awaitable[None]] | None = None) -> list[Choice]:
        """Waits for choices that have something to send. Raises the call's error, if it has one.

        The list is empty once all have finished and been read. A call that is not streamed gets
        only that.
        """
        while not self._changed and self.num_unfinished and not self.error:
            if self._is_stalled and on_stall:
                self._is_stalled = False
                await on_stall()
                continue
            self._wake.clear()
            await self._wake.wait()
        if self._session_recording and not self.error:  # Whoever has the reply can continue it.
            await asyncio.shield(self._session_recording)
        await self._check_schemas()  # Last, so that no choice can stop unchecked after it.
        if self.error:
            raise self.error
        changed = list(self._changed)
        self._changed = {}
        return changed

    def _on_choice_finished(self, choice: Choice) -> None:
        job = choice.job
        if job.session_turn and choice.is_completed:
            self._session_recording = asyncio.ensure_future(
                job.session_turn.record(self.call.name, choice.request.prompt, choice.tokens)
            )
        if choice.finish_reason is FinishReason.STOP and job.grammar and job.grammar.check:
            self._unchecked.append(choice)
        self.num_unfinished -= 1

    async def _check_schemas(self) -> None:
        """Validates the replies that have stopped: the last guard of "`stop` means valid"."""
        while self._unchecked and not self.error:
            choice = self._unchecked.popleft()
            violation = await choice.schema_violation()
            if violation:
                log.error("A reply broke its schema, though a grammar held it")
                choice.finish_reason = FinishReason.ERROR
                self.error = ApiError(500, f"the server wrote an invalid reply: {violation}")
            elif self._unchecked:
                await asyncio.sleep(0)
