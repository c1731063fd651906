"""One step: what the scheduler hands the runner, and what comes back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from appliance.protocol.output import TokenLogprobs
from appliance.protocol.request import Request

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

PAGE_SIZE = 16
PREFIX_UNIT = 128
NULL_PAGE = 0  # Padding writes here, and nothing reads it.
NO_TOKEN = -1  # Sampled from a row with no finite logit.
REJECTED = -2  # In place of the sample of a row whose draft was wrong.
NO_ADAPTER = -1  # In place of an adapter's slot.


def cdiv(dividend: int, divisor: int) -> int:
    """Division that rounds up."""
    return -(-dividend // divisor)


def pages_for(num_tokens: int) -> int:
    """The number of pages that hold so many tokens."""
    return cdiv(num_tokens, PAGE_SIZE)


class PrerequisiteError(Exception):
    """What a request depends on has failed. That ends the request alone."""

    def __init__(self, message: str, is_refusal: bool = False, is_partners: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # The fault lies in the request.
        self.is_partners = is_partners  # It lies with the other worker.


class Admission(NamedTuple):
    """A sequence takes over a slot."""

    slot: int
    request: Request
    seed: int
    tokens: list[int]  # The prompt, and the output so far if it was preempted.
    computed: int  # How many of them have their KV in place.
    resumed: bool
    adapter: int = NO_ADAPTER
    attn_dp_rank: int = 0  # The ranks that hold its KV.


class HostAdapter(Protocol):
    """An adapter in host memory, of which the scheduler knows only this."""

    @property
    def size(self) -> int:
        """In elements of the device's arena."""


class GrammarMatcher(Protocol):
    def fill(self, masks: "NDArray[np.int32]", index: int, drafts: list[int]) -> None:
        """Sets a bit for each token that may follow those that have been committed.

        The masks after `index` are for what may follow each of `drafts`.
        """

    def forced(self, most: int) -> list[int]:
        """The next tokens, for as long as the grammar leaves no choice of text."""


class Grammar(Protocol):
    def follow(self, request: Request, tokens: list[int]) -> GrammarMatcher: ...


class Delivery(Protocol):
    """Pages on their way to host memory, from a disk or from another worker."""

    def done(self) -> bool: ...

    def result(self) -> int | None:
        """The tokens that the other worker found cached. It may raise `PrerequisiteError`."""

    def close(self) -> None:
        """Ends it, and lets go of its pages."""


class ConstrainedRow(NamedTuple):
    row: int
    sequence_id: int
    matcher: GrammarMatcher


class AdapterLoad(NamedTuple):
    slot: int
    offset: int
    adapter: HostAdapter


class PageGrant(NamedTuple):
    slot: int
    first: int  # Where `pages` begin in the slot's page table.
    pages: list[int]
    is_window: bool = False  # They are of the windowed layers' pool.


class PageMove(NamedTuple):
    """Between the device and a slot of host memory. Either page may be the null page."""

    slot: int
    page: int
    window_page: int


class Span(NamedTuple):
    """Positions `start` to `stop - 1` of a row."""

    row: int
    start: int
    stop: int


class Prefix(NamedTuple):
    """Rows that decode, and whose first tokens have the same KV."""

    length: int  # A multiple of PREFIX_UNIT.
    rows: list[int]


@dataclass(slots=True)
class Plan:
    """Rows of (slot, token count), the short ones of a single token first."""

    slots: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # Lengths after it, if all drafts stand.
    prefill_pages: list[list[int]] = field(default_factory=list)  # The pages of each long row.
    prefixes: list[Prefix] = field(default_factory=list)  # Worth reading once for all rows.
    spans: list[Span] = field(default_factory=list)  # Each scores the prompt token that follows.
    taps: list[Span] = field(default_factory=list)  # Their hidden states are reported.
    routed_experts: list[Span] = field(default_factory=list)  # Their experts are, cached ones' too.
    constrained_rows: list[ConstrainedRow] = field(default_factory=list)
    # By row, the drafts that have the rows after it. NO_TOKEN leaves one to the draft model.
    chains: dict[int, list[int]] = field(default_factory=dict)
    feeds_drafter: bool = False
    decode_rows: int = 0  # They come first, drafts' included.
    preempted: bool = False
    flushes: int = 0  # So far. After one, no encoded medium may be reused either.
    # Applied before the rows run:
    loads: list[AdapterLoad] = field(default_factory=list)  # Even if there are no rows.
    admissions: list[Admission] = field(default_factory=list)
    grants: list[PageGrant] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from page, to page)
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    restores: list[PageMove] = field(default_factory=list)  # After the copies.

    @property
    def kind(self) -> str:
        return "decode" if self.decode_rows == len(self.slots) else "prompt"

    @property
    def short_rows(self) -> int:
        return len(self.slots) - len(self.prefill_pages)

    @property
    def drafts(self) -> int:
        return sum(map(len, self.chains.values()))

    def shift(self, row: int) -> int:
        """From a position in the row's sequence to its index among the step's tokens."""
        return sum(self.counts[: row + 1]) - self.ends[row]


@dataclass(slots=True)
class StepResult:
    tokens: list[int]  # One for each row; meaningless where a row ends inside its prompt.
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)  # By row.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # By row.
    hidden: dict[int, bytes] = field(default_factory=dict)  # By row.
    routed_experts: dict[int, bytes] = field(default_factory=dict)  # By row.
    expert_loads: "NDArray[np.int32] | None" = None  # Tokens, by [layer, slot of an expert].
