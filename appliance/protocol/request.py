"""What a front asks the engine to compute. Every value has been range-checked by then."""

from msgspec import Struct

NO_SECOND_SEGMENT = 2**31 - 1


class Sampling(Struct, frozen=True):
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_ids: frozenset[int] = frozenset()  # Includes the model's end tokens.
    seed: int = 0  # Unsigned, 64 bits.

    @property
    def has_penalties(self) -> bool:
        return bool(
            self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1.0
        )


class LogprobOptions(Struct, frozen=True):
    """Asks for the logprob of each output token."""

    top: int = 0  # Alternatives at each position.
    prompt_from: int | None = None  # Also score the prompt's tokens after this position.
    ids: tuple[int, ...] = ()  # Also score these, at each position.

    @property
    def width(self) -> int:
        """Logprobs at each position, beside the token's own."""
        return self.top + len(self.ids)


class Constraint(Struct, frozen=True):
    """Only what a grammar allows is sampled."""

    tag: str  # A structural tag as JSON, for `grammar.compiler`.
    end_ids: frozenset[int]  # The stop ids that have no text. They come only where it may end.
    min_tokens: int = 0  # For this many tokens, it ends only if nothing else is allowed.


class GrammarVocabulary(Struct, frozen=True):
    """The vocabulary for grammars, which a front writes to a file before the first constraint."""

    tokens: list[bytes]  # Empty for one that no grammar may use.
    end_ids: list[int]


class Identity(Struct, frozen=True):
    """Requests share cached KV only if their identities are equal."""

    tenant: str = ""
    salt: tuple[str, ...] = ()
    adapter: str = ""  # The digest of its content; empty for the base model.


class MediaItem(Struct, frozen=True):
    """A picture or a clip, ready for the model's tower."""

    digest: bytes
    data: bytes
    dtype: str
    shape: tuple[int, ...]
    layout: tuple[int, ...] = ()  # What else the tower must know of it.
    spans: tuple[tuple[int, int], ...] = ()  # The prompt's positions that take its embeddings.


class BootstrapRoom(Struct, frozen=True):
    """Where a request's two halves meet: one on a prefill worker, and one on a decode worker."""

    number: int  # Unsigned, 64 bits.
    peer: str = ""  # For the decode worker: the other's HOST:PORT.


class Patience(Struct, frozen=True, kw_only=True):
    """How long a tenant's callers have been seen to wait, in seconds."""

    safe_wait: float  # A request that has queued for less will still be answered in time.
    longest_wait: float  # A caller who is still there after this is not one of those who leave.
    max_running: int | None = None  # With more of its sequences running, they end too late.
    expires_at: float  # On the clock of `Request.arrived_at`.


class Request(Struct, frozen=True, tag=True):
    """One prompt and its `n` sequences, whose ids are `id` to `id + n - 1`."""

    id: int
    prompt: list[int]
    sampling: Sampling
    n: int = 1
    logprob_options: LogprobOptions | None = None
    identity: Identity = Identity()
    priority: int = 0  # Among its tenant's requests.
    weight: float = 1.0  # Of its tenant's share.
    frontend: int = 0  # Where the outputs go.
    constraint: Constraint | None = None
    embeddings: bytes = b""  # [prompt, hidden] in float32, which replace those of `prompt`.
    hidden_from: int | None = None  # Report the final hidden states from this position on.
    second_segment: int = NO_SECOND_SEGMENT  # Where the second text of an encoder's pair begins.
    is_offline: bool = False  # It gets only the capacity that others leave.
    returns_routed_experts: bool = False  # Report the experts of each position.
    media: tuple[MediaItem, ...] = ()
    # [3, prompt + 1] in int32: from each position to its time, row and column. The output's
    # positions all take the last.
    mrope_deltas: bytes = b""
    bootstrap_room: BootstrapRoom | None = None
    replica: int | None = None  # The engine that must serve it.
    arrived_at: float = 0.0  # By the host's monotonic clock. A call's prompts have the same.
    patience: Patience | None = None
    # For one sequence that goes on after its engine died: which of the `n` it was, and its output.
    sample: int = 0
    resumed: list[int] = []

    @property
    def media_hashes(self) -> dict[int, int]:
        """What the cache takes for the first token of each medium: its digest, made negative."""
        return {item.spans[0][0]: -1 - int.from_bytes(item.digest) for item in self.media}
