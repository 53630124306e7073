"""The test tool's ``--show`` and ``--show-dir`` for trackers."""

from collections.abc import Sequence
from pathlib import Path

import mmcv
from mmdet.structures import TrackDataSample
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dab_mm.registry import HOOKS
from dab_mm.tracking.clips import ClipClock
from dab_mm.visualization.tracks import TrackPainter


@HOOKS.register_module()
class TrackVisualizationHook(Hook):
    """Draws every tested frame into ``WORK_DIR/TIME/test_out_dir/CLIP/``, or shows it."""

    def __init__(
        self,
        draw: bool = False,
        show: bool = False,
        wait_time: float = 0.0,
        test_out_dir: str | None = None,
    ) -> None:
        self.draw, self.show, self.wait_time, self.test_out_dir = (
            draw,
            show,
            wait_time,
            test_out_dir,
        )
        self._clock = ClipClock()

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[TrackDataSample]
    ) -> None:
        if not self.draw:
            return
        for frame in (frame for video in outputs for frame in video.video_data_samples):
            if not self._clock.advance(frame):
                self._painter = TrackPainter(runner.test_dataloader.dataset.metainfo["classes"])
            tracks = frame.pred_track_instances.numpy()
            image = mmcv.imread(frame.img_path)
            picture = self._painter.paint(image, tracks.bboxes, tracks.instances_id, tracks.labels)
            if self.test_out_dir:
                folder = Path(runner.log_dir, self.test_out_dir, str(frame.video_id))
                mmcv.imwrite(picture, str(folder / Path(frame.img_path).name))
            if self.show:
                mmcv.imshow(picture, "tracks", round(1000 * self.wait_time))
