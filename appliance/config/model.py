"""A model as data: the decoder's shape, and what its files say about generation."""

import re
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from appliance.config.media import MediaSpec


class RopeSpec(Struct, frozen=True):
    theta: float
    dims: int  # That turn, at the start of each head.
    kind: Literal["default", "linear", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    original_positions: int = 0
    # Frequencies that turn more than `fast` times over the original positions are kept, those
    # that turn fewer than `slow` times are divided by `factor`, and the rest are blended.
    slow: float = 0.0
    fast: float = 0.0
    whole_dims: bool = True  # YaRN rounds the ends of the blend to whole dimensions.
    magnitude: float = 1.0
    factors: tuple[tuple[float, ...], ...] = ()  # LongRoPE's, for short and for long contexts.
    is_interleaved: bool = False  # Neighbours turn together, and not the two halves.
    sections: tuple[int, ...] = ()  # Frequencies that follow a medium's time, rows and columns.


class LatentSpec(Struct, frozen=True):
    """MLA. The one KV head is a rotary key and then the latent, which is also the value."""

    rank: int
    query_rank: int  # 0 if queries have no latent.
    plain_dim: int  # Of each head's key, beside the rotary part.
    value_dim: int


class AttentionSpec(Struct, frozen=True):
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # One RMS norm for all query heads, and one for all key heads.
    head_norms: bool = False  # A layer norm for each of them.
    scale: float | None = None  # Of the scores. Default: from `head_dim`.
    cap: float = 0.0  # Squashes the scores into this bound.
    sinks: bool = False  # Each head has a score that stands for no token.
    latent: LatentSpec | None = None

    @property
    def value_dim(self) -> int:
        return self.latent.rank if self.latent else self.head_dim

    @property
    def kv_parts(self) -> int:
        return 1 if self.latent else 2


class Activation(Struct, frozen=True):
    """Of the gate. GELU is its tanh form; `clamped` is gpt-oss's, which has the two numbers."""

    kind: Literal["silu", "gelu", "clamped"] = "silu"
    slope: float = 1.0
    limit: float = 0.0


class MlpSpec(Struct, frozen=True):
    width: int
    bias: bool = False
    activation: Activation = Activation()


class ExpertsSpec(Struct, frozen=True):
    count: int
    chosen: int  # For each token.
    width: int
    dense_layers: frozenset[int] = frozenset()
    normalizes: bool = True  # The chosen experts' shares add up to `scale`.
    scale: float = 1.0
    is_corrected: bool = False  # Scores are sigmoids, and a bias sways the choice.
    groups: int = 1
    kept_groups: int = 1  # A token's experts come from this many.
    bias: bool = False
    is_interleaved: bool = False  # Stacked, they are [inputs, outputs], gate and up by turns.
    shared_width: int = 0  # Of an expert that takes every token.
    shared_name: str = "shared_experts"
    has_shared_gate: bool = False


class Scales(Struct, frozen=True):
    embedding: float = 1.0  # Of tokens' embeddings.
    input: float = 1.0  # Of given embeddings too.
    residual: float = 1.0  # Of what attention and each MLP add.
    logits: float = 1.0
    logit_cap: float = 0.0


class EncoderSpec(Struct, frozen=True):
    segments: int
    first_position: int
    gelu: Literal["none", "tanh"]  # Its approximation.
    head: tuple[str, str]  # The names of the two layers that give scores.


class EagleSpec(Struct, frozen=True):
    layers: tuple[int, ...]  # Of the main model, whose inputs the head reads.
    vocab_size: int  # The tokens that it can draft.
    is_mtp: bool = False  # DeepSeek's, which reads the final hidden states.


class QuantSpec(Struct, frozen=True):
    """Of the linear layers between the embeddings and the output head."""

    method: Literal["fp8", "awq", "gptq", "mxfp4"]
    group: int = 0  # Inputs that share a scale; 0 is all.
    block_rows: int = 1  # Outputs that share it, in the checkpoint.
    kept: tuple[str, ...] = ()  # Modules that are not quantized: parts of names, or "re:PATTERN".
    converts: bool = False  # The checkpoint is in 16 bits.
    is_reordered: bool = False  # GPTQ's `g_idx` says which inputs make a group.
    zero_shift: int = 0  # GPTQ's first format stores each zero point less one.

    @property
    def bits(self) -> int:
        return 8 if self.method == "fp8" else 4

    def covers(self, module: str) -> bool:
        if self.method == "mxfp4":
            return ".experts." in module
        return not any(
            re.match(name[3:], module) if name.startswith("re:") else f".{name}." in f".{module}."
            for name in self.kept
        )


class DecoderSpec(Struct, frozen=True):
    vocab_size: int
    hidden_size: int
    layers: int
    attention: AttentionSpec
    mlp: MlpSpec
    rope: RopeSpec
    norm_eps: float
    tied_embeddings: bool
    max_positions: int
    norm: Literal["rms", "rms + 1", "layer"] = "rms"
    block: Literal["serial", "parallel", "sandwich"] = "serial"
    scales: Scales = Scales()
    window: int = 0  # Tokens that the `windowed` layers see, a token's own included.
    windowed: frozenset[int] = frozenset()
    window_rope: RopeSpec | None = None  # Theirs, if it is not `rope`.
    experts: ExpertsSpec | None = None
    is_joined: bool = False  # Its checkpoints have `qkv_proj` and `gate_up_proj`.
    draft_layers: int = 0  # They follow the last layer in a checkpoint.
    unused: tuple[str, ...] = ()  # How the names begin of a checkpoint's tensors that we skip.
    labels: int = 0  # Of a score head.
    encoder: EncoderSpec | None = None  # Set for BERT's kind, which has the same sizes.
    eagle: EagleSpec | None = None  # Set for a head that drafts.
    quantization: QuantSpec | None = None
    uses_transformers_backend: bool = False  # `transformers` runs all of it but attention.

    def with_attention(self, **changes: object) -> Self:
        return replace(self, attention=replace(self.attention, **changes))

    def with_mlp(self, **changes: object) -> Self:
        return replace(self, mlp=replace(self.mlp, **changes))

    def with_experts(self, **changes: object) -> Self:
        return replace(self, experts=self.experts and replace(self.experts, **changes))

    def experts_of(self, layer: int) -> ExpertsSpec | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None

    def rope_of(self, layer: int) -> RopeSpec:
        return (layer in self.windowed and self.window_rope) or self.rope


class DraftModel(Struct, frozen=True):
    folder: str
    spec: DecoderSpec


PoolingMode = Literal["cls", "mean", "max", "mean_sqrt_len_tokens", "lasttoken"]


class Pooling(Struct, frozen=True):
    """How a model that does not generate turns a prompt into an embedding, or into scores."""

    mode: PoolingMode
    normalizes: bool
    labels: tuple[str, ...] = ()
    is_sigmoid: bool = False  # Of a reranker's score.
    prefix: str = ""  # Of each text.
    lowercases: bool = False
    length: int | None = None  # The most tokens that it was tuned for.

    @property
    def purposes(self) -> tuple[str, ...]:
        return {0: ("embed",), 1: ("rerank", "classify")}.get(len(self.labels), ("classify",))


class ModelInfo(Struct, frozen=True):
    """Read once, by the supervisor, so that the engine never imports `transformers`."""

    folder: str
    spec: DecoderSpec
    model_type: str
    architectures: list[str]
    checkpoint_dtype: str
    context_length: int
    sampled_ids: int  # Ids from here on pad the embedding table, and are never sampled.
    end_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    pooling: Pooling | None = None
    config: dict[str, Any] = {}  # As it is served: with defaults and overrides.
    media: MediaSpec | None = None

    @property
    def ability(self) -> str:
        """For a caller who asks for something else."""
        routes = {"embed": "/v1/embeddings", "rerank": "/v1/rerank", "classify": "/v1/classify"}
        if not self.pooling:
            return "It can generate text (/v1/chat/completions)"
        return "It can " + " and ".join(f"{p} ({routes[p]})" for p in self.pooling.purposes)


EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
