"""Time the deformable operators, a TransCenter frame and the tracker beside their stock peers.

    python benchmarks/tracking.py [--steps N] [--only TEXT] [--labels DIR]

The contenders take turns on the same inputs, and their outputs must agree. DIR holds MOTChallenge
sequences with ground truth and detections, and needs no frames. ByteTracker needs `lap`.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import dab_mm  # noqa: F401

# isort: split
import mmcv.ops
import numpy as np
import torch
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from stock_transcenter import StockTransCenter
from torch import Tensor
from torch.testing import assert_close
from torchvision.ops import deform_conv2d

from dab_mm.config_files import read_config
from dab_mm.data import mot_file, mot_sequences
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips
from dab_mm.ops.deformable import modulated_deform_conv2d, multi_scale_deformable_attn
from dab_mm.tracking.targets import STRIDE

FRAME = (640, 1088)
LEVELS = [(FRAME[0] // stride, FRAME[1] // stride) for stride in (8, 16, 32, 64)]

Contenders = dict[str, Callable[[], list[Tensor]]]  # ours first


def attention(backward: bool) -> Contenders:
    sizes = torch.tensor(LEVELS)
    cells = [torch.cartesian_prod(*map(torch.arange, size)).flip(1) for size in LEVELS]
    centres = torch.cat([(xy + 0.5) / size.flip(0) for xy, size in zip(cells, sizes, strict=True)])
    offsets = 3 * torch.randn(1, len(centres), 8, 4, 4, 2) / sizes.flip(1)[:, None]
    weights = torch.randn(1, len(centres), 8, 16).softmax(-1).unflatten(-1, (4, 4))
    inputs = torch.randn(1, len(centres), 8, 32), sizes, centres[:, None, None, None] + offsets
    operators = {"dab-mm": multi_scale_deformable_attn, "mmcv": multi_scale_deformable_attn_pytorch}
    return {name: partial(run, f, backward, *inputs, weights) for name, f in operators.items()}


def convolution(size: tuple[int, int], channels: int, backward: bool) -> Contenders:
    where = 2 * torch.randn(1, 18, *size), torch.rand(1, 9, *size)
    inputs = torch.randn(1, 256, *size), *where, torch.randn(channels, 256, 3, 3) / 48
    operators = {
        "dab-mm": partial(modulated_deform_conv2d, padding=1),
        "torchvision": lambda x, offset, mask, w: deform_conv2d(x, offset, w, None, 1, 1, 1, mask),
    }
    if "nms_match" in vars(mmcv._ext):  # compiled
        operators["mmcv"] = lambda *tensors: mmcv.ops.modulated_deform_conv2d(*tensors, None, 1, 1)
    return {name: partial(run, f, backward, *inputs) for name, f in operators.items()}


def run(operator: Callable, backward: bool, *inputs: Tensor) -> list[Tensor]:
    inputs = [x.detach().requires_grad_(backward and x.is_floating_point()) for x in inputs]
    output = operator(*inputs)
    if not backward:
        return [output]
    output.backward(output.detach())
    return [output.detach(), inputs[0].grad, inputs[-1].grad]


def frame(peaks: int) -> Contenders:
    """Random weights, and so peaks spread all over the frame. Ours also runs its tracker."""
    config = read_config("transcenter_r50_mot17").model
    ours = MODELS.build({**config, "test_cfg": dict(score_thr=0.0, max_per_img=peaks)}).eval()
    for name, parameter in ours.named_parameters():
        if name.endswith(("offset.weight", "offsets.weight", "attention_weights.weight")):
            parameter.data.normal_(std=parameter[0].numel() ** -0.5)
    ours.bbox_head.heatmap.output.weight.data *= 100  # a flat heatmap has ties for peaks
    stock = StockTransCenter().eval()
    stock.load_state_dict(ours.state_dict())
    images = torch.randn(2, 1, 3, *FRAME)
    counts = {"ours": 0, "stock": 0}

    def next_image(name: str) -> Tensor:
        counts[name] += 1
        return images[counts[name] % 2]

    def run_ours() -> list[Tensor]:
        sample = DetDataSample(metainfo=dict(img_shape=FRAME, scale_factor=(1.0, 1.0)))
        ours.predict(next_image("ours")[None], [TrackDataSample(video_data_samples=[sample])])
        found = sample.pred_instances
        earlier = (found.bboxes[:, :2] + found.bboxes[:, 2:]) / 2 + found.displacements
        return [found.scores, earlier.sort(0).values / STRIDE]

    @torch.no_grad()
    def run_stock() -> list[Tensor]:
        maps = stock(next_image("stock"), torch.zeros(1, 1, FRAME[0] // 4, FRAME[1] // 4))
        heatmap = maps["heatmap"].sigmoid()
        scores, best = (
            (heatmap * (heatmap == torch.max_pool2d(heatmap, 3, 1, 1))).flatten().topk(peaks)
        )
        cells = torch.stack([best % heatmap.shape[3], best // heatmap.shape[3]], 1)
        return [scores, (cells + maps["displacement"].flatten(2)[0, :, best].T).sort(0).values]

    return {"dab-mm": run_ours, "stock parts": run_stock}


CASES: dict[str, Callable[[], Contenders]] = {
    "attention, 14,450 queries": partial(attention, False),
    "attention, with backward": partial(attention, True),
    "convolution, 256 to 256 at 80x136": partial(convolution, (80, 136), 256, False),
    "convolution, 256 to 256, with backward": partial(convolution, (80, 136), 256, True),
    "convolution, 256 to 64 at 160x272": partial(convolution, (160, 272), 64, False),
    "convolution, 256 to 64, with backward": partial(convolution, (160, 272), 64, True),
    "R50 frame, 640x1088, 50 peaks": partial(frame, 50),
    "R50 frame, 640x1088, 300 peaks": partial(frame, 300),
}


def measure(name: str, contenders: Contenders, steps: int) -> str:
    times: dict[str, list[float]] = {contender: [] for contender in contenders}
    for _ in range(1 + steps):
        results = []
        for contender, step in contenders.items():
            start = time.perf_counter()
            results.append(step())
            times[contender].append(1000 * (time.perf_counter() - start))
        for theirs in results[1:]:
            for found, expected in zip(results[0], theirs, strict=True):
                assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    ours, *peers = ((median(times[contender][1:]), contender) for contender in contenders)
    best = min(peers)
    return f"| {name} | {best[1]} | {best[0]:.0f} | {ours[0]:.0f} | {best[0] / ours[0]:.1f}x |"


def detections(sequence: Path) -> Iterator[DetDataSample]:
    rows, rate = mot_file.read_rows(sequence / "det/det.txt"), mot_sequences.frame_rate(sequence)
    for index in range(rows["frame"].max()):
        found = mot_file.in_frame(rows, index + 1)
        pred = InstanceData(
            bboxes=torch.tensor(mot_file.corners(found)).float(),
            scores=torch.tensor(found["score"].tolist()),
            labels=torch.zeros(len(found), dtype=torch.long),
        )
        yield DetDataSample(pred_instances=pred, metainfo=dict(frame_id=index, frame_rate=rate))


def compare_trackers(folder: Path) -> Iterator[str]:
    configs = [dict(type="dab_mm.TransCenterTracker")]
    configs.append(dict(type="ByteTracker", motion=dict(type="KalmanFilter"), num_frames_retain=30))
    yield "\n| Tracker | HOTA | MOTA | IDF1 | ms a frame |\n|---|--:|--:|--:|--:|"
    for config in configs:
        tracker, clips, times = MODELS.build(config), [], []
        for sequence in mot_sequences.find_sequences(folder):
            rows = []
            for number, sample in enumerate(list(detections(sequence)), 1):
                start = time.perf_counter()
                tracks = tracker.track(sample)
                times.append(1000 * (time.perf_counter() - start))
                tracks = tracks.numpy()
                columns = tracks.instances_id, tracks.bboxes, tracks.scores, mot_file.PERSON
                rows.append(mot_file.result_rows(number, *columns))
            truth = mot_sequences.read_truth(sequence / "gt/gt.txt", sequence.name)
            clips.append(TrackedClip(*truth, np.concatenate(rows)))
        scores = score_clips(clips).overall
        figures = " | ".join(f"{100 * scores[name]:.1f}" for name in ("HOTA", "MOTA", "IDF1"))
        yield f"| {config['type']} | {figures} | {np.mean(times):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3, help="timed steps for each case")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--labels", type=Path, help="also compare the trackers on these sequences")
    options = parser.parse_args()

    init_default_scope("mmdet")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Work | Fastest peer | Its ms | dab-mm, ms | Ratio |\n|---|---|--:|--:|--:|")
    for name, case in CASES.items():
        if options.only in name:
            torch.manual_seed(0)
            print(measure(name, case(), options.steps), flush=True)
    if options.labels:
        print(*compare_trackers(options.labels), sep="\n")


if __name__ == "__main__":
    main()
