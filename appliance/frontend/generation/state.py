"""A request's replies so far. Whole and streamed replies are both read from here."""

import asyncio
import logging
import time
from base64 import b64encode
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from appliance.access.keys import Key
from appliance.frontend.inputs.asks import Job
from appliance.frontend.outputs.detokenizer import TextStream
from appliance.frontend.outputs.parsers.message import MessageParser
from appliance.frontend.outputs.parsers.parts import Part
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.output import FinishReason, Output, TokenLogprobs
from appliance.protocol.replica import Replica
from appliance.telemetry.metrics import STAGES
from appliance.web.errors import ApiError, invalid
from appliance.web.exchange import Exchange

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Call:
    """One HTTP or gRPC call's work."""

    caller: Key
    exchange: Exchange
    jobs: list[Job]
    interval: int | None  # Tokens between two wakings of the reader; None wakes it at the end.
    # What /abort_request knows it by, and each of its choices:
    name: str
    choice_names: Sequence[tuple[str, ...]] = ()

    @property
    def is_offline(self) -> bool:
        """Only the rows of batches are relayed to a front."""
        return self.exchange.is_proxied


class Choice:
    """One sequence. Its lists and text only grow."""

    def __init__(
        self, index: int, job: Job, vocabulary: Vocabulary | None, leader: "Choice | None"
    ) -> None:
        self.index = index
        self.job = job
        self.request = job.request
        self.model = job.model
        self.leader = leader or self  # The prompt's first choice, which computes and scores it.
        self.stream = TextStream(vocabulary, job.text) if vocabulary else None
        self.parser = MessageParser(job.reading) if job.reading else None
        self.parts: list[Part] = self.parser.parts if self.parser else []
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.next_score: TokenLogprobs | None = (
            None  # Of the position after a prompt that has no output.
        )
        self.hidden, self.routed_experts = bytearray(), bytearray()
        self._routed_experts_at = self._earlier_preemptions = 0
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.versions: dict[int, str] = {}  # Of the weights, by the first token that each gave.
        self.replica: int | None = 0  # None from its engine's death until it is sent again.
        self.is_aborted = self._is_resumed = False
        self.last_token_at = 0.0
        self.prompt_tokens = 0  # Computed or cached, so far.
        self.cached_tokens = 0
        self.preemptions = 0
        self.drafts = self.accepted_drafts = 0
        self.finish: FinishReason | None = None
        self.matched: int | str | None = None

    @property
    def text(self) -> str:
        return self.stream.text if self.stream else ""

    @property
    def offsets(self) -> list[int]:
        return self.stream.offsets if self.stream else []

    @property
    def thought_tokens(self) -> int:
        return self.parser.thought_tokens(self.offsets) if self.parser else 0

    def hidden_states(self) -> NDArray[np.float32]:
        """[positions, hidden]"""
        return np.frombuffer(self.hidden, np.float32).reshape(-1, self.job.hidden_size)

    def route_fields(self) -> dict[str, str]:
        if not self.request.returns_routed_experts:
            return {}
        size = 4 * self.job.route_size * (len(self.request.prompt) + max(len(self.tokens) - 1, 0))
        return {"routed_experts": b64encode(self.routed_experts[:size]).decode()}

    def weight_fields(self) -> dict[str, Any]:
        """The version of the last token; and of each range of tokens, if there are several."""
        versions, count = self.versions.copy(), len(self.tokens)
        if len(versions) == 1:
            return {"weight_version": versions[0]}
        starts = [start for start in versions if start < max(count, 1)]
        ranges = [
            {"version": versions[a], "start": a, "end": b} for a, b in pairwise([*starts, count])
        ]
        return {"weight_version": versions[starts[-1]]} | (
            {"weight_versions": ranges} if starts[1:] else {}
        )

    def snapshot(self) -> "Choice":
        """For another thread to read, while this one grows."""
        twin = copy(self)
        twin.stream, twin.tokens, twin.parts = copy(self.stream), self.tokens[:], self.parts[:]
        return twin

    def resume(self, replica: Replica) -> None:
        """It has been sent to another engine, which reports some things from the start."""
        self.replica, self._is_resumed = replica.number, bool(self.tokens)
        self._routed_experts_at, self._earlier_preemptions = 0, self.preemptions
        if not self.tokens:
            self.hidden, self.versions = bytearray(), {0: replica.state.weight_version}

    def absorb(self, output: Output) -> None:
        if not self._is_resumed:
            self.cached_tokens = output.cached_tokens
        self.preemptions = max(self.preemptions, self._earlier_preemptions + output.preemptions)
        if not self.tokens:
            # If the leader is aborted on the way, the next choice computes and scores the prompt.
            computed = len(self.request.prompt) if output.tokens else output.prompt_tokens
            self.leader.prompt_tokens = max(self.leader.prompt_tokens, computed)
        if output.prompt_logprobs:
            self.prompt_logprobs += output.prompt_logprobs
            self.leader.prompt_logprobs = self.prompt_logprobs
        if output.hidden:
            if self.job.hidden == "last":
                self.hidden.clear()
            self.hidden += output.hidden
        if output.routed_experts:
            start, self._routed_experts_at = (
                self._routed_experts_at,
                self._routed_experts_at + len(output.routed_experts),
            )
            self.routed_experts[start : self._routed_experts_at] = output.routed_experts
        if output.logprobs and not output.tokens:
            self.next_score = output.logprobs[0]
        before = len(self.tokens)
        self._absorb_tokens(output)
        if output.drafts:
            self.drafts += output.drafts
            self.accepted_drafts += len(self.tokens) - before - 1
        if self.parser:
            self.parser.advance(self.text, ended=self.finish is not None)
        if self.finish is FinishReason.STOP and self._is_cut_short():
            self.finish, self.matched = FinishReason.LENGTH, None  # `stop` promises a valid output.

    async def schema_fault(self) -> str | None:
        """How a finished reply breaks its schemas, if it does."""
        rule, constraint = self.job.rule, self.request.constraint
        assert rule and rule.check and constraint
        # The last token may be the model's end, whose text the caller can ask to keep.
        text = self.text[: self.offsets[-1]] if isinstance(self.matched, int) else self.text
        return await rule.check.find_fault(text, is_ended=self.matched in constraint.end_ids)

    def _is_cut_short(self) -> bool:
        """By a stop of the caller's, where the grammar wanted more."""
        rule, constraint = self.job.rule, self.request.constraint
        if not (rule and constraint) or self.matched in constraint.end_ids:
            return False
        text, has_calls = self.text, any(part.kind == "call" for part in self.parts)
        is_open = any(text.rfind(begin) > text.rfind(end) for begin, end in rule.structures)
        is_in_call = has_calls and self.parser and not self.parser.called_tools
        return not rule.is_free or is_open or bool(is_in_call)

    def _absorb_tokens(self, output: Output) -> None:
        stream = self.stream
        for index, token in enumerate(output.tokens):
            self.tokens.append(token)
            if output.logprobs:
                self.logprobs.append(output.logprobs[index])
            if stream:
                stream.push(token, token in self.request.sampling.stop_ids)
                if stream.matched is not None:
                    self.finish, self.matched = FinishReason.STOP, stream.matched
                    return
        if output.finish:
            self.finish = output.finish
            self.matched = self.tokens[-1] if output.finish is FinishReason.STOP else None
            if stream:
                stream.close()


