"""The output of one sequence."""

from base64 import b64encode
from copy import copy
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from appliance.frontend.inputs.job import Job
from appliance.frontend.outputs.detokenizer import TextStream
from appliance.frontend.outputs.parsers.message import MessageParser
from appliance.frontend.outputs.parsers.parts import Part
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.output import FinishReason, Output, TokenLogprobs
from appliance.protocol.replica import Replica


class Choice:
    """One sequence. Its lists and text only grow."""

    def __init__(
        self, index: int, job: Job, vocabulary: Vocabulary | None, first_sample: "Choice | None"
    ) -> None:
        self.index = index
        self.job = job
        self.request = job.request
        self.model = job.model
        self.first_sample = (
            first_sample or self
        )  # The prompt's first choice, which computes and scores it.
        self.stream = TextStream(vocabulary, job.text) if vocabulary else None
        self.parser = MessageParser(job.parser_config) if job.parser_config else None
        self.parts: list[Part] = self.parser.parts if self.parser else []
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.next_token_logprobs: TokenLogprobs | None = (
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
        self.drafts = self.num_accepted_drafts = 0
        self.finish_reason: FinishReason | None = None
        self.matched_stop: int | str | None = None

    @property
    def text(self) -> str:
        return self.stream.text if self.stream else ""

    @property
    def offsets(self) -> list[int]:
        return self.stream.offsets if self.stream else []

    @property
    def num_reasoning_tokens(self) -> int:
        return self.parser.num_reasoning_tokens(self.offsets) if self.parser else 0

    def hidden_states(self) -> NDArray[np.float32]:
        """[positions, hidden]"""
        return np.frombuffer(self.hidden, np.float32).reshape(-1, self.job.hidden_size)

    def routed_experts_fields(self) -> dict[str, str]:
        if not self.request.returns_routed_experts:
            return {}
        size = (
            4
            * self.job.experts_per_token
            * (len(self.request.prompt) + max(len(self.tokens) - 1, 0))
        )
        return {"routed_experts": b64encode(self.routed_experts[:size]).decode()}

    def weight_version_fields(self) -> dict[str, Any]:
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

    def add_output(self, output: Output) -> None:
        if not self._is_resumed:
            self.cached_tokens = output.cached_tokens
        self.preemptions = max(self.preemptions, self._earlier_preemptions + output.preemptions)
        if not self.tokens:
            # If the leader is aborted on the way, the next choice computes and scores the prompt.
            computed = len(self.request.prompt) if output.tokens else output.prompt_tokens
            self.first_sample.prompt_tokens = max(self.first_sample.prompt_tokens, computed)
        if output.prompt_logprobs:
            self.prompt_logprobs += output.prompt_logprobs
            self.first_sample.prompt_logprobs = self.prompt_logprobs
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
            self.next_token_logprobs = output.logprobs[0]
        before = len(self.tokens)
        self._absorb_tokens(output)
        if output.drafts:
            self.drafts += output.drafts
            self.num_accepted_drafts += len(self.tokens) - before - 1
        if self.parser:
            self.parser.advance(self.text, ended=self.finish_reason is not None)
        if self.finish_reason is FinishReason.STOP and self._is_cut_short():
            self.finish_reason, self.matched_stop = (
                FinishReason.LENGTH,
                None,
            )  # `stop` promises a valid output.

    async def schema_fault(self) -> str | None:
        """How a finished reply breaks its schemas, if it does."""
        grammar, constraint = self.job.grammar, self.request.constraint
        assert grammar and grammar.check and constraint
        # The last token may be the model's end, whose text the caller can ask to keep.
        text = self.text[: self.offsets[-1]] if isinstance(self.matched_stop, int) else self.text
        return await grammar.check.find_violation(
            text, is_ended=self.matched_stop in constraint.end_ids
        )

    def _is_cut_short(self) -> bool:
        """By a stop of the caller's, where the grammar wanted more."""
        grammar, constraint = self.job.grammar, self.request.constraint
        if not (grammar and constraint) or self.matched_stop in constraint.end_ids:
            return False
        text, has_calls = self.text, any(part.kind == "call" for part in self.parts)
        is_open = any(text.rfind(begin) > text.rfind(end) for begin, end in grammar.structures)
        is_in_call = has_calls and self.parser and not self.parser.called_tools
        return not grammar.is_free or is_open or bool(is_in_call)

    def _absorb_tokens(self, output: Output) -> None:
        stream = self.stream
        for index, token in enumerate(output.tokens):
            self.tokens.append(token)
            if output.logprobs:
                self.logprobs.append(output.logprobs[index])
            if stream:
                stream.push(token, token in self.request.sampling.stop_ids)
                if stream.matched_stop is not None:
                    self.finish_reason, self.matched_stop = FinishReason.STOP, stream.matched_stop
                    return
        if output.finish:
            self.finish_reason = output.finish
            self.matched_stop = self.tokens[-1] if output.finish is FinishReason.STOP else None
            if stream:
                stream.close()
