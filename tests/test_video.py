"""Videos as phones, browsers and broken downloads leave them."""

import os
import struct
import wave
from fractions import Fraction

import av
import numpy as np
import pytest

from dab_mm import Detector, InputError
from dab_mm.data.media import kind_of, open_media

CODECS = {"mp4": "h264", "mov": "mjpeg", "avi": "mpeg4", "mkv": "h264", "webm": "libvpx"}
CODECS |= {"ts": "h264", "mts": "h264", "mpg": "mpeg2video", "flv": "flv", "wmv": "wmv2"}
LENGTH = 40


def numbered_frame(number):
    """Its top tells its number in binary, and its bottom is noise that takes up space."""
    pixels = np.random.default_rng(number).integers(0, 256, (48, 64, 3), np.uint8)
    pixels[:32] = 255 * np.unpackbits(np.uint8(number)).repeat(8)[:, None]
    return pixels


def write_video(path, frames=None, codec=None, milliseconds=None, **encoding):
    frames = frames or [numbered_frame(number) for number in range(1, LENGTH + 1)]
    codec = codec or CODECS[path.suffix[1:]]
    options = {"movflags": "faststart"} if path.suffix in (".mp4", ".mov") else {}
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, 1000 if milliseconds else 25)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        encoder.bit_rate = 20_000_000
        for name, value in encoding.items():
            setattr(encoder, name, value)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
            frame.pts = milliseconds[index] if milliseconds else index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def read_until_fault(path, fault):
    frames = {}
    with pytest.raises(InputError, match=f"{path.name}: .*{fault}"):
        frames.update(open_media(path).frames)
    return frames


def shown_number(frame):
    return np.packbits(frame[8, 4::8, 0] > 128).item()


def spoil_packet(path, index):
    """Returns the number of the frame that the packet held."""
    with av.open(str(path)) as file:
        packets = [packet for packet in file.demux() if packet.size]
    packet = packets[index]
    path.write_bytes(path.read_bytes().replace(bytes(packet), b"\xff" * packet.size))
    return 1 + sum(other.pts < packet.pts for other in packets)


@pytest.mark.parametrize("suffix", [*CODECS, "mjpeg", "h264"])
def test_a_sound_video_is_read_whole_under_any_name(suffix, tmp_path):
    path = write_video(tmp_path / f"a.{suffix}", codec=CODECS.get(suffix, suffix))
    assert kind_of(path) == "video"
    if suffix != "mjpeg":
        path = path.rename(tmp_path / "100%d: a.unknown")
    media = open_media(path)
    assert media.kind == "video" and media.frame_rate == pytest.approx(25)
    seen = [(number, shown_number(frame)) for number, frame in media.frames]
    assert seen == [(number, number) for number in range(1, LENGTH + 1)]


@pytest.mark.parametrize("suffix", ["webm", "mkv", "mp4", "avi"])
def test_a_variable_rate_is_that_of_the_timestamps(suffix, tmp_path):
    times = np.random.default_rng(0).integers(30, 70, LENGTH).cumsum()
    media = open_media(write_video(tmp_path / f"a.{suffix}", milliseconds=list(times - times[0])))
    assert media.frame_rate == pytest.approx(1000 / np.diff(times).mean(), rel=0.05)
    assert [number for number, _ in media.frames] == list(range(1, LENGTH + 1))


@pytest.mark.parametrize("suffix", ["mp4", "mov", "avi", "mkv", "webm", "flv", "wmv"])
def test_a_video_that_is_cut_short_gives_its_frames_and_then_a_fault(suffix, tmp_path):
    path = write_video(tmp_path / f"a.{suffix}")
    os.truncate(path, path.stat().st_size * 6 // 10)
    frames = read_until_fault(path, "(cut short|damaged)")
    assert 10 < len(frames) < LENGTH
    assert [shown_number(frames[number]) for number in range(1, 11)] == list(range(1, 11))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "mov"])
