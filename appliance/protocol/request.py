"""The request that a frontend sends to the engine. The frontend has validated every value."""

from msgspec import Struct

NO_SECOND_SEGMENT = 2**31 - 1
MAX_BANNED_LENGTH = 32  # The tokens in one of `Sampling.banned_sequences`.


class Sampling(Struct, frozen=True):
    """A request's sampling parameters and stop conditions."""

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
    allowed_ids: tuple[int, ...] = ()  # If there are any, no other token is sampled.
    banned_sequences: tuple[tuple[int, ...], ...] = ()  # No token is sampled that completes one.
    stop_ids: frozenset[int] = frozenset()  # Includes the model's EOS tokens.
    seed: int = 0  # Unsigned, 64 bits.

    @property
    def has_penalties(self) -> bool:
        return bool(
            self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1.0
        )


class LogprobOptions(Struct, frozen=True):
    """The logprobs that a request wants, beyond that of each output token."""

    top: int = 0  # The number of likeliest tokens to report at each position.
    prompt_from: int | None = None  # Also report the prompt's tokens after this position.
    ids: tuple[int, ...] = ()  # Also report these tokens, at each position.
    with_ranks: bool = False

    @property
    def width(self) -> int:
        """The number of logprobs at each position, not counting that of its own token."""
        return self.top + len(self.ids)


class Constraint(Struct, frozen=True):
    """A grammar that the output must match, for structured output."""

    tag: str  # An xgrammar structural tag, as JSON.
    end_ids: frozenset[int]  # The stop tokens without text. Allowed only where the grammar may end.
    min_tokens: int = 0  # Until then, the output ends only if the grammar allows nothing else.


class GrammarVocabulary(Struct, frozen=True):
    """The bytes of each token, for compiling grammars.

    A frontend writes it to a file before it sends its first constraint.
    """

    tokens: list[bytes]  # Empty for a token that no grammar may use.
    end_ids: list[int]


class Identity(Struct, frozen=True):
    """A request's namespace in the prefix cache: requests share KV only if theirs are equal.

    Its encoding is part of the block hashes, which KV events publish and the disk cache stores.
    """

    tenant: str = ""
    salt: tuple[str, ...] = ()
    adapter: str = ""  # The digest of the LoRA adapter's content; empty for the base model.


class MediaItem(Struct, frozen=True):
    """An image, a video or an audio clip, preprocessed for the model's tower."""

    digest: bytes
    data: bytes  # An array of this `dtype` and `shape`.
    dtype: str
    shape: tuple[int, ...]
    layout: tuple[int, ...] = ()  # Any other sizes that the tower needs.
    spans: tuple[tuple[int, int], ...] = ()  # The prompt's positions that take its embeddings.
    is_bidirectional: bool = False  # Those of a span all see each other, and so run in one step.


class BootstrapRoom(Struct, frozen=True):
    """The id that pairs a request on a prefill worker with the same one on a decode worker."""

    number: int  # Unsigned, 64 bits.
    peer: str = ""  # On the decode worker: the prefill worker's HOST:PORT.


class Patience(Struct, frozen=True, kw_only=True):
    """The timeouts of a tenant's clients in seconds, as estimated from their disconnects."""

    safe_wait: float  # A request that has queued for less will still be answered in time.
    longest_wait: float  # A client that is still connected after this has no such timeout.
    max_running: int | None = None  # With more of the tenant's sequences running, they time out.
    expires_at: float  # Of this estimate, on the clock of `Request.arrived_at`.


class Request(Struct, frozen=True, tag=True):
    """One prompt to run, with `n` sampled sequences whose ids are `id` to `id + n - 1`."""

    id: int
    prompt: list[int]
    sampling: Sampling
    n: int = 1
    logprob_options: LogprobOptions | None = None
    identity: Identity = Identity()
    priority: int = 0  # Among its tenant's requests.
    weight: float = 1.0  # Of its tenant's fair share.
    frontend: int = 0  # The id of the frontend that gets the outputs.
    constraint: Constraint | None = None
    embeddings: bytes = b""  # [prompt, hidden] in float32, which replace those of `prompt`.
    hidden_from: int | None = None  # Report the final hidden states from this position on.
    second_segment: int = NO_SECOND_SEGMENT  # Where the second text of an encoder's pair begins.
    is_offline: bool = False  # A batch job's request, which gets only idle capacity.
    returns_routed_experts: bool = False  # Report the experts of each position.
    media: tuple[MediaItem, ...] = ()
    # [3, prompt + 1] in int32: what to add to each position for its M-RoPE time, row and column.
    # All output positions take the last.
    mrope_deltas: bytes = b""
    bootstrap_room: BootstrapRoom | None = None
    replica: int | None = None  # The data-parallel replica that must serve it.
    arrived_at: float = 0.0  # On the host's monotonic clock. Equal for the prompts of one API call.
    patience: Patience | None = None
    # For one sequence that resumes after its engine died: which of the `n` it was, and its output.
    sample: int = 0
    resumed: list[int] = []

    @property
    def media_hashes(self) -> dict[int, int]:
        """The prefix cache's key for each media item's first token, by its position.

        The value is the item's digest, made negative so that it equals no token id.
        """
        return {item.spans[0][0]: -1 - int.from_bytes(item.digest) for item in self.media}
