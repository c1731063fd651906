"""Any other decoder of `transformers`, of which the spec describes only the KV cache and sizes."""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from appliance.config.errors import StartError
from appliance.config.model import AttentionSpec, BackendSpec, DecoderSpec, LayerSpec, MlpSpec
from appliance.models.families.dense import with_windows
from appliance.models.families.family import Config
from appliance.models.families.missing_blocks import find_missing_block

_REQUIRED = ("hidden_size", "num_hidden_layers", "max_position_embeddings")


def architecture_of(model_type: str) -> str | None:
    """Returns the name of the causal LM that `transformers` has for this type of model."""
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)


def describe(config: Config) -> DecoderSpec:
    """Reads the attention's shape, which `TransformersDecoder` checks against the real layers."""
    _check_supported(config)
    num_heads = config.num_attention_heads
    attention = AttentionSpec(
        num_heads,
        num_kv_heads=getattr(config, "num_key_value_heads", None) or num_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // num_heads,
        softcap=getattr(config, "attn_logit_softcapping", None) or 0,
    )
    mlp = MlpSpec(getattr(config, "intermediate_size", None) or 4 * config.hidden_size)
    spec = DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=(LayerSpec(mixer=attention, mlp=mlp),) * config.num_hidden_layers,
        max_positions=config.max_position_embeddings,
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
        backend=BackendSpec(),
    )
    return with_windows(spec, config)


def _check_supported(config: Config) -> None:
    architecture = config.architectures[0]
    if block := find_missing_block(config.to_dict()):
        raise StartError(f"{architecture} is not supported, since it needs {block}")
    if not getattr(config, "num_attention_heads", None):
        raise StartError(
            f"{architecture} is not supported, since it needs layers with no attention"
        )
    for name in _REQUIRED:
        if not getattr(config, name, None):
            raise StartError(f"{architecture} is not supported: its config has no {name}")
    # `transformers` chooses LongRoPE's factors by the longest sequence in the batch.
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise StartError(f"{architecture} is not supported with longrope")
