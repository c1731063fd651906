"""The decoder's linear layers: their names in a checkpoint, their sizes and their sharding.

The layers are built from these declarations. They are apart from `layers/` because admin checks
LoRA adapters against them, and has no torch. A layer declares its other parameters itself.
"""

from collections.abc import Iterator
from itertools import product

from msgspec.structs import replace

from appliance.config.linear import LinearModule, LinearSpec, column_parallel, row_parallel
from appliance.config.model import (
    EMBEDDING,
    HEAD,
    AttentionSpec,
    DecoderSpec,
    EncoderSpec,
    IndexerSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    MoESpec,
)
from appliance.config.parallel import ParallelConfig
from appliance.config.quantization import ANY_EXPERT
from appliance.config.recurrent_layout import local_recurrent, recurrent_linears
from appliance.config.sharding import RankGroup, Section
from appliance.config.streams import (
    CONNECTIONS,
    FINAL_MIXER,
    NGRAM_MODULE,
    gate_linears,
    ngram_linear,
    share_linear,
)
from appliance.protocol.plan import cdiv

LAYERS = "model.layers"
ATTENTION = "self_attn"
INDEXER = "indexer"
MLP = "mlp"
_ADAPTER_ALIGNMENT = 16


def qkv_proj(spec: AttentionSpec, input_size: int) -> LinearSpec:
    q_head_size = 2 * spec.head_dim if spec.output_gate == "element" else spec.head_dim
    q = Section(spec.num_heads * q_head_size, spec.num_heads)
    kv = Section(spec.num_kv_heads * spec.head_dim, spec.num_kv_heads)
    outputs = {"q_proj": [q], "k_proj": [kv], "v_proj": [kv]}
    if spec.kv_source is not None:
        outputs = {"q_proj": [q]}
    elif spec.keys_are_values:
        del outputs["v_proj"]
    elif spec.has_fused_qkv:
        outputs = {"qkv_proj": [q, kv, kv]}
    modules = [column_parallel(name, "attention", input_size, *outputs[name]) for name in outputs]
    return LinearSpec(tuple(modules), spec.qkv_bias)


def output_gate_proj(spec: AttentionSpec, input_size: int) -> LinearSpec | None:
    """Declares the GEMM for the gates of attention's output, if they have one of their own."""
    match spec.output_gate:
        case "head":
            name, gates = "g_proj", Section(spec.num_heads)
        case "separate":
            name, gates = "gate_proj", Section(spec.num_heads * spec.head_dim, spec.num_heads)
        case _:
            return None
    return LinearSpec((column_parallel(name, "attention", input_size, gates),))


def index_proj(spec: IndexerSpec, input_size: int) -> LinearSpec:
    """Declares the GEMM for an indexer's queries, and its one key."""
    output_size = (spec.num_heads + 1) * spec.head_dim
    return LinearSpec((LinearModule("index_qk_proj", input_size, output_size),))


def o_proj(spec: AttentionSpec, hidden_size: int) -> LinearSpec:
    input_size = spec.num_heads * (spec.mla.v_head_dim if spec.mla else spec.head_dim)
    module = row_parallel("o_proj", "attention", input_size, hidden_size)
    return LinearSpec((module,), spec.output_bias)


def mla_input_proj(spec: AttentionSpec, input_size: int) -> LinearSpec:
    """Declares MLA's GEMM for the queries or their latent, the KV latent and the rotary key."""
    assert spec.mla
    if spec.mla.q_lora_rank:
        queries = LinearModule("q_a_proj", input_size, spec.mla.q_lora_rank)
    else:
        queries = _mla_queries("q_proj", spec, input_size)
    kv = LinearModule("kv_a_proj_with_mqa", input_size, spec.head_dim)
    return LinearSpec((queries, kv), spec.qkv_bias)


def mla_q_b_proj(spec: AttentionSpec) -> LinearSpec:
    """Declares MLA's GEMM from the queries' latent to the queries."""
    assert spec.mla
    return LinearSpec((_mla_queries("q_b_proj", spec, spec.mla.q_lora_rank),))


