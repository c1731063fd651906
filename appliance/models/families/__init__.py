"""The model families, each a function from a `transformers` config to a spec. No torch."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.models.families import encoders, gemma, multimodal, transformers_backend
from appliance.models.families.decoders import DECODERS
from appliance.models.families.family import Family
from appliance.models.families.missing_blocks import find_missing_block

RERANKER_KEY = "is_original_qwen3_reranker"
_ENCODERS = {
    "Bert": Family("bert", encoders.bert),
    "XLMRoberta": Family("xlm-roberta", encoders.roberta),
    "Roberta": Family("roberta", encoders.roberta),
    "ModernBert": Family("modernbert", encoders.modernbert),
}
_TEXT = {**DECODERS, **_ENCODERS}


def _with_classifier(family: Family) -> Family:
    return family._replace(
        describe=lambda config: replace(family.describe(config), num_labels=config.num_labels)
    )


FAMILIES: Mapping[str, Family] = MappingProxyType(
    {f"{name}ForCausalLM": family for name, family in DECODERS.items()}
    | {f"{name}ForMaskedLM": family for name, family in _ENCODERS.items()}
    | {f"{name}Model": family for name, family in _TEXT.items()}
    | {
        f"{name}ForSequenceClassification": _with_classifier(family)
        for name, family in _TEXT.items()
    }
    | {f"{name}ForConditionalGeneration": family for name, family in multimodal.WITH_TOWERS.items()}
    | {"Gemma3TextModel": Family("gemma3_text", gemma.gemma3_without_head)}
    | {"LlavaLlamaForCausalLM": multimodal.ORIGINAL_LLAVA, "YiVLForCausalLM": multimodal.YI_VL}
)


def family_of(values: dict[str, Any], *, on_backend: bool = False) -> Family:
    """Returns the family of the model with this config.json.

    `on_backend` chooses the Transformers backend even for one of our own families.
    """
    if not on_backend and (family := _own_family(values)):
        return family
    architectures = values.get("architectures") or []
    model_type = values.get("model_type")
    if (
        isinstance(model_type, str)
        and transformers_backend.architecture_of(model_type) in architectures
        and ("num_attention_heads" in values or not values.get("text_config"))
    ):
        return Family(model_type, transformers_backend.describe)
    name = ", ".join(architectures) or "(none named)"
    if on_backend:
        raise StartError(f"{name} is no text decoder of `transformers`: leave --model-impl out")
    block = find_missing_block(values)
    raise StartError(
        f"the architecture {name} is not supported{f', since it needs {block}' if block else ''}: "
        "choose a decoder of `transformers`, or one of the families "
        f"{', '.join({**DECODERS, **multimodal.WITH_TOWERS, **_ENCODERS})}"
    )


def _own_family(values: dict[str, Any]) -> Family | None:
    if values.get("mm_projector_type") == "mlp2x_gelu_Norm":  # Yi-VL calls itself a LLaVA.
        return multimodal.YI_VL
    if values.get(RERANKER_KEY):  # With it, vLLM's users name a head that the checkpoint lacks.
        causal = {"architectures": ["Qwen3ForCausalLM"]}
        return DECODERS["Qwen3"]._replace(adapt=lambda values: values | causal)
    names = values.get("architectures") or []
    family = next((FAMILIES[name] for name in names if name in FAMILIES), None)
    if family and (not family.media or multimodal.has_served_tower(family, values)):
        return family
    return multimodal.text_only(values) or family
