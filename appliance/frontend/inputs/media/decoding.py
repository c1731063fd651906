"""From a file's bytes to pixels or samples. Each cap is checked before the work that it bounds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from appliance.frontend.inputs import limits

# Playlists and the like would make FFmpeg open other files.
_CONTAINERS = "mov,matroska,avi,gif,wav,mp3,flac,ogg,aac"


class MediaError(Exception):
    """The fault lies in the file."""


class DecodeBudget:
    """The decoding that one call may ask for. A small file can hold many pixels."""

    def __init__(self) -> None:
        self._left = 1.0

    def check(self, share: float) -> None:
        if share > self._left:
            raise MediaError("the call's media have too many pixels in all: send fewer or smaller")

    def spend(self, share: float) -> None:
        self.check(share)
        self._left -= share


def decode_image(data: bytes, budget: DecodeBudget) -> Image.Image:
    """Upright, in RGB, and on white where it was transparent."""
    try:
        with Image.open(BytesIO(data), formats=("PNG", "JPEG", "WEBP", "GIF")) as opened:
            _check_size(*opened.size, limits.MAX_IMAGE_PIXELS)
            budget.spend(opened.width * opened.height / limits.MAX_CALL_IMAGE_PIXELS)
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # Of 16 bits, which `convert` would clip.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if not image.has_transparency_data:
            return image.convert("RGB")
        white, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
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
    """`choose` picks frames, in order, given their number and their rate."""
    with _opened(data, "video") as (container, stream):
        rate, count = float(stream.average_rate or stream.guessed_rate or 1), 0
        for packet in container.demux(stream):
            count += bool(packet.size)
            if count > rate * limits.MAX_VIDEO_SECONDS or count > limits.MAX_VIDEO_FRAMES:
                most = f"{limits.MAX_VIDEO_SECONDS} s, or {limits.MAX_VIDEO_FRAMES:,} frames"
                raise MediaError(f"it is longer than {most}")
    wanted, frame = choose(count, rate)[::-1], None
    with _opened(data, "video") as (container, stream):
        stream.codec_context.options = {"max_pixels": str(limits.MAX_FRAME_PIXELS)}
        if not stream.width:
            raise MediaError(f"its frames are damaged, or past {limits.MAX_FRAME_PIXELS:,} pixels")
        budget.check(count * stream.width * stream.height / limits.MAX_CALL_VIDEO_PIXELS)
        for index, frame in enumerate(container.decode(stream)):
            _check_size(frame.width, frame.height, limits.MAX_FRAME_PIXELS)
            budget.spend(frame.width * frame.height / limits.MAX_CALL_VIDEO_PIXELS)
            while wanted and wanted[-1] == index:
                wanted.pop()
                yield _upright(frame)
        if frame is None:
            raise MediaError("it has no frames")
        for _ in wanted:  # An edited clip has more packets than frames.
            yield _upright(frame)


def decode_audio(data: bytes, rate: int, most: int) -> NDArray[np.float32]:
    """One channel, of at most `most` samples."""
    import av

    parts, count = [np.zeros(0, np.float32)], 0
    with _opened(data, "audio") as (container, stream):
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in _ended(container.decode(stream)):
            if frame and not 0 < frame.sample_rate <= limits.MAX_SAMPLE_RATE:
                raise MediaError(f"its sample rate is past {limits.MAX_SAMPLE_RATE:,} Hz")
            if frame and frame.samples > most * frame.sample_rate / rate + 1:
                count += most + 1
            for out in resampler.resample(frame) if count <= most else ():
                parts.append(out.to_ndarray().mean(0))
                count += out.samples
            if count > most:
                raise MediaError(f"it is longer than {most / rate:g} s")
    if not np.isfinite(samples := np.concatenate(parts)).all():
        raise MediaError("it has samples that are not finite")
    return samples.clip(-1, 1)


def _ended(frames: Iterator[Any]) -> Iterator[Any]:
    yield from frames
    yield None


def _upright(frame: Any) -> Image.Image:
    image: Image.Image = frame.to_image()
    return image.rotate(90 * round(frame.rotation / 90), expand=True)


@contextmanager
def _opened(data: bytes, kind: str) -> Iterator[tuple[Any, Any]]:
    import av  # Few models need it.

    try:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        # Opening decodes a frame of each stream.
        options |= {"max_pixels": str(limits.MAX_FRAME_PIXELS), "max_streams": "16"}
        with av.open(BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            if not (streams := getattr(container.streams, kind)) or not streams[0].codec_context:
                raise MediaError(f"it holds no {kind} that can be read")
            yield container, streams[0]
    except (av.FFmpegError, ValueError):
        raise MediaError(f"it is not a whole {kind} file of a known format") from None


def _check_size(width: int, height: int, most: int) -> None:
    if width * height > most:
        raise MediaError(f"it has {width * height:,} pixels, but the limit is {most:,}")
    if not 0 < max(width, height) <= limits.MAX_ASPECT * min(width, height):
        raise MediaError(f"one side is more than {limits.MAX_ASPECT} times the other")
