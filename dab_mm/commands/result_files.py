"""Telling what ``dab-mm eval`` was given to score."""

import re
from collections.abc import Collection
from pathlib import Path

from dab_mm.data.coco_writer import DETECTIONS_FILE
from dab_mm.errors import InputError, some_of

_MODEL_SUFFIXES = (".onnx", ".pth", ".pt", ".ckpt", ".bin", ".safetensors")


def names_a_model(results: str | Path) -> bool:
    """Whether it is a model's file or address, or a Hugging Face folder, rather than results."""
    path = Path(results)
    if not path.is_dir():
        return "://" in str(results) or path.suffix.lower() in _MODEL_SUFFIXES
    has_weights = any(file.suffix in (".bin", ".safetensors") for file in path.iterdir())
    return has_weights and (path / "config.json").exists() and not (path / DETECTIONS_FILE).exists()


def detections_file(truth: Path, results: Path) -> Path:
    """`results`, or the file that ``dab-mm detect`` wrote into it."""
    has_own = (results / DETECTIONS_FILE).exists() or results.name == DETECTIONS_FILE
    if (truth / DETECTIONS_FILE).exists() and not has_own:
        raise InputError(f"{truth}: holds results. Give the ground truth first")
    if not results.is_dir():
        return results
    if not (results / DETECTIONS_FILE).exists():
        raise InputError(f"{results}: has no {DETECTIONS_FILE} to score against {truth}")
    return only_version(results / DETECTIONS_FILE)


def only_version(path: Path, unrelated: Collection[Path] = ()) -> Path:
    """`path`, unless a later run, finding that name taken, may have written ``NAME_2`` instead."""
    pattern = re.compile(rf"{re.escape(path.stem)}_[1-9]\d*{re.escape(path.suffix)}")
    similar = (other for other in path.parent.iterdir() if pattern.fullmatch(other.name))
    if versions := sorted(other.name for other in similar if other not in unrelated):
        raise InputError(
            f"{path.parent}: the results may be {path.name} or {some_of(versions)}. "
            "Give the file to score, or move the others away"
        )
    return path
