"""Decoders with a tower that turns images or audio into embeddings."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from appliance.config.errors import StartError
from appliance.config.media import MediaSpec, Modality
from appliance.config.model import DecoderSpec
from appliance.models.families.decoders import TEXT_MODELS, text_values
from appliance.models.families.dense import sliding_layers
from appliance.models.families.family import Config, Family

_QWEN_PLACEHOLDERS: dict[Modality, str] = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_LLAVA = MediaSpec("llava", {"image": "<image>"}, "vicuna_v1.1")
_SMOLVLM = MediaSpec("smolvlm", {"image": "<image>"})
_QWEN_VL = MediaSpec("qwen_vl", _QWEN_PLACEHOLDERS)
_QWEN3_VL = MediaSpec("qwen3_vl", _QWEN_PLACEHOLDERS)
_QWEN_AUDIO = MediaSpec("qwen_audio", {"audio": "<|AUDIO|>"})
_GEMMA3 = MediaSpec("gemma3", {"image": "<start_of_image>"})
_GEMMA4 = MediaSpec("gemma4", {"image": "<|image|>"})
_GEMMA4_UNIFIED = MediaSpec("gemma4_unified", {"image": "<|image|>"})
_PIXTRAL = MediaSpec("pixtral", {"image": "[IMG]"})
_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")
_MAX_GEMMA4_IMAGE_TOKENS = 1120  # The most that its processor may be set to.
_TYPE_ALIASES: Mapping[str, str] = MappingProxyType({"kimi_k2": "deepseek_v3"})
# These run their text model in another way than it runs alone.
_NOT_PLAIN_WRAPPERS = ("paligemma", "colpali", "pi0", "pi05")


def has_served_tower(family: Family, values: dict[str, Any]) -> bool:
    """Whether a config of a family that has a tower describes one that we can run."""
    assert family.media
    if "text_config" not in values and values.get("model_type") in TEXT_MODELS:
        return False
    vision = values.get("vision_config", {})
    if family.media.kind == "llava" and vision:
        return vision.get("model_type", _LLAVA_TOWERS[0]) in _LLAVA_TOWERS
    return family.media.kind not in ("gemma4", "gemma4_unified") or bool(vision)


def text_only(values: dict[str, Any]) -> Family | None:
    """Returns the family of a multimodal model's text model alone, if it is one of ours."""
    text = values.get("text_config") or values
    model_type = str(text.get("model_type")) if isinstance(text, dict) else ""
    model_type = _TYPE_ALIASES.get(model_type, model_type)
    is_wrapper = any(
        name.endswith("ForConditionalGeneration") for name in values.get("architectures") or ()
    )
    is_plain = (
        not values.get("is_encoder_decoder") and values.get("model_type") not in _NOT_PLAIN_WRAPPERS
    )
    if not (is_wrapper and is_plain and model_type in TEXT_MODELS):
        return None
    return Family(model_type, _describe_text, text_values)


def _describe_text(text: Config) -> DecoderSpec:
    if text.model_type not in TEXT_MODELS:
        raise StartError(f"a text_config of the type {text.model_type!r} is not supported")
    spec = TEXT_MODELS[text.model_type](text)
    assert isinstance(spec, DecoderSpec)
    return replace(spec, has_towers=True)


