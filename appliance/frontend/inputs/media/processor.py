"""Media processors, which make each kind of tower's input and expand an item's placeholder."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from appliance.config.errors import StartError, first_line
from appliance.config.media import MediaSpec, Modality
from appliance.config.model import ModelInfo
from appliance.frontend.inputs.media.decoding import (
    DecodeBudget,
    MediaError,
    decode_audio,
    decode_image,
    decode_video,
)
from appliance.protocol.plan import cdiv
from appliance.protocol.request import MediaItem

# Pixels travel as bytes, and the engine scales them.
_RAW: dict[str, Any] = {"do_rescale": False, "do_normalize": False}
_VIDEO_FPS = 2  # Frames that are sampled from each second.
_MAX_FRAMES = 768
_MAX_FRAME_TOKENS = 768
_MAX_VIDEO_TOKENS = 16384


@dataclass(frozen=True, slots=True)
class ProcessedMedia:
    """A media item that is ready for the tower, with what it puts in the prompt."""

    modality: Modality
    item: MediaItem
    pieces: list[str | int]  # Text, or a number of positions that take its embeddings.
    mrope_positions: NDArray[np.int64] | None = None  # [3, positions]: times, rows and columns.


def read_processor(spec: MediaSpec) -> Any:
    """The `transformers` image processor or audio feature extractor of a model."""
    from transformers import AutoFeatureExtractor
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        if "audio" in spec.placeholders:
            return AutoFeatureExtractor.from_pretrained(spec.folder, trust_remote_code=False)
        return AutoImageProcessor.from_pretrained(
            spec.folder, backend="pil", trust_remote_code=False
        )
    except Exception as error:  # Loaders raise whatever their parsers do.
        raise StartError(
            f"cannot load the preprocessor_config.json of {spec.folder}: {first_line(error)[:200]}"
        ) from None


class MediaProcessor:
    """Decodes and resizes media files for the served model. Safe to call from several threads."""

    def __init__(self, model: ModelInfo) -> None:
        assert model.media
        self._spec = model.media
        self._config = model.config
        self._processor = read_processor(model.media)
        self._max_video_tokens = min(_MAX_VIDEO_TOKENS, model.context_length // 2)

    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        """Processes one file. Raises MediaError."""
        if modality == "video":
            return self._qwen_video(data, budget)
        if modality == "audio":
            return self._audio(data)
        by_kind: dict[str, Callable[[Image.Image], ProcessedMedia]] = {
            "llava": self._llava,
            "smolvlm": self._smolvlm,
            "qwen_vl": self._qwen_image,
        }
        return by_kind[self._spec.kind](decode_image(data, budget))

    def _llava(self, image: Image.Image) -> ProcessedMedia:
        config = self._config
        vision = config["vision_config"]
        patches_per_side = vision["image_size"] // vision["patch_size"]
        if config.get("image_grid_pinpoints"):
            return self._llava_tiles(image, patches_per_side)
        num_tokens = patches_per_side**2
        if vision["model_type"] == "clip_vision_model":  # It adds a class token.
            num_tokens += 1
        if config["vision_feature_select_strategy"] == "default":  # It drops the first token.
            num_tokens -= 1
        if config.get("image_aspect_ratio") == "pad":
            image = self._padded_to_square(image)
        pixels = _as_uint8(self._processor(image, **_RAW)["pixel_values"])
        return _processed("image", pixels, [num_tokens])

    def _padded_to_square(self, image: Image.Image) -> Image.Image:
        if max(image.size) > 4096:  # So that a long strip does not become a vast square.
            image = ImageOps.contain(image, (4096, 4096))
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(map(int, self._spec.mean)))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def _llava_tiles(self, image: Image.Image, patches_per_side: int) -> ProcessedMedia:
        """LLaVA-NeXT's input: the image in the middle of a grid, whose padding gives no tokens."""
        from transformers import LlavaNextImageProcessorPil
        from transformers.image_processing_utils import select_best_resolution

        resolutions = self._config["image_grid_pinpoints"]
        tile_size = self._config["vision_config"]["image_size"]
        tiler = LlavaNextImageProcessorPil(
            size={"shortest_edge": tile_size},
            crop_size=tile_size,
            image_grid_pinpoints=resolutions,
            **_RAW,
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
        tiles = _as_uint8(tiler(image)["pixel_values"][0])
        layout = num_rows, patches_per_side, top, left
        return _processed("image", tiles, [num_tokens], layout=layout)

    def _smolvlm(self, image: Image.Image) -> ProcessedMedia:
        """SmolVLM's input: labelled tiles, row by row, and then the whole image."""
        output = self._processor(image, return_row_col_info=True, do_pad=False, **_RAW)
        tiles = _as_uint8(output["pixel_values"][0])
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
        return _processed("image", tiles, pieces)

    def _qwen_image(self, image: Image.Image) -> ProcessedMedia:
        size = self._qwen_size(image, max_pixels=self._processor.size["longest_edge"])
        return self._qwen_frames("image", [image.resize(size, self._processor.resample)], 0)

    def _qwen_video(self, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        vision = self._config["vision_config"]
        frames_per_patch = vision["temporal_patch_size"]
        num_frames = 0
        seconds = 0.0

        def choose(total_frames: int, frame_rate: float) -> list[int]:
            nonlocal num_frames, seconds
            seconds = total_frames / frame_rate
            num_frames = int(min(max(seconds * _VIDEO_FPS, 4), _MAX_FRAMES, total_frames))
            num_frames = max(num_frames // frames_per_patch, 1) * frames_per_patch
            return [*np.linspace(0, total_frames - 1, num_frames).round().astype(int).tolist()]

        frames: list[Image.Image] = []
        for frame in decode_video(data, budget, choose):
            if not frames:
                token_share = self._max_video_tokens * frames_per_patch // num_frames
                max_tokens = min(_MAX_FRAME_TOKENS, max(token_share, 4))
                size = self._qwen_size(frame, max_pixels=max_tokens * self._qwen_token_side**2)
            frames.append(frame.resize(size, self._processor.resample))
        time_step = vision["tokens_per_second"] * frames_per_patch * seconds / num_frames
        return self._qwen_frames("video", frames, time_step)

    @property
    def _qwen_token_side(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        vision = self._config["vision_config"]
        return int(vision["patch_size"] * vision["spatial_merge_size"])

    def _qwen_size(self, image: Image.Image, max_pixels: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        min_pixels = min(self._processor.size["shortest_edge"], max_pixels)
        height, width = smart_resize(
            image.height, image.width, self._qwen_token_side, min_pixels, max_pixels
        )
        return width, height

    def _qwen_frames(
        self, modality: Modality, frames: list[Image.Image], time_step: float
    ) -> ProcessedMedia:
        """Qwen-VL's input. `time_step` is the M-RoPE distance between two patches in time."""
        num_times = max(len(frames) // self._config["vision_config"]["temporal_patch_size"], 1)
        side = self._qwen_token_side
        grid = num_times, frames[0].height // side, frames[0].width // side
        positions = np.indices(grid).reshape(3, -1)
        positions[0] = positions[0] * time_step
        pixels = np.stack([np.asarray(frame) for frame in frames]).transpose(0, 3, 1, 2)
        return _processed(modality, pixels, [positions.shape[1]], mrope_positions=positions)

    def _audio(self, data: bytes) -> ProcessedMedia:
        rate = self._processor.sampling_rate
        samples = decode_audio(data, rate, self._processor.n_samples)
        num_mel_frames = cdiv(len(samples), self._processor.hop_length)
        num_encoded = cdiv(num_mel_frames, 2)  # The tower halves them, and then pools in twos.
        if num_encoded < 2:
            raise MediaError("it is too short to hear")
        spectrum = self._processor(samples, sampling_rate=rate)["input_features"][0]
        features = np.asarray(spectrum, np.float32)
        return _processed("audio", features, [num_encoded // 2], layout=(num_encoded,))


def _as_uint8(pixels: Any) -> NDArray[np.uint8]:
    return np.asarray(pixels).astype(np.uint8, copy=False)


def _processed(
    modality: Modality,
    values: NDArray[Any],
    pieces: list[str | int],
    *,
    layout: tuple[int, ...] = (),
    mrope_positions: NDArray[np.int64] | None = None,
) -> ProcessedMedia:
    """Packs a tower's input, with the digest by which the prefix cache knows it."""
    data = values.tobytes()
    digest = hashlib.sha256(data)
    digest.update(repr((modality, values.shape, layout)).encode())
    if mrope_positions is not None:
        digest.update(mrope_positions.tobytes())
    item = MediaItem(
        digest=digest.digest(),
        data=data,
        dtype=values.dtype.name,
        shape=values.shape,
        layout=layout,
    )
    return ProcessedMedia(modality, item, pieces, mrope_positions)
