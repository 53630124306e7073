"""The test tool's ``--show`` and ``--show-dir``."""

from collections.abc import Sequence
from pathlib import Path

import mmcv
from mmdet.engine import hooks
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dab_mm.data.images import read_image, write_image
from dab_mm.detection.detector import TransformerDetector
from dab_mm.registry import HOOKS
from dab_mm.tracking.clips import ClipClock
from dab_mm.visualization.explanations import explain_detection, explain_frame
from dab_mm.visualization.tracks import TrackPainter

EXPLANATIONS = "explanations"


@HOOKS.register_module()
class DetVisualizationHook(hooks.DetVisualizationHook):
    """MMDetection's, which also explains each image's best detection, in ``explanations/``."""

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[DetDataSample]
    ) -> None:
        if self.test_out_dir:  # the stock hook would nest a relative path anew at each step
            self.test_out_dir: str = str(Path(runner.log_dir, self.test_out_dir).absolute())
        super().after_test_iter(runner, batch_idx, data_batch, outputs)
        model = runner.model.module if runner.distributed else runner.model
        if not (self.draw and self.test_out_dir and isinstance(model, TransformerDetector)):
            return
        for inputs, sample in zip(
            model.data_preprocessor(data_batch)["inputs"], outputs, strict=True
        ):
            image = read_image(sample.img_path, sample.ori_shape[::-1])
            best = sample.pred_instances.bboxes[0].cpu().numpy()
            picture = explain_detection(model, inputs, sample, image, best)
            write_image(Path(self.test_out_dir, EXPLANATIONS, Path(sample.img_path).name), picture)


@HOOKS.register_module()
class TrackVisualizationHook(Hook):
    """Shows every tested frame, or draws it into ``WORK_DIR/TIME/test_out_dir/CLIP/``, with
    TransCenter's heatmap in ``explanations/`` there.
    """

    def __init__(
        self,
        draw: bool = False,
        show: bool = False,
        wait_time: float = 0.0,
        test_out_dir: str | None = None,
    ) -> None:
        self.draw, self.test_out_dir = draw, test_out_dir
        self.show, self.wait_time = show, wait_time
        self._clock = ClipClock()

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[TrackDataSample]
    ) -> None:
        if not self.draw:
            return
        for frame in (frame for video in outputs for frame in video.video_data_samples):
            if not self._clock.advance(frame):
                self._painter = TrackPainter(runner.test_dataloader.dataset.metainfo["classes"])
            tracks, image = frame.pred_track_instances.numpy(), read_image(frame.img_path)
            picture = self._painter.paint(image, tracks.bboxes, tracks.instances_id, tracks.labels)
            if self.show:
                mmcv.imshow(picture, "tracks", round(1000 * self.wait_time))
            if self.test_out_dir:
                folder = Path(runner.log_dir, self.test_out_dir, str(frame.video_id))
                write_image(folder / (name := Path(frame.img_path).name), picture)
                if "heatmap" in frame:
                    write_image(folder / EXPLANATIONS / name, explain_frame(image, frame))