def mla_kv_b_proj(spec: AttentionSpec) -> LinearModule:
    """Declares MLA's matrix from the KV latent to each head's key and value."""
    assert spec.mla
    output_size = spec.num_heads * (spec.mla.qk_nope_head_dim + spec.mla.v_head_dim)
    outputs = Section(output_size, spec.num_heads)
    return column_parallel("kv_b_proj", "attention", spec.mla.kv_lora_rank, outputs)


def _mla_queries(name: str, spec: AttentionSpec, input_size: int) -> LinearModule:
    assert spec.mla
    rotary_dim = spec.head_dim - spec.mla.kv_lora_rank
    output_size = spec.num_heads * (spec.mla.qk_nope_head_dim + rotary_dim)
    return column_parallel(name, "attention", input_size, Section(output_size, spec.num_heads))


def gate_up_proj(spec: MlpSpec, hidden_size: int, group: RankGroup = "mlp") -> LinearSpec:
    half = Section(spec.intermediate_size)
    outputs = {"gate_proj": [half], "up_proj": [half]}
    if spec.has_fused_gate_up:
        outputs = {"gate_up_proj": [half, half]}
    elif not spec.activation.is_gated:
        outputs = {"up_proj": [half]}
    modules = [column_parallel(name, group, hidden_size, *outputs[name]) for name in outputs]
    return LinearSpec(tuple(modules), spec.bias)


def down_proj(spec: MlpSpec, hidden_size: int, group: RankGroup = "mlp") -> LinearSpec:
    module = row_parallel("down_proj", group, spec.intermediate_size, hidden_size)
    return LinearSpec((module,), spec.bias)


def expert_linears(spec: MoESpec, hidden_size: int) -> tuple[LinearSpec, LinearSpec]:
    """Declares one routed expert's two GEMMs: gate and up, and then down."""
    mlp = MlpSpec(spec.intermediate_size, spec.bias, spec.activation)
    size = spec.latent_size or hidden_size
    return gate_up_proj(mlp, size, "expert"), down_proj(mlp, size, "expert")


def latent_linears(spec: MoESpec, hidden_size: int) -> tuple[LinearSpec, LinearSpec]:
    """Declares the GEMMs to the routed experts' latent, and back. Every rank has all of both."""
    to_latent = LinearModule("fc1_latent_proj", hidden_size, spec.latent_size)
    from_latent = LinearModule("fc2_latent_proj", spec.latent_size, hidden_size)
    return LinearSpec((to_latent,)), LinearSpec((from_latent,))


def per_layer_linears(input_size: int, hidden_size: int) -> tuple[LinearSpec, LinearSpec]:
    """Declares the GEMMs to a layer's input from the per-layer embeddings, and back."""
    gate = LinearModule("per_layer_input_gate", hidden_size, input_size)
    projection = LinearModule("per_layer_projection", input_size, hidden_size)
    return LinearSpec((gate,)), LinearSpec((projection,))


def per_layer_model_projection(spec: DecoderSpec) -> LinearSpec:
    """Declares the GEMM from a token's embedding to the inputs of all layers."""
    size = sum(layer.per_layer_input_size for layer in spec.layers)
    return LinearSpec((LinearModule("model.per_layer_model_projection", spec.hidden_size, size),))


def layer_modules(spec: DecoderSpec, index: int) -> dict[str, LinearModule]:
    """Returns one layer's linear modules that LoRA can change, by their full names.

    Those are all but the routed experts, the router and MLA's `kv_b_proj`. The final mixer of
    several residual streams goes with the last layer.
    """
    if spec.backend and spec.backend.gemms:  # They all go with the first layer.
        gemms = () if index else spec.backend.gemms
        return {module.name: module for gemm in gemms for module in gemm.modules}
    layer = spec.layers[index]
    modules = _outer_gemm(spec, index)
    for sublayer, linear in _linears(layer, spec.hidden_size):
        modules += _named(linear, LAYERS, str(index), sublayer)
    if spec.streams and index == spec.num_layers - 1:
        for linear in gate_linears(spec.streams, spec.hidden_size):
            modules += _named(linear, FINAL_MIXER)
    return {module.name: module for module in modules}


