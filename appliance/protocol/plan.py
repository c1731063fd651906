"""One engine step: the plan that the scheduler gives the runner, and the result that comes back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from appliance.protocol.output import TokenLogprobs
from appliance.protocol.request import Request

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

PAGE_SIZE = 16  # Tokens in a KV page, which vLLM calls a block.
PREFIX_UNIT = 128  # Attention shares prefixes in multiples of this many tokens.
NULL_PAGE = 0  # Padding writes here, and nothing reads it.
FULL_ATTENTION = 0  # The index of the cache group that every decoder has.
NO_TOKEN = -1  # Sampled from a row with no finite logit.
REJECTED = -2  # In place of the sample of a row whose draft token was wrong.
NO_ADAPTER = -1  # In place of an adapter's slot.


def cdiv(dividend: int, divisor: int) -> int:
    """Division that rounds up."""
    return -(-dividend // divisor)


def pages_for(num_tokens: int) -> int:
    """The number of pages that hold so many tokens."""
    return cdiv(num_tokens, PAGE_SIZE)


class PrerequisiteError(Exception):
    """The failure of something that one request needs: its adapter, its grammar or its KV.

    That request ends with an error, and no other is affected.
    """

    def __init__(
        self, message: str, *, is_refusal: bool = False, is_partners: bool = False
    ) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # The fault lies in the request.
        self.is_partners = is_partners  # The fault lies with the other disaggregated worker.


class HostAdapter(Protocol):
    """A LoRA adapter in host memory, as far as the scheduler knows it."""

    @property
    def size(self) -> int:
        """The adapter's size, in elements of the device's arena."""


class GrammarMatcher(Protocol):
    """The state of one sequence in its grammar."""

    def fill(self, masks: "NDArray[np.int32]", index: int, drafts: list[int]) -> None:
        """Sets a bit in `masks[index]` for each token that may follow the committed ones.

        The masks after `index` are for what may follow each of `drafts`.
        """

    def forced(self, max_tokens: int) -> list[int]:
        """The next tokens, for as long as the grammar leaves no choice of text."""


class Grammar(Protocol):
    """A compiled grammar, which any number of sequences can follow."""

    def follow(self, request: Request, tokens: list[int]) -> GrammarMatcher:
        """A matcher that reads the sequence's `tokens` as they grow."""


class PendingKV(Protocol):
    """A prompt's KV pages on their way to host memory, from a disk or from a prefill worker."""

    def done(self) -> bool: ...

    def result(self) -> int | None:
        """The number of tokens that the prefill worker found cached, if there is such a worker.

        Raises `PrerequisiteError` if the transfer failed.
        """

    def close(self) -> None:
        """Ends the transfer, and unpins its pages."""


class PendingMedia(Protocol):
    """A media item on its way through the tower. Its embeddings last as long as this is held."""

    def done(self) -> bool: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Admission:
    """A sequence that takes over a slot on the device."""

    slot: int
    request: Request
    seed: int
    tokens: list[int]  # The prompt, and the output so far if the sequence was preempted.
    num_computed_tokens: int  # Those whose KV is in place already.
    is_resumed: bool
    adapter_slot: int = NO_ADAPTER
    attn_dp_rank: int = 0  # The DP-attention rank that holds its KV.


class ConstrainedRow(NamedTuple):
    """A row whose next token a grammar restricts."""

    row: int
    sequence_id: int
    matcher: GrammarMatcher


class AdapterLoad(NamedTuple):
    """A copy of a LoRA adapter into the device's arena."""

    slot: int
    offset: int
    adapter: HostAdapter


class PageGrant(NamedTuple):
    """New entries of a slot's page table in one cache group."""

    slot: int
    group: int
    first: int  # Where `pages` begin in the page table.
    pages: list[int]


class PageCopy(NamedTuple):
    """A copy of a partly matched page, so that its new owner can go on writing."""

    group: int
    source: int
    target: int


class PageMove(NamedTuple):
    """A copy of one page's tokens between the device and host memory, in either direction."""

    host_slot: int
    pages: tuple[int, ...]  # By cache group. The null page leaves a group out.
    # A snapshot of recurrent state is too large for `host_slot`, and is cut up among these.
    snapshot_slots: tuple[int, ...] = ()


