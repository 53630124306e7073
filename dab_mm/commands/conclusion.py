"""The end of a training run: scoring its best checkpoint, and saying what it left."""

import shlex
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from mmengine.dist import barrier, is_main_process

from dab_mm.checkpoints import native
from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.checkpoints.stored_config import own_modules
from dab_mm.commands.report import Report
from dab_mm.data.config_parts import datasets_of, is_tested_as_validated, type_of
from dab_mm.data.inference_pipeline import has_files
from dab_mm.evaluation.coco_metric import CocoMetric
from dab_mm.evaluation.diagnosis import Comparison, diagnose
from dab_mm.evaluation.report import Scores
from dab_mm.training.best import BestCheckpointHook, history
from dab_mm.training.console import only_warnings
from dab_mm.training.rehearsal import agreed
from dab_mm.training.runner import Runner
from dab_mm.training.work_folder import BEST, PLOT, REPORT
from dab_mm.visualization.curves import plot_training


@dataclass(frozen=True)
class Conclusion:
    """What a training run left. As text, it is the summary that the command prints."""

    checkpoint: Path
    work_dir: Path
    scores: Scores | None  # of the checkpoint, if a detector was fine-tuned and could be scored
    report: Path | None  # the page, if there are scores
    summary: str = field(repr=False)

    def __str__(self) -> str:
        return self.summary


def conclude(runner: Runner) -> Conclusion | None:
    """If the run kept a best checkpoint, score it, store its threshold, and plot the run.

    Only the main process has a conclusion, and only if the run saved a checkpoint.
    """
    folder = runner.work_folder
    scores, report = _assess_best(runner) if ends_with_a_test(runner) else (None, None)
    checkpoint = folder.path / BEST if _keeps_best(runner) else folder.latest_checkpoint()
    if not (is_main_process() and checkpoint):
        return None

    lines = [str(scores), f"The report on its mistakes is {report}"] if scores else []
    lines.append(f"The model is {checkpoint}")
    if _keeps_best(runner):
        lines.append(_plot(runner))
    if type_of(runner.cfg.model).startswith("dab_mm."):
        command = "track {} VIDEO" if _is_tracker(runner) else "detect {} IMAGES"
        command = command.format(shlex.quote(str(checkpoint)))
        lines.append(f"To run it:\n\n    dab-mm {command} --out results{_imports(runner)}")
    return Conclusion(checkpoint, folder.path, scores, report, "\n".join(["", *lines, ""]))


def ends_with_a_test(runner: Runner) -> bool:
    has_data = any(map(has_files, datasets_of(runner.cfg, "test")))
    return has_data and _keeps_best(runner) and not _is_tracker(runner)


def _imports(runner: Runner) -> str:
    """The flags that the user's own parts need."""
    modules = own_modules([runner.cfg.model, runner.cfg.get("test_dataloader")])
    sources = (getattr(sys.modules.get(name), "__file__", name) for name in modules)
    return "".join(f" --import {shlex.quote(source)}" for source in sources)


def _keeps_best(runner: Runner) -> bool:
    return any(isinstance(hook, BestCheckpointHook) for hook in runner.hooks)


def _is_tracker(runner: Runner) -> bool:
    return "tracker" in runner.cfg.model


def _assess_best(runner: Runner) -> tuple[Scores | None, Path | None]:
    """The scores of ``best.pth`` and the page of its report. The file gains its threshold."""
    folder = runner.work_folder
    barrier()
    best = read_checkpoint(folder.path / BEST)
    validated = _best_validation(runner) if is_tested_as_validated(runner.cfg) else None
    comparison = validated if agreed(validated is not None) else _test(runner, best)
    if not (comparison and comparison.has_objects):
        return None, None

    diagnosis = diagnose(comparison)
    scores = diagnosis.scores
    if scores["TP"] and scores["threshold"] != best.score_thr:
        with folder.writing(BEST) as draft:
            native.write_with_notes(draft, best, score_thr=scores["threshold"])

    truth, dataset = comparison.truth, runner.test_dataloader.dataset
    # The config knows where the images lie, even if that is far from their labels.
    items = map(dataset.get_data_info, range(len(dataset)))
    paths = {item["img_id"]: Path(item["img_path"]) for item in items}
    report = Report(folder.outputs, folder.outputs.free_folder(REPORT))
    report.write(diagnosis, Path(BEST), truth, lambda id: paths.get(id) or truth.image_path(id))
    return scores, report.page


def _best_validation(runner: Runner) -> Comparison | None:
    return next(hook for hook in runner.hooks if isinstance(hook, BestCheckpointHook)).comparison


def _test(runner: Runner, checkpoint: Checkpoint) -> Comparison | None:
    """In the main process, what our metric compared. Any other metric prints its own figures."""
    metrics = runner.test_evaluator.metrics
    ours = next((metric for metric in metrics if isinstance(metric, CocoMetric)), None)
    for metric in metrics:
        metric.classwise = True
    runner.logger.info(f"Scoring {BEST}")
    runner.load_when_needed(checkpoint)
    with only_warnings(runner.logger) if ours else nullcontext():
        runner.test()
    return ours.comparison if ours else None


def _plot(runner: Runner) -> str:
    """Plot the run, and say where."""
    folder, scores = runner.work_folder, history(runner, "scores")
    score_name = "HOTA" if _is_tracker(runner) else "AP"
    plot = folder.outputs.free_stem(Path(PLOT).stem, ".png") + ".png"
    with folder.writing(plot) as draft:
        plot_training(history(runner, "losses"), scores, score_name, draft)
    curves = f"loss and {score_name} are" if scores else "loss is"
    return f"Its {curves} plotted in {folder.path / plot}"
