"""A model as data: the decoder's shape, and what its files say about generation."""

import re
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace


class RopeSpec(Struct, frozen=True):
    theta: float
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_positions: int = 0
    # Frequencies that turn more than `fast` times over the original positions are kept, those
    # that turn fewer than `slow` times are divided by `factor`, and the rest are blended.
    slow: float = 0.0
    fast: float = 0.0
    whole_dims: bool = True  # YaRN rounds the ends of the blend to whole dimensions.
    magnitude: float = 1.0


class AttentionSpec(Struct, frozen=True):
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False


class MlpSpec(Struct, frozen=True):
    width: int
    bias: bool = False


class EncoderSpec(Struct, frozen=True):
    segments: int
    first_position: int
    gelu: Literal["none", "tanh"]  # Its approximation.
    head: tuple[str, str]  # The names of the two layers that give scores.


class EagleSpec(Struct, frozen=True):
    layers: tuple[int, ...]  # Of the main model, whose inputs the head reads.
    vocab_size: int  # The tokens that it can draft.


class QuantSpec(Struct, frozen=True):
    """Of the linear layers between the embeddings and the output head."""

    method: Literal["fp8", "awq", "gptq"]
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
    labels: int = 0  # Of a score head.
    encoder: EncoderSpec | None = None  # Set for BERT's kind, which has the same sizes.
    eagle: EagleSpec | None = None  # Set for an EAGLE-3 head.
    quantization: QuantSpec | None = None

    def with_attention(self, **changes: bool) -> Self:
        return replace(self, attention=replace(self.attention, **changes))

    def with_mlp(self, **changes: bool) -> Self:
        return replace(self, mlp=replace(self.mlp, **changes))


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

    @property
    def ability(self) -> str:
        """For a caller who asks for something else."""
        routes = {"embed": "/v1/embeddings", "rerank": "/v1/rerank", "classify": "/v1/classify"}
        if not self.pooling:
            return "It can generate text (/v1/chat/completions)"
        return "It can " + " and ".join(f"{p} ({routes[p]})" for p in self.pooling.purposes)


EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def adaptable_modules(spec: DecoderSpec) -> dict[str, tuple[int, int]]:
    """The (inputs, outputs) of each module that LoRA can change. Fused ones are neighbours."""
    attention, hidden, width = spec.attention, spec.hidden_size, spec.mlp.width
    q, kv = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    layer = {
        "self_attn.q_proj": (hidden, q),
        "self_attn.k_proj": (hidden, kv),
        "self_attn.v_proj": (hidden, kv),
        "self_attn.o_proj": (q, hidden),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    modules = {EMBEDDING: (spec.vocab_size, hidden), HEAD: (hidden, spec.vocab_size)}
    for index in range(spec.layers):
        modules |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return modules


def packed_size(rank: int, inputs: int, outputs: int) -> int:
    """Elements that one module of an adapter takes, such that the next begins aligned."""
    return -(-rank * (inputs + outputs) // 16) * 16
