"""The test pipeline, which inference needs even of a model that had no data to be tested on."""

import copy
from typing import Any

from dab_mm.config_files import read_config
from dab_mm.data.config_parts import Size, change_sizes, datasets_of, image_sizes, type_of


def ensure_test_pipeline(config: Any) -> None:
    """If the config has no test data set, give it one that has a pipeline but no files.

    The pipeline is the validation's, or else the config's `test_pipeline` or our usual one, at the
    size that the model is trained for.
    """
    if datasets_of(config, "test"):
        return
    is_tracker = "tracker" in config["model"]
    base = read_config("_base_/mot" if is_tracker else "_base_/coco").to_dict()
    if validation := datasets_of(config, "val"):
        pipeline = copy.deepcopy(validation[0]["pipeline"])
    else:
        pipeline = copy.deepcopy(config.get("test_pipeline") or base["test_pipeline"])
        if sizes := image_sizes(pipeline):
            change_sizes(pipeline, sizes[0], _size_as_trained(config, sizes[0]))

    loader = base["test_dataloader"]
    loader["dataset"] = dict(type=loader["dataset"]["type"], test_mode=True, pipeline=pipeline)
    config["test_dataloader"] = loader
    config["test_cfg"] = dict(type="TestLoop")
    config["test_evaluator"] = dict(type=base["test_evaluator"]["type"])


def has_files(dataset: Any) -> bool:
    """False for a data set of ours that is there only for its pipeline."""
    names_none = dataset.keys() <= {"type", "test_mode", "pipeline", "metainfo"}
    return not (names_none and type_of(dataset).startswith("dab_mm."))


def _size_as_trained(config: Any, written_size: Size) -> Size:
    """`--short-side` and the plan resize the data sets' pipelines, and leave the variables
    `train_pipeline` and `test_pipeline` as they were written. The difference tells what they did.
    """
    trained = image_sizes(config.get("train_dataloader"))
    written = image_sizes(config.get("train_pipeline"))
    if not trained:
        return written_size
    if not config.get("test_pipeline") or len(written) != len(trained):
        return max(trained, key=min)
    before, after = min(
        zip(written, trained, strict=True), key=lambda pair: abs(min(pair[0]) - min(written_size))
    )
    if before == written_size:
        return after
    long_factor, short_factor = max(after) / max(before), min(after) / min(before)
    return tuple(
        round(side * (short_factor if side == min(written_size) else long_factor))
        for side in written_size
    )
