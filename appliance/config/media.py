"""What a model takes beside text."""

from typing import Literal

from msgspec import Struct

Modality = Literal["image", "video", "audio"]


class MediaSpec(Struct, frozen=True):
    kind: Literal["llava", "smolvlm", "qwen_vl", "qwen_audio"]
    placeholders: dict[Modality, str]  # In a prompt, each stands for one item.
    template: str = ""  # The built-in chat template to use if the model brings none.
    folder: str = ""  # Of the processor's config.
    has_own_weights: bool = True  # If not, the vision tower's are in `folder` too.
    mean: tuple[float, ...] = (0.0,)  # Of each colour, as a byte.
    deviation: tuple[float, ...] = (1.0,)
