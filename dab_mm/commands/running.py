"""``dab-mm train`` and ``dab-mm test``."""

from contextlib import ExitStack, nullcontext
from pathlib import Path

from mmdet.evaluation import DumpDetResults
from mmdet.registry import RUNNERS
from mmengine import Config
from mmengine.dist import is_main_process

from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.checkpoints.stored_config import require_own_parts
from dab_mm.commands.conclusion import ends_with_a_test
from dab_mm.compat.stock_runner import extend_runner
from dab_mm.config_files import building_from
from dab_mm.data.config_parts import datasets_of, type_of
from dab_mm.data.reading import reading_once
from dab_mm.errors import InputError
from dab_mm.outputs import Outputs
from dab_mm.training.config import Options, final_config
from dab_mm.training.data_folder import log_summary
from dab_mm.training.preparing import Model, training_config
from dab_mm.training.runner import Runner


def train(model: Model, options: Options, resume: str | None = None) -> Runner:
    """Train, and return the runner. `resume` is as for `Runner.start_from`."""
    with ExitStack() as lock:
        with reading_once():
            runner = _build_runner(training_config(model, options, resume))
            runner.start_from(resume)
            lock.enter_context(runner.locked())
            runner.check_inputs()
            if ends_with_a_test(runner):
                _read_test_data(runner)
            log_summary(runner.cfg)
        try:
            runner.train()
        except KeyboardInterrupt:
            if runner.work_folder.has_own_checkpoint():
                runner.logger.warning("Interrupted. To go on, repeat the command with --resume")
            raise
    return runner


def test(
    config: Config, checkpoint: str | Path, options: Options, out: Path | None = None
) -> dict[str, float]:
    """Score `checkpoint`, and return the metrics. `out` is a pickle file for the predictions."""
    weights = read_checkpoint(checkpoint)
    with reading_once():
        cfg = final_config(config, options, weights)
        require_own_parts(weights, cfg.model)
        if type_of(cfg.test_evaluator) == "dab_mm.MOTChallengeMetric":
            if out:
                raise InputError("--out is for detectors. A tracker writes to WORK_DIR/results")
            cfg.test_evaluator.setdefault("outfile_prefix", str(Path(cfg.work_dir, "results")))
        runner = _build_runner(cfg)
        _read_test_data(runner)
    runner.load_when_needed(weights)
    if not out:
        return runner.test()

    dataset = datasets_of(cfg, "test")[0]
    outputs = Outputs(out.parent, Path(dataset.get("data_root") or "", dataset.get("ann_file", "")))
    outputs.claim(out.name)
    with outputs.writing(out.name) if is_main_process() else nullcontext(out) as draft:
        runner.test_evaluator.metrics.append(DumpDetResults(str(draft)))
        return runner.test()


def _build_runner(cfg: Config) -> Runner:
    with building_from(cfg):
        runner = RUNNERS.build(cfg)
    extend_runner(runner, Runner)  # the config may name a runner of its own
    return runner


def _read_test_data(runner: Runner) -> None:
    with building_from(runner.cfg):
        _ = runner.test_loop  # built at its first use
