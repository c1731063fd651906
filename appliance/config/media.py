"""The images, video and audio that a multimodal model takes."""

from typing import Literal

from msgspec import Struct

Modality = Literal["image", "video", "audio"]
TowerKind = Literal[
    "llava",
    "smolvlm",
    "qwen_vl",
    "qwen3_vl",
    "qwen_audio",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "pixtral",
]


class MediaSpec(Struct, frozen=True):
    """How a multimodal model's inputs are preprocessed, and where its tower's files are."""

    kind: TowerKind
    placeholders: dict[Modality, str]  # In a prompt, each stands for one media item.
    template: str = ""  # The built-in chat template to use if the model brings none.
    folder: str = ""  # Of the processor's config.
    has_own_weights: bool = True  # If not, the vision tower's weights are in `folder` too.
    # The normalization of each color channel, in units of the pixels' bytes.
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
