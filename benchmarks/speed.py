"""Time our detectors beside stock MMDetection's on the CPU, with the same weights.

    python benchmarks/speed.py [--steps N] [--only TEXT]

Each model has a process, and so a heap, of its own. They take turns on the same batches, so that
a change in the machine's speed falls on both. Their outputs must agree.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.hub import get_config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from dab_mm.apis.config_edits import dicts_in
from dab_mm.ops.onednn import fast_dtype

CONFIGS = {
    "DABDETR": "mmdet::dab_detr/dab-detr_r50_8xb2-50e_coco.py",
    "ConditionalDETR": "mmdet::conditional_detr/conditional-detr_r50_8xb2-50e_coco.py",
}
STOCK, OURS = "mmdet", "dab_mm"
WARM_UP_STEPS = 2
HAS_BFLOAT16 = fast_dtype(torch.zeros(1, dtype=torch.bfloat16)) is not None


class Case(NamedTuple):
    name: str
    training: bool
    batch_size: int
    size: tuple[int, int]
    varied: bool = False  # each image's sides differ from `size` by up to a fifth
    bfloat16: bool = False
    model: str = "DABDETR"


CASES = [
    Case("inference, 800x1216", False, 1, (800, 1216)),
    Case("inference, differing sizes", False, 1, (800, 1066), varied=True),
    Case("inference, 4 x 600x900", False, 4, (600, 900)),
    Case("inference, 240x320", False, 1, (240, 320)),
    Case("inference, 800x1216, bfloat16", False, 1, (800, 1216), bfloat16=True),
    Case("training step, 2 x 608x800", True, 2, (608, 800)),
    Case("training step, differing sizes", True, 2, (608, 800), varied=True),
    Case("training step, 2 x 608x800, bfloat16", True, 2, (608, 800), bfloat16=True),
    Case("Conditional DETR inference, 800x1216", False, 1, (800, 1216), model="ConditionalDETR"),
    Case(
        "Conditional DETR training step, 2 x 608x800", True, 2, (608, 800), model="ConditionalDETR"
    ),
]


def build(model_type: str) -> torch.nn.Module:
    """Without dropout, so that the losses can be compared."""
    init_default_scope("mmdet")
    config = get_config(CONFIGS[model_type.split(".")[1]]).model
    for part in dicts_in(config):
        part.update(dict.fromkeys(part.keys() & {"dropout", "attn_drop", "ffn_drop"}, 0.0))
    return MODELS.build({**config, "type": model_type})


def write_weights(model: str, path: Path) -> None:
    torch.manual_seed(0)
    torch.save(build(f"{STOCK}.{model}").state_dict(), path)


@cache
def load(model_type: str, weights: Path, training: bool) -> torch.nn.Module:
    model = build(model_type)
    model.load_state_dict(torch.load(weights, weights_only=True))
    return model.train(training)


def draw_batch(case: Case, step: int) -> dict:
    random = np.random.default_rng(step)
    images, samples = [], []
    for _ in range(case.batch_size):
        factors = random.uniform(0.8, 1.2, 2) if case.varied else np.ones(2)
        height, width = (factors * case.size).astype(int).tolist()
        images.append(torch.from_numpy(random.integers(0, 256, (3, height, width), np.uint8)))
        corners = np.sort(random.uniform(size=(8, 2, 2)), 1) * (width, height)
        sample = DetDataSample(metainfo=dict(img_shape=(height, width), scale_factor=(1.0, 1.0)))
        sample.gt_instances = InstanceData(
            bboxes=torch.from_numpy(corners).flatten(1).float(),
            labels=torch.from_numpy(random.integers(0, 80, 8)),
        )
        samples.append(sample)
    return dict(inputs=images, data_samples=samples)


def run_step(model_type: str, weights: Path, case: Case, step: int) -> tuple[float, np.ndarray]:
    """Seconds for one step, and its total loss or its scores. The optimiser is left out."""
    model, batch = load(model_type, weights, case.training), draw_batch(case, step)
    model.zero_grad()
    start = time.perf_counter()
    with torch.set_grad_enabled(case.training), torch.autocast("cpu", enabled=case.bfloat16):
        if case.training:
            losses = model(**model.data_preprocessor(batch, training=True), mode="loss")
            result = model.parse_losses(losses)[0]
        else:
            result = model.test_step(batch)[0].pred_instances.scores
    if case.training:
        result.backward()
    return time.perf_counter() - start, result.detach().float().numpy()


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(case: Case, weights: Path, steps: int) -> str:
    seconds = {f"{scope}.{case.model}": [] for scope in (STOCK, OURS)}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(new_process()) for name in seconds}
        for step in range(WARM_UP_STEPS + steps):
            results = []
            for name, worker in workers.items():
                elapsed, result = worker.submit(run_step, name, weights, case, step).result()
                seconds[name].append(elapsed)
                results.append(result)
            np.testing.assert_allclose(*results, rtol=5e-2 if case.bfloat16 else 1e-4)
        peaks = [worker.submit(peak_megabytes).result() for worker in workers.values()]
    stock, ours = (np.array(times[WARM_UP_STEPS:]) * 1000 for times in seconds.values())
    return (
        f"| {case.name} | {median(stock):.0f} | {median(ours):.0f} | {median(stock / ours):.2f}x "
        f"| {peaks[0]} | {peaks[1]} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10, help="timed steps for each case")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    options = parser.parse_args()

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Work | Stock, ms | dab-mm, ms | Ratio | Stock peak, MB | dab-mm peak, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as folder:
        for case in CASES:
            if options.only not in case.name or (case.bfloat16 and not HAS_BFLOAT16):
                continue
            if not (weights := Path(folder, case.model)).exists():
                with new_process() as worker:  # a child's peak memory starts at its parent's
                    worker.submit(write_weights, case.model, weights).result()
            print(measure(case, weights, options.steps), flush=True)


if __name__ == "__main__":
    main()
