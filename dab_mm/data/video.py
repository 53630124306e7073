"""Video files, read as a player shows them."""

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from dab_mm.compat.pyav import av, lenient_metadata
from dab_mm.data.frames import DEFAULT_FRAME_RATE, Footage, Frame, Frames
from dab_mm.data.image_formats import format_by_name, is_heif
from dab_mm.data.limits import require_aspect_ratio
from dab_mm.data.video_decoder import VideoDecoder
from dab_mm.errors import InputError

_MAX_TRUSTED_RATE = 240  # a higher one may be the rate of the file's clock
_PACKETS_TO_MEASURE = 1000
_TICK = Fraction(1, 90_000)  # of the clock of a video that is written


class _OtherMediaError(InputError):
    """The file is not damaged, but holds only audio or a picture."""


def is_video(path: Path) -> bool:
    """Whether a file holds a video, or can't be opened and is named as one."""
    if not path.is_file():  # a broken link is a fault; a folder or a pipe is none
        return is_named_as_video(path) and not path.exists()
    try:
        with _opened(path) as stream:
            # FFmpeg takes some binary files for raw video, in which it then finds no picture.
            return stream.codec_context.width > 0 or is_named_as_video(path)
    except _OtherMediaError:
        return False
    except InputError:
        return is_named_as_video(path)


def is_named_as_video(path: Path) -> bool:
    return not format_by_name(path) and _is_video_suffix(path.suffix.lower())


@cache
def _is_video_suffix(suffix: str) -> bool:
    """Whether FFmpeg would write a single file with a video stream under such a name."""
    nowhere = io.BytesIO()
    nowhere.name = f"video{suffix}"
    try:
        with av.open(nowhere, "w") as file:
            return file.default_video_codec not in ("none", "png") and not file.format.no_file
    except (ValueError, av.FFmpegError):
        return False


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file's video stream."""
    try:
        with (
            os.fdopen(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as data,
            open_contained(data) as file,
        ):
            yield video_stream(file, path, is_heif(path))
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path}: not a readable video: {error.strerror}") from error


def open_contained(data: IO[bytes]) -> Any:
    """FFmpeg gets a nameless file and no protocols. So it judges by the contents, where it would
    play any ``.txt`` as ANSI art, and a playlist can't send it to other files or to the network.
    """
    options = {"protocol_whitelist": "none"}
    return av.open(data, "r", container_options=options, **lenient_metadata())


def video_stream(file: Any, source: object, is_picture: bool = False) -> Any:
    cover_art = av.stream.Disposition.attached_pic
    streams = [stream for stream in file.streams.video if not stream.disposition & cover_art]
    # Motion JPEG is opened as a run of pictures, so it is the exception.
    is_still = file.format.name.endswith("_pipe") and file.format.name != "jpeg_pipe"
    has_audio = any(getattr(s.codec_context, "sample_rate", 0) for s in file.streams.audio)
    if is_still or is_picture or (has_audio and not streams):
        raise _OtherMediaError(f"{source}: holds no video, and no picture of a known format")
    # FFmpeg takes zeros for karaoke graphics, and text for ANSI art.
    if not streams or file.format.name in ("cdg", "tty"):
        raise InputError(f"{source}: not a readable video: it holds no frames")
    if streams[0].codec_context is None:
        raise InputError(f"{source}: not a readable video: its codec is unknown")
    return streams[0]


def open_video(path: Path) -> Footage:
    def frames() -> Frames:
        with _opened(path) as stream:
            for frame in frames_of(stream, path):
                yield frame._replace(file=path, page=frame.number)

    return Footage(path.stem, frames(), *rate_and_length(path), files=[path])


def stated_rate(stream: Any) -> float | None:
    rate = float(stream.average_rate or stream.guessed_rate or 0)
    return rate if 0 < rate <= _MAX_TRUSTED_RATE else None


def rate_and_length(path: Path) -> tuple[float | None, int | None]:
    """The mean number of frames a second, and the number of frames, if the file tells."""
    with _opened(path) as stream:
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        is_nominal = "matroska" in stream.container.format.name  # whatever the frames' real pace
        if is_nominal or not stream.average_rate or rate > _MAX_TRUSTED_RATE:
            measured = _rate_of_timestamps(stream)
            if measured and not math.isclose(measured, rate, rel_tol=0.02):
                rate = measured
        return rate or None, stream.frames or None


