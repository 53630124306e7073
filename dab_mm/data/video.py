"""Video files."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from dab_mm.errors import InputError
from dab_mm.files import drafted

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
USUAL_FRAME_RATE = 30


def read_video(path: Path) -> tuple[Iterator[np.ndarray], float | None, int | None]:
    """The upright BGR frames, and their rate and number if the file tells."""
    with _opened(path) as (_, stream):
        rate, length = stream.average_rate or stream.guessed_rate, stream.frames

    def frames() -> Iterator[np.ndarray]:
        with _opened(path) as (file, stream):
            for frame in file.decode(stream):
                turns = round(frame.rotation / 90)  # phones store their frames sideways
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="bgr24"), turns))

    return frames(), float(rate) if rate else None, length or None


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        with av.open(str(path.absolute())) as file:
            if not file.streams.video:
                raise InputError(f"{path}: holds no video")
            yield file, file.streams.video[0]
    except av.FFmpegError as error:
        raise InputError(f"{path}: not a readable video: {error.strerror}") from error


@contextmanager
def video_writer(path: Path, frame_rate: float | None) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds a BGR frame to an H.264 file, which browsers play."""
    rate = Fraction(frame_rate or USUAL_FRAME_RATE).limit_denominator(1001)
    with ExitStack() as stack:
        stream: Any = None

        def write(frame: np.ndarray) -> None:
            nonlocal stream
            if frame.shape[0] % 2 or frame.shape[1] % 2:  # the pixel format needs even sides
                frame = np.pad(frame, [(0, side % 2) for side in (*frame.shape[:2], 0)], "edge")
            if stream is None:
                draft = str(stack.enter_context(drafted(path)).absolute())
                file = stack.enter_context(av.open(draft, "w", options={"movflags": "faststart"}))
                stream = file.add_stream("h264", rate, options={"preset": "veryfast"})
                codec = stream.codec_context
                codec.height, codec.width, codec.pix_fmt = *frame.shape[:2], "yuv420p"
            stream.container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))

        yield write
        if stream is not None:
            stream.container.mux(stream.encode())
