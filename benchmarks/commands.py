"""Compare the steady rate of ``dab-mm detect`` or ``track`` with that of the bare model.

    python benchmarks/commands.py detect|track CHECKPOINT INPUT [the command's flags]

The command runs whole, with its reading, drawing and writing. The bare model then gets the same
batches, ready in memory.
"""

import sys
import time
from tempfile import TemporaryDirectory

import pytest
import torch

from dab_mm.apis.checkpoint_predictor import CheckpointPredictor
from dab_mm.cli import main

WARM_UP_STEPS = 5

if __name__ == "__main__":
    calls, starts, predict = [], [], CheckpointPredictor.predict_samples

    def recorded(*arguments: object) -> list:
        starts.append(time.perf_counter())
        calls.append(arguments)
        return predict(*arguments)

    with TemporaryDirectory() as out, pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointPredictor, "predict_samples", recorded)
        main([*sys.argv[1:], "--out", out])
        command = time.perf_counter() - starts[WARM_UP_STEPS]

    start = time.perf_counter()
    for arguments in calls[WARM_UP_STEPS:]:
        predict(*arguments)
    bare = time.perf_counter() - start
    count = sum(len(batch) for _, batch in calls[WARM_UP_STEPS:])
    print(
        f"{count / command:.2f} images a second on {torch.get_num_threads()} threads; the bare "
        f"model does {count / bare:.2f}. That is {bare / command:.0%}"
    )
