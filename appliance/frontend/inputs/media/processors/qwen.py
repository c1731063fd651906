"""The inputs of Qwen's models for images, video and audio."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from appliance.config.media import Modality
from appliance.frontend.inputs.media.decoding import (
    DecodeBudget,
    MediaError,
    decode_audio,
    decode_image,
    decode_video,
)
from appliance.frontend.inputs.media.processors.base import (
    MediaProcessor,
    ProcessedMedia,
    stack_pixels,
)
from appliance.protocol.plan import cdiv

_VIDEO_FPS = 2  # Frames that are sampled from each second.
_MAX_FRAMES = 768
_MAX_FRAME_TOKENS = 768
_MAX_VIDEO_TOKENS = 16384


class _Clip(NamedTuple):
    """The frames that were sampled from a video, all of one size."""

    frames: list[Image.Image]
    times: list[float]  # Of each frame, in seconds.
    duration: float


class QwenVlProcessor(MediaProcessor):
    """Qwen2.5-VL's: a grid of tokens, with a video's time in its M-RoPE positions."""

    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        if modality == "video":
            return self._video(self._sample_frames(data, budget))
        image = decode_image(data, budget)
        size = self._fitted_size(image, max_pixels=self._processor.size["longest_edge"])
        image = image.resize(size, self._processor.resample)
        positions = self._positions(image, num_times=1)
        item = self._item(stack_pixels([image]))
        return ProcessedMedia("image", item, [positions.shape[1]], positions)

    def _video(self, clip: _Clip) -> ProcessedMedia:
        num_times = len(clip.frames) // self._frames_per_patch
        positions = self._positions(clip.frames[0], num_times)
        tokens_per_second = self._config["vision_config"]["tokens_per_second"]
        time_step = tokens_per_second * self._frames_per_patch * clip.duration / len(clip.frames)
        positions[0] = positions[0] * time_step
        item = self._item(stack_pixels(clip.frames), salt=positions.tobytes())
        return ProcessedMedia("video", item, [positions.shape[1]], positions)

    def _sample_frames(self, data: bytes, budget: DecodeBudget) -> _Clip:
        frames_per_patch = self._frames_per_patch
        times: list[float] = []
        duration = 0.0

        def choose(total_frames: int, frame_rate: float) -> list[int]:
            nonlocal times, duration
            duration = total_frames / frame_rate
            num_frames = int(min(max(duration * _VIDEO_FPS, 4), _MAX_FRAMES, total_frames))
            num_frames = max(num_frames // frames_per_patch, 1) * frames_per_patch
            indices = np.linspace(0, total_frames - 1, num_frames).round().astype(int)
            times = [*(indices / frame_rate).tolist()]
            return [*indices.tolist()]

        max_video_tokens = min(_MAX_VIDEO_TOKENS, self._model.context_length // 2)
        frames: list[Image.Image] = []
        for frame in decode_video(data, budget, choose):
            if not frames:
                token_share = max_video_tokens * frames_per_patch // len(times)
                max_tokens = min(_MAX_FRAME_TOKENS, max(token_share, 4))
                size = self._fitted_size(frame, max_pixels=max_tokens * self._token_side**2)
            frames.append(frame.resize(size, self._processor.resample))
        return _Clip(frames, times, duration)

    @property
    def _frames_per_patch(self) -> int:
        return int(self._config["vision_config"]["temporal_patch_size"])

    @property
    def _token_side(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        vision = self._config["vision_config"]
        return int(vision["patch_size"] * vision["spatial_merge_size"])

    def _fitted_size(self, image: Image.Image, max_pixels: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        min_pixels = min(self._processor.size["shortest_edge"], max_pixels)
        height, width = smart_resize(
            image.height, image.width, self._token_side, min_pixels, max_pixels
        )
        return width, height

    def _positions(self, frame: Image.Image, num_times: int) -> NDArray[np.int64]:
        grid = num_times, frame.height // self._token_side, frame.width // self._token_side
        return np.indices(grid).reshape(3, -1)


class Qwen3VlProcessor(QwenVlProcessor):
    """Qwen3-VL's and later: a video is a series of images, each after its time as text."""

    def _video(self, clip: _Clip) -> ProcessedMedia:
        positions = self._positions(clip.frames[0], num_times=1)
        pieces: list[str | int] = []
        for times in np.reshape(clip.times, (-1, self._frames_per_patch)):
            label = f"<{(times[0] + times[-1]) / 2:.1f} seconds>"
            pieces += [f"{label}<|vision_start|>", positions.shape[1], "<|vision_end|>"]
        wrapper = self._config["vision_start_token_id"], self._config["vision_end_token_id"]
        item = self._item(stack_pixels(clip.frames))
        return ProcessedMedia("video", item, pieces, positions, wrapper=wrapper)


class QwenAudioProcessor(MediaProcessor):
    """Qwen2-Audio's: a mel spectrogram."""

    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        rate = self._processor.sampling_rate
        samples = decode_audio(data, rate, self._processor.n_samples)
        num_mel_frames = cdiv(len(samples), self._processor.hop_length)
        num_encoded = cdiv(num_mel_frames, 2)  # The tower halves them, and then pools in twos.
        if num_encoded < 2:
            raise MediaError("it is too short to hear")
        spectrum = self._processor(samples, sampling_rate=rate)["input_features"][0]
        features = np.asarray(spectrum, np.float32)
        return ProcessedMedia("audio", self._item(features, (num_encoded,)), [num_encoded // 2])
