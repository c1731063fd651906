"""Follows one sequence through its grammar, and says which tokens may come next."""

from dataclasses import dataclass
from time import thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from appliance.protocol.plan import Guide, PrerequisiteError
from appliance.protocol.request import Request

# An ambiguous grammar costs more with each token, and the whole batch would wait for it.
_SAVED_SECONDS, _SECONDS_PER_TOKEN = 1.0, 0.005


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    matcher: Any  # xgrammar's class.
    compiled: Any

    def follow(self, request: Request, tokens: list[int]) -> Guide:
        stop_ids = sorted(request.sampling.stop_ids)
        return _Guide(self.matcher(self.compiled, override_stop_tokens=stop_ids), request, tokens)


class _Guide:
    """It reads the sequence's own list of tokens, and so outlasts a preemption."""

    def __init__(self, matcher: Any, request: Request, tokens: list[int]) -> None:
        assert request.constraint
        self._matcher = matcher
        self._tokens = tokens
        self._seen = len(request.prompt)
        self._linger_until = len(request.prompt) + request.constraint.linger
        self._stop_bits = [(i >> 5, np.uint32(1 << (i & 31))) for i in request.sampling.stop_ids]
        self._credit = _SAVED_SECONDS

    def fill(self, masks: NDArray[np.int32], index: int) -> None:
        started, matcher = thread_time(), self._matcher
        for token in self._tokens[self._seen :]:
            if not matcher.accept_token(token):
                raise PrerequisiteError("a token was sampled that the grammar does not allow")
        self._seen = len(self._tokens)
        if matcher.is_terminated():  # It ended in the step before, and this row is dropped.
            masks[index] = -1
            return
        matcher.fill_next_token_bitmask(masks, index)
        if self._seen < self._linger_until:
            self._forbid_stop(masks[index].view(np.uint32))
        spent = thread_time() - started
        self._credit = min(self._credit + _SECONDS_PER_TOKEN - spent, _SAVED_SECONDS)
        if self._credit < 0:
            raise PrerequisiteError(
                "the grammar takes too long for each token: make it less ambiguous", is_refusal=True
            )

    def _forbid_stop(self, words: NDArray[np.uint32]) -> None:
        """Unless nothing else is allowed."""
        allowed = [(word, bit) for word, bit in self._stop_bits if words[word] & bit]
        for word, bit in allowed:
            words[word] ^= bit
        if allowed and not words.any():
            for word, bit in allowed:
                words[word] |= bit
