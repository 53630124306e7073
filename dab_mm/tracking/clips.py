"""Telling when one clip ends and the next begins."""

from mmdet.structures import DetDataSample


class ClipClock:
    """Follows the samples' `video_id` and `frame_id`. Without a `frame_id`, it counts the calls."""

    def __init__(self) -> None:
        self._video: object = None
        self._frame: int | None = None

    def advance(self, sample: DetDataSample) -> int:
        """The number of frames since the last sample, or 0 if this one starts a clip."""
        last_video, last_frame = self._video, self._frame
        self._video = sample.get("video_id")
        self._frame = frame = int(sample.get("frame_id", (last_frame or 0) + 1))
        return 0 if last_frame is None or self._video != last_video else max(frame - last_frame, 0)
