"""Decoders with a mixture of experts (MoE)."""

from collections.abc import Container

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import Activation, DecoderSpec, EagleSpec, MLASpec, MlpSpec, MoESpec
from appliance.models.families.dense import granite, keeping_lm_head, llama, mistral, qwen2, qwen3
from appliance.models.families.family import Config
from appliance.models.families.rope import yarn_mscale


def mixtral(config: Config) -> DecoderSpec:
    return with_moe(mistral(config), local_experts(config))


def granite_moe(config: Config) -> DecoderSpec:
    return with_moe(granite(config), local_experts(config))


def gpt_oss(config: Config) -> DecoderSpec:
    activation = Activation(
        "clamped",
        slope=getattr(config, "swiglu_alpha", 1.702),
        limit=getattr(config, "swiglu_limit", 7.0),
    )
    spec = mistral(config).with_attention(has_sinks=True).with_mlp(activation=activation)
    return with_moe(spec, replace(local_experts(config), bias=True, is_interleaved=True))


def qwen3_moe(config: Config) -> DecoderSpec:
    return with_moe(qwen3(config), qwen_experts(config), qwen_dense_layers(config))


def qwen3_vl_moe(config: Config) -> DecoderSpec:
    moe = MoESpec(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        may_be_transposed=True,
    )
    return with_moe(qwen3(config), moe, qwen_dense_layers(config))


def minimax_m2(config: Config) -> DecoderSpec:
    require(config, scoring_func=("sigmoid",), qk_norm_type=("per_layer",))
    require(config, use_qk_norm=(True,), use_routing_bias=(True,), shared_intermediate_size=(0,))
    spec = keeping_lm_head(llama(config), config).with_attention(qk_norm="full_rms")
    return with_moe(spec, replace(local_experts(config), has_correction_bias=True))


def qwen2_moe(config: Config) -> DecoderSpec:
    spec = qwen2(config).with_attention(qkv_bias=config.qkv_bias)
    moe = replace(qwen_experts(config), shared_expert_name="shared_expert", has_shared_gate=True)
    shared_size = config.shared_expert_intermediate_size
    return with_moe(spec, moe, qwen_dense_layers(config), shared_size=shared_size)


def xverse(config: Config) -> DecoderSpec:
    """Describes XVERSE, with experts or without."""
    if not getattr(config, "num_experts", None):
        return llama(config)
    moe = MoESpec(
        config.num_experts,
        config.moe_top_k,
        config.intermediate_size,
        renormalize=getattr(config, "norm_topk_prob", False),
    )
    num_shared = getattr(config, "num_shared_experts", 0) or 0
    return with_moe(llama(config), moe, shared_size=num_shared * config.intermediate_size)


def deepseek_v2(config: Config) -> DecoderSpec:
    require(config, topk_method=("greedy", "group_limited_greedy"), norm_topk_prob=(False,))
    require(config, scoring_func=("softmax",))
    moe = deepseek_experts(config)
    if config.topk_method == "greedy":
        moe = replace(moe, num_groups=1)
    return _deepseek(config, moe, range(config.first_k_dense_replace))


def deepseek_v3(config: Config) -> DecoderSpec:
    return _deepseek_v3(config, range(config.first_k_dense_replace))


def glm4_moe_lite(config: Config) -> DecoderSpec:
    kinds = enumerate(config.mlp_layer_types)
    return _deepseek_v3(config, [index for index, kind in kinds if kind != "sparse"])


def _deepseek_v3(config: Config, dense_layers: Container[int]) -> DecoderSpec:
    require(config, topk_method=("noaux_tc",), scoring_func=("sigmoid",))
    moe = replace(deepseek_experts(config), has_correction_bias=True)
    spec = _deepseek(config, moe, dense_layers)
    num_mtp_layers = getattr(config, "num_nextn_predict_layers", 0)
    return (
        replace(spec, num_mtp_layers=num_mtp_layers, mtp_layer=spec.layers[-1])
        if num_mtp_layers
        else spec
    )


def mtp(main: DecoderSpec) -> DecoderSpec:
    """Describes the multi-token prediction (MTP) head in the checkpoint of `main`."""
    if not main.mtp_layer:
        raise StartError(
            "NEXTN needs a model with num_nextn_predict_layers or mtp_num_hidden_layers: "
            "choose NGRAM"
        )
    head = EagleSpec(aux_layers=(main.num_layers,), vocab_size=main.vocab_size, is_mtp=True)
    return replace(main, layers=(main.mtp_layer,), eagle=head)


def _deepseek(config: Config, moe: MoESpec, dense_layers: Container[int]) -> DecoderSpec:
    require(config, attention_bias=(False,), moe_layer_freq=(1,))
    spec = llama(config)
    rope = replace(spec.ropes[0], is_interleaved=getattr(config, "rope_interleave", True))
    mscale = yarn_mscale(rope.factor, config.rope_parameters.get("mscale_all_dim") or 0)
    mla = MLASpec(
        kv_lora_rank=config.kv_lora_rank,
        q_lora_rank=config.q_lora_rank or 0,
        qk_nope_head_dim=config.qk_nope_head_dim,
        v_head_dim=config.v_head_dim,
    )
    spec = spec.with_attention(
        num_kv_heads=1,
        head_dim=rope.rotary_dim + mla.kv_lora_rank,
        rope=rope,
        scale=mscale**2 / (mla.qk_nope_head_dim + rope.rotary_dim) ** 0.5,
        mla=mla,
    )
    shared_size = config.moe_intermediate_size * (config.n_shared_experts or 0)
    return with_moe(spec, moe, dense_layers, shared_size=shared_size)


def with_moe(
    spec: DecoderSpec, moe: MoESpec, dense_layers: Container[int] = (), *, shared_size: int = 0
) -> DecoderSpec:
    """Returns the spec with `moe` in place of the MLPs, from which it takes its activation."""
    mlp = spec.layers[0].mlp
    assert isinstance(mlp, MlpSpec)
    shared_expert = replace(mlp, intermediate_size=shared_size) if shared_size else None
    moe = replace(moe, activation=mlp.activation, shared_expert=shared_expert)
    moe_layers = [index for index in range(spec.num_layers) if index not in dense_layers]
    return spec.with_layers(moe_layers, mlp=moe)


def local_experts(config: Config) -> MoESpec:
    return MoESpec(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)


def qwen_experts(config: Config) -> MoESpec:
    return MoESpec(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
    )


def qwen_dense_layers(config: Config) -> list[int]:
    return [
        index
        for index in range(config.num_hidden_layers)
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    ]


def deepseek_experts(config: Config) -> MoESpec:
    return MoESpec(
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
        routed_scale=config.routed_scaling_factor,
        num_groups=config.n_group or 1,
        top_k_groups=config.topk_group or 1,
    )


def require(config: Config, **supported: tuple[object, ...]) -> None:
    """Refuses an option whose value is not listed. The first value is the option's default."""
    for name, values in supported.items():
        value = getattr(config, name, values[0])
        if value not in values:
            raise StartError(f"{name} is {value!r}, which is not supported: {values[0]!r} is")
