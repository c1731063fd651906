"""The scheduler's record of one sample of one request."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from appliance.kv_cache.block_hashes import BlockHashes
from appliance.kv_cache.manager import SequencePages
from appliance.kv_cache.radix_tree import PrefixKey
from appliance.protocol.output import FinishReason
from appliance.protocol.plan import NO_TOKEN, Grammar, GrammarMatcher, HostAdapter, PendingKV
from appliance.protocol.request import Identity, Patience, Request

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd, so no two of a request's sequences share a seed.
_NO_SLOT = -1


def sample_seed(request: Request, index: int) -> int:
    """The seed of one of a request's `n` sequences."""
    return (request.sampling.seed + (request.sample + index) * _SEED_STRIDE) % 2**64


@dataclass(slots=True, eq=False)
class Account:
    """One tenant's queue, and its virtual token counter."""

    is_offline: bool = False  # A tenant's offline requests have an account of their own.
    served: float = 0.0  # Tokens, each divided by its request's weight.
    waiting: list["Sequence"] = field(default_factory=list)  # Sorted by `queue_key`.
    patience: Patience | None = None
    num_running: int = 0
    last_admitted_arrival: float = 0.0  # When the call arrived whose prompt was admitted last.


class QueueKey(NamedTuple):
    """A sequence's position in its tenant's queue. The lowest is first."""

    negated_priority: int
    is_new: bool  # No work has been done for it yet.
    arrived_at: float
    arrival_number: int


class AwaitedPrefix(NamedTuple):
    """The first tokens of a running sequence, which a waiting one means to find in the cache."""

    leader: "Sequence"
    length: int


@dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    """One of a request's `n` samples, from its arrival to its last token."""

    id: int
    request: Request
    identity: Identity
    account: Account
    queue_key: QueueKey
    seed: int
    # The prompt and the committed output. It is the request's own list until the first admission,
    # so that `n` waiting sequences hold one prompt.
    tokens: list[int]

    # Copied from the request, since every step reads them:
    is_offline: bool
    token_cost: float  # What one token adds to the account.
    stop_ids: frozenset[int]
    max_length: int
    max_computed_tokens: int  # One less than `max_length`, since the last token needs no KV.
    media_hashes: dict[int, int]
    whole_spans: list[tuple[int, int]]  # Of the images that no chunk may end inside.

    # While it has a slot:
    slot: int = _NO_SLOT
    pages: SequencePages = field(init=False)
    num_prefill_tokens: int = 0  # Those that the slot was given. Rows beyond them decode.
    num_scheduled_tokens: int = 0  # In some plan, including drafts that may yet be rejected.
    num_computed_tokens: int = 0  # Those whose step has retired.

    # What it waits for before its admission:
    adapter: Future[HostAdapter] | None = None
    grammar: Future[Grammar] | None = None
    pending_kv: PendingKV | None = None
    may_fetch_kv: bool = False  # Only a request's first sequence fetches KV, and only once.
    awaited_prefix: AwaitedPrefix | None = None
    num_prefix_waits: int = 0

    # What the request wants reported. Each is the next position that has not been.
    next_prompt_logprob: int = 0
    prompt_logprobs_end: int = 0
    next_hidden_state: int | None = None
    next_routed_experts: int | None = None

    # The request's other samples. They wait until this one's prompt is in the prefix cache.
    siblings: list["Sequence"] = field(default_factory=list)
    matcher: GrammarMatcher | None = None
    block_hashes: BlockHashes | None = None
    num_cached_tokens: int = 0  # At its first admission.
    peak_computed_tokens: int = 0  # Before any preemption.
    num_preemptions: int = 0
    is_finished: bool = False

    @classmethod
    def of(
        cls, request: Request, index: int, identity: Identity, account: Account, arrival_number: int
    ) -> "Sequence":
        """The request's sample number `index`."""
        prompt = request.prompt
        max_length = len(prompt) + request.sampling.max_tokens
        return cls(
            id=request.id + index,
            request=request,
            identity=identity,
            account=account,
            queue_key=QueueKey(
                negated_priority=-request.priority,
                is_new=not request.resumed,
                arrived_at=request.arrived_at,
                arrival_number=arrival_number,
            ),
            seed=sample_seed(request, index),
            tokens=prompt + request.resumed if request.resumed else prompt,
            is_offline=request.is_offline,
            token_cost=1 / request.weight,
            stop_ids=request.sampling.stop_ids,
            max_length=max_length,
            max_computed_tokens=max(max_length - 1, len(prompt)),
            media_hashes=request.media_hashes,
            whole_spans=[
                span for item in request.media if item.is_bidirectional for span in item.spans
            ],
            next_hidden_state=request.hidden_from,
            next_routed_experts=0 if request.returns_routed_experts else None,
        )

    @property
    def prefix_key(self) -> PrefixKey:
        return PrefixKey(self.identity, self.tokens, self.media_hashes)

    @property
    def max_cached_tokens(self) -> int:
        """How much may come from the cache: a position that must give an output is computed."""
        wants_logprobs = self.next_prompt_logprob < self.prompt_logprobs_end
        first = self.next_prompt_logprob if wants_logprobs else len(self.tokens) - 1
        return first if self.next_hidden_state is None else min(first, self.next_hidden_state)

    def chunk_end(self, wanted: int, limit: int) -> int:
        """Where the next chunk ends: not past `limit`, and in none of `whole_spans`.

        That is past `wanted` only if the chunk would otherwise be empty.
        """
        start = self.num_scheduled_tokens
        end = min(wanted, limit)
        for first, stop in self.whole_spans:
            if first < end < stop:
                return stop if first <= start and stop <= limit else max(first, start)
        return end

    def lead(self, siblings: list["Sequence"]) -> None:
        """Makes this the one of its request that computes the prompt and its logprobs."""
        self.siblings = siblings
        options = self.request.logprob_options
        if options and options.prompt_from is not None:
            self.next_prompt_logprob = options.prompt_from
            self.prompt_logprobs_end = len(self.request.prompt) - 1

    def admit(self, slot: int, pages: SequencePages) -> None:
        """Gives it a slot, for the first time or after a preemption."""
        if self.slot == _NO_SLOT:
            self._start(pages.num_cached_tokens)
        self.close_pending_kv()
        self.slot = slot
        self.pages = pages
        self.adapter = None
        self.num_prefill_tokens = len(self.tokens)
        self.num_scheduled_tokens = pages.num_cached_tokens
        self.num_computed_tokens = pages.num_cached_tokens

    def close_pending_kv(self) -> None:
        if self.pending_kv:
            self.pending_kv.close()
        self.pending_kv = None

    def append(self, token: int, new_tokens: list[int]) -> FinishReason | None:
        """Adds a sampled token, here and to `new_tokens`. Returns why it ends, if it does."""
        if len(self.tokens) == self.max_length:  # It asked for no output.
            return FinishReason.LENGTH
        if token == NO_TOKEN:
            return FinishReason.ERROR
        self.tokens.append(token)
        new_tokens.append(token)
        self.account.served += self.token_cost
        if token in self.stop_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.tokens) == self.max_length else None

    def _start(self, num_reused_tokens: int) -> None:
        self.tokens = list(self.tokens)
        self.num_cached_tokens = num_reused_tokens
        # What a prefill worker computed for this request was not cached.
        cached_there = self.pending_kv.result() if self.pending_kv else None
        if cached_there is not None:
            self.num_cached_tokens = min(cached_there, num_reused_tokens)
        if self.grammar:
            self.matcher = self.grammar.result().follow(self.request, self.tokens)
