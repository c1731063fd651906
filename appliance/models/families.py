"""Each family maps its Hugging Face config to a `DecoderSpec`. No torch."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, cast

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.model import (
    AttentionSpec,
    DecoderSpec,
    EagleSpec,
    EncoderSpec,
    MlpSpec,
    RopeSpec,
)

Config = Any  # A `transformers.PretrainedConfig`, whose attributes differ by family.


def llama(config: Config) -> DecoderSpec:
    if config.hidden_act not in ("silu", "swish"):
        raise StartError(f"the activation {config.hidden_act!r} is not supported: only SiLU is")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise StartError("sliding-window layers are not supported: choose a model without them")
    heads = config.num_attention_heads
    if heads % (config.num_key_value_heads or heads):
        raise StartError(f"num_key_value_heads must divide the {heads} heads: check config.json")
    bias = getattr(config, "attention_bias", False)
    rope = _rope(config)
    positions = config.max_position_embeddings
    if rope.kind == "yarn":  # Model cards add YaRN to a config and leave its length as it was.
        positions = max(positions, int(rope.original_positions * rope.factor))
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=config.num_hidden_layers,
        attention=AttentionSpec(
            heads=heads,
            kv_heads=config.num_key_value_heads or heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            qkv_bias=bias,
            output_bias=bias,
        ),
        mlp=MlpSpec(config.intermediate_size, bias=getattr(config, "mlp_bias", False)),
        rope=rope,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        max_positions=positions,
    )


def qwen2(config: Config) -> DecoderSpec:
    return llama(config).with_attention(qkv_bias=True, output_bias=False).with_mlp(bias=False)


def qwen3(config: Config) -> DecoderSpec:
    return llama(config).with_attention(qk_norm=True).with_mlp(bias=False)


def eagle3(config: Config, main: DecoderSpec) -> DecoderSpec:
    spec, options = llama(config), getattr(config, "eagle_config", None) or {}
    after = options.get("eagle_aux_hidden_state_layer_ids")  # These name layers by their outputs.
    layers = tuple(i + 1 for i in after) if after else (2, main.layers // 2, main.layers - 3)
    sizes = [(each.hidden_size, each.vocab_size) for each in (spec, main)]
    if spec.layers != 1 or sizes[0] != sizes[1] or not set(layers) <= set(range(main.layers)):
        raise StartError(
            "the draft model is not an EAGLE-3 head for this model: it must have one layer, a "
            f"width of {main.hidden_size:,} and a vocabulary of {main.vocab_size:,}, and read "
            f"from the model's {main.layers} layers"
        )
    if not options.get("use_aux_hidden_state", True):
        raise StartError("use_aux_hidden_state is off: choose a head that reads three layers")
    known = getattr(config, "draft_vocab_size", None) or spec.vocab_size
    return replace(spec, eagle=EagleSpec(layers, known))


def bert(config: Config) -> DecoderSpec:
    gelus = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
    positions = getattr(config, "position_embedding_type", "absolute")
    if config.hidden_act not in gelus or positions != "absolute" or config.is_decoder:
        raise StartError("an encoder needs GELU and absolute positions: choose another model")
    heads, gelu = config.num_attention_heads, cast(Any, gelus[config.hidden_act])
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=config.num_hidden_layers,
        attention=AttentionSpec(heads, heads, config.hidden_size // heads),
        mlp=MlpSpec(config.intermediate_size),
        rope=RopeSpec(0),
        norm_eps=config.layer_norm_eps,
        tied_embeddings=True,
        max_positions=config.max_position_embeddings,
        encoder=EncoderSpec(config.type_vocab_size, 0, gelu, ("pooler.dense", "classifier")),
    )


def roberta(config: Config) -> DecoderSpec:
    spec, first = bert(config), config.pad_token_id + 1
    assert spec.encoder
    head = "classifier.dense", "classifier.out_proj"
    own = replace(spec.encoder, first_position=first, head=head)
    return replace(spec, encoder=own, max_positions=spec.max_positions - first)


Family = Callable[[Config], DecoderSpec]
_DECODERS = {"Llama": llama, "Qwen2": qwen2, "Qwen3": qwen3}
_ENCODERS = {"Bert": bert, "XLMRoberta": roberta, "Roberta": roberta}


def _scoring(family: Family) -> Family:
    return lambda config: replace(family(config), labels=config.num_labels)


FAMILIES: Mapping[str, Family] = MappingProxyType(
    {f"{name}ForCausalLM": family for name, family in _DECODERS.items()}
    | {f"{name}ForMaskedLM": family for name, family in _ENCODERS.items()}
    | {f"{name}Model": family for name, family in (_DECODERS | _ENCODERS).items()}
    | {f"{n}ForSequenceClassification": _scoring(f) for n, f in (_DECODERS | _ENCODERS).items()}
)


def family_of(architectures: list[str]) -> Family:
    for name in architectures:
        if name in FAMILIES:
            return FAMILIES[name]
    raise StartError(
        f"the architecture {', '.join(architectures) or '(none named)'} is not supported: "
        f"choose a model of the families {', '.join(_DECODERS | _ENCODERS)}"
    )


def _rope(config: Config) -> RopeSpec:
    given = config.rope_parameters
    kind, theta = given.get("rope_type", "default"), float(given["rope_theta"])
    if given.get("partial_rotary_factor", 1.0) != 1.0:
        raise StartError("partial_rotary_factor is not supported: choose a model without it")
    match kind:
        case "default":
            return RopeSpec(theta)
        case "linear":
            return RopeSpec(theta, "linear", given["factor"])
        case "llama3":
            original = given["original_max_position_embeddings"]
            slow, fast = given["low_freq_factor"], given["high_freq_factor"]
            return RopeSpec(theta, "llama3", given["factor"], original, slow, fast)
        case "yarn":
            original = given["original_max_position_embeddings"]
            factor = given.get("factor") or config.max_position_embeddings / original
            return RopeSpec(
                theta,
                "yarn",
                factor,
                original,
                slow=given.get("beta_slow") or 1,
                fast=given.get("beta_fast") or 32,
                whole_dims=given.get("truncate", True),
                magnitude=given.get("attention_factor") or _yarn_magnitude(given, factor),
            )
    raise StartError(f"RoPE scaling {kind!r} is not supported: linear, llama3 and yarn are")


def _yarn_magnitude(given: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    if given.get("mscale") and given.get("mscale_all_dim"):
        return float((1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"]))
    return 1 + growth
