"""The inputs of Mistral 3, whose tower is Pixtral's."""

from appliance.config.media import Modality
from appliance.frontend.inputs.media.decoding import DecodeBudget, decode_image
from appliance.frontend.inputs.media.processors.base import (
    RAW,
    MediaProcessor,
    ProcessedMedia,
    as_uint8,
)


class PixtralProcessor(MediaProcessor):
    """An image in its own proportions, with a token that ends each row."""

    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        image = decode_image(data, budget)
        side = self._config["vision_config"]["patch_size"] * self._config["spatial_merge_size"]
        pixels = as_uint8(self._processor(image, patch_size=side, **RAW)["pixel_values"])
        height, width = pixels.shape[2:]
        row: list[str | int] = [width // side, "[IMG_BREAK]"]
        pieces = row * (height // side)
        pieces[-1] = "[IMG_END]"
        return ProcessedMedia("image", self._item(pixels), pieces)
