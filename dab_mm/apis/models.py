"""From a checkpoint to a model."""

import copy
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope
from mmengine.device import get_device
from mmengine.model import BaseModel
from torch import nn
from torch.overrides import TorchFunctionMode

from dab_mm.checkpoints.checkpoint import misfit_error
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.checkpoints.stored_config import inference_config, require_own_parts
from dab_mm.compat.openmp import keep_teams_whole
from dab_mm.config_files import building_from, read_config
from dab_mm.data.inference_pipeline import ensure_test_pipeline
from dab_mm.errors import InputError
from dab_mm.exported.reading import is_export
from dab_mm.training.config import set_precision
from dab_mm.training.data_folder import set_classes


def load_model(
    checkpoint: str | Path,
    config: str | Path | Config | None = None,
    device: str | torch.device | None = None,
    precision: str = "fp32",
) -> BaseModel:
    """The MMDetection model of a checkpoint, in evaluation mode, with `cfg` and `dataset_meta`.

    Its `best_score_thr` is the threshold that a fine-tuning stored in the checkpoint, or None.

    Args:
        checkpoint: Ours, the authors' or MMDetection's file, a Hugging Face folder, or
            ``hf://OWNER/NAME``. No code from it is run.
        config: A file, the bare name of one of ours, or a `Config`. By default, the one that the
            checkpoint stores or implies.
        device: By default a GPU, if there is one.
        precision: ``fp32`` or ``bf16``.

    Raises:
        InputError: The checkpoint can't be read, or doesn't fit the config.
    """
    if is_export(checkpoint):
        raise InputError(f"{checkpoint}: is an exported model, and this needs its checkpoint")
    try:
        device = torch.empty(0, device=device or get_device()).device
    except (AssertionError, RuntimeError) as error:
        raise InputError(f"the device {device} can't be used: {error}") from error
    stored = read_checkpoint(checkpoint)
    if config is None:
        cfg = Config(inference_config(stored))
    else:
        cfg = copy.deepcopy(config) if isinstance(config, Config) else read_config(config)
        require_own_parts(stored, cfg.model)
        ensure_test_pipeline(cfg)
    set_precision(cfg, precision)
    if DefaultScope.get_current_instance() is None:  # MMDetection's pipelines need one
        DefaultScope.get_instance("dab_mm", scope_name="mmdet")
    with building_from(cfg), _WithoutRandomWeights():
        keep_teams_whole()  # a stock model needs it too
        model = MODELS.build({**cfg.model, "_scope_": cfg.get("default_scope", "mmdet")})
    if faults := stored.load_into(model, cfg.model):
        raise misfit_error(stored.source, faults)

    classes = stored.classes or _numbered_classes(model)
    set_classes(cfg, classes)
    model.cfg, model.dataset_meta = cfg, {"classes": classes}
    model.best_score_thr = stored.score_thr
    model.training_image_size = stored.training_image_size
    return model.to(device).eval()


class _WithoutRandomWeights(TorchFunctionMode):
    """Drawing them takes longer than reading the checkpoint, which has to replace them all."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (nn.init.kaiming_uniform_, torch.Tensor.uniform_):
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                return nn.init.constant_(tensor, 1)
        return function(*args, **kwargs)


def _numbered_classes(model: BaseModel) -> tuple[str, ...]:
    head = getattr(model, "detector", model).bbox_head
    return tuple(map(str, range(head.num_classes)))
