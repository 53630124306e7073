"""TransCenter v2 and Lite beside the same networks of stock parts, and Lite beside version 1.

All have random weights. Each frame's peaks become the next frame's tracks.
"""

from collections.abc import Iterator
from functools import partial
from itertools import cycle

from harness import OURS, Outputs, Row, Steps

# isort: split
import torch
import transcenter
from mmdet.structures import DetDataSample, TrackDataSample
from operators import FRAME
from stock_transcenter_v2 import StockTransCenterV2
from torch import Tensor, nn

from dab_mm.inference.centres import STRIDE
from dab_mm.ops.prepared import inference_with

NAMES = {"v2": "TransCenter v2", "lite": "TransCenter-Lite"}
TRACKS = 50


def rows() -> Iterator[Row]:
    for version, name in NAMES.items():
        yield Row(
            f"{name} frame, 640x1088, {TRACKS} tracks",
            {OURS: partial(our_frames, version), "stock parts": partial(stock_frames, version)},
            steps=3,
            tolerance=1e-3,
            floor=torch.float32,
        )
    version_1 = partial(transcenter.our_frames, TRACKS, "fp32", compared=0)
    contenders = {OURS: partial(our_frames, "lite"), "our version 1": version_1}
    yield Row("TransCenter-Lite frame beside version 1, 640x1088", contenders, steps=5)


def our_model(version: str) -> nn.Module:
    model = transcenter.our_model(
        f"transcenter_{version}_mot17",
        tracker=dict(association="v2_mot17", score_thr=0.0, birth_thr=0.0),
        test_cfg=dict(score_thr=0.0, max_per_img=TRACKS),
    )
    size_branch = list(model.bbox_head.box.values())[-1]
    size_branch.output.bias.data[-2:] += 10  # a box without area is not tracked
    return model


def compared(scores: Tensor, centres: Tensor, displacements: Tensor) -> Outputs:
    """In cells. Nearly equal peaks change places, so all are sorted. Frame 1 has no tracks."""
    return [x.sort(0).values for x in (scores, centres, displacements) if len(x)]


def our_frames(version: str, device: str = "cpu") -> Steps:
    model = our_model(version).to(device)

    @inference_with({})  # as in `Tracker`
    def step(image: Tensor) -> Outputs:
        sample = DetDataSample(metainfo=dict(img_shape=FRAME, scale_factor=(1.0, 1.0)))
        model.predict(image[None], [TrackDataSample(video_data_samples=[sample])])
        found, moved = sample.pred_instances, sample.track_displacements
        centres = (found.bboxes[:, :2] + found.bboxes[:, 2:]) / 2
        return compared(found.scores, centres / STRIDE, moved.displacements / STRIDE)

    return (partial(step, image) for image in cycle(transcenter.two_frames(FRAME).to(device)))


def stock_frames(version: str, device: str = "cpu") -> Steps:
    weights, model = our_model(version).state_dict(), StockTransCenterV2(version == "lite")
    model.load_state_dict(weights)
    model.eval().to(device)
    last_cell = (torch.tensor(FRAME[::-1], device=device) - 1) / STRIDE
    centres = torch.zeros(0, 2, device=device)

    @torch.no_grad()
    def step(image: Tensor) -> Outputs:
        nonlocal centres
        queries = centres.clamp(min=0).minimum(last_cell)
        heatmap, offsets, displacement = model(image, queries)
        is_peak = heatmap == torch.max_pool2d(heatmap, 3, 1, 1)
        scores, best = (heatmap * is_peak).flatten().topk(TRACKS)
        cells = torch.stack([best % heatmap.shape[3], best // heatmap.shape[3]], 1)
        displacements = queries + displacement - centres
        centres = cells + offsets.flatten(2)[0, :, best].T
        return compared(scores, centres, displacements)

    return (partial(step, image) for image in cycle(transcenter.two_frames(FRAME).to(device)))
