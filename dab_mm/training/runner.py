"""The runner, which owns its work folder and loads any checkpoint that we read."""

import re
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from mmengine import runner
from mmengine.device import get_device
from mmengine.dist import is_main_process, master_only
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.visualization import Visualizer
from torch import nn

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.checkpoints.sources import locate
from dab_mm.compat import cpu_launch
from dab_mm.compat.openmp import keep_teams_whole
from dab_mm.config_files import building_from
from dab_mm.data.config_parts import image_sizes, type_of
from dab_mm.data.reading import reading_once
from dab_mm.errors import collecting_errors
from dab_mm.registry import RUNNERS
from dab_mm.training import console, resuming
from dab_mm.training.class_rows import with_classes
from dab_mm.training.loop import ResumableLoop
from dab_mm.training.weights import LoadedWeights, skip_replaced_backbone
from dab_mm.training.work_folder import WorkFolder

LATEST = "auto"
_FOR_THE_LOG_FILE = re.compile(
    r"\s*-+\nSystem environment:|Config:\n|Hooks will be executed|paramwise_options --"
    r'|\S+ is skipped since its requires_grad=False|"(FileClient|HardDiskBackend)"'
    r"|Distributed training is not used"
    r"|The dataset metainfo from the resumed"  # we compare the classes ourselves
)
_OUR_BACKBONES = ("dab_mm.ResNet", "dab_mm.PyramidVisionTransformerV2")
_run_numbers = count(2)


