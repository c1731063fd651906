"""Decoders with a tower that turns pictures or sound into embeddings."""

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


def text_part(config: Config) -> DecoderSpec:
    text = config.text_config
    families = {"llama": dense.llama, "mistral": dense.mistral, "qwen2": dense.qwen2}
    if not (describe := families.get(text.model_type.replace("qwen2_5_vl_text", "qwen2"))):
        raise StartError(f"a text_config of the type {text.model_type!r} is not supported")
    is_tied = getattr(config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    return replace(describe(text), tied_embeddings=is_tied)


def llava(config: Config) -> DecoderSpec:
    if (tower := config.vision_config.model_type) not in (
        "clip_vision_model",
        "siglip_vision_model",
    ):
        raise StartError(f"the vision tower {tower!r} is not supported: CLIP and SigLIP are")
    return text_part(config)


def qwen_vl(config: Config) -> DecoderSpec:
    spec, sections = text_part(config), config.text_config.rope_parameters.get("mrope_section", ())
    if len(sections) != 3 or 2 * sum(sections) != spec.rope.dims:
        raise StartError("mrope_section must divide a head's pairs in three: check config.json")
    return replace(spec, rope=replace(spec.rope, sections=tuple(sections)))


def from_original_llava(values: dict[str, Any]) -> dict[str, Any]:
    """Into `transformers`' layout. `vision_config` has been read from the tower's own folder."""
    is_tiled = values.get("image_aspect_ratio") == "anyres"
    for name, allowed in {
        "mm_projector_type": ("linear", "mlp2x_gelu", "mlp2x_gelu_Norm"),
        "image_aspect_ratio": ("square", "pad", "anyres"),
        "mm_vision_select_feature": ("patch", "cls_patch"),
        "mm_patch_merge_type": ("spatial_unpad" if is_tiled else "flat",),
        "mm_use_im_start_end": (False,),
    }.items():
        if values.get(name, allowed[0]) not in allowed:
            raise StartError(
                f"{name} is {values[name]!r}, which is not supported: {allowed[0]!r} is"
            )
    kept = "architectures", "vision_config", "image_aspect_ratio", "dtype", "torch_dtype"
    keeps_all = values.get("mm_vision_select_feature") == "cls_patch"
    return {name: values[name] for name in kept if name in values} | {
        "text_config": values | {"model_type": "llama", "vision_config": None},
        "tie_word_embeddings": values.get("tie_word_embeddings", False),
        "vision_feature_layer": values.get("mm_vision_select_layer", -2),
        "vision_feature_select_strategy": "full" if keeps_all else "default",
        "mm_projector_type": values.get("mm_projector_type", "linear"),
        "image_grid_pinpoints": values["image_grid_pinpoints"] if is_tiled else None,
    }