def all_gemms(spec: DecoderSpec, *, with_mtp: bool = False) -> list[list[LinearModule]]:
    """Returns the modules of each GEMM that can be quantized, with their full names.

    One expert, whose number is `ANY_EXPERT`, stands for all routed experts.
    """
    if spec.backend and spec.backend.gemms:
        return [list(gemm.modules) for gemm in spec.backend.gemms] + [
            _named(linear, name, ANY_EXPERT)
            for name, moe in spec.backend.experts.items()
            for linear in expert_linears(moe, spec.hidden_size)
        ]
    mtp_layers = (spec.mtp_layer,) if with_mtp and spec.mtp_layer else ()
    gemms = [_outer_gemm(spec, 0)]
    for index, layer in enumerate(spec.layers + mtp_layers):
        gemms += _layer_gemms(layer, index, spec.hidden_size)
    return [gemm for gemm in gemms if gemm]


def _outer_gemm(spec: DecoderSpec, index: int) -> list[LinearModule]:
    """Returns the modules that run before the layers. They go with the first."""
    if index == 0 and spec.per_layer_embeddings:
        return list(per_layer_model_projection(spec).modules)
    return []


def _layer_gemms(layer: LayerSpec, index: int, hidden_size: int) -> list[list[LinearModule]]:
    linears = list(_linears(layer, hidden_size))
    if layer.attention and layer.attention.mla:
        linears.append((ATTENTION, LinearSpec((mla_kv_b_proj(layer.attention),))))
    if isinstance(layer.mlp, MoESpec):
        experts = "experts" if layer.mlp.is_beside_mlp else f"{MLP}.experts"
        for linear in expert_linears(layer.mlp, hidden_size):
            linears.append((f"{experts}.{ANY_EXPERT}", linear))
    return [_named(linear, LAYERS, str(index), prefix) for prefix, linear in linears]


def _named(linear: LinearSpec, *parents: str) -> list[LinearModule]:
    """Returns a GEMM's modules with their full names. An empty parent adds nothing."""
    prefix = ".".join(filter(None, parents))
    return [module._replace(name=f"{prefix}.{module.name}") for module in linear.modules]


def _linears(layer: LayerSpec, hidden_size: int) -> Iterator[tuple[str, LinearSpec]]:
    """Yields each GEMM with the name of the sublayer that has it."""
    if layer.attention:
        for linear in _attention_linears(layer.attention, hidden_size):
            yield ATTENTION, linear
        if layer.attention.indexer:
            yield f"{ATTENTION}.{INDEXER}", index_proj(layer.attention.indexer, hidden_size)
    if layer.recurrent:
        for linear in recurrent_linears(layer.recurrent, hidden_size):
            yield layer.recurrent.module_name, linear
    yield from _stream_linears(layer, hidden_size)
    if layer.per_layer_input_size:
        yield from product([""], per_layer_linears(layer.per_layer_input_size, hidden_size))

    if isinstance(layer.mlp, MoESpec):
        prefix = MLP if layer.mlp.is_beside_mlp else f"{MLP}.{layer.mlp.shared_expert_name}"
        mlp = layer.mlp.shared_expert
        if layer.mlp.latent_size:
            for linear in latent_linears(layer.mlp, hidden_size):
                yield MLP, linear
    else:
        prefix = MLP
        mlp = layer.mlp
    if mlp:
        yield prefix, gate_up_proj(mlp, hidden_size)
        yield prefix, down_proj(mlp, hidden_size)


def _stream_linears(layer: LayerSpec, hidden_size: int) -> Iterator[tuple[str, LinearSpec]]:
    if not layer.streams:
        return
    linears = *gate_linears(layer.streams, hidden_size), share_linear(layer.streams, hidden_size)
    yield from product(CONNECTIONS, linears)
    if layer.ngrams:
        yield NGRAM_MODULE, ngram_linear(layer.ngrams, layer.streams, hidden_size)


def _attention_linears(attention: AttentionSpec, hidden_size: int) -> Iterator[LinearSpec]:
    if attention.mla:
        if attention.mla.q_lora_rank:
            yield mla_q_b_proj(attention)
        yield mla_input_proj(attention, hidden_size)
    else:
        yield qkv_proj(attention, hidden_size)
    if gate_proj := output_gate_proj(attention, hidden_size):
        yield gate_proj
    yield o_proj(attention, hidden_size)


