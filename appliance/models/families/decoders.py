"""The decoders that run natively, by the stem of their architecture's name and by their type."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from appliance.config.model import ModelSpec
from appliance.models.families import dense, gemma, lfm, mamba, moe, qwen4, qwen_next
from appliance.models.families.family import Config, Family

_OUTER_KEYS = (
    "architectures",
    "dtype",
    "torch_dtype",
    "tie_word_embeddings",
    "quantization_config",
    "id2label",
)


def text_values(values: dict[str, Any]) -> dict[str, Any]:
    """Converts a multimodal config.json to that of its text model. Any other stays as it is."""
    text: dict[str, Any] = values.get("text_config") or values
    return text | {key: values[key] for key in _OUTER_KEYS if values.get(key) is not None}


DECODERS: Mapping[str, Family] = MappingProxyType(
    {
        "Llama": Family("llama", dense.llama),
        "TorchNativeLlama": Family("llama", dense.llama),
        "Mistral": Family("mistral", dense.mistral),
        "Ministral3": Family("ministral3", dense.ministral3),
        "Qwen2": Family("qwen2", dense.qwen2),
        "Qwen3": Family("qwen3", dense.qwen3),
        "Gemma2": Family("gemma2", gemma.gemma2),
        "Gemma3": Family("gemma3_text", gemma.gemma3),
        "Gemma4": Family("gemma4_text", gemma.gemma4),
        "Gemma4Unified": Family("gemma4_unified_text", gemma.gemma4),
        "Phi3": Family("phi3", dense.phi3),
        "Granite": Family("granite", dense.granite),
        "StableLm": Family("stablelm", dense.stablelm),
        "Olmo2": Family("olmo2", dense.olmo2),
        "SmolLM3": Family("smollm3", dense.smollm3),
        "Xverse": Family("llama", moe.xverse),
        "XverseMoe": Family("llama", moe.xverse),
        "Mixtral": Family("mixtral", moe.mixtral),
        "Qwen2Moe": Family("qwen2_moe", moe.qwen2_moe),
        "Qwen3Moe": Family("qwen3_moe", moe.qwen3_moe),
        "GraniteMoe": Family("granitemoe", moe.granite_moe),
        "DeepseekV2": Family("deepseek_v2", moe.deepseek_v2),
        "DeepseekV3": Family("deepseek_v3", moe.deepseek_v3),
        "Glm4MoeLite": Family("glm4_moe_lite", moe.glm4_moe_lite),
        "MiniMaxM2": Family("minimax_m2", moe.minimax_m2),
        "GptOss": Family("gpt_oss", moe.gpt_oss),
        "Lfm2": Family("lfm2", lfm.lfm2),
        "Lfm2Moe": Family("lfm2_moe", lfm.lfm2_moe),
        "Lfm3": Family("lfm3", lfm.lfm3),
        "Qwen3Next": Family("qwen3_next", qwen_next.qwen3_next),
        "Qwen3_5": Family("qwen3_5_text", qwen_next.qwen3_5, text_values),
        "Qwen3_5Moe": Family("qwen3_5_moe_text", qwen_next.qwen3_5_moe, text_values),
        "Qwen4": Family("qwen4_text", qwen4.qwen4, text_values),
        "Qwen4Moe": Family("qwen4_moe_text", qwen4.qwen4_moe, text_values),
        "NemotronH": Family("nemotron_h", mamba.nemotron_h),
        "GraniteMoeHybrid": Family("granitemoehybrid", mamba.granite_hybrid),
    }
)

# What a multimodal config's `text_config` may be. Of families of one type, the first counts.
TEXT_MODELS: Mapping[str, Callable[[Config], ModelSpec]] = MappingProxyType(
    {family.model_type: family.describe for family in reversed([*DECODERS.values()])}
    | {
        "muse_glimmer_text": dense.muse_glimmer,
        "qwen2_5_vl_text": dense.qwen2,
        "qwen3_vl_text": dense.qwen3,
        "qwen3_vl_moe_text": moe.qwen3_vl_moe,
    }
)
