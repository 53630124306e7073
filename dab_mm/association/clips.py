"""Telling when one clip ends and the next begins."""


class FrameCounter:
    def __init__(self) -> None:
        self._video_id: object = None
        self._frame_id: int | None = None

    def advance(self, frame_id: int | None, video_id: object = None) -> int:
        """The number of frames since the last call, or 0 if this frame starts a clip.

        A frame without a `frame_id` is taken to be the next one.
        """
        last_video_id, last_frame_id = self._video_id, self._frame_id
        self._video_id = video_id
        self._frame_id = (last_frame_id or 0) + 1 if frame_id is None else int(frame_id)
        if last_frame_id is None or video_id != last_video_id:
            return 0
        return max(self._frame_id - last_frame_id, 0)
