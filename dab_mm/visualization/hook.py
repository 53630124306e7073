"""The test tool's ``--show`` and ``--show-dir``."""

import os
from collections.abc import Sequence
from pathlib import Path

import mmcv
import numpy as np
from mmdet.engine import hooks
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dab_mm.association.clips import FrameCounter
from dab_mm.data.images import picture_name, read_image, write_image
from dab_mm.detection.detector import TransformerDetector
from dab_mm.outputs import Outputs
from dab_mm.registry import HOOKS
from dab_mm.tracking.tracker import frame_of
from dab_mm.visualization import EXPLANATIONS
from dab_mm.visualization.boxes import colour_of, draw_box, draw_detections
from dab_mm.visualization.explanations import explain_detection
from dab_mm.visualization.heatmaps import explain_frame
from dab_mm.visualization.lettering import class_caption
from dab_mm.visualization.tracks import TrackPainter


@HOOKS.register_module()
class DetVisualizationHook(hooks.DetVisualizationHook):
    """Draws the truth beside the detections, with the settings of MMDetection's hook.

    Under `test_out_dir`, pictures keep their images' sub-folders, and ``explanations/`` shows how
    each image's best detection came about.
    """

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[DetDataSample]
    ) -> None:
        step = runner.iter + batch_idx
        if self.draw and step % self.interval == 0:
            picture = self._compared(_image_of(outputs[0]), outputs[0])
            self._present("val_img", picture, step)

    def before_test_epoch(self, runner: Runner) -> None:
        if not (self.draw and self.test_out_dir):
            return
        dataset = runner.test_dataloader.dataset
        paths = [dataset.get_data_info(index)["img_path"] for index in range(len(dataset))]
        files = {path: Path(path).parent.resolve() / Path(path).name for path in paths}
        root = os.path.commonpath([file.parent for file in files.values()])
        self._names = {
            path: picture_name(file.relative_to(root).as_posix()) for path, file in files.items()
        }
        self._outputs = Outputs(Path(runner.log_dir, self.test_out_dir), root)
        for name in self._names.values():
            self._outputs.claim(name, f"{EXPLANATIONS}/{name}")

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[DetDataSample]
    ) -> None:
        if not self.draw:
            return
        model = runner.model.module if runner.distributed else runner.model
        for index, sample in enumerate(outputs):
            self._test_index += 1
            image = _image_of(sample)
            picture = self._compared(image, sample)
            if self.show or not self.test_out_dir:
                self._present("test_img", picture, self._test_index)
            if not self.test_out_dir:
                continue
            name = self._names[sample.img_path]
            _write(self._outputs, name, picture)
            if isinstance(model, TransformerDetector):
                packed = {key: values[index] for key, values in data_batch.items()}
                best = sample.pred_instances.bboxes[0].cpu().numpy()
                explanation = explain_detection(model, packed, image, best)
                _write(self._outputs, f"{EXPLANATIONS}/{name}", explanation)

    def _compared(self, image: np.ndarray, sample: DetDataSample) -> np.ndarray:
        classes = self._visualizer.dataset_meta["classes"]
        found = sample.pred_instances[sample.pred_instances.scores > self.score_thr].numpy()
        detected = draw_detections(image, found.bboxes, found.scores, found.labels, classes)
        if "bboxes" not in sample.get("gt_instances", ()):
            return detected
        labelled, truth = image.copy(), sample.gt_instances.numpy()
        for box, label in zip(truth.bboxes, truth.labels, strict=True):
            draw_box(labelled, box, colour_of(label), class_caption(classes[label], label))
        return np.hstack([labelled, detected])

    def _present(self, title: str, picture: np.ndarray, step: int) -> None:
        rgb = mmcv.bgr2rgb(picture)
        if self.show:
            self._visualizer.show(rgb, title, self.wait_time)
        else:
            self._visualizer.add_image(title, rgb, step)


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
        self._frame_counter = FrameCounter()

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[TrackDataSample]
    ) -> None:
        if not self.draw:
            return
        for frame in (frame for video in outputs for frame in video.video_data_samples):
            if not self._frame_counter.advance(frame.get("frame_id"), frame.video_id):
                self._painter = TrackPainter(runner.test_dataloader.dataset.metainfo["classes"])
                folder = Path(runner.log_dir, self.test_out_dir or "", str(frame.video_id))
                self._outputs = Outputs(folder, Path(frame.img_path).parent)
            tracks, image = frame.pred_track_instances.numpy(), _image_of(frame)
            picture = self._painter.paint(image, tracks.bboxes, tracks.instances_id, tracks.labels)
            if self.show:
                mmcv.imshow(picture, "tracks", round(1000 * self.wait_time))
            if self.test_out_dir:
                name = picture_name(Path(frame.img_path).name)
                _write(self._outputs, name, picture)
                if "heatmap" in frame:
                    explained = explain_frame(image, frame_of(frame))
                    _write(self._outputs, f"{EXPLANATIONS}/{name}", explained)


def _image_of(sample: DetDataSample) -> np.ndarray:
    return read_image(sample.img_path, sample.ori_shape[::-1])


def _write(outputs: Outputs, name: str, picture: np.ndarray) -> None:
    with outputs.writing(name) as draft:
        write_image(draft, picture)
