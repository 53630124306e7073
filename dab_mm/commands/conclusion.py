"""The end of a training run: scoring its best checkpoint, and saying what it left."""

import shlex
from pathlib import Path

from mmengine.dist import barrier, is_main_process

from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.data.config_parts import datasets_of, type_of
from dab_mm.data.inference_pipeline import has_files
from dab_mm.training.best import BestCheckpointHook, history
from dab_mm.training.runner import Runner
from dab_mm.training.work_folder import BEST, PLOT
from dab_mm.visualization.curves import plot_training


def conclude(runner: Runner) -> str | None:
    """Say how to use the model. If the run kept a best checkpoint, score that and plot the run."""
    folder, is_tracker = runner.work_folder, "tracker" in runner.cfg.model
    keeps_best = _keeps_best(runner)
    if ends_with_a_test(runner):
        _score_by_class(runner, folder.path / BEST)
    model = folder.path / BEST if keeps_best else folder.latest_checkpoint()
    if not (is_main_process() and model):
        return None

    lines = [f"The model is {model}"]
    if keeps_best:
        score_name = "HOTA" if is_tracker else "AP"
        plot = folder.outputs.free_stem(Path(PLOT).stem, ".png") + ".png"
        with folder.writing(plot) as draft:
            plot_training(history(runner, "losses"), history(runner, "scores"), score_name, draft)
        curves = f"loss and {score_name} are" if history(runner, "scores") else "loss is"
        lines.append(f"Its {curves} plotted in {folder.path / plot}")
    if type_of(runner.cfg.model).startswith("dab_mm."):
        command = "track {} VIDEO" if is_tracker else "detect {} IMAGES"
        command = command.format(shlex.quote(str(model)))
        lines.append(f"To run it:\n\n    dab-mm {command} --out results")
    return "\n".join(["", *lines, ""])


def _keeps_best(runner: Runner) -> bool:
    return any(isinstance(hook, BestCheckpointHook) for hook in runner.hooks)


def ends_with_a_test(runner: Runner) -> bool:
    has_data = any(map(has_files, datasets_of(runner.cfg, "test")))
    return has_data and _keeps_best(runner) and "tracker" not in runner.cfg.model


def _score_by_class(runner: Runner, checkpoint: Path) -> None:
    barrier()
    runner.load_when_needed(read_checkpoint(checkpoint))
    for metric in runner.test_evaluator.metrics:
        metric.classwise = True
    runner.test()
