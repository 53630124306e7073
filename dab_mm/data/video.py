"""Video files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from dab_mm.files import drafted


@contextmanager
def video_writer(path: Path, frame_rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds a BGR frame to an H.264 file, which browsers play."""
    with (
        drafted(path) as draft,
        av.open(str(draft), "w", options={"movflags": "faststart"}) as file,
    ):
        rate = Fraction(frame_rate).limit_denominator(1001)
        stream = file.add_stream("h264", rate, options={"preset": "veryfast"})
        stream.pix_fmt = "yuv420p"

        def write(frame: np.ndarray) -> None:
            # That pixel format needs even sides.
            frame = np.pad(
                frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge"
            )
            if not stream.codec_context.is_open:
                stream.height, stream.width = frame.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))

        yield write
        file.mux(stream.encode())
