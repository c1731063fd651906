"""The scheduler's record of one sample of one request."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from appliance.kv_cache.block_hashes import BlockHashes
from appliance.kv_cache.pool import Lease
from appliance.protocol.output import FinishReason
from appliance.protocol.plan import NO_TOKEN, Delivery, Grammar, GrammarMatcher, HostAdapter
from appliance.protocol.request import Identity, Patience, Request

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd, so no two of a request's sequences share a seed.


@dataclass(slots=True, eq=False)
class Account:
    """One tenant's standing."""

    is_offline: bool = False  # Its offline requests have an account of their own.
    served: float = 0.0  # Tokens, each divided by its request's weight.
    waiting: list["Sequence"] = field(default_factory=list)  # By `queue_key`.
    patience: Patience | None = None
    running: int = 0
    admitted_arrival: float = 0.0  # That of the call whose prompt was admitted last.


class QueueKey(NamedTuple):
    """A sequence's position in its tenant's queue. The lowest is first."""

    negated_priority: int
    is_new: bool  # No work has been done for it yet.
    arrived_at: float
    number: int


class Sequence:
    __slots__ = (
        "account",
        "cached_tokens",
        "chain",
        "computed",
        "cost",
        "delivery",
        "done",
        "filled",
        "grammar",
        "id",
        "identity",
        "is_offline",
        "last_end",
        "lease",
        "matcher",
        "max_length",
        "may_fetch",
        "most_computed",
        "preemptions",
        "queue_key",
        "rank",
        "request",
        "route_next",
        "scheduled",
        "score_next",
        "score_stop",
        "seed",
        "siblings",
        "slot",
        "stop_ids",
        "tap_next",
        "ticket",
        "tokens",
    )

    lease: Lease  # Only while it has a slot.

    def __init__(
        self, request: Request, index: int, identity: Identity, arrival: int, account: "Account"
    ) -> None:
        prompt = request.prompt
        self.id = request.id + index
        self.request = request
        self.identity = identity
        self.account = account
        self.is_offline = request.is_offline
        self.cost = 1 / request.weight  # Of one token.
        self.rank = (-request.priority, arrival)  # Within a tenant, the lowest goes first.
        self.queue_key = QueueKey(
            negated_priority=-request.priority,
            is_new=not request.resumed,
            arrived_at=request.arrived_at,
            number=arrival,
        )
        self.seed = (request.sampling.seed + (request.sample + index) * _SEED_STRIDE) % 2**64
        self.stop_ids = request.sampling.stop_ids
        self.max_length = len(prompt) + request.sampling.max_tokens
        self.last_end = max(self.max_length - 1, len(prompt))  # The last token needs no KV.
        # The prompt and the committed output. Shared with the request until the first admission,
        # so that `n` waiting sequences hold one prompt.
        self.tokens = prompt + request.resumed if request.resumed else prompt
        self.siblings: list[Sequence] = []  # They wait until our prompt is in the cache.
        self.score_next = self.score_stop = 0  # Prompt positions still to be scored.
        self.ticket: Future[HostAdapter] | None = None  # While it waits for its adapter.
        self.grammar: Future[Grammar] | None = None
        self.matcher: GrammarMatcher | None = None
        self.chain: BlockHashes | None = None
        self.may_fetch = False  # Only a leader asks for pages from elsewhere, and only once.
        self.delivery: Delivery | None = None
        self.tap_next = request.hidden_from  # The next position whose hidden state is wanted.
        self.route_next = 0 if request.returns_routed_experts else None  # Likewise, of its experts.

        self.slot = -1
        self.filled = 0  # Tokens that the slot was given. Rows beyond them decode.
        self.scheduled = 0  # Positions in some plan, drafts that may yet be rejected included.
        self.computed = 0  # Positions whose step has retired.
        self.most_computed = 0  # Before a preemption.
        self.cached_tokens = 0
        self.preemptions = 0
        self.done = False

    @property
    def reusable(self) -> int:
        """How much may come from the cache: a position that must give logits is computed."""
        first = self.score_next if self.score_next < self.score_stop else len(self.tokens) - 1
        return first if self.tap_next is None else min(first, self.tap_next)

    def lead(self, siblings: list["Sequence"]) -> None:
        """Makes this the one of its request that computes and scores the prompt."""
        self.siblings, logprob_options = siblings, self.request.logprob_options
        if logprob_options and logprob_options.prompt_from is not None:
            self.score_next, self.score_stop = (
                logprob_options.prompt_from,
                len(self.request.prompt) - 1,
            )

    def seat(self, slot: int, lease: Lease) -> None:
        if self.slot < 0:
            self.tokens = list(self.tokens)
            theirs = self.delivery.result() if self.delivery else None
            self.cached_tokens = lease.reused if theirs is None else min(theirs, lease.reused)
            if self.grammar:
                self.matcher = self.grammar.result().follow(self.request, self.tokens)
        self.end_delivery()
        self.slot, self.lease, self.ticket = slot, lease, None
        self.filled = len(self.tokens)
        self.scheduled = self.computed = lease.reused

    def end_delivery(self) -> None:
        if self.delivery:
            self.delivery.close()
        self.delivery = None

    def accept(self, token: int, into: list[int]) -> FinishReason | None:
        """Appends a sampled token, here and to `into`. Says why the sequence ends, if it does."""
        if len(self.tokens) == self.max_length:  # It asked for no output.
            return FinishReason.LENGTH
        if token == NO_TOKEN:
            return FinishReason.ERROR
        self.tokens.append(token)
        into.append(token)
        self.account.served += self.cost
        if token in self.stop_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.tokens) == self.max_length else None
