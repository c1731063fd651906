"""Follows one sequence through its grammar, and says which tokens may come next."""

from collections import defaultdict
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from appliance.protocol.plan import GrammarMatcher, PrerequisiteError
from appliance.protocol.request import Request

_SAVED_SECONDS = 1.0
_SHARE_OF_TIME = 0.2
_FREE_SECONDS = 0.001  # Of each mask. One of a schema takes a few hundredths of this.
_FEW_WORDS = 32  # A mask with more of them set leaves a choice of text.


@dataclass(slots=True)
class MaskTimeBudget:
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
    spellings: list[bytes]  # By token.
    allowances: defaultdict[str, MaskTimeBudget]  # By tenant.

    def follow(self, request: Request, tokens: list[int]) -> GrammarMatcher:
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
        self._linger_until = len(request.prompt) + request.constraint.min_tokens
        self._stop_bits = [(i >> 5, np.uint32(1 << (i & 31))) for i in request.sampling.stop_ids]

    def fill(self, masks: NDArray[np.int32], index: int, drafts: list[int]) -> None:
        if not self._allowance.permits(self._grammar):
            raise PrerequisiteError(
                "a grammar of yours takes too long for each token: make it less ambiguous",
                is_refusal=True,
            )
        masks[index : index + 1 + len(drafts)] = -1  # For the rows that will be dropped.
        if not self._catch_up():
            raise PrerequisiteError("a token was sampled that the grammar does not allow")
        if self._fill(masks, index, 0) and not masks[index].any():
            raise PrerequisiteError("it has a dead end: no token can follow", is_refusal=True)
        taken = 0
        for token in drafts:
            is_allowed = masks[index + taken, token >> 5] >> (token & 31) & 1
            if self._matcher.is_terminated() or not (is_allowed and self._accept(token)):
                break
            taken += 1
            self._fill(masks, index + taken, taken)
        self._take_back(taken)

    def forced(self, most: int) -> list[int]:
        """xgrammar's own search for forced text does not end if the text does not."""
        spellings, tokens = self._grammar.spellings, list[int]()
        if not (self._allowance.permits(self._grammar) and self._catch_up()):
            return tokens
        mask = np.empty((1, -(-len(spellings) // 32)), np.int32)
        while len(tokens) < most and self._fill(mask, 0, len(tokens)):
            words = np.flatnonzero(mask)
            if not 0 < len(words) <= _FEW_WORDS:
                break
            bits = np.flatnonzero(np.unpackbits(mask[0, words].view(np.uint8), bitorder="little"))
            allowed = {spellings[i]: i for i in (words[bits >> 5] * 32 + (bits & 31)).tolist()}
            longest = max(allowed, key=len)
            if not all(text and longest.startswith(text) for text in allowed):
                break
            if not self._accept(allowed[longest]):
                break
            tokens.append(allowed[longest])
        self._take_back(len(tokens))
        return tokens

    def _catch_up(self) -> bool:
        while self._seen < len(self._tokens):
            if not self._accept(self._tokens[self._seen]):
                return False
            self._seen += 1
        return True

    def _accept(self, token: int) -> bool:
        started = thread_time()
        is_taken = self._matcher.accept_token(token)
        self._allowance.spend(self._grammar, thread_time() - started)
        return bool(is_taken)

    def _take_back(self, count: int) -> None:
        if count:
            self._matcher.rollback(count)

    def _fill(self, masks: NDArray[np.int32], index: int, drafts: int) -> bool:
        """False if the sequence has ended."""
        if self._matcher.is_terminated():
            return False
        started = thread_time()
        self._matcher.fill_next_token_bitmask(masks, index)
        self._allowance.spend(self._grammar, thread_time() - started)
        if self._seen + drafts < self._linger_until:
            self._forbid_stop(masks[index].view(np.uint32))
        return True

    def _forbid_stop(self, words: NDArray[np.uint32]) -> None:
        """Unless nothing else is allowed."""
        allowed = [(word, bit) for word, bit in self._stop_bits if words[word] & bit]
        for word, bit in allowed:
            words[word] ^= bit
        if allowed and not words.any():
            for word, bit in allowed:
                words[word] |= bit