@RUNNERS.register_module()
class Runner(runner.Runner):
    """mmengine's runner. A config chooses it with ``runner_type = "dab_mm.Runner"``."""

    loaded: LoadedWeights | None = None
    _randomness_cfg: dict[str, Any]
    _asked_to_resume: str | None = None
    _checkpoint: Checkpoint | None = None  # read, and not yet loaded

    def build_model(self, model: Any) -> nn.Module:
        keep_teams_whole()  # our own models do this themselves, but stock ones need it too
        return super().build_model(model)

    @cached_property
    def work_folder(self) -> WorkFolder:
        path = Path(self.work_dir)
        elsewhere = next((hook.out_dir for hook in self.hooks if hasattr(hook, "save_best")), None)
        if elsewhere and Path(elsewhere) != path:
            return WorkFolder(path, self.cfg, checkpoint_dir=Path(elsewhere, path.name))
        return WorkFolder(path, self.cfg, checkpoint_dir=path)

    @property
    def bare_model(self) -> nn.Module:
        model = self.model
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            model = model.module
        return model

    def start_from(self, resume: str | None) -> None:
        """Have `train` resume this checkpoint, or the work folder's `LATEST` if it has one."""
        self._asked_to_resume = resume

    def load_when_needed(self, checkpoint: Checkpoint) -> None:
        """Have `val` or `test` score a checkpoint that is already read."""
        self._checkpoint, self._load_from = checkpoint, checkpoint.source
        self._resume = self._has_loaded = False

    def locked(self) -> AbstractContextManager:
        """Keeps other runs out of the work folder."""
        return self.work_folder.locked() if is_main_process() else nullcontext()

    def check_inputs(self) -> None:
        """Read the first weights and the data, and report all their faults together."""
        with collecting_errors() as check, building_from(self.cfg), reading_once():
            check(self._choose_start)
            check(lambda: self.train_loop)
            check(lambda: self.val_loop)

    def train(self) -> nn.Module:
        with self.locked():
            self.check_inputs()
            if self._resume:
                resuming.require_resumable(self, self._read(self._load_from))
            if is_main_process():
                self._claim_files()
            self._announce_training()
            try:
                return super().train()
            except FloatingPointError as error:
                raise FloatingPointError(f"at iteration {self.iter + 1}, {error}") from error
            finally:
                self.call_hook("on_train_exit")  # unlike `after_train`, also after an error

    def first_step(self, by_epoch: bool) -> int:
        """The number of epochs or of steps that are done as the run starts."""
        meta = self._read(self._load_from).contents["meta"] if self._resume else {}
        return meta.get("epoch" if by_epoch else "iter", 0)

    def _choose_start(self) -> None:
        """Settle which checkpoint the run starts from, if any, and check that it can be read."""
        resume = self._asked_to_resume or (self._resume and (self._load_from or LATEST))
        source = self.work_folder.latest_checkpoint() if resume == LATEST else resume
        self._resume = bool(source)
        self._load_from = str(source) if source else self._load_from

        backbone = self.cfg.get("model", {}).get("backbone") or {}
        if self._resume:  # mmengine would restore the seed only after the sampler has taken it
            seed = resuming.seed_of(self._read(self._load_from), self._randomness_cfg.get("seed"))
            self._randomness_cfg = {**self._randomness_cfg, "seed": seed}
            self.set_randomness(**self._randomness_cfg)
        elif self._load_from:
            self._read(self._load_from)
        elif (
            type_of(backbone) in _OUR_BACKBONES
            and type_of(backbone.get("init_cfg")) == "Pretrained"
        ):
            locate(backbone["init_cfg"]["checkpoint"])

    def _claim_files(self) -> None:
        self.work_folder.start(Path(self._load_from) if self._resume else None)
        for hook in self.hooks:
            if hasattr(hook, "files_at_stake"):
                self.work_folder.outputs.claim(*hook.files_at_stake(self))
        self.work_folder.save_config_if_unused()

    def _announce_training(self) -> None:
        if self.val_loop is None:
            self.logger.warning("There is no validation data, so this run is not scored.")
        sizes = set(image_sizes(self.cfg.get("train_dataloader")))
        images = "images within {}x{}".format(*max(sizes, key=min)) if sizes else "images"
        batch_size = self.cfg.get("train_dataloader", {}).get("batch_size", 1)
        counts_steps = isinstance(self.train_loop, runner.IterBasedTrainLoop)
        length = f"{self.max_iters} steps" if counts_steps else f"{self.max_epochs} epochs"
        self.logger.info(f"Training on {images}, in batches of {batch_size}, for {length}")

    def _read(self, source: str) -> Checkpoint:
        if self._checkpoint is None or self._checkpoint.source != source:
            self._checkpoint = read_checkpoint(source)
        return self._checkpoint

    def _init_model_weights(self) -> None:
        if self._load_from and not self._has_loaded:
            skip_replaced_backbone(self.bare_model, self._read(self._load_from))
        super()._init_model_weights()

    def load_or_resume(self) -> None:
        if self._resume and not self._load_from:
            self._choose_start()
        super().load_or_resume()

    def load_checkpoint(self, filename: str, *unused: Any, **also_unused: Any) -> dict[str, Any]:
        """Load the tensors that fit. `WeightsHook` says or refuses the rest, when they are used."""
        checkpoint, self._checkpoint = self._read(str(filename)), None
        if self._starts_training_from(checkpoint):
            checkpoint = self._with_classes_of_data(checkpoint)
        meta = dict(checkpoint.contents.get("meta", {}))
        meta.pop("config", None)  # mmengine's `resume` would run this text
        contents = {**checkpoint.contents, "meta": meta, "state_dict": checkpoint.weights}
        self.call_hook("after_load_checkpoint", checkpoint=contents)

        model_config = self.cfg.get("model") or {}
        faults = replace(checkpoint, weights=contents["state_dict"]).load_into(
            self.bare_model, model_config.get("module", model_config)
        )
        self.loaded = LoadedWeights(checkpoint.source, checkpoint.classes, faults)
        self._has_loaded = True
        self.logger.info(f"Loaded {filename}")
        return contents

    def _starts_training_from(self, checkpoint: Checkpoint) -> bool:
        is_first = self.loaded is None and checkpoint.source == self._load_from
        return is_first and not self._resume and isinstance(self._train_loop, runner.BaseLoop)

    def _with_classes_of_data(self, checkpoint: Checkpoint) -> Checkpoint:
        classes = tuple(getattr(self.train_dataloader.dataset, "metainfo", {}).get("classes", ()))
        if not (classes and checkpoint.classes) or classes == checkpoint.classes:
            return checkpoint
        origins = self.cfg.get("trial", {}).get("origins", {})
        checkpoint, account = with_classes(checkpoint, self.bare_model, classes, origins)
        self.logger.info(account)
        return checkpoint

    def resume(self, filename: str, **settings: Any) -> None:
        checkpoint = self._read(filename)
        if is_main_process():
            self.work_folder.start(Path(filename))
        with resuming.with_new_schedule(self, checkpoint):
            super().resume(filename, **settings)

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *rest: Any, **settings: Any) -> None:
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise FloatingPointError(f"the weights are not finite, so {filename} was not saved")
        if "://" in str(out_dir):
            super().save_checkpoint(out_dir, filename, *rest, **settings)
            return
        with self.work_folder.writing(self.work_folder.name_of(Path(out_dir, filename))) as draft:
            super().save_checkpoint(str(draft.parent), draft.name, *rest, **settings)

    def dump_config(self) -> None:
        """The work folder does that, for a training run only."""

    def register_default_hooks(self, hooks: dict[str, Any] | None = None) -> None:
        hooks = {"checkpoint": dict(type="CheckpointHook", interval=1), **(hooks or {})}
        saving = hooks["checkpoint"]
        if type_of(saving) == "CheckpointHook" and "://" not in str(saving.get("out_dir")):
            hooks["checkpoint"] = {**saving, "type": "dab_mm.CheckpointHook"}
        hooks["steadiness"] = dict(type="dab_mm.SteadinessHook")
        hooks["progress"] = dict(type="dab_mm.ProgressHook")
        hooks["weights"] = dict(type="dab_mm.WeightsHook")
        super().register_default_hooks(hooks)

    def build_train_loop(self, loop: Any) -> runner.BaseLoop:
        is_by_steps = type_of(loop) == "IterBasedTrainLoop"
        if not (is_by_steps or (isinstance(loop, dict) and loop.get("by_epoch") is False)):
            return super().build_train_loop(loop)
        settings = {key: value for key, value in loop.items() if key not in ("type", "by_epoch")}
        return ResumableLoop(self, self._train_dataloader, **settings)

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        if self.distributed:
            cpu_launch.join_if_on_cpu(self.launcher, **env_cfg.get("dist_cfg", {}))
        with warnings.catch_warnings():  # since Python 3.14, the default is no longer to fork
            warnings.filterwarnings("ignore", "Multi-processing start method")
            super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and not is_model_wrapper(model):
            find_unused = self.cfg.get("find_unused_parameters", False)
            model_wrapper_cfg = model_wrapper_cfg or cpu_launch.wrapper_if_on_cpu(find_unused)
            if get_device() == "cpu":  # where PyTorch has no synchronised batch norm
                self.cfg.pop("sync_bn", None)
        return super().wrap_model(model_wrapper_cfg, model)

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        if isinstance(visualizer, dict):  # under one name, a second run would log into the first's
            visualizer = {**visualizer, "name": self.experiment_name}
        return super().build_visualizer(visualizer)

    def build_logger(self, log_level: Any = "INFO", **settings: Any) -> MMLogger:
        """Hundreds of lines of settings go to the log file alone, unless `log_level` is DEBUG."""
        # Runs of one name, started in the same second, would share their logger and their scores.
        if MessageHub.check_instance_created(self._experiment_name):
            self._experiment_name += f"_{next(_run_numbers)}"
        logger = super().build_logger(log_level=log_level, **settings)
        console.hide(logger, _FOR_THE_LOG_FILE)
        return logger