def adaptable_modules(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """Returns the (inputs, outputs) of each module that LoRA can change.

    Modules that run as one GEMM are neighbours. Admin stores a hash of this with each adapter, so
    the names, the sizes and their order must stay as they are.
    """
    if isinstance(spec, EncoderSpec):
        return {}
    if spec.backend:
        linears = (module for gemm in spec.backend.gemms for module in gemm.modules)
        return {module.name: (module.input_size, module.output_size) for module in linears}
    modules = {
        EMBEDDING: (spec.vocab_size, spec.hidden_size),
        HEAD: (spec.hidden_size, spec.vocab_size),
    }
    for index in range(spec.num_layers):
        for name, module in layer_modules(spec, index).items():
            modules[name] = (module.input_size, module.output_size)
    return modules


def packed_size(rank: int, inputs: int, outputs: int) -> int:
    """Returns the elements that one module of an adapter takes, such that the next is aligned."""
    return cdiv(rank * (inputs + outputs), _ADAPTER_ALIGNMENT) * _ADAPTER_ALIGNMENT


def num_dense_weights(spec: ModelSpec) -> int:
    """Returns the elements of the layers' matrices that every token is multiplied by."""
    if isinstance(spec, EncoderSpec):
        attention = 4 * spec.hidden_size**2
        return spec.num_layers * (attention + 2 * spec.hidden_size * spec.intermediate_size)
    total = 0
    for index, layer in enumerate(spec.layers):
        modules = list(layer_modules(spec, index).values())
        if layer.attention and layer.attention.mla:
            modules.append(mla_kv_b_proj(layer.attention))
        total += sum(module.input_size * module.output_size for module in modules)
    return total


def num_expert_weights(spec: ModelSpec) -> int:
    """Returns the elements of the matrices of all routed experts, in all layers."""
    if isinstance(spec, EncoderSpec) or not spec.moe:
        return 0
    gate_up, down = expert_linears(spec.moe, spec.hidden_size)
    per_expert = sum(each.input_size * each.output_size for each in gate_up.modules + down.modules)
    return len(spec.moe_layers) * spec.moe.num_experts * per_expert


def active_share(spec: ModelSpec) -> float:
    """Returns the share of the layers' weights that one token is multiplied by."""
    if isinstance(spec, EncoderSpec) or not spec.moe:
        return 1.0
    num_dense = num_dense_weights(spec)
    num_routed = num_expert_weights(spec)
    num_active = num_dense + num_routed * spec.moe.top_k / spec.moe.num_experts
    return num_active / (num_dense + num_routed)


def local_spec(spec: DecoderSpec, parallel: ParallelConfig) -> DecoderSpec:
    """Returns the spec with one rank's heads and widths, and still all layers and experts."""
    layers = tuple(
        replace(
            layer,
            mixer=layer.mixer and _local_mixer(layer.mixer, parallel),
            mlp=layer.mlp and _local_mlp(layer.mlp, parallel),
        )
        for layer in spec.layers
    )
    return replace(spec, layers=layers)


def local_attention(spec: AttentionSpec, parallel: ParallelConfig) -> AttentionSpec:
    """Returns the spec with one rank's heads."""
    num_ranks = parallel.attn_tp.size
    return replace(
        spec,
        num_heads=spec.num_heads // num_ranks,
        num_kv_heads=max(spec.num_kv_heads // num_ranks, 1),
    )


def _local_mixer(spec: MixerSpec, parallel: ParallelConfig) -> MixerSpec:
    if isinstance(spec, AttentionSpec):
        return local_attention(spec, parallel)
    return local_recurrent(spec, parallel)


def _local_mlp(spec: MlpSpec | MoESpec, parallel: ParallelConfig) -> MlpSpec | MoESpec:
    if isinstance(spec, MlpSpec):
        return replace(spec, intermediate_size=spec.intermediate_size // parallel.tp_size)
    return replace(
        spec,
        intermediate_size=spec.intermediate_size // parallel.moe_tp.size,
        shared_expert=spec.shared_expert and _local_mlp(spec.shared_expert, parallel),
    )
