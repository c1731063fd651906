"""The inputs of LLaVA and LLaVA-NeXT."""

from PIL import Image, ImageOps

from appliance.config.media import Modality
from appliance.frontend.inputs.media.decoding import DecodeBudget, decode_image
from appliance.frontend.inputs.media.processors.base import (
    RAW,
    MediaProcessor,
    ProcessedMedia,
    as_uint8,
)


class LlavaProcessor(MediaProcessor):
    """One square, or a thumbnail and a grid of tiles."""

    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        image = decode_image(data, budget)
        config = self._config
        vision = config["vision_config"]
        patches_per_side = vision["image_size"] // vision["patch_size"]
        if config.get("image_grid_pinpoints"):
            return self._tiles(image, patches_per_side)
        num_tokens = patches_per_side**2
        if vision["model_type"] == "clip_vision_model":  # It adds a class token.
            num_tokens += 1
        if config["vision_feature_select_strategy"] == "default":  # It drops the first token.
            num_tokens -= 1
        if config.get("image_aspect_ratio") == "pad":
            image = self._padded_to_square(image)
        pixels = as_uint8(self._processor(image, **RAW)["pixel_values"])
        return ProcessedMedia("image", self._item(pixels), [num_tokens])

    def _padded_to_square(self, image: Image.Image) -> Image.Image:
        if max(image.size) > 4096:  # So that a long strip does not become a vast square.
            image = ImageOps.contain(image, (4096, 4096))
        assert self._model.media
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(map(int, self._model.media.mean)))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def _tiles(self, image: Image.Image, patches_per_side: int) -> ProcessedMedia:
        """LLaVA-NeXT's input: the image in the middle of a grid, whose padding gives no tokens."""
        from transformers import LlavaNextImageProcessorPil
        from transformers.image_processing_utils import select_best_resolution

        resolutions = self._config["image_grid_pinpoints"]
        tile_size = self._config["vision_config"]["image_size"]
        tiler = LlavaNextImageProcessorPil(
            size={"shortest_edge": tile_size},
            crop_size=tile_size,
            image_grid_pinpoints=resolutions,
            **RAW,
        )
        grid_height, grid_width = select_best_resolution((image.height, image.width), resolutions)
        num_rows = grid_height // tile_size
        # These four are in patches.
        height = num_rows * patches_per_side
        width = grid_width // tile_size * patches_per_side
        top = max(height - int(round(image.height * width / image.width, 7)), 0) // 2
        left = max(width - int(round(image.width * height / image.height, 7)), 0) // 2
        # A thumbnail comes first, and each row of patches ends with a newline's embedding.
        num_tokens = patches_per_side**2 + (height - 2 * top) * (width - 2 * left + 1)
        tiles = as_uint8(tiler(image)["pixel_values"][0])
        layout = num_rows, patches_per_side, top, left
        return ProcessedMedia("image", self._item(tiles, layout), [num_tokens])
