"""Follows one sequence through its grammar, and says which tokens may come next."""

from collections import defaultdict
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from appliance.protocol.plan import Guide, PrerequisiteError
from appliance.protocol.request import Request

_SAVED_SECONDS = 1.0
_SHARE_OF_TIME = 0.2
_FREE_SECONDS = 0.001  # Of each mask. One of a schema takes a few hundredths of this.


@dataclass(slots=True)
class Allowance:
    """A tenant's time for slow masks, for each of which the whole batch waits.

    An ambiguous grammar costs more with each token, and no mask can be stopped halfway.
    """

    seconds: float = _SAVED_SECONDS
    counted_at: float = field(default_factory=monotonic)
    culprit: object = None  # The grammar that last spent some.

    def permits(self, grammar: object) -> bool:
        """A small debt stops the grammar that ran it up, and a large one all of them."""
        now = monotonic()
        self.seconds = min(self.seconds + (now - self.counted_at) * _SHARE_OF_TIME, _SAVED_SECONDS)
        self.counted_at = now
        return self.seconds >= (0 if grammar is self.culprit else -_SAVED_SECONDS)

    def spend(self, grammar: object, seconds: float) -> None:
        if seconds > _FREE_SECONDS:
            self.seconds, self.culprit = self.seconds - seconds, grammar


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    matcher: Any  # xgrammar's class.
    compiled: Any
    allowances: defaultdict[str, Allowance]  # By tenant.

    def follow(self, request: Request, tokens: list[int]) -> Guide:
        return _Guide(self, request, tokens)


class _Guide:
    """It reads the sequence's own list of tokens, and so outlasts a preemption."""

    def __init__(self, grammar: CompiledGrammar, request: Request, tokens: list[int]) -> None:
        assert request.constraint
        end_ids = sorted(request.constraint.end_ids)
        self._grammar = grammar
        self._matcher = grammar.matcher(grammar.compiled, override_stop_tokens=end_ids)
        self._allowance = grammar.allowances[request.identity.tenant]
        self._tokens = tokens
        self._seen = len(request.prompt)
        self._linger_until = len(request.prompt) + request.constraint.linger
        self._stop_bits = [(i >> 5, np.uint32(1 << (i & 31))) for i in request.sampling.stop_ids]

    def fill(self, masks: NDArray[np.int32], index: int) -> None:
        if not self._allowance.permits(self._grammar):
            raise PrerequisiteError(
                "a grammar of yours takes too long for each token: make it less ambiguous",
                is_refusal=True,
            )
        started = thread_time()
        try:
            self._fill(masks, index)
        finally:
            self._allowance.spend(self._grammar, thread_time() - started)

    def _fill(self, masks: NDArray[np.int32], index: int) -> None:
        matcher = self._matcher
        for token in self._tokens[self._seen :]:
            if not matcher.accept_token(token):
                raise PrerequisiteError("a token was sampled that the grammar does not allow")
        self._seen = len(self._tokens)
        if matcher.is_terminated():  # It ended in the step before, and this row is dropped.
            masks[index] = -1
            return
        matcher.fill_next_token_bitmask(masks, index)
        if not masks[index].any():
            raise PrerequisiteError("it has a dead end: no token can follow", is_refusal=True)
        if self._seen < self._linger_until:
            self._forbid_stop(masks[index].view(np.uint32))

    def _forbid_stop(self, words: NDArray[np.uint32]) -> None:
        """Unless nothing else is allowed."""
        allowed = [(word, bit) for word, bit in self._stop_bits if words[word] & bit]
        for word, bit in allowed:
            words[word] ^= bit
        if allowed and not words.any():
            for word, bit in allowed:
                words[word] |= bit
