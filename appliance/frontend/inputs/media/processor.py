"""For each kind of tower: its input, and the tokens that an item's placeholder becomes."""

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
from appliance.protocol.request import MediaItem

# Pixels travel as bytes, and the engine scales them.
_RAW: dict[str, Any] = {"do_rescale": False, "do_normalize": False}
_FRAMES_A_SECOND, _MAX_FRAMES, _FRAME_TOKENS, _VIDEO_TOKENS = 2, 768, 768, 16384


@dataclass(frozen=True, slots=True)
class ProcessedMedia:
    modality: Modality
    media: MediaItem
    pieces: list[str | int]  # Text, or a number of positions that take its embeddings.
    axes: NDArray[np.int64] | None = None  # [3, positions]: their times, rows and columns.


def read_processor(spec: MediaSpec) -> Any:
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
    """Safe to call from several threads."""

    def __init__(self, model: ModelInfo) -> None:
        assert model.media
        self._spec, self._config = model.media, model.config
        self._processor = read_processor(model.media)
        self._video_tokens = min(_VIDEO_TOKENS, model.context_length // 2)

    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        if modality != "image":
            return self._video(data, budget) if modality == "video" else self._audio(data)
        kinds: dict[str, Callable[[Image.Image], ProcessedMedia]] = {
            "llava": self._llava,
            "smolvlm": self._smolvlm,
            "qwen_vl": self._qwen_image,
        }
        return kinds[self._spec.kind](decode_image(data, budget))

    def _llava(self, image: Image.Image) -> ProcessedMedia:
        config, vision = self._config, self._config["vision_config"]
        side = vision["image_size"] // vision["patch_size"]
        count = side**2 + (vision["model_type"] == "clip_vision_model")
        count -= config["vision_feature_select_strategy"] == "default"
        if config.get("image_grid_pinpoints"):
            return self._llava_tiles(image, side)
        if config.get("image_aspect_ratio") == "pad":
            # Its sides are cut first, so that a long strip does not become a vast square.
            image = ImageOps.contain(image, (4096, 4096)) if max(image.size) > 4096 else image
            square = Image.new("RGB", (max(image.size),) * 2, tuple(map(int, self._spec.mean)))
            square.paste(
                image, ((square.width - image.width) // 2, (square.height - image.height) // 2)
            )
            image = square
        return _prepared("image", _bytes(self._processor(image, **_RAW)["pixel_values"]), [count])

    def _llava_tiles(self, image: Image.Image, side: int) -> ProcessedMedia:
        """The picture lies in the middle of a grid of tiles, whose padding gives no embeddings."""
        from transformers import LlavaNextImageProcessorPil
        from transformers.image_processing_utils import select_best_resolution

        sizes, edge = (
            self._config["image_grid_pinpoints"],
            self._config["vision_config"]["image_size"],
        )
        tiler = LlavaNextImageProcessorPil(
            size={"shortest_edge": edge}, crop_size=edge, image_grid_pinpoints=sizes, **_RAW
        )
        rows, columns = (n // edge for n in select_best_resolution(image.size[::-1], sizes))
        height, width = rows * side, columns * side
        top = max(height - int(round(image.height * width / image.width, 7)), 0) // 2
        left = max(width - int(round(image.width * height / image.height, 7)), 0) // 2
        count = side**2 + (height - 2 * top) * (width - 2 * left + 1)
        tiles = _bytes(tiler(image)["pixel_values"][0])
        return _prepared("image", tiles, [count], (rows, side, top, left))

    def _smolvlm(self, image: Image.Image) -> ProcessedMedia:
        out = self._processor(image, return_row_col_info=True, do_pad=False, **_RAW)
        tiles, fence = _bytes(out["pixel_values"][0]), "<fake_token_around_image>"
        side = tiles.shape[-1] // self._config["vision_config"]["patch_size"]
        count, text = (side // self._config["scale_factor"]) ** 2, ""
        pieces: list[str | int] = []
        for row in range(out["rows"][0][0]):
            for column in range(out["cols"][0][0]):
                pieces += [f"{text}{fence}<row_{row + 1}_col_{column + 1}>", count]
                text = ""
            text = "\n"
        return _prepared("image", tiles, [*pieces, f"{2 * text}{fence}<global-img>", count, fence])

    def _qwen_image(self, image: Image.Image) -> ProcessedMedia:
        size = self._qwen_size(image, self._processor.size["longest_edge"])
        return self._qwen("image", [image.resize(size, self._processor.resample)], 0)

    def _video(self, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        vision, frames = self._config["vision_config"], list[Image.Image]()
        together, count, seconds = vision["temporal_patch_size"], 0, 0.0

        def choose(total: int, rate: float) -> list[int]:
            nonlocal count, seconds
            seconds = total / rate
            count = int(min(max(seconds * _FRAMES_A_SECOND, 4), _MAX_FRAMES, total))
            count = max(count // together, 1) * together
            return [*np.linspace(0, total - 1, count).round().astype(int).tolist()]

        for frame in decode_video(data, budget, choose):
            if not frames:
                tokens = min(_FRAME_TOKENS, max(self._video_tokens * together // count, 4))
                size = self._qwen_size(frame, tokens * self._token_side**2)
            frames.append(frame.resize(size, self._processor.resample))
        return self._qwen("video", frames, vision["tokens_per_second"] * together * seconds / count)

    @property
    def _token_side(self) -> int:
        vision = self._config["vision_config"]
        return int(vision["patch_size"] * vision["spatial_merge_size"])

    def _qwen_size(self, image: Image.Image, most: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        least = min(self._processor.size["shortest_edge"], most)
        height, width = smart_resize(image.height, image.width, self._token_side, least, most)
        return width, height

    def _qwen(
        self, modality: Modality, frames: list[Image.Image], interval: float
    ) -> ProcessedMedia:
        times = max(len(frames) // self._config["vision_config"]["temporal_patch_size"], 1)
        grid = times, *(side // self._token_side for side in frames[0].size[::-1])
        axes = np.indices(grid).reshape(3, -1)
        axes[0] = axes[0] * interval
        pixels = np.stack([np.asarray(frame) for frame in frames]).transpose(0, 3, 1, 2)
        return _prepared(modality, pixels, [axes.shape[1]], axes=axes)

    def _audio(self, data: bytes) -> ProcessedMedia:
        rate = self._processor.sampling_rate
        samples = decode_audio(data, rate, self._processor.n_samples)
        length = (-(-len(samples) // self._processor.hop_length) + 1) // 2
        if length < 2:
            raise MediaError("it is too short to hear")
        spectrum = self._processor(samples, sampling_rate=rate)["input_features"][0]
        return _prepared("audio", np.asarray(spectrum, np.float32), [length // 2], (length,))


def _bytes(pixels: Any) -> NDArray[np.uint8]:
    return np.asarray(pixels).astype(np.uint8, copy=False)


def _prepared(
    modality: Modality,
    values: NDArray[Any],
    pieces: list[str | int],
    layout: tuple[int, ...] = (),
    axes: NDArray[np.int64] | None = None,
) -> ProcessedMedia:
    data = values.tobytes()
    digest = hashlib.sha256(data)
    digest.update(repr((modality, values.shape, layout)).encode())
    digest.update(b"" if axes is None else axes.tobytes())
    media = MediaItem(digest.digest(), data, values.dtype.name, values.shape, layout)
    return ProcessedMedia(modality, media, pieces, axes)
