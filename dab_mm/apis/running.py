"""Training and testing on mmengine's runner."""

from pathlib import Path

from mmdet.evaluation import DumpDetResults
from mmdet.registry import RUNNERS
from mmengine import Config
from mmengine.runner import Runner, find_latest_checkpoint

from dab_mm.apis.config_edits import describe_schedule, type_of, use_test_time_augmentation
from dab_mm.apis.data_edits import settle_classes
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.errors import InputError


def train(cfg: Config, resume: str | None = None) -> Runner:
    """Train, and return the runner.

    `resume` is a checkpoint, or ``auto`` for the work folder's latest. If there is none yet, the
    run starts as it would without `resume`.
    """
    _require_stage(cfg, "train")
    if resume == "auto":
        resume = find_latest_checkpoint(cfg.work_dir)
        cfg.resume = False
    if resume:
        cfg.resume, cfg.load_from = True, resume
    settle_classes(cfg, "train")
    runner = _build_runner(cfg)
    if cfg.get("val_dataloader") is None:
        runner.logger.warning("There is no validation data, so this run is not scored.")
    runner.logger.info(f"Training on {describe_schedule(cfg)}")
    runner.train()
    return runner


def test(
    cfg: Config, checkpoint: str | Path, tta: bool = False, out: Path | None = None
) -> dict[str, float]:
    """Score `checkpoint`, and return the metrics. `out` is a pickle file for the predictions."""
    _require_stage(cfg, "test")
    cfg.resume, cfg.load_from = False, str(checkpoint)
    settle_classes(cfg, "test", known=read_checkpoint(checkpoint).classes)
    if tta:
        use_test_time_augmentation(cfg)
    if type_of(cfg.test_evaluator) == "dab_mm.MOTChallengeMetric":
        if out:
            raise InputError("--out is for detectors. A tracker's results go to WORK_DIR/results")
        cfg.test_evaluator.setdefault("outfile_prefix", str(Path(cfg.work_dir, "results")))
    runner = _build_runner(cfg)
    if out:
        runner.test_evaluator.metrics.append(DumpDetResults(str(out)))
    return runner.test()


def _require_stage(cfg: Config, stage: str) -> None:
    if not cfg.get(f"{stage}_dataloader"):
        raise InputError(f"there is no data to {stage} on: the config or --data has no such split")


def _build_runner(cfg: Config) -> Runner:
    cfg.merge_from_dict({"default_hooks.weights.type": "dab_mm.WeightsHook"})
    return RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
