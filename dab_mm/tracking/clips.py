"""Telling when one clip ends and the next begins."""

from mmdet.structures import DetDataSample


class FrameCounter:
    """Follows the samples' `video_id` and `frame_id`. Without a `frame_id`, it counts the calls."""

    def __init__(self) -> None:
        self._video_id: object = None
        self._frame_id: int | None = None

    def advance(self, sample: DetDataSample) -> int:
        """The number of frames since the last sample, or 0 if this one starts a clip."""
        last_video_id, last_frame_id = self._video_id, self._frame_id
        self._video_id = sample.get("video_id")
        self._frame_id = int(sample.get("frame_id", (last_frame_id or 0) + 1))
        if last_frame_id is None or self._video_id != last_video_id:
            return 0
        return max(self._frame_id - last_frame_id, 0)
