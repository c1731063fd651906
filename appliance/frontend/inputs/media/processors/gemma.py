"""The inputs of Gemma 3 and Gemma 4."""

from appliance.config.media import Modality
from appliance.frontend.inputs.media.decoding import DecodeBudget, decode_image
from appliance.frontend.inputs.media.processors.base import (
    RAW,
    MediaProcessor,
    ProcessedMedia,
    as_uint8,
    stack_pixels,
)


class Gemma3Processor(MediaProcessor):
    """One square, which is a paragraph of its own."""

    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        image = decode_image(data, budget)
        pixels = as_uint8(self._processor(image, do_pan_and_scan=False, **RAW)["pixel_values"])
        num_tokens = self._config["mm_tokens_per_image"]
        pieces = ["\n\n<start_of_image>", num_tokens, "<end_of_image>\n\n"]
        filler = self._config["image_token_index"]
        return ProcessedMedia("image", self._item(pixels), pieces, filler=filler)


class Gemma4Processor(MediaProcessor):
    """An image in its own proportions, scaled up or down to a budget of tokens."""

    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        from transformers.models.gemma4.image_processing_pil_gemma4 import (
            get_aspect_ratio_preserving_size,
        )

        image = decode_image(data, budget)
        vision = self._config["vision_config"]
        patch_size = vision["patch_size"]
        pooling = vision["pooling_kernel_size"]
        max_patches = self._processor.max_soft_tokens * pooling**2
        height, width = get_aspect_ratio_preserving_size(
            image.height, image.width, patch_size, max_patches, pooling
        )
        pixels = stack_pixels([image.resize((width, height), self._processor.resample)])
        num_tokens = height * width // (patch_size * pooling) ** 2
        return ProcessedMedia("image", self._item(pixels), ["<|image>", num_tokens, "<image|>"])
