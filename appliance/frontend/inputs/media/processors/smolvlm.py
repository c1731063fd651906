"""The inputs of SmolVLM and Idefics3."""

from appliance.config.media import Modality
from appliance.frontend.inputs.media.decoding import DecodeBudget, decode_image
from appliance.frontend.inputs.media.processors.base import (
    RAW,
    MediaProcessor,
    ProcessedMedia,
    as_uint8,
)


class SmolVlmProcessor(MediaProcessor):
    """Labelled tiles, row by row, and then the whole image."""

    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        image = decode_image(data, budget)
        output = self._processor(image, return_row_col_info=True, do_pad=False, **RAW)
        tiles = as_uint8(output["pixel_values"][0])
        patches_per_side = tiles.shape[-1] // self._config["vision_config"]["patch_size"]
        tokens_per_tile = (patches_per_side // self._config["scale_factor"]) ** 2
        fence = "<fake_token_around_image>"
        num_rows = output["rows"][0][0]
        pieces: list[str | int] = []
        for row in range(num_rows):
            for column in range(output["cols"][0][0]):
                newline = "\n" if row > 0 and column == 0 else ""
                pieces += [f"{newline}{fence}<row_{row + 1}_col_{column + 1}>", tokens_per_tile]
        blank_line = "\n\n" if num_rows else ""
        pieces += [f"{blank_line}{fence}<global-img>", tokens_per_tile, fence]
        return ProcessedMedia("image", self._item(tiles), pieces)
