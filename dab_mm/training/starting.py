"""What a training run starts from: a config, a checkpoint, or the one that suits the data."""

import copy
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from mmengine import Config
from mmengine.device import get_device
from mmengine.logging import print_log

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.checkpoints.stored_config import inference_config
from dab_mm.config_files import read_config
from dab_mm.data.config_parts import (
    change_sizes,
    datasets_of,
    dicts_in,
    image_sizes,
    inference_size,
    type_of,
    with_short_side,
)
from dab_mm.data.reading import log_once
from dab_mm.errors import InputError
from dab_mm.training.config import Options, final_config
from dab_mm.training.trial import MIN_AP_OF_KNOWN_OBJECTS, Trial, run_trial

PRETRAINED_DETECTOR = "hf://facebook/detr-resnet-50"
RECIPE_FOR_NEW_OBJECTS = "dab_dinov2_finetune"
DETECTOR_RECIPE, TRACKER_RECIPE = "_base_/finetune", "transcenter_finetune"
USUAL_RATE = 1e-4  # DETR's
GENTLE = 0.2  # the share of its rate at which a model is trained on objects that it knows


def starting_config(
    checkpoint: str | None, options: Options, resumed: Checkpoint | None = None
) -> Config:
    """A config that trains all of `checkpoint`, or without one, the model that suits the data.

    A `resumed` run keeps the model that it has, and the outcome of its trial.
    """
    if stored := _stored_trial(resumed):
        if checkpoint not in (None, stored.checkpoint):
            raise InputError(f"the run to resume started from {stored.checkpoint}")
        assert resumed
        start, trial = resumed, stored
    else:
        start = read_checkpoint(checkpoint or PRETRAINED_DETECTOR)
        if "tracker" in inference_config(start)["model"]:
            return _tracker_config(start)
        trial = _try(start, options)

    is_whole = bool(checkpoint) or trial.knows_the_objects
    cfg = _detector_config(start, trial) if is_whole else read_config(RECIPE_FOR_NEW_OBJECTS)
    cfg.trial = asdict(trial)
    log_once(_reasons(trial, is_whole))
    return cfg


def with_trial_of_load_from(config: Config, options: Options) -> Config:
    """`config`, with the origins of the classes that are new to the detector in `load_from`."""
    source = options.overrides.get("load_from", config.get("load_from"))
    if not (source and options.data) or "trial" in config or "tracker" in config.model:
        return config
    # If the checkpoint can't run by itself, new classes start afresh. The runner reports the rest.
    with suppress(InputError):
        start = read_checkpoint(source)
        if start.classes and {*_training_data(config, options).metainfo.classes} - {*start.classes}:
            trial, config = _try(start, options), copy.deepcopy(config)
            config.trial = asdict(trial)
    return config


def _stored_trial(resumed: Checkpoint | None) -> Trial | None:
    stored = resumed and resumed.config and resumed.config.get("trial")
    return Trial(**stored) if stored else None


def _try(start: Checkpoint, options: Options) -> Trial:
    cfg = _with_model_of(start, DETECTOR_RECIPE)
    dataset = _training_data(cfg, options)
    cfg.launcher = options.launcher
    print_log(f"Trying {start.source} on some training images", "current")
    return run_trial(start, cfg, dataset, _trained_rate(start))


def _training_data(config: Config, options: Options) -> Any:
    # The other options may be meant for a model that is yet to be chosen.
    about_data = replace(options, overrides={}, short_side=None, precision=None, amp=False)
    return datasets_of(final_config(config, about_data), "train")[0]


def _trained_rate(checkpoint: Checkpoint) -> float:
    match checkpoint.config:
        case {"optim_wrapper": {"optimizer": {"type": "AdamW", "lr": float(rate)}}}:
            return max(rate, USUAL_RATE)
    return USUAL_RATE


def _with_model_of(checkpoint: Checkpoint, recipe: str) -> Config:
    stored, cfg = Config(inference_config(checkpoint)), read_config(recipe)
    cfg.model = stored.model
    cfg.test_pipeline = datasets_of(stored, "test")[0].pipeline
    for stage in ("val", "test"):
        datasets_of(cfg, stage)[0].pipeline = copy.deepcopy(cfg.test_pipeline)
    return cfg


def _detector_config(start: Checkpoint, trial: Trial) -> Config:
    cfg = _with_model_of(start, DETECTOR_RECIPE)
    cfg.load_from = trial.checkpoint
    if (size := inference_size(cfg)) and trial.short_side:
        loaders = [cfg.val_dataloader, cfg.test_dataloader]
        change_sizes(loaders, size, with_short_side(size, trial.short_side))
    _train_at_test_size(cfg)

    cfg.optim_wrapper.optimizer.lr = trial.trained_rate * (GENTLE if trial.knows_the_objects else 1)
    if not trial.knows_the_objects:
        cfg.plan_for_data.epochs = read_config(RECIPE_FOR_NEW_OBJECTS).plan_for_data.epochs
    if type_of(backbone := cfg.model.backbone).endswith("ResNet"):
        # On a CPU, training the backbone would more than halve the number of steps.
        frozen_on_cpu = backbone.get("num_stages", 4) - (not trial.knows_the_objects)
        backbone.frozen_stages = frozen_on_cpu if get_device() == "cpu" else 1
    return cfg


def _train_at_test_size(cfg: Config) -> None:
    """Resize training images as test images are, before they are varied."""
    steps = datasets_of(cfg, "train")[0].pipeline
    test_steps = dicts_in(datasets_of(cfg, "test")[0].pipeline)
    resize = next((step for step in test_steps if "scale" in step and image_sizes(step)), None)
    cached, shrink = steps[0], next(step for step in steps if step.type == "RandomResize")
    if resize:
        cached.transforms[-1] = copy.deepcopy(resize)
        shrink.scale = image_sizes(resize)[0]
    else:  # the model takes images as they are
        cached.transforms.pop()
        steps.remove(shrink)


def _tracker_config(start: Checkpoint) -> Config:
    cfg = _with_model_of(start, TRACKER_RECIPE)
    recipe_size, size = inference_size(read_config(TRACKER_RECIPE)), inference_size(cfg)
    if recipe_size and size:
        change_sizes(cfg.train_dataloader, recipe_size, size)
    cfg.load_from = start.source
    cfg.optim_wrapper.optimizer.lr = GENTLE * _trained_rate(start)
    cfg.default_minutes = read_config(DETECTOR_RECIPE).plan_for_data.minutes
    return cfg


def _reasons(trial: Trial, is_whole: bool) -> str:
    outcome = (
        f"{trial.checkpoint} has AP {100 * trial.ap:.0f} on {trial.num_images} training images"
    )
    if trial.knows_the_objects:
        return f"{outcome}. It finds these objects already, so all of it is kept and fine-tuned."
    outcome += f", and would need {100 * MIN_AP_OF_KNOWN_OBJECTS:.0f} to be a good start"
    if is_whole:
        return f"{outcome}. It is trained at a higher rate. Naming no model may give a better one."
    return (
        f"{outcome}. So a new detector, {RECIPE_FOR_NEW_OBJECTS}, is trained on DINOv2's features."
    )