def _text_model(config: Config) -> DecoderSpec:
    """Describes the decoder in a config's `text_config`."""
    text = config.text_config
    is_tied = getattr(config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    return replace(_describe_text(text), tied_embeddings=is_tied)


def _llava(config: Config) -> DecoderSpec:
    tower = config.vision_config.model_type
    if tower not in _LLAVA_TOWERS:
        raise StartError(f"the vision tower {tower!r} is not supported: CLIP and SigLIP are")
    return _text_model(config)


def _qwen_vl(config: Config) -> DecoderSpec:
    spec = _text_model(config)
    (rope,) = spec.ropes
    sections = tuple(config.text_config.rope_parameters.get("mrope_section", ()))
    if len(sections) != 3 or 2 * sum(sections) != rope.rotary_dim:
        raise StartError("mrope_section must divide a head's pairs in three: check config.json")
    return spec.with_attention(rope=replace(rope, mrope_sections=sections))


def _qwen3_vl(config: Config) -> DecoderSpec:
    """Describes Qwen3-VL, and Qwen3.5 and later, which have its tower without DeepStack."""
    spec = _text_model(config)
    default = (11, 11, 10) if spec.recurrent else (24, 20, 20)
    sections = tuple(config.text_config.rope_parameters.get("mrope_section", default))
    if len(sections) != 3:
        raise StartError("mrope_section must divide a head's pairs in three: check config.json")
    rope = replace(spec.ropes[0], mrope_sections=sections, mrope_takes_turns=True)
    if not spec.recurrent:
        num_layers = len(config.vision_config.deepstack_visual_indexes)
        spec = replace(spec, num_deepstack_layers=num_layers)
    return spec.with_attention(rope=rope)


def _gemma3(config: Config) -> DecoderSpec:
    return _text_model(config).with_attention(max_image_tokens=config.mm_tokens_per_image)


def _gemma4(config: Config) -> DecoderSpec:
    spec = _text_model(config)
    text = config.text_config
    if spec.per_layer_embeddings:
        ids = (config.image_token_id, config.video_token_id, config.audio_token_id)
        embeddings = replace(
            spec.per_layer_embeddings,
            media_ids=tuple(each for each in ids if each is not None),
            pad_id=text.pad_token_id,
        )
        spec = replace(spec, per_layer_embeddings=embeddings)
    if text.use_bidirectional_attention != "vision":
        return spec
    layers = None if config.model_type == "gemma4_unified" else sliding_layers(text)
    return spec.with_attention(layers, max_image_tokens=_MAX_GEMMA4_IMAGE_TOKENS)


def _tied_as_text(values: dict[str, Any]) -> dict[str, Any]:
    """Mistral's configs leave the tying to the text model, and their class would assume it."""
    is_tied = (values.get("text_config") or {}).get("tie_word_embeddings", False)
    return {"tie_word_embeddings": is_tied} | values


def _from_original_llava(values: dict[str, Any]) -> dict[str, Any]:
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


ORIGINAL_LLAVA = Family("llava", _llava, _from_original_llava, _LLAVA)
YI_VL = ORIGINAL_LLAVA._replace(media=MediaSpec("llava", {"image": "<image_placeholder>"}, "yi-vl"))
WITH_TOWERS: Mapping[str, Family] = MappingProxyType(
    {
        "Llava": Family("llava", _llava, media=_LLAVA),
        "LlavaNext": Family("llava_next", _llava, media=_LLAVA),
        "Idefics3": Family("idefics3", _text_model, media=_SMOLVLM),
        "SmolVLM": Family("smolvlm", _text_model, media=_SMOLVLM),
        "Qwen2_5_VL": Family("qwen2_5_vl", _qwen_vl, media=_QWEN_VL),
        "Qwen3VL": Family("qwen3_vl", _qwen3_vl, media=_QWEN3_VL),
        "Qwen3VLMoe": Family("qwen3_vl_moe", _qwen3_vl, media=_QWEN3_VL),
        "Qwen3_5": Family("qwen3_5", _qwen3_vl, media=_QWEN3_VL),
        "Qwen3_5Moe": Family("qwen3_5_moe", _qwen3_vl, media=_QWEN3_VL),
        "Qwen4": Family("qwen4", _qwen3_vl, media=_QWEN3_VL),
        "Qwen4Moe": Family("qwen4_moe", _qwen3_vl, media=_QWEN3_VL),
        "Qwen2Audio": Family("qwen2_audio", _text_model, media=_QWEN_AUDIO),
        "Gemma3": Family("gemma3", _gemma3, media=_GEMMA3),
        "Gemma4": Family("gemma4", _gemma4, media=_GEMMA4),
        "Gemma4Unified": Family("gemma4_unified", _gemma4, media=_GEMMA4_UNIFIED),
        "Mistral3": Family("mistral3", _text_model, _tied_as_text, _PIXTRAL),
    }
)
