"""Decoders with a tower that turns images or audio into embeddings."""

from typing import Any

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.media import MediaSpec
from appliance.config.model import DecoderSpec
from appliance.models.families import dense
from appliance.models.families.dense import Config

LLAVA = MediaSpec("llava", {"image": "<image>"}, "vicuna_v1.1")
YI_VL = MediaSpec("llava", {"image": "<image_placeholder>"}, "yi-vl")
SMOLVLM = MediaSpec("smolvlm", {"image": "<image>"})
QWEN_VL = MediaSpec("qwen_vl", {"image": "<|image_pad|>", "video": "<|video_pad|>"})
QWEN_AUDIO = MediaSpec("qwen_audio", {"audio": "<|AUDIO|>"})
_TEXT_FAMILIES = {
    "llama": dense.llama,
    "mistral": dense.mistral,
    "qwen2": dense.qwen2,
    "qwen2_5_vl_text": dense.qwen2,
}


def text_model(config: Config) -> DecoderSpec:
    """Describes the decoder in a config's `text_config`."""
    text = config.text_config
    if text.model_type not in _TEXT_FAMILIES:
        raise StartError(f"a text_config of the type {text.model_type!r} is not supported")
    is_tied = getattr(config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    return replace(_TEXT_FAMILIES[text.model_type](text), tied_embeddings=is_tied)


def llava(config: Config) -> DecoderSpec:
    tower = config.vision_config.model_type
    if tower not in ("clip_vision_model", "siglip_vision_model"):
        raise StartError(f"the vision tower {tower!r} is not supported: CLIP and SigLIP are")
    return text_model(config)


def qwen_vl(config: Config) -> DecoderSpec:
    spec = text_model(config)
    (rope,) = spec.ropes
    sections = tuple(config.text_config.rope_parameters.get("mrope_section", ()))
    if len(sections) != 3 or 2 * sum(sections) != rope.rotary_dim:
        raise StartError("mrope_section must divide a head's pairs in three: check config.json")
    return spec.with_attention(rope=replace(rope, mrope_sections=sections))


def from_original_llava(values: dict[str, Any]) -> dict[str, Any]:
    """Converts the original LLaVA's config.json to the layout of `transformers`.

    Its `vision_config` has already been read from the tower's own folder.
    """
    is_tiled = values.get("image_aspect_ratio") == "anyres"
    supported = {
        "mm_projector_type": ("linear", "mlp2x_gelu", "mlp2x_gelu_Norm"),
        "image_aspect_ratio": ("square", "pad", "anyres"),
        "mm_vision_select_feature": ("patch", "cls_patch"),
        "mm_patch_merge_type": ("spatial_unpad" if is_tiled else "flat",),
        "mm_use_im_start_end": (False,),
    }
    for name, allowed in supported.items():
        if values.get(name, allowed[0]) not in allowed:
            raise StartError(
                f"{name} is {values[name]!r}, which is not supported: {allowed[0]!r} is"
            )
    copied = ("architectures", "vision_config", "image_aspect_ratio", "dtype", "torch_dtype")
    keeps_cls = values.get("mm_vision_select_feature") == "cls_patch"
    return {name: values[name] for name in copied if name in values} | {
        "text_config": values | {"model_type": "llama", "vision_config": None},
        "tie_word_embeddings": values.get("tie_word_embeddings", False),
        "vision_feature_layer": values.get("mm_vision_select_layer", -2),
        "vision_feature_select_strategy": "full" if keeps_cls else "default",
        "mm_projector_type": values.get("mm_projector_type", "linear"),
        "image_grid_pinpoints": values["image_grid_pinpoints"] if is_tiled else None,
    }
