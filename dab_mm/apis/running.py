"""Training and testing on mmengine's runner."""

from pathlib import Path

from mmdet.evaluation import DumpDetResults
from mmdet.registry import RUNNERS
from mmengine import Config
from mmengine.runner import find_latest_checkpoint

from dab_mm.apis.config_edits import describe_schedule, type_of, use_test_time_augmentation
from dab_mm.apis.data_edits import settle_classes
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.compat.cpu_launch import launching_on_any_device
from dab_mm.config_files import building_from
from dab_mm.errors import InputError, gathered_faults
from dab_mm.files import drafted
from dab_mm.training.runner import Runner


def train(cfg: Config, resume: str | None = None) -> Runner:
    """Train, and return the runner.

    `resume` is a checkpoint, or ``auto`` for the work folder's latest. If there is none yet, the
    run starts as it would without `resume`.
    """
    _require_stage(cfg, "train")
    if resume is None and cfg.get("resume"):
        resume = cfg.get("load_from") or "auto"
    if resume == "auto":
        resume = find_latest_checkpoint(cfg.work_dir)
    cfg.resume, cfg.load_from = bool(resume), resume or cfg.get("load_from")

    with gathered_faults() as check:
        check(lambda: _prepare_first_weights(cfg))
        check(lambda: settle_classes(cfg, "train"))
        runner = _build_runner(cfg)
        with building_from(cfg):
            check(lambda: runner.train_loop)
            check(lambda: runner.val_loop)
    if runner.val_loop is None:
        runner.logger.warning("There is no validation data, so this run is not scored.")
    runner.logger.info(f"Training on {describe_schedule(cfg)}")
    try:
        runner.train()
    except FloatingPointError as error:
        raise FloatingPointError(f"at iteration {runner.iter + 1}, {error}") from error
    return runner


def test(
    cfg: Config, checkpoint: str | Path, tta: bool = False, out: Path | None = None
) -> dict[str, float]:
    """Score `checkpoint`, and return the metrics. `out` is a pickle file for the predictions."""
    _require_stage(cfg, "test")
    cfg.resume, cfg.load_from = False, str(checkpoint)
    if type_of(cfg.test_evaluator) == "dab_mm.MOTChallengeMetric":
        if out:
            raise InputError("--out is for detectors. A tracker's results go to WORK_DIR/results")
        cfg.test_evaluator.setdefault("outfile_prefix", str(Path(cfg.work_dir, "results")))

    with gathered_faults() as check:
        check(lambda: settle_classes(cfg, "test", known=read_checkpoint(checkpoint).classes))
        check(lambda: settle_classes(cfg, "test"))
        if tta:
            use_test_time_augmentation(cfg)
        runner = _build_runner(cfg)
        with building_from(cfg):
            check(lambda: runner.test_loop)
    if not out or runner.rank:
        return _test(runner, out)
    with drafted(out) as draft:
        return _test(runner, draft)


def _test(runner: Runner, out: Path | None) -> dict[str, float]:
    if out:
        runner.test_evaluator.metrics.append(DumpDetResults(str(out)))
    return runner.test()


def _prepare_first_weights(cfg: Config) -> None:
    """Check that they can be read, and give a resumed run its seed back."""
    backbone = cfg.model.get("backbone") or {}
    pretrained = backbone.get("init_cfg") if type_of(backbone) == "dab_mm.ResNet" else None
    if cfg.load_from:
        meta = read_checkpoint(cfg.load_from).contents.get("meta", {})
        if cfg.resume and "seed" in meta:  # the runner restores it only after making the sampler
            cfg.randomness = {**cfg.get("randomness", {}), "seed": meta["seed"]}
    elif type_of(pretrained) == "Pretrained":
        read_checkpoint(pretrained.checkpoint)  # type: ignore[union-attr]


def _require_stage(cfg: Config, stage: str) -> None:
    if not cfg.get(f"{stage}_dataloader"):
        raise InputError(f"there is no data to {stage} on: the config or --data has no such split")


def _build_runner(cfg: Config) -> Runner:
    hooks = {"weights": "WeightsHook", "steadiness": "SteadinessHook"}
    saving = cfg.get("default_hooks", {}).get("checkpoint")
    if type_of(saving) == "CheckpointHook" and "://" not in str(saving.get("out_dir")):
        hooks["checkpoint"] = "CheckpointHook"
    cfg.merge_from_dict({f"default_hooks.{k}.type": f"dab_mm.{name}" for k, name in hooks.items()})
    with launching_on_any_device(), building_from(cfg):
        return RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
