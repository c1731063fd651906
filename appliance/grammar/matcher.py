"""The grammar matcher, which follows one sequence and says which tokens may come next.

A mask has one bit for each token, packed into 32-bit words.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from appliance.protocol.plan import GrammarMatcher, PrerequisiteError, cdiv
from appliance.protocol.request import Request

_BURST_SECONDS = 1.0  # The most that a tenant's budget holds.
_REFILL_RATE = 0.2  # Seconds of budget that a tenant gains in each second.
_FREE_SECONDS = 0.001  # A mask this quick is not charged. A schema's takes a few hundredths of it.
_MAX_FORCED_WORDS = 32  # A mask with more of its words set leaves a choice of text.


@dataclass(slots=True)
class MaskTimeBudget:
    """A tenant's token bucket of time for slow masks, for each of which the whole batch waits.

    An ambiguous grammar costs more with each token, and no mask can be stopped halfway.
    """

    seconds: float = _BURST_SECONDS
    counted_at: float = field(default_factory=monotonic)
    last_spender: object = None  # The grammar that last spent some.

    def permits(self, grammar: object) -> bool:
        """Whether the grammar may make another mask.

        A small debt stops the grammar that ran it up, and a large one all of the tenant's.
        """
        now = monotonic()
        self.seconds = min(self.seconds + (now - self.counted_at) * _REFILL_RATE, _BURST_SECONDS)
        self.counted_at = now
        max_debt = 0 if grammar is self.last_spender else _BURST_SECONDS
        return self.seconds >= -max_debt

    def spend(self, grammar: object, seconds: float) -> None:
        if seconds > _FREE_SECONDS:
            self.seconds -= seconds
            self.last_spender = grammar


@dataclass(frozen=True, slots=True, kw_only=True)
class CompiledGrammar:
    """A grammar that is ready to make a matcher for each sequence."""

    matcher_class: Any  # `xgrammar.GrammarMatcher`, which is imported late.
    compiled: Any
    token_bytes: list[bytes]  # By token id.
    budgets: defaultdict[str, MaskTimeBudget]  # By tenant.

    def follow(self, request: Request, tokens: list[int]) -> GrammarMatcher:
        return _Matcher(self, request, tokens)


class _Matcher:
    """One sequence's position in its grammar.

    It reads the sequence's own list of tokens, and so outlasts a preemption.
    """

    def __init__(self, grammar: CompiledGrammar, request: Request, tokens: list[int]) -> None:
        assert request.constraint
        end_ids = sorted(request.constraint.end_ids)
        self._grammar = grammar
        self._matcher = grammar.matcher_class(grammar.compiled, override_stop_tokens=end_ids)
        self._budget = grammar.budgets[request.identity.tenant]
        self._tokens = tokens
        self._num_seen_tokens = len(request.prompt)
        self._min_length = len(request.prompt) + request.constraint.min_tokens
        self._stop_bits = [(i >> 5, np.uint32(1 << (i & 31))) for i in request.sampling.stop_ids]

    def fill(self, masks: NDArray[np.int32], index: int, drafts: list[int]) -> None:
        """Fills row `index` with the next token's mask, and the next rows for the draft tokens."""
        if not self._budget.permits(self._grammar):
            raise PrerequisiteError(
                "a grammar of yours takes too long for each token: make it less ambiguous",
                is_refusal=True,
            )
        masks[index : index + 1 + len(drafts)] = -1  # For the rows that will be dropped.
        if not self._accept_new_tokens():
            raise PrerequisiteError("a token was sampled that the grammar does not allow")
        if self._fill_row(masks, index, num_drafts=0) and not masks[index].any():
            raise PrerequisiteError("it has a dead end: no token can follow", is_refusal=True)
        num_accepted = 0
        for token in drafts:
            is_allowed = masks[index + num_accepted, token >> 5] >> (token & 31) & 1
            if self._matcher.is_terminated() or not (is_allowed and self._accept(token)):
                break
            num_accepted += 1
            self._fill_row(masks, index + num_accepted, num_accepted)
        self._roll_back(num_accepted)

    def forced(self, max_tokens: int) -> list[int]:
        """The next tokens, up to a limit, for as long as the grammar leaves no choice of text.

        xgrammar's own search for forced text does not end if the text does not.
        """
        tokens: list[int] = []
        if not (self._budget.permits(self._grammar) and self._accept_new_tokens()):
            return tokens
        mask = np.empty((1, cdiv(len(self._grammar.token_bytes), 32)), np.int32)
        while len(tokens) < max_tokens and self._fill_row(mask, 0, len(tokens)):
            token = self._forced_token(mask[0])
            if token is None or not self._accept(token):
                break
            tokens.append(token)
        self._roll_back(len(tokens))
        return tokens

    def _forced_token(self, mask: NDArray[np.int32]) -> int | None:
        """The longest allowed token, if every other allowed token is a prefix of it."""
        words = np.flatnonzero(mask)
        if not 0 < len(words) <= _MAX_FORCED_WORDS:
            return None
        bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
        token_ids: list[int] = (words[bits >> 5] * 32 + (bits & 31)).tolist()
        token_bytes = self._grammar.token_bytes
        allowed = {token_bytes[token]: token for token in token_ids}
        longest = max(allowed, key=len)
        if all(text and longest.startswith(text) for text in allowed):
            return allowed[longest]
        return None

    def _accept_new_tokens(self) -> bool:
        """Advances over the tokens committed since the last call. False if one is not allowed."""
        while self._num_seen_tokens < len(self._tokens):
            if not self._accept(self._tokens[self._num_seen_tokens]):
                return False
            self._num_seen_tokens += 1
        return True

    def _accept(self, token: int) -> bool:
        started = thread_time()
        is_accepted = self._matcher.accept_token(token)
        self._budget.spend(self._grammar, thread_time() - started)
        return bool(is_accepted)

    def _roll_back(self, num_tokens: int) -> None:
        if num_tokens:
            self._matcher.rollback(num_tokens)

    def _fill_row(self, masks: NDArray[np.int32], index: int, num_drafts: int) -> bool:
        """Fills one mask, after so many draft tokens. False if the sequence has ended."""
        if self._matcher.is_terminated():
            return False
        started = thread_time()
        self._matcher.fill_next_token_bitmask(masks, index)
        self._budget.spend(self._grammar, thread_time() - started)
        if self._num_seen_tokens + num_drafts < self._min_length:
            self._forbid_stop(masks[index].view(np.uint32))
        return True

    def _forbid_stop(self, words: NDArray[np.uint32]) -> None:
        """Clears the stop tokens from a mask, unless nothing else is allowed."""
        allowed = [(word, bit) for word, bit in self._stop_bits if words[word] & bit]
        for word, bit in allowed:
            words[word] ^= bit
        if allowed and not words.any():
            for word, bit in allowed:
                words[word] |= bit
