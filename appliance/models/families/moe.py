"""Decoders with routed experts."""

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import Activation, DecoderSpec, EagleSpec, ExpertsSpec, LatentSpec
from appliance.models.families.dense import Config, granite, llama, mistral, qwen2, qwen3
from appliance.models.families.rotary import yarn_growth


def mixtral(config: Config) -> DecoderSpec:
    return replace(mistral(config), experts=_local_experts(config))


def granite_moe(config: Config) -> DecoderSpec:
    return replace(granite(config), experts=_local_experts(config))


def gpt_oss(config: Config) -> DecoderSpec:
    experts = replace(_local_experts(config), bias=True, is_interleaved=True)
    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    activation = Activation("clamped", slope, limit)
    spec = replace(mistral(config), experts=experts)
    return spec.with_attention(sinks=True).with_mlp(activation=activation)


def qwen3_moe(config: Config) -> DecoderSpec:
    return replace(qwen3(config), experts=_qwen_experts(config))


def qwen2_moe(config: Config) -> DecoderSpec:
    experts = replace(
        _qwen_experts(config),
        shared_width=config.shared_expert_intermediate_size,
        shared_name="shared_expert",
        has_shared_gate=True,
    )
    return replace(qwen2(config), experts=experts).with_attention(qkv_bias=config.qkv_bias)


def xverse(config: Config) -> DecoderSpec:
    """With experts or without."""
    if not getattr(config, "num_experts", None):
        return llama(config)
    experts = ExpertsSpec(
        config.num_experts,
        config.moe_top_k,
        config.intermediate_size,
        normalizes=getattr(config, "norm_topk_prob", False),
        shared_width=config.intermediate_size * (getattr(config, "num_shared_experts", 0) or 0),
    )
    return replace(llama(config), experts=experts)


def deepseek_v2(config: Config) -> DecoderSpec:
    _require(config, topk_method=("greedy", "group_limited_greedy"), norm_topk_prob=(False,))
    _require(config, scoring_func=("softmax",))
    spec = _deepseek(config)
    return spec.with_experts(groups=1) if config.topk_method == "greedy" else spec


def deepseek_v3(config: Config) -> DecoderSpec:
    _require(config, topk_method=("noaux_tc",), scoring_func=("sigmoid",))
    spec = _deepseek(config).with_experts(is_corrected=True)
    return replace(spec, draft_layers=getattr(config, "num_nextn_predict_layers", 0) or 0)


def mtp(main: DecoderSpec) -> DecoderSpec:
    if not main.draft_layers:
        raise StartError("NEXTN needs a model with num_nextn_predict_layers: choose NGRAM")
    head = EagleSpec((main.layers,), main.vocab_size, is_mtp=True)
    return replace(main, layers=1, eagle=head).with_experts(dense_layers=frozenset())


def _deepseek(config: Config) -> DecoderSpec:
    _require(config, attention_bias=(False,), moe_layer_freq=(1,))
    spec, rank, plain = llama(config), config.kv_lora_rank, config.qk_nope_head_dim
    growth = yarn_growth(spec.rope.factor, config.rope_parameters.get("mscale_all_dim") or 0)
    experts = ExpertsSpec(
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        dense_layers=frozenset(range(config.first_k_dense_replace)),
        normalizes=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group or 1,
        kept_groups=config.topk_group or 1,
        shared_width=config.moe_intermediate_size * (config.n_shared_experts or 0),
    )
    rope = replace(spec.rope, is_interleaved=getattr(config, "rope_interleave", True))
    return replace(spec, experts=experts, rope=rope).with_attention(
        kv_heads=1,
        head_dim=rope.dims + rank,
        scale=growth**2 / (plain + rope.dims) ** 0.5,
        latent=LatentSpec(rank, config.q_lora_rank or 0, plain, config.v_head_dim),
    )


def _local_experts(config: Config) -> ExpertsSpec:
    return ExpertsSpec(
        config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    )


def _qwen_experts(config: Config) -> ExpertsSpec:
    skipped = (i for i in range(config.num_hidden_layers) if (i + 1) % config.decoder_sparse_step)
    return ExpertsSpec(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        dense_layers=frozenset([*skipped, *config.mlp_only_layers]),
        normalizes=config.norm_topk_prob,
    )


def _require(config: Config, **allowed: tuple[object, ...]) -> None:
    for name, values in allowed.items():
        if (value := getattr(config, name, values[0])) not in values:
            raise StartError(f"{name} is {value!r}, which is not supported: {values[0]!r} is")