def _rate_of_timestamps(stream: Any) -> float | None:
    packets = islice(VideoDecoder(stream).packets(), _PACKETS_TO_MEASURE)
    times = {packet.pts for packet in packets if packet.pts is not None}
    if len(times) < 2:
        return None
    return float((len(times) - 1) / ((max(times) - min(times)) * stream.time_base))


def read_frames(path: Path) -> Iterator[tuple[int, np.ndarray]]:
    """The number and BGR pixels of each of a file's `frames_of`."""
    with _opened(path) as stream:
        for frame in frames_of(stream, path):
            yield frame.number, frame.pixels


def frames_of(stream: Any, source: object) -> Iterator[Frame]:
    """Each good frame, and then an `InputError` if the video is damaged."""
    decoder, pixels_of = VideoDecoder(stream), converter(stream, source)
    for number, seconds, frame in decoder.frames():
        yield Frame(number, pixels_of(frame), seconds)
    if faults := decoder.faults():
        raise InputError(f"{source}: the video is damaged: {'; '.join(faults)}")


def converter(stream: Any, source: object) -> Callable[[Any], np.ndarray]:
    """A function from the stream's decoded frames to their BGR pixels, as a player shows them."""
    pixel_aspect, matrix = stream.sample_aspect_ratio or 1, None

    def pixels_of(frame: Any) -> np.ndarray:
        nonlocal matrix
        if matrix is None:
            matrix = _display_matrix(frame)
        width = round(frame.width * pixel_aspect)
        require_aspect_ratio((width, frame.height), source)
        return _oriented(frame.to_ndarray(width=width, format="bgr24"), matrix)

    return pixels_of


def _display_matrix(frame: Any) -> np.ndarray:
    """[2, 2]. A stored pixel at the row vector (x, y) is shown at (x, y) @ matrix."""
    try:
        stored = np.frombuffer(frame.side_data["DISPLAYMATRIX"], np.int32)
        return stored.reshape(3, 3)[:2, :2].astype(float)
    except (KeyError, ValueError):  # it has none, or has other side data that PyAV can't list
        angle = math.radians(frame.rotation)
        return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def _oriented(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    x_step, y_step = np.where(matrix.diagonal() < 0, -1, 1)
    return np.ascontiguousarray(pixels[::y_step, ::x_step])


@contextmanager
def video_writer(
    path: Path, frame_rate: float | None, is_live: bool = False
) -> Iterator[Callable[..., None]]:
    """Gives a function that adds a BGR frame to an H.264 file, which browsers play.

    Its second argument is the frame's time in seconds, by default that of a steady `frame_rate`.
    A live video is written in fragments, or the index of all its frames would grow in memory.
    """
    rate = Fraction(frame_rate or DEFAULT_FRAME_RATE).limit_denominator(1001)
    flags = "frag_keyframe+delay_moov+default_base_moof" if is_live else "faststart"
    with ExitStack() as stack:
        stream: Any = None
        num_frames, start, last_tick = 0, 0.0, -1

        def write(pixels: np.ndarray, seconds: float | None = None) -> None:
            nonlocal stream, num_frames, start, last_tick
            seconds = float(num_frames / rate) if seconds is None else seconds
            if pixels.shape[0] % 2 or pixels.shape[1] % 2:  # the pixel format needs even sides
                pixels = np.pad(pixels, [(0, side % 2) for side in (*pixels.shape[:2], 0)], "edge")
            if stream is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                file = av.open(str(path.absolute()), "w", options={"movflags": flags})
                stream, start = _add_h264(stack.enter_context(file), rate, pixels.shape), seconds
            frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
            frame.pts = last_tick = max(round((seconds - start) / _TICK), last_tick + 1)
            num_frames += 1
            mux(stream.encode(frame))

        def mux(packets: list) -> None:
            for packet in packets:
                packet.duration = round(1 / rate / packet.time_base)  # which the last frame needs
                stream.container.mux(packet)

        yield write
        if stream is not None:
            mux(stream.encode())


def _add_h264(file: Any, rate: Fraction, shape: tuple[int, ...]) -> Any:
    stream = file.add_stream("h264", rate, options={"preset": "veryfast"})
    codec = stream.codec_context
    codec.height, codec.width, codec.pix_fmt, codec.time_base = *shape[:2], "yuv420p", _TICK
    return stream