class Generation:
    """A reader that falls behind finds more tokens at once; none is lost, and none queues twice."""

    def __init__(self, call: Call, vocabulary: Vocabulary | None, first_id: int) -> None:
        self.call = call
        self.first_id = first_id  # The engine's id of the first choice.
        self.headers: dict[str, str] = {}
        self.submitted_at = time.monotonic()
        self.admitted_at = self.first_token_at = self.ended_at = 0.0  # 0 until they happen.
        self.choices: list[Choice] = []
        for job in call.jobs:
            leader = Choice(len(self.choices), job, vocabulary, None)
            self.choices.append(leader)
            for _ in range(job.request.n - 1):
                self.choices.append(Choice(len(self.choices), job, vocabulary, leader))
        self.unfinished = len(self.choices)
        self._changed: dict[Choice, None] = {}
        self._unchecked: deque[Choice] = deque()  # They have stopped, and have schemas.
        self.error: ApiError | None = None
        self.crashes = 0  # Of its engine.
        self._wake = asyncio.Event()
        self._is_stalled = False
        self._recording: asyncio.Future[None] | None = None

    @property
    def is_handed_over(self) -> bool:
        """To a decode worker, which charges for all of it."""
        return (
            self.call.jobs[0].is_prefill_half
            and not self.error
            and all(
                choice.finish in (FinishReason.STOP, FinishReason.LENGTH) for choice in self.choices
            )
        )

    @property
    def prompt_tokens(self) -> int:
        return sum(c.prompt_tokens for c in self.choices if c.leader is c)

    @property
    def cached_tokens(self) -> int:
        return sum(c.cached_tokens for c in self.choices if c.leader is c)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def stages(self) -> dict[str, tuple[float, float]]:
        """When each stage that it has reached began and ended."""
        end = self.ended_at or time.monotonic()
        moments = [self.call.exchange.arrived, self.submitted_at]
        if self.admitted_at:
            moments.append(max(self.admitted_at, self.submitted_at))
        if self.admitted_at and (self.first_token_at or not self.unfinished):
            moments.append(self.first_token_at or end)
        return dict(zip(STAGES, pairwise([*moments, end]), strict=False))

    def timings(self) -> dict[str, float]:
        """Where the time went, for the reply."""
        spans = [round(1e3 * (end - start), 2) for start, end in self.stages().values()]
        names = "tokenize_ms", "queue_ms", "prefill_ms", "decode_ms"
        return dict(zip(names, [*spans, 0.0, 0.0], strict=False))

    def absorb(self, choice: Choice, output: Output) -> None:
        if output.is_refusal and choice.job.rule:
            self.fail(invalid(choice.job.rule.field, output.error))
        elif output.is_partners:
            self.fail(ApiError(502, output.error))
        elif output.finish is FinishReason.ERROR:
            self.fail(
                ApiError(500, output.error or "the model gave no finite logit for this request")
            )
        try:
            choice.absorb(output)
        except Exception:  # All requests share the caller's loop, and must not share this fault.
            log.exception("A reply could not be read")
            self.fail(ApiError(500, "internal error: see the server's log"))
        if (patterns := choice.job.text.patterns) and patterns.is_spent:
            self.fail(invalid("stop_regex", "it takes too long to match: simplify it"))
        if choice.finish:
            if choice.job.turn and choice.finish in (FinishReason.STOP, FinishReason.LENGTH):
                turn = choice.job.turn.record(self.call.name, choice.request.prompt, choice.tokens)
                self._recording = asyncio.ensure_future(turn)
            if choice.finish is FinishReason.STOP and choice.job.rule and choice.job.rule.check:
                self._unchecked.append(choice)
            self.unfinished -= 1
        interval = self.call.interval
        if interval and (choice.finish or (len(choice.tokens) - 1) % interval < len(output.tokens)):
            self._changed[choice] = None
        if self._changed or not self.unfinished:
            self._wake.set()

    def fail(self, error: ApiError) -> None:
        if self.unfinished and not self.error:
            self.error = error
            self._wake.set()

    def stall(self) -> None:
        """Tells its reader, now and then, that the engine is away."""
        self._is_stalled = True
        self._wake.set()

    async def changes(self, on_stall: Callable[[], Awaitable[None]] | None = None) -> list[Choice]:
        """The choices that have news. Empty once all have finished and been read."""
        while not self._changed and self.unfinished and not self.error:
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
                choice.finish = FinishReason.ERROR
                self.error = ApiError(500, f"the server wrote an invalid reply: {fault}")
            elif self._unchecked:
                await asyncio.sleep(0)
