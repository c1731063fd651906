"""From a file's bytes to pixels or samples. Each cap is checked before the work that it bounds."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from appliance.frontend.inputs import limits

# Playlists and the like would make FFmpeg open other files.
_CONTAINERS = "mov,matroska,avi,gif,wav,mp3,flac,ogg,aac"


class MediaError(Exception):
    """A caller's media file is damaged, of an unknown format, or past a limit."""


class DecodeBudget:
    """The pixels that one call may have decoded, since a small file can hold many.

    Each item spends a share of it: its pixels over the call's limit for its kind.
    """

    def __init__(self) -> None:
        self._share_left = 1.0

    def check(self, share: float) -> None:
        if share > self._share_left:
            raise MediaError("the call's media have too many pixels in all: send fewer or smaller")

    def spend(self, share: float) -> None:
        self.check(share)
        self._share_left -= share


def decode_image(data: bytes, budget: DecodeBudget) -> Image.Image:
    """The image, upright, in RGB, and on white where it was transparent."""
    try:
        with Image.open(BytesIO(data), formats=("PNG", "JPEG", "WEBP", "GIF")) as opened:
            _check_size(*opened.size, limits.MAX_IMAGE_PIXELS)
            budget.spend(opened.width * opened.height / limits.MAX_CALL_IMAGE_PIXELS)
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # Of 16 bits, which `convert` would clip.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if not image.has_transparency_data:
            return image.convert("RGB")
        image = image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    except MediaError:
        raise
    except Image.DecompressionBombError:
        raise MediaError(f"it has more than {limits.MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception:  # Each format's reader has errors of its own.
        raise MediaError("it is not a whole PNG, JPEG, WebP or GIF") from None


def decode_video(
    data: bytes, budget: DecodeBudget, choose: Callable[[int, float], list[int]]
) -> Iterator[Image.Image]:
    """The frames that `choose` picks, in order, given the video's number of frames and its rate."""
    num_frames, frame_rate = _count_frames(data)
    wanted = deque(choose(num_frames, frame_rate))
    frame = None
    with _open_stream(data, "video") as (container, stream):
        stream.codec_context.options = {"max_pixels": str(limits.MAX_FRAME_PIXELS)}
        if not stream.width:
            raise MediaError(f"its frames are damaged, or past {limits.MAX_FRAME_PIXELS:,} pixels")
        budget.check(num_frames * stream.width * stream.height / limits.MAX_CALL_VIDEO_PIXELS)
        for index, frame in enumerate(container.decode(stream)):
            _check_size(frame.width, frame.height, limits.MAX_FRAME_PIXELS)
            budget.spend(frame.width * frame.height / limits.MAX_CALL_VIDEO_PIXELS)
            while wanted and wanted[0] == index:
                wanted.popleft()
                yield _upright_image(frame)
        if frame is None:
            raise MediaError("it has no frames")
        for _ in wanted:  # An edited video has more packets than frames.
            yield _upright_image(frame)


def _count_frames(data: bytes) -> tuple[int, float]:
    """A video's number of frames and its frame rate, without decoding it."""
    with _open_stream(data, "video") as (container, stream):
        frame_rate = float(stream.average_rate or stream.guessed_rate or 1)
        max_frames = min(frame_rate * limits.MAX_VIDEO_SECONDS, limits.MAX_VIDEO_FRAMES)
        num_frames = 0
        for packet in container.demux(stream):
            if packet.size:
                num_frames += 1
            if num_frames > max_frames:
                limit = f"{limits.MAX_VIDEO_SECONDS} s, or {limits.MAX_VIDEO_FRAMES:,} frames"
                raise MediaError(f"it is longer than {limit}")
    return num_frames, frame_rate


def decode_audio(data: bytes, rate: int, max_samples: int) -> NDArray[np.float32]:
    """The audio as one channel, resampled to `rate`."""
    import av

    too_long = f"it is longer than {max_samples / rate:g} s"
    parts = [np.zeros(0, np.float32)]
    num_samples = 0
    with _open_stream(data, "audio") as (container, stream):
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in chain(container.decode(stream), [None]):  # None flushes the resampler.
            if frame and not 0 < frame.sample_rate <= limits.MAX_SAMPLE_RATE:
                raise MediaError(f"its sample rate is past {limits.MAX_SAMPLE_RATE:,} Hz")
            # Before resampling, which could make a vast frame of one with a low rate.
            if frame and frame.samples > max_samples * frame.sample_rate / rate + 1:
                raise MediaError(too_long)
            for resampled in resampler.resample(frame):
                parts.append(resampled.to_ndarray().mean(0))
                num_samples += resampled.samples
            if num_samples > max_samples:
                raise MediaError(too_long)
    samples = np.concatenate(parts)
    if not np.isfinite(samples).all():
        raise MediaError("it has samples that are not finite")
    return samples.clip(-1, 1)


def _upright_image(frame: Any) -> Image.Image:
    image: Image.Image = frame.to_image()
    return image.rotate(90 * round(frame.rotation / 90), expand=True)


@contextmanager
def _open_stream(data: bytes, kind: str) -> Iterator[tuple[Any, Any]]:
    """A file's container, and its first stream of that kind."""
    import av  # Few models need it.

    try:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        # Opening decodes a frame of each stream.
        options |= {"max_pixels": str(limits.MAX_FRAME_PIXELS), "max_streams": "16"}
        with av.open(BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            streams = getattr(container.streams, kind)
            if not streams or not streams[0].codec_context:
                raise MediaError(f"it holds no {kind} that can be read")
            yield container, streams[0]
    except (av.FFmpegError, ValueError):
        raise MediaError(f"it is not a whole {kind} file of a known format") from None


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise MediaError(f"it has {width * height:,} pixels, but the limit is {max_pixels:,}")
    if not 0 < max(width, height) <= limits.MAX_ASPECT * min(width, height):
        raise MediaError(f"one side is more than {limits.MAX_ASPECT} times the other")
