"""The output of one sequence."""

import sys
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
    """The output so far of one sequence. Its lists and its text only grow."""

    def __init__(
        self, index: int, job: Job, vocabulary: Vocabulary | None, first_sample: "Choice | None"
    ) -> None:
        self.index = index  # Among all choices of its call.
        self.job = job
        self.request = job.request
        self.model = job.model
        # The first of its prompt's `n` choices, which has the prompt's counts and logprobs.
        self.first_sample = first_sample or self
        self.replica: int | None = 0  # None from its engine's death until it is sent again.

        self.tokens: list[int] = []
        self.text_stream = TextStream(vocabulary, job.text_options) if vocabulary else None
        self.parser = MessageParser(job.parser_config) if job.parser_config else None
        self.parts: list[Part] = self.parser.parts if self.parser else []
        self.finish_reason: FinishReason | None = None
        self.matched_stop: int | str | None = None
        self.is_aborted = False
        # How many tokens are reserved for it, where it reserves as it goes.
        self.reserved_tokens = sys.maxsize

        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        # Of the position after the prompt, for a request that asks for no output.
        self.next_token_logprobs: TokenLogprobs | None = None
        self.hidden = bytearray()
        self.routed_experts = bytearray()
        self.weight_versions: dict[int, str] = {}  # By the index of the first token that each gave.

        self.last_token_at = 0.0
        self.prompt_tokens = 0  # Computed or cached, so far.
        self.cached_tokens = 0
        self.num_preemptions = 0
        self.num_draft_tokens = 0
        self.num_accepted_drafts = 0

        # These change when the sequence is sent to another engine.
        self._is_resumed = False
        self._routed_experts_offset = 0
        self._num_earlier_preemptions = 0

    @property
    def text(self) -> str:
        return self.text_stream.text if self.text_stream else ""

    @property
    def offsets(self) -> list[int]:
        """Where in the text each token begins."""
        return self.text_stream.offsets if self.text_stream else []

    @property
    def num_reasoning_tokens(self) -> int:
        return self.parser.num_reasoning_tokens(self.offsets) if self.parser else 0

    @property
    def is_completed(self) -> bool:
        """Whether the sequence has ended by a stop or by its length, and not by abort or error."""
        return self.finish_reason in (FinishReason.STOP, FinishReason.LENGTH)

    @property
    def called_tools(self) -> bool:
        """Whether the reply has tool calls, and none was left unfinished."""
        return self.parser is not None and self.parser.called_tools

    def hidden_states(self) -> NDArray[np.float32]:
        """The hidden states that the engine has sent, as [positions, hidden size]."""
        return np.frombuffer(self.hidden, np.float32).reshape(-1, self.job.hidden_size)

    def routed_experts_fields(self) -> dict[str, str]:
        """The reply's `routed_experts`, if the request asked for them."""
        if not self.request.returns_routed_experts:
            return {}
        num_positions = len(self.request.prompt) + max(len(self.tokens) - 1, 0)
        num_bytes = 4 * self.job.experts_per_token * num_positions
        return {"routed_experts": b64encode(self.routed_experts[:num_bytes]).decode()}

    def weight_version_fields(self) -> dict[str, Any]:
        """The weight version of the last token; and of each range of tokens, if they differ."""
        versions = self.weight_versions.copy()  # This may run in a thread, while they change.
        if len(versions) == 1:
            return {"weight_version": versions[0]}
        num_tokens = len(self.tokens)
        starts = [start for start in versions if start < max(num_tokens, 1)]
        fields: dict[str, Any] = {"weight_version": versions[starts[-1]]}
        if len(starts) > 1:
            fields["weight_versions"] = [
                {"version": versions[start], "start": start, "end": end}
                for start, end in pairwise([*starts, num_tokens])
            ]
        return fields

    def snapshot(self) -> "Choice":
        """A copy for another thread to read, while this one grows."""
        snapshot = copy(self)
        snapshot.text_stream = copy(self.text_stream)
        snapshot.tokens = self.tokens[:]
        snapshot.parts = self.parts[:]
        return snapshot

    def resume(self, replica: Replica) -> None:
        """Notes that the sequence was sent to another engine, which reports some things anew."""
        self.replica = replica.number
        self._is_resumed = bool(self.tokens)
        self._routed_experts_offset = 0
        self._num_earlier_preemptions = self.num_preemptions
        if not self.tokens:
            self.hidden = bytearray()
            self.weight_versions = {0: replica.state.weight_version}

    def add_output(self, output: Output) -> None:
        """Takes in what one step has added to the sequence."""
        if not self._is_resumed:
            self.cached_tokens = output.cached_tokens
        num_preemptions = self._num_earlier_preemptions + output.preemptions
        self.num_preemptions = max(self.num_preemptions, num_preemptions)
        if not self.tokens:
            # If the first sample is aborted on the way, the next one computes the prompt.
            num_computed = len(self.request.prompt) if output.tokens else output.prompt_tokens
            self.first_sample.prompt_tokens = max(self.first_sample.prompt_tokens, num_computed)
        if output.prompt_logprobs:
            self.prompt_logprobs += output.prompt_logprobs
            self.first_sample.prompt_logprobs = self.prompt_logprobs
        if output.hidden:
            if self.job.hidden == "last":
                self.hidden.clear()
            self.hidden += output.hidden
        if output.routed_experts:
            start = self._routed_experts_offset
            self._routed_experts_offset += len(output.routed_experts)
            self.routed_experts[start : self._routed_experts_offset] = output.routed_experts
        if output.logprobs and not output.tokens:
            self.next_token_logprobs = output.logprobs[0]
        num_earlier_tokens = len(self.tokens)
        self._add_tokens(output)
        if output.drafts:
            self.num_draft_tokens += output.drafts
            self.num_accepted_drafts += len(self.tokens) - num_earlier_tokens - 1
        if self.parser:
            self.parser.advance(self.text, is_final=self.finish_reason is not None)
        if self.finish_reason is FinishReason.STOP and self._is_cut_short():
            self.finish_reason = FinishReason.LENGTH  # `stop` promises a valid output.
            self.matched_stop = None

    async def schema_violation(self) -> str | None:
        """How a finished reply breaks its schemas, if it does."""
        grammar = self.job.grammar
        constraint = self.request.constraint
        assert grammar and grammar.check and constraint
        # The last token may be the model's end, whose text the caller can ask to keep.
        text = self.text[: self.offsets[-1]] if isinstance(self.matched_stop, int) else self.text
        is_complete = self.matched_stop in constraint.end_ids
        return await grammar.check.find_violation(text, is_complete)

    def _is_cut_short(self) -> bool:
        """Whether a stop of the caller's ended the reply where its grammar wanted more."""
        grammar = self.job.grammar
        constraint = self.request.constraint
        if not (grammar and constraint) or self.matched_stop in constraint.end_ids:
            return False
        if not grammar.allows_free_text:
            return True
        text = self.text
        if any(text.rfind(begin) > text.rfind(end) for begin, end in grammar.structure_markers):
            return True
        has_calls = any(part.kind == "call" for part in self.parts)
        return has_calls and not self.called_tools

    def _add_tokens(self, output: Output) -> None:
        """Adds the tokens up to any stop string, and notes why the sequence has finished."""
        stream = self.text_stream
        for index, token in enumerate(output.tokens):
            self.tokens.append(token)
            if output.logprobs:
                self.logprobs.append(output.logprobs[index])
            if stream:
                stream.push(token, token in self.request.sampling.stop_ids)
                if stream.matched_stop is not None:
                    self.finish_reason = FinishReason.STOP
                    self.matched_stop = stream.matched_stop
                    return
        if output.finish:
            self.finish_reason = output.finish
            self.matched_stop = self.tokens[-1] if output.finish is FinishReason.STOP else None
            if stream:
                stream.close()
