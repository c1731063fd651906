"""Media processors, which make each kind of tower's input and expand an item's placeholder."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from appliance.config.errors import StartError, first_line
from appliance.config.media import MediaSpec, TowerKind
from appliance.config.model import ModelInfo
from appliance.frontend.inputs.media.processors import gemma, llava, pixtral, qwen, smolvlm
from appliance.frontend.inputs.media.processors.base import MediaProcessor

_PROCESSORS: Mapping[TowerKind, type[MediaProcessor]] = MappingProxyType(
    {
        "llava": llava.LlavaProcessor,
        "smolvlm": smolvlm.SmolVlmProcessor,
        "qwen_vl": qwen.QwenVlProcessor,
        "qwen3_vl": qwen.Qwen3VlProcessor,
        "qwen_audio": qwen.QwenAudioProcessor,
        "gemma3": gemma.Gemma3Processor,
        "gemma4": gemma.Gemma4Processor,
        "gemma4_unified": gemma.Gemma4Processor,
        "pixtral": pixtral.PixtralProcessor,
    }
)


def new_processor(model: ModelInfo) -> MediaProcessor:
    assert model.media
    return _PROCESSORS[model.media.kind](model, read_processor(model.media))


def read_processor(spec: MediaSpec) -> Any:
    """The `transformers` image processor or audio feature extractor of a model."""
    from transformers import AutoFeatureExtractor, Gemma4ImageProcessorPil
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        if "audio" in spec.placeholders:
            return AutoFeatureExtractor.from_pretrained(spec.folder, trust_remote_code=False)
        if (
            spec.kind == "gemma4_unified"
        ):  # Its own class needs torchvision, and has these settings.
            return Gemma4ImageProcessorPil.from_pretrained(spec.folder)
        return AutoImageProcessor.from_pretrained(
            spec.folder, backend="pil", trust_remote_code=False
        )
    except Exception as error:  # Loaders raise whatever their parsers do.
        raise StartError(
            f"cannot load the preprocessor_config.json of {spec.folder}: {first_line(error)[:200]}"
        ) from None