class StateLoad(NamedTuple):
    """A copy of a snapshot into a slot's recurrent state, from which its new owner goes on."""

    slot: int
    page: int
    length: int  # The tokens that the snapshot has seen.


class Snapshot(NamedTuple):
    """A point in a prefill row at which the recurrent state goes to the page that ends there."""

    row: int
    length: int


class Span(NamedTuple):
    """Positions `start` to `stop - 1` of a row."""

    row: int
    start: int
    stop: int


class Prefix(NamedTuple):
    """Decode rows whose first tokens have the same KV."""

    length: int  # A multiple of PREFIX_UNIT.
    rows: list[int]


@dataclass(slots=True, kw_only=True)
class Plan:
    """The batch of one step, and the changes to the device's state that precede it.

    A row is some consecutive tokens of one sequence. Decodes come first, each followed by a row
    for each of its draft tokens. Then come prefill chunks of one token, and then the longer ones.
    """

    slots: list[int] = field(default_factory=list)
    query_lens: list[int] = field(default_factory=list)  # The tokens that each row computes.
    seq_lens: list[int] = field(default_factory=list)  # After the step, if no draft is rejected.
    num_decode_rows: int = 0  # Including those of draft tokens.
    # The full-attention pages of each row with more than one token.
    prefill_pages: list[list[int]] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)  # In those rows, in order.
    # Images whose tokens attend to each other both ways, from where the row or the image begins.
    image_spans: list[Span] = field(default_factory=list)
    prefixes: list[Prefix] = field(default_factory=list)  # Worth reading once for all their rows.
    constrained_rows: list[ConstrainedRow] = field(default_factory=list)
    # By the row that they follow. NO_TOKEN leaves a token to the draft model.
    draft_tokens: dict[int, list[int]] = field(default_factory=dict)
    updates_drafter: bool = False  # The draft model computes its own KV of these rows.
    has_preempted: bool = False
    # The tower may do as much work beside this step as so many prompt tokens are, rows or not.
    encoder_budget: int = 0
    media: list[PendingMedia] = field(default_factory=list)  # Held for the rows that read them.
    num_flushes: int = 0  # So far. After a flush, no encoded media item may be reused either.

    # What requests have asked to be told:
    # Each position gives the logprob of the prompt token that follows it.
    prompt_logprob_spans: list[Span] = field(default_factory=list)
    hidden_state_spans: list[Span] = field(default_factory=list)
    routed_expert_spans: list[Span] = field(default_factory=list)  # Cached positions too.

    # What happens before the rows run, in this order:
    adapter_loads: list[AdapterLoad] = field(default_factory=list)  # Even if there are no rows.
    admissions: list[Admission] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    restores: list[PageMove] = field(default_factory=list)  # From host memory.
    state_loads: list[StateLoad] = field(default_factory=list)
    grants: list[PageGrant] = field(default_factory=list)

    @property
    def kind(self) -> str:
        """The step's label in metrics and profiles."""
        return "decode" if self.num_decode_rows == len(self.slots) else "prompt"

    @property
    def num_single_token_rows(self) -> int:
        """The rows that attention treats as decodes."""
        return len(self.slots) - len(self.prefill_pages)

    @property
    def num_tokens(self) -> int:
        return sum(self.query_lens)

    @property
    def num_draft_tokens(self) -> int:
        return sum(map(len, self.draft_tokens.values()))

    def token_offset(self, row: int) -> int:
        """What turns a position in the row's sequence into an index among the step's tokens."""
        return sum(self.query_lens[: row + 1]) - self.seq_lens[row]


@dataclass(slots=True)
class StepResult:
    """What a step has computed, on the host. The dicts go by row."""

    tokens: list[int]  # One for each row; meaningless where a row ends inside its prompt.
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    hidden_states: dict[int, bytes] = field(default_factory=dict)
    routed_experts: dict[int, bytes] = field(default_factory=dict)
    expert_loads: "NDArray[np.int32] | None" = None  # Tokens, by [layer, expert slot].