@pytest.mark.parametrize("index", [11, 12, LENGTH - 1])
def test_frames_after_a_bad_packet_keep_their_numbers(suffix, index, tmp_path):
    lost = spoil_packet(path := write_video(tmp_path / f"a.{suffix}"), index)
    frames = read_until_fault(path, f"frame {lost} can't be decoded")
    assert list(frames) == [number for number in range(1, LENGTH + 1) if number != lost]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_frames_after_a_hole_keep_their_numbers(suffix, tmp_path):
    data = bytearray(write_video(path := tmp_path / f"a.{suffix}", gop_size=10).read_bytes())
    start, length = len(data) // 3, len(data) // 10
    data[start : start + length] = bytes(length)
    path.write_bytes(data)
    frames = read_until_fault(path, "can't be decoded")
    assert [shown_number(frames[number]) for number in range(31, 41)] == list(range(31, 41))


def test_frames_that_are_lost_with_the_first_keyframe_are_counted(tmp_path):
    spoil_packet(path := write_video(tmp_path / "a.mp4", gop_size=10), 0)
    frames = read_until_fault(path, "frame 1, 2, 3")
    assert shown_number(frames[LENGTH]) == LENGTH


def test_the_detector_streams_every_good_frame_before_the_fault(checkpoints, tmp_path):
    path = write_video(tmp_path / "a.mov", [numbered_frame(number) for number in (1, 2, 3)])
    spoil_packet(path, 1)
    detector, seen = Detector(checkpoints("detr_r50"), batch_size=4), []
    with pytest.raises(InputError, match="frame 2"):
        seen.extend(shown_number(found.image) for found in detector.stream(path))
    assert seen == [1, 3]


@pytest.mark.parametrize("a, b, c, d", [(1, 0, 0, 1), (0, 1, 1, 0)])
@pytest.mark.parametrize("x_sign, y_sign", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_all_eight_orientations_of_wide_pixels(a, b, c, d, x_sign, y_sign, tmp_path):
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[4:8, 8:12] = 255
    path = write_video(tmp_path / "a.mp4", [pixels], sample_aspect_ratio=Fraction(2))
    a, b, c, d = a * x_sign, b * y_sign, c * x_sign, d * y_sign
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, *(v << 16 for v in (a, b, 0, c, d)))
    path.write_bytes(data)
    ((_, frame),) = open_media(path).frames
    assert frame.shape[:2] == ((32, 96) if a else (96, 32))
    # ISO 14496-12 shows the point (p, q) at (a p + c q, b p + d q). Here they are from the centre.
    p, q = 20 - 48, 6 - 16
    spot = np.argwhere(frame[..., 0] > 128).mean(0) + 0.5 - np.array(frame.shape[:2]) / 2
    np.testing.assert_allclose(spot, (b * p + d * q, a * p + c * q), atol=1)


def test_text_sound_and_playlists_are_not_videos(tmp_path):
    write_video(tmp_path / "a.ts")
    (tmp_path / "notes.txt").write_text("1,1,10,10,5,5\n" * 500)
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile a.ts\n")
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{tmp_path}/a.ts\n#EXT-X-ENDLIST\n"
    (tmp_path / "list.m3u8").write_text(playlist)
    with wave.open(str(tmp_path / "sound.mp4"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))
    assert [path.name for path in tmp_path.iterdir() if kind_of(path)] == ["a.ts"]

    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.ts\n")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match=r"list\.mp4"):
        patch.chdir(tmp_path)
        open_media(tmp_path / "list.mp4")


@pytest.mark.parametrize("name", ["a.mp4", "a.MKV", "a.mts"])
@pytest.mark.parametrize(
    "contents",
    [b"", bytes(4800), np.random.default_rng(0).bytes(50_000)],
    ids=["empty", "zeros", "noise"],
)
def test_a_damaged_video_is_a_fault(name, contents, tmp_path):
    (tmp_path / name).write_bytes(contents)
    assert kind_of(tmp_path / name) == "video"
    assert not read_until_fault(tmp_path / name, "not a readable video")
