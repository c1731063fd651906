"""A request's replies so far. Whole and streamed replies are both read from here."""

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


class Generation:
    """A reader that falls behind finds more tokens at once; none is lost, and none queues twice."""

    def __init__(self, call: ApiCall, vocabulary: Vocabulary | None, first_id: int) -> None:
        self.call = call
        self.first_id = first_id  # The engine's id of the first choice.
        self.headers: dict[str, str] = {}
        self.submitted_at = time.monotonic()
        self.admitted_at = self.first_token_at = self.ended_at = 0.0  # 0 until they happen.
        self.choices: list[Choice] = []
        for job in call.jobs:
            first_sample = Choice(len(self.choices), job, vocabulary, None)
            self.choices.append(first_sample)
            for _ in range(job.request.n - 1):
                self.choices.append(Choice(len(self.choices), job, vocabulary, first_sample))
        self.num_unfinished = len(self.choices)
        self._changed: dict[Choice, None] = {}
        self._unchecked: deque[Choice] = deque()  # They have stopped, and have schemas.
        self.error: ApiError | None = None
        self.num_engine_crashes = 0  # Of its engine.
        self._wake = asyncio.Event()
        self._is_stalled = False
        self._recording: asyncio.Future[None] | None = None

    @property
    def is_charged_by_decode_worker(self) -> bool:
        """To a decode worker, which charges for all of it."""
        return (
            self.call.jobs[0].is_prefill_only
            and not self.error
            and all(
                choice.finish_reason in (FinishReason.STOP, FinishReason.LENGTH)
                for choice in self.choices
            )
        )

    @property
    def prompt_tokens(self) -> int:
        return sum(c.prompt_tokens for c in self.choices if c.first_sample is c)

    @property
    def cached_tokens(self) -> int:
        return sum(c.cached_tokens for c in self.choices if c.first_sample is c)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def stages(self) -> dict[str, tuple[float, float]]:
        """When each stage that it has reached began and ended."""
        end = self.ended_at or time.monotonic()
        moments = [self.call.exchange.arrived_at, self.submitted_at]
        if self.admitted_at:
            moments.append(max(self.admitted_at, self.submitted_at))
        if self.admitted_at and (self.first_token_at or not self.num_unfinished):
            moments.append(self.first_token_at or end)
        return dict(zip(STAGES, pairwise([*moments, end]), strict=False))

    def timings(self) -> dict[str, float]:
        """Where the time went, for the reply."""
        spans = [round(1e3 * (end - start), 2) for start, end in self.stages().values()]
        names = "tokenize_ms", "queue_ms", "prefill_ms", "decode_ms"
        return dict(zip(names, [*spans, 0.0, 0.0], strict=False))

    def add_output(self, choice: Choice, output: Output) -> None:
        if output.is_refusal and choice.job.grammar:
            self.fail(invalid(choice.job.grammar.field, output.error))
        elif output.is_partners:
            self.fail(ApiError(502, output.error))
        elif output.finish is FinishReason.ERROR:
            self.fail(
                ApiError(500, output.error or "the model gave no finite logit for this request")
            )
        try:
            choice.add_output(output)
        except Exception:  # All requests share the caller's loop, and must not share this fault.
            log.exception("A reply could not be read")
            self.fail(ApiError(500, "internal error: see the server's log"))
        if (patterns := choice.job.text.patterns) and patterns.is_spent:
            self.fail(invalid("stop_regex", "it takes too long to match: simplify it"))
        if choice.finish_reason:
            if choice.job.turn and choice.finish_reason in (FinishReason.STOP, FinishReason.LENGTH):
                turn = choice.job.turn.record(self.call.name, choice.request.prompt, choice.tokens)
                self._recording = asyncio.ensure_future(turn)
            if (
                choice.finish_reason is FinishReason.STOP
                and choice.job.grammar
                and choice.job.grammar.check
            ):
                self._unchecked.append(choice)
            self.num_unfinished -= 1
        interval = self.call.stream_interval
        if interval and (
            choice.finish_reason or (len(choice.tokens) - 1) % interval < len(output.tokens)
        ):
            self._changed[choice] = None
        if self._changed or not self.num_unfinished:
            self._wake.set()

    def fail(self, error: ApiError) -> None:
        if self.num_unfinished and not self.error:
            self.error = error
            self._wake.set()

    def stall(self) -> None:
        """Tells its reader, now and then, that the engine is away."""
        self._is_stalled = True
        self._wake.set()

    async def changes(self, on_stall: Callable[[], Awaitable[None]] | None = None) -> list[Choice]:
        """The choices that have news. Empty once all have finished and been read."""
        while not self._changed and self.num_unfinished and not self.error:
            if self._is_stalled and on_stall:
                self._is_stalled = False
                await on_stall()
                continue
            self._wake.clear()
            await self._wake.wait()
        if self._recording and not self.error:  # Whoever has the reply can go on from it.
            await asyncio.shield(self._recording)
        await self._check_schemas()  # Last, so that no choice can stop unchecked after it.
        if self.error:
            raise self.error
        changed, self._changed = list(self._changed), {}
        return changed

    async def _check_schemas(self) -> None:
        """The last guard of the promise that `stop` means valid."""
        while self._unchecked and not self.error:
            choice = self._unchecked.popleft()
            if fault := await choice.schema_fault():
                log.error("A reply broke its schema, though a grammar held it")
                choice.finish_reason = FinishReason.ERROR
                self.error = ApiError(500, f"the server wrote an invalid reply: {fault}")
            elif self._unchecked:
                await asyncio.sleep(0)
