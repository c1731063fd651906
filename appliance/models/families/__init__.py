"""The model families, each a function from a `transformers` config to a spec. No torch."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.media import MediaSpec
from appliance.config.model import DecoderSpec, ModelSpec
from appliance.models.families import (
    dense,
    encoders,
    lfm,
    mamba,
    moe,
    multimodal,
    qwen4,
    qwen_next,
    transformers_backend,
)
from appliance.models.families.dense import Config


class Family(NamedTuple):
    """How to read the config of one architecture."""

    model_type: str  # Names the class in `transformers` that reads the config.
    describe: Callable[[Config], ModelSpec]
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict  # Makes config.json fit that class.
    media: MediaSpec | None = None


_DECODERS = {
    "Llama": Family("llama", dense.llama),
    "TorchNativeLlama": Family("llama", dense.llama),
    "Mistral": Family("mistral", dense.mistral),
    "Qwen2": Family("qwen2", dense.qwen2),
    "Qwen3": Family("qwen3", dense.qwen3),
    "Gemma2": Family("gemma2", dense.gemma2),
    "Gemma3": Family("gemma3_text", dense.gemma3),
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
    "GptOss": Family("gpt_oss", moe.gpt_oss),
    "Lfm2": Family("lfm2", lfm.lfm2),
    "Lfm2Moe": Family("lfm2_moe", lfm.lfm2_moe),
    "Lfm3": Family("lfm3", lfm.lfm3),
    "Qwen3Next": Family("qwen3_next", qwen_next.qwen3_next),
    "Qwen3_5": Family("qwen3_5_text", qwen_next.qwen3_5, qwen_next.text_values),
    "Qwen3_5Moe": Family("qwen3_5_moe_text", qwen_next.qwen3_5_moe, qwen_next.text_values),
    "Qwen4": Family("qwen4_text", qwen4.qwen4, qwen_next.text_values),
    "Qwen4Moe": Family("qwen4_moe_text", qwen4.qwen4_moe, qwen_next.text_values),
    "NemotronH": Family("nemotron_h", mamba.nemotron_h),
    "GraniteMoeHybrid": Family("granitemoehybrid", mamba.granite_hybrid),
}
_ENCODERS = {
    "Bert": Family("bert", encoders.bert),
    "XLMRoberta": Family("xlm-roberta", encoders.roberta),
    "Roberta": Family("roberta", encoders.roberta),
}
_WITH_TOWERS = {
    "Llava": Family("llava", multimodal.llava, media=multimodal.LLAVA),
    "LlavaNext": Family("llava_next", multimodal.llava, media=multimodal.LLAVA),
    "Idefics3": Family("idefics3", multimodal.text_model, media=multimodal.SMOLVLM),
    "SmolVLM": Family("smolvlm", multimodal.text_model, media=multimodal.SMOLVLM),
    "Qwen2_5_VL": Family("qwen2_5_vl", multimodal.qwen_vl, media=multimodal.QWEN_VL),
    "Qwen2Audio": Family("qwen2_audio", multimodal.text_model, media=multimodal.QWEN_AUDIO),
}
# These are served without their towers.
_TEXT_ONLY = {name: _DECODERS[name] for name in ("Qwen3_5", "Qwen3_5Moe", "Qwen4", "Qwen4Moe")}
_LLAVA = Family("llava", multimodal.llava, multimodal.from_original_llava, multimodal.LLAVA)
_YI_VL = _LLAVA._replace(media=multimodal.YI_VL)


def _with_classifier(family: Family) -> Family:
    return family._replace(
        describe=lambda config: replace(family.describe(config), num_labels=config.num_labels)
    )


def _gemma3_text(config: Config) -> DecoderSpec:
    """Describes the text model of Gemma 3's larger checkpoints, whose tower is not served."""
    tower_prefixes = ("vision_tower.", "multi_modal_projector.")
    return replace(dense.gemma3(config.text_config), ignored_prefixes=tower_prefixes)


FAMILIES: Mapping[str, Family] = MappingProxyType(
    {f"{name}ForCausalLM": family for name, family in _DECODERS.items()}
    | {f"{name}ForMaskedLM": family for name, family in _ENCODERS.items()}
    | {f"{name}Model": family for name, family in (_DECODERS | _ENCODERS).items()}
    | {
        f"{name}ForSequenceClassification": _with_classifier(family)
        for name, family in (_DECODERS | _ENCODERS).items()
    }
    | {
        f"{name}ForConditionalGeneration": family
        for name, family in (_WITH_TOWERS | _TEXT_ONLY).items()
    }
    | {"LlavaLlamaForCausalLM": _LLAVA, "YiVLForCausalLM": _YI_VL}
    | {"Gemma3ForConditionalGeneration": Family("gemma3", _gemma3_text)}
)


def family_of(values: dict[str, Any]) -> Family:
    """Returns the family of the model with this config.json."""
    architectures = values.get("architectures") or []
    model_type = values.get("model_type")
    if values.get("mm_projector_type") == "mlp2x_gelu_Norm":  # Yi-VL calls itself a LLaVA.
        return _YI_VL
    for name in architectures:
        if name in FAMILIES:
            return FAMILIES[name]
    if (
        isinstance(model_type, str)
        and transformers_backend.architecture_of(model_type) in architectures
    ):
        return Family(model_type, transformers_backend.describe)
    raise StartError(
        f"the architecture {', '.join(architectures) or '(none named)'} is not supported: choose "
        "a decoder of `transformers`, or one of the families "
        f"{', '.join(_DECODERS | _WITH_TOWERS | _ENCODERS)}"
    )
