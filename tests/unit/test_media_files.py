"""Decoding images, video and audio: files as people save them, and damaged or oversized ones."""

import random

import numpy as np
import pytest
from PIL import Image

from appliance.frontend.inputs import limits
from appliance.frontend.inputs.media import decoding
from appliance.frontend.inputs.media.decoding import (
    DecodeBudget,
    MediaError,
    decode_audio,
    decode_video,
)
from tests.support.media import audio_file, image_file, random_image, tone, video_file

FRAMES = [random_image(48, 32, seed) for seed in range(10)]


def distance(left, right):
    return abs(np.asarray(left, float) - np.asarray(right, float)).mean()


def decode_image(data, budget=None):
    return decoding.decode_image(data, budget or DecodeBudget())


def frames_of(data):
    return list(decode_video(data, DecodeBudget(), lambda count, rate: [0, count - 1]))


@pytest.mark.parametrize(
    ("kind", "modes"),
    [("PNG", "RGB RGBA L LA P 1"), ("JPEG", "RGB L CMYK"), ("WEBP", "RGB RGBA"), ("GIF", "P")],
)
def test_each_colour_mode(kind, modes):
    for image in map(random_image(80, 60).convert, modes.split()):
        assert distance(decode_image(image_file(image, kind)), image.convert("RGB")) < 6, image.mode


def test_sixteen_bits_transparency_and_rotation():
    grey = random_image(30, 20).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert distance(decode_image(image_file(deep)), grey.convert("RGB")) == 0
    assert decode_image(image_file(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    exif = Image.Exif()
    exif[0x0112] = 6
    for kind in "JPEG", "PNG", "WEBP":
        rotated = image_file(random_image(80, 60).rotate(90, expand=True), kind, exif=exif)
        assert distance(decode_image(rotated), random_image(80, 60)) < 6


@pytest.mark.parametrize(
    "form",
    [("mp4", "mpeg4", "yuv420p"), ("mp4", "libx264", "yuv420p"), ("webm", "libvpx", "yuv420p")],
)
def test_each_video_format(form):
    chosen = frames_of(video_file(FRAMES, 5, *form))
    assert [np.argmin([distance(frame, given) for given in FRAMES]) for frame in chosen] == [0, 9]


@pytest.mark.parametrize("form", [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame")])
def test_audio_is_mixed_down_and_resampled(form):
    samples = decode_audio(audio_file(tone(1, 44_100), 44_100, *form, channels=2), 16_000, 32_000)
    assert len(samples) == pytest.approx(16_000, abs=50)
    assert distance(samples[:15_000], tone(1)[:15_000]) < 0.03


def test_limits_on_size(monkeypatch):
    with pytest.raises(MediaError, match="pixels"):
        decode_image(image_file(Image.new("1", (9000, 9000))))
    with pytest.raises(MediaError, match="one side"):
        decode_image(image_file(Image.new("1", (1, 300))))
    with pytest.raises(MediaError, match="longer than 2 s"):
        decode_audio(audio_file(tone(2.1)), 16_000, 32_000)
    with pytest.raises(MediaError, match="not finite"):
        decode_audio(audio_file(tone(1) * np.nan), 16_000, 32_000)
    with pytest.raises(MediaError, match="sample rate"):
        decode_audio(audio_file(tone(0.01), 50_000_017), 16_000, 32_000)
    monkeypatch.setattr(limits, "MAX_CALL_IMAGE_PIXELS", 2000)
    budget = DecodeBudget()
    decode_image(image_file(FRAMES[0]), budget)
    with pytest.raises(MediaError, match="in all"):
        decode_image(image_file(FRAMES[0]), budget)
    for name, value in ("VIDEO_SECONDS", 1), ("CALL_VIDEO_PIXELS", 10_000), ("FRAME_PIXELS", 1000):
        with monkeypatch.context() as patch, pytest.raises(MediaError):
            patch.setattr(limits, f"MAX_{name}", value)
            frames_of(video_file(FRAMES, 5))


def test_a_playlist_opens_no_file(tmp_path, monkeypatch):
    (tmp_path / "own.wav").write_bytes(audio_file(tone(1)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MediaError, match="known format"):
        decode_audio(b"ffconcat version 1.0\nfile own.wav\n", 16_000, 32_000)


def test_a_damaged_file_is_read_or_refused():
    rng = random.Random(0)
    refused = 0
    for decode, intact in [
        *((decode_image, image_file(FRAMES[0], kind)) for kind in ("PNG", "JPEG", "WEBP")),
        (frames_of, video_file(FRAMES, 5, "mp4", "mpeg4", "yuv420p")),
        (lambda data: decode_audio(data, 16_000, 32_000), audio_file(tone(0.02))),
    ]:
        for _ in range(60):
            data = bytearray(intact[: rng.choice([len(intact), rng.randrange(1, len(intact))])])
            for _ in range(5):
                data[rng.randrange(-min(len(data), 900), min(len(data), 60))] = rng.randrange(256)
            try:
                decode(bytes(data))
            except MediaError:
                refused += 1
    assert refused > 100
