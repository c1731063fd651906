"""A model as data: the spec of its layers, and what its files say about serving it."""

from collections.abc import Container, Iterable
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from appliance.config.linear import LinearSpec
from appliance.config.media import MediaSpec
from appliance.config.quantization import QuantSpec
from appliance.config.recurrent import RecurrentSpec
from appliance.config.streams import NgramSpec, StreamsSpec
from appliance.protocol.supervisor_status import ModelKind

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class RopeSpec(Struct, frozen=True, kw_only=True):
    """Rotary position embeddings (RoPE), with any scaling for long contexts."""

    theta: float
    rotary_dim: int  # So many dimensions are rotated, at the start of each head.
    kind: Literal["default", "linear", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    original_max_positions: int = 0
    # Frequencies that rotate more than `beta_fast` times over the original positions are kept,
    # those that rotate fewer than `beta_slow` times are divided by `factor`, and the rest blended.
    beta_slow: float = 0.0
    beta_fast: float = 0.0
    truncate: bool = True  # YaRN rounds the ends of the blend to whole dimensions.
    attention_factor: float = 1.0  # Multiplies the cosines and sines.
    short_factors: tuple[float, ...] = ()  # LongRoPE's, for short contexts
    long_factors: tuple[float, ...] = ()  # and for long ones.
    is_interleaved: bool = False  # Neighbours are rotated together, and not the two halves.
    # M-RoPE: how many frequencies follow a media item's time, its rows and its columns.
    mrope_sections: tuple[int, ...] = ()
    mrope_takes_turns: bool = False  # Interleaved M-RoPE: the frequencies follow each axis in turn.
    num_still_pairs: int = 0  # Proportional RoPE leaves so many of the slowest pairs unrotated.
    # Queries grow by this share of log(1 + position // original_max_positions), as in Llama 4.
    query_growth: float = 0.0


class MLASpec(Struct, frozen=True):
    """Multi-head latent attention (MLA).

    The one KV head holds a rotary key and then the latent, which is also the value.
    """

    kv_lora_rank: int
    q_lora_rank: int  # 0 if queries have no latent.
    qk_nope_head_dim: int  # The part of each head's key that is not rotated.
    v_head_dim: int


class IndexerSpec(Struct, frozen=True, kw_only=True):
    """Indexed attention: a token attends only to its own block, and to the best earlier ones.

    A block has one key, from the mean of its tokens' keys, which all of the indexer's heads share.
    """

    num_heads: int
    head_dim: int
    block_size: int  # In tokens. It divides a page.
    num_blocks: int  # Of the whole ones.


# "head_rms" is one RMS norm for all query heads and one for all key heads, and "weightless" the
# same with no weights. "head_layer" is a layer norm of its own for each head. "full_rms" is an RMS
# norm over all heads together.
QKNorm = Literal["none", "head_rms", "weightless", "head_layer", "full_rms"]

# A sigmoid that multiplies attention's output. With "element", `q_proj` gives each head's gates
# after its query. With "head", `g_proj` gives one for each head. With "separate", `gate_proj` gives
# one for each element.
OutputGate = Literal["none", "element", "head", "separate"]


class AttentionSpec(Struct, frozen=True, tag="attention"):
    """One layer's causal attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec | None = None
    window: int = 0  # A token sees so many tokens, itself included. 0 is all.
    qkv_bias: bool = False
    output_bias: bool = False
    has_fused_qkv: bool = False  # The checkpoint has one `qkv_proj`.
    qk_norm: QKNorm = "none"
    scale: float | None = None  # Multiplies the scores. Default: from `head_dim`.
    softcap: float = 0.0  # Squashes the scores into this bound.
    has_sinks: bool = False  # Each head has a score that stands for no token.
    mla: MLASpec | None = None
    output_gate: OutputGate = "none"
    indexer: IndexerSpec | None = None
    norms_values: bool = False  # By an RMS norm with no weight.
    keys_are_values: bool = False  # There is no `v_proj`. Values are keys before norm and RoPE.
    kv_source: int | None = None  # If given, the layer has no KV, and reads that earlier layer's.
    # An image's tokens also see its later ones, if this is not 0. None has more tokens than this.
    max_image_tokens: int = 0

    @property
    def value_dim(self) -> int:
        """The size of each head's output from the attention kernel."""
        return self.mla.kv_lora_rank if self.mla else self.head_dim

    @property
    def kv_parts(self) -> int:
        """The tensors in the KV cache: keys and values, or with MLA one for both."""
        return 1 if self.mla else 2


class Activation(Struct, frozen=True):
    """The activation of an MLP.

    GELU is its tanh form. `clamped` is gpt-oss's, the only one that has a slope and a limit.
    `relu2` is the squared ReLU, the only one that has no gate.
    """

    kind: Literal["silu", "gelu", "clamped", "relu2"] = "silu"
    slope: float = 1.0
    limit: float = 0.0

    @property
    def is_gated(self) -> bool:
        return self.kind != "relu2"


class MlpSpec(Struct, frozen=True, tag="mlp"):
    """An MLP, which has a gate if its activation does."""

    intermediate_size: int
    bias: bool = False
    activation: Activation = Activation()
    has_fused_gate_up: bool = False  # The checkpoint has one `gate_up_proj`.


class MoESpec(Struct, frozen=True, tag="moe"):
    """A mixture of experts (MoE), each of which is an MLP."""

    num_experts: int
    top_k: int  # Experts for each token.
    intermediate_size: int
    activation: Activation = Activation()
    renormalize: bool = True  # The weights of a token's experts add up to `routed_scale`.
    routed_scale: float = 1.0
    logit_scale: float = 1.0  # Of the router.
    has_correction_bias: bool = False  # Scores are sigmoids, and a bias sways the selection.
    num_groups: int = 1
    top_k_groups: int = 1  # A token's experts come from so many groups.
    bias: bool = False
    # Stacked in a checkpoint, experts are [inputs, outputs], and gate and up columns alternate.
    is_interleaved: bool = False
    may_be_transposed: bool = False  # They may be [inputs, outputs], where their shape says so.
    shared_expert: MlpSpec | None = None  # Takes every token.
    shared_expert_name: str = "shared_experts"
    has_shared_gate: bool = False
    latent_size: int = 0  # If given, the routed experts work on a projection to this size.
    # Gemma 4's: the shared expert is the layer's `mlp`, and each of the two has norms of its own.
    is_beside_mlp: bool = False


# "pre" has a norm before each sublayer, "post" one after it, and "sandwich" both. "parallel" has
# one norm, whose output goes to both sublayers. "single" has a norm and only one sublayer. "hyper"
# has a hyper-connection around each sublayer. "scaled" is Gemma 4's sandwich, which scales its sum.
NormPlacement = Literal["pre", "post", "sandwich", "parallel", "single", "hyper", "scaled"]
MixerSpec = AttentionSpec | RecurrentSpec


class LayerSpec(Struct, frozen=True, kw_only=True):
    """A decoder layer: a mixer, which moves information between tokens, and then an MLP."""

    mixer: MixerSpec | None
    mlp: MlpSpec | MoESpec | None
    norm_placement: NormPlacement = "pre"
    streams: StreamsSpec | None = None  # With "hyper". It is the same in all layers.
    ngrams: NgramSpec | None = None  # Added to the streams before the mixer, a recurrent one.
    per_layer_input_size: int = 0  # With "scaled": its part of the per-layer embeddings.

    @property
    def attention(self) -> AttentionSpec | None:
        return self.mixer if isinstance(self.mixer, AttentionSpec) else None

    @property
    def recurrent(self) -> RecurrentSpec | None:
        return None if isinstance(self.mixer, AttentionSpec) else self.mixer


class Scales(Struct, frozen=True, kw_only=True):
    """The constant factors that some families apply."""

    embedding: float = 1.0  # Multiplies tokens' embeddings.
    input: float = 1.0  # Multiplies all inputs, embeddings from a request or a tower too.
    residual: float = 1.0  # Multiplies what each sublayer adds to the residual stream.
    logits: float = 1.0
    logit_softcap: float = 0.0


class PerLayerEmbeddingSpec(Struct, frozen=True, kw_only=True):
    """A second table of embeddings, which gives each layer an input of its own."""

    vocab_size: int
    media_ids: tuple[int, ...] = ()  # These tokens take the row of `pad_id`.
    pad_id: int = 0


class EagleSpec(Struct, frozen=True, kw_only=True):
    """What makes a decoder a draft head, which reads the target model's hidden states."""

    aux_layers: tuple[int, ...]  # The target model's layers whose inputs the head reads.
    vocab_size: int  # The tokens that the head can draft.
    is_mtp: bool = False  # Multi-token prediction, which reads the final hidden states.
    # EAGLE-3's variants, under the names of their configs:
    norm_before_fc: bool = False  # The auxiliary hidden states are normed together,
    fc_norm: bool = False  # or each alone.
    norm_before_residual: bool = False  # The residual stream starts from the normed state.
    norm_output: bool = False  # The state that feeds the next draft has had the final norm.


class BackendSpec(Struct, frozen=True):
    """The modules of a decoder of `transformers` that our own replace, by their full names."""

    gemms: tuple[LinearSpec, ...] = ()
    experts: dict[str, MoESpec] = {}


class DecoderSpec(Struct, frozen=True, kw_only=True, tag="decoder"):
    """A decoder-only model."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    norm: Literal["rms", "rms + 1", "layer"] = "rms"
    norm_eps: float = 1e-6
    post_norm_eps: float | None = None  # Of a sandwich's second norms. Default: `norm_eps`.
    norms_embeddings: bool = False  # By an RMS norm with no weight. The final norm then adds no 1.
    tied_embeddings: bool = False
    per_layer_embeddings: PerLayerEmbeddingSpec | None = None
    has_towers: bool = (
        False  # The checkpoint is multimodal. Towers that are not served are skipped.
    )
    num_deepstack_layers: int = 0  # After each of the first so many, images add further features.
    scales: Scales = Scales()
    # The LM head is loaded even if the model only embeds. Stored weight versions of the families
    # that once ran on the Transformers backend include it.
    always_loads_lm_head: bool = False
    num_mtp_layers: int = 0  # By our names, these follow the last layer.
    mtp_layer: LayerSpec | None = None  # The first of them, which is the only one that runs.
    # Parts of names, each as the checkpoint has it and as we do. The first that is found applies.
    renames: tuple[tuple[str, str], ...] = ()
    ignored_prefixes: tuple[str, ...] = ()  # The checkpoint's tensors with such names are skipped.
    num_labels: int = 0  # The outputs of a classifier head.
    eagle: EagleSpec | None = None
    quantization: QuantSpec | None = None
    backend: BackendSpec | None = None  # If given, `transformers` runs the layers.

    @property
    def uses_transformers_backend(self) -> bool:
        return self.backend is not None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> dict[int, AttentionSpec]:
        """The attention of each layer that has any."""
        layers = enumerate(self.layers)
        return {index: layer.attention for index, layer in layers if layer.attention}

    @property
    def recurrent(self) -> RecurrentSpec | None:
        """A hybrid model's recurrent mixer, which is the same in all layers that have one."""
        return next((layer.recurrent for layer in self.layers if layer.recurrent), None)

    @property
    def recurrent_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.recurrent]

    @property
    def streams(self) -> StreamsSpec | None:
        return self.layers[0].streams

    @property
    def stream_size(self) -> int:
        """The width of the residual stream, or of all streams together."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def ngram_layers(self) -> dict[int, NgramSpec]:
        """The n-gram embeddings of each layer that has any. They differ only in their tables."""
        return {index: layer.ngrams for index, layer in enumerate(self.layers) if layer.ngrams}

    @property
    def attention_groups(self) -> dict[AttentionSpec, list[int]]:
        """Each distinct attention, with the layers that have it.

        RoPE and the source of the KV are left out. So the layers of a group can share a KV pool
        and an attention kernel.
        """
        groups: dict[AttentionSpec, list[int]] = {}
        for index, attention in self.attentions.items():
            groups.setdefault(replace(attention, rope=None, kv_source=None), []).append(index)
        return groups

    @property
    def window(self) -> int:
        """The longest sliding window of any layer, or 0 if none has one."""
        return max(attention.window for attention in self.attentions.values())

    @property
    def ropes(self) -> list[RopeSpec]:
        """The distinct RoPEs of the layers."""
        return list(dict.fromkeys(each.rope for each in self.attentions.values() if each.rope))

    @property
    def mrope(self) -> RopeSpec | None:
        """The layers' RoPE, if it is M-RoPE."""
        return next((rope for rope in self.ropes if rope.mrope_sections), None)

    @property
    def index_block_size(self) -> int:
        """The block size of the layers' indexer, or 0 if they have none."""
        indexers = (each.indexer for each in self.attentions.values())
        return next((indexer.block_size for indexer in indexers if indexer), 0)

    @property
    def max_image_tokens(self) -> int:
        """The largest of any layer's attention."""
        return max(attention.max_image_tokens for attention in self.attentions.values())

    @property
    def moe(self) -> MoESpec | None:
        """The MoE, which is the same in all layers that have one."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, MoESpec)), None)

    @property
    def moe_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.mlp, MoESpec)]

    def without_media(self) -> Self:
        """Returns a copy for text alone, whose M-RoPE is plain RoPE."""
        spec = replace(self, num_deepstack_layers=0).with_attention(max_image_tokens=0)
        if not self.mrope:
            return spec
        rope = replace(self.mrope, mrope_sections=(), mrope_takes_turns=False)
        return spec.with_attention(rope=rope)

    def our_name(self, name: str) -> str:
        """Returns our name for a tensor or a module of the checkpoint."""
        return _rename(name, self.renames)

    def checkpoint_name(self, name: str) -> str:
        """Returns the checkpoint's name for one of our tensors or modules."""
        return _rename(name, ((ours, theirs) for theirs, ours in self.renames))

    def with_layers(self, only: Container[int] | None = None, **changes: Any) -> Self:
        """Returns a copy with these fields changed in all layers, or in those of `only`."""
        layers = tuple(
            replace(layer, **changes) if only is None or index in only else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=layers)

    def with_attention(self, only: Container[int] | None = None, **changes: Any) -> Self:
        """Returns a copy with the attention changed in all layers, or in those of `only`."""
        layers = list(self.layers)
        for index, attention in self.attentions.items():
            if only is None or index in only:
                layers[index] = replace(layers[index], mixer=replace(attention, **changes))
        return replace(self, layers=tuple(layers))

    def with_mlp(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed in each layer's MLP or MoE."""
        layers = tuple(
            replace(layer, mlp=layer.mlp and replace(layer.mlp, **changes)) for layer in self.layers
        )
        return replace(self, layers=layers)


def _rename(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    dotted = f"{name}."  # A part may end with the dot that follows a module's name.
    for old, new in pairs:
        if old in dotted:
            return dotted.replace(old, new, 1).removesuffix(".")
    return name


class DenseSpec(Struct, frozen=True, kw_only=True):
    """A `Dense` module of sentence-transformers: a linear layer on the pooled vector."""

    subfolder: str  # Holds its weights.
    input_size: int
    output_size: int
    bias: bool
    activation: Literal["Identity", "Tanh", "ReLU", "GELU"]


class EncoderSpec(Struct, frozen=True, kw_only=True, tag="encoder"):
    """A model whose tokens all see each other. It has no KV cache, and does not generate."""

    kind: Literal["bert", "modernbert", "gemma3"]
    vocab_size: int
    hidden_size: int
    # By layer. A window counts the token itself, and reaches as far ahead as behind.
    attentions: tuple[AttentionSpec, ...]
    intermediate_size: int
    max_positions: int
    norm_eps: float
    gelu_approximation: Literal["none", "tanh"]
    num_labels: int = 0  # The outputs of a classifier head.
    # BERT's:
    num_token_types: int = 0
    position_offset: int = 0  # The row of the position table that a prompt's first token takes.
    classifier_modules: tuple[str, str] = ("", "")  # The names of the head's two linear layers.
    # ModernBERT's:
    biases: frozenset[Literal["norm", "mlp", "classifier"]] = frozenset()

    @property
    def num_layers(self) -> int:
        return len(self.attentions)


ModelSpec = DecoderSpec | EncoderSpec


class DraftModel(Struct, frozen=True):
    """The model that proposes draft tokens in speculative decoding."""

    folder: str
    spec: DecoderSpec


PoolingMode = Literal["cls", "mean", "max", "mean_sqrt_len_tokens", "lasttoken"]


class Pooling(Struct, frozen=True):
    """How a model that does not generate turns a prompt into an embedding, or into scores."""

    mode: PoolingMode
    normalizes: bool
    labels: tuple[str, ...] = ()
    is_sigmoid: bool = False  # A reranker's score goes through a sigmoid.
    prefix: str = ""  # Goes before each text.
    lowercases: bool = False
    length: int | None = None  # The most tokens that the model was tuned for.
    is_chunked: bool = True  # The engine pools each chunk of a prompt, and the frontend joins them.
    dense: tuple[DenseSpec, ...] = ()  # These follow the pooling, in an encoder's engine.
    # A causal reranker's tokens for "no" and "yes". Its score is the difference of their logits.
    verdict_ids: tuple[int, int] | None = None

    @property
    def purposes(self) -> tuple[str, ...]:
        """The tasks that the model can do."""
        if self.verdict_ids:
            return ("rerank",)
        if not self.labels:
            return ("embed",)
        return ("rerank", "classify") if len(self.labels) == 1 else ("classify",)


class ModelInfo(Struct, frozen=True):
    """All that is known of the served model.

    The supervisor reads it once, so that the engine need not import `transformers`.
    """

    folder: str
    spec: ModelSpec
    model_type: str
    architectures: list[str]
    checkpoint_dtype: str
    context_length: int
    sampled_ids: int  # Ids from here on pad the embedding table, and are never sampled.
    end_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    pooling: Pooling | None = None
    config: dict[str, Any] = {}  # config.json as it is served: with defaults and overrides.
    media: MediaSpec | None = None
    causal_reranking: Pooling | None = None  # Of a model that generates, and can also rerank.

    @property
    def vector_size(self) -> int:
        """The size of a pooled prompt: its embedding, or its scores."""
        if self.pooling and self.pooling.dense:
            return self.pooling.dense[-1].output_size
        return self.spec.num_labels or self.spec.hidden_size

    @property
    def decoder(self) -> DecoderSpec | None:
        """The spec, unless the model is an encoder."""
        return self.spec if isinstance(self.spec, DecoderSpec) else None

    @property
    def is_encoder(self) -> bool:
        return isinstance(self.spec, EncoderSpec)

    @property
    def has_tied_embeddings(self) -> bool:
        return isinstance(self.spec, DecoderSpec) and self.spec.tied_embeddings

    @property
    def has_towers(self) -> bool:
        """Whether the checkpoint is multimodal, even if only its text is served."""
        return isinstance(self.spec, DecoderSpec) and self.spec.has_towers

    @property
    def uses_transformers_backend(self) -> bool:
        return isinstance(self.spec, DecoderSpec) and self.spec.uses_transformers_backend

    @property
    def kind(self) -> ModelKind:
        if not self.pooling:
            return "reranking" if self.causal_reranking else "generation"
        kinds: dict[str, ModelKind] = {"embed": "embedding", "rerank": "reranking"}
        return kinds.get(self.pooling.purposes[0], "classification")

    @property
    def ability(self) -> str:
        """A sentence that says what the model can do, for a caller who asks for something else."""
        routes = {"embed": "/v1/embeddings", "rerank": "/v1/rerank", "classify": "/v1/classify"}
        if not self.pooling:
            also = " and rerank (/v1/rerank)" if self.causal_reranking else ""
            return f"It can generate text (/v1/chat/completions){also}"
        tasks = (f"{purpose} ({routes[purpose]})" for purpose in self.pooling.purposes)
        return "It can " + " and ".join(tasks)
