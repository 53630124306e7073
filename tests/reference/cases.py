"""Each reference case's checkpoint, input and right outputs. README.md describes the files."""

import argparse
import json
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

FOLDER = Path(__file__).parent
IMAGE_SIZES = ((160, 224), (192, 136))


def _noise(name: str, shape: list[int]) -> torch.Tensor:
    """Values of mean 0 and variance 1 that depend on nothing but the name and the shape."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-(3**0.5), 3**0.5, shape)
    return torch.from_numpy(np.asarray(values, dtype=np.float32))


def checkpoint(case: str) -> dict:
    """What the authors' training script saves, less the optimiser: weights and options."""
    layout = json.loads((FOLDER / f"{case}.json").read_text())
    weights = {
        name: spec["mean"] + spec["std"] * _noise(spec.get("same_as", name), spec["shape"])
        for name, spec in layout["tensors"].items()
    }
    return {"model": weights, "args": argparse.Namespace(**layout["args"]), "epoch": 49}


def outputs(case: str) -> dict[str, np.ndarray]:
    """What the authors' detector returned for `batch`, or their tracker for `frame_pairs`."""
    with np.load(FOLDER / f"{case}.npz") as arrays:
        return dict(arrays)


def _image(name: str, height: int, width: int) -> torch.Tensor:
    blocks = F.interpolate(_noise(f"blocks{name}", [1, 3, 5, 6]), (height, width))[0]
    return blocks + 0.3 * _noise(f"grain{name}", [3, height, width])


def batch() -> torch.Tensor:
    """Two normalised RGB images of IMAGE_SIZES, padded with zeros at the right and the bottom."""
    images = torch.zeros(len(IMAGE_SIZES), 3, *map(max, zip(*IMAGE_SIZES, strict=True)))
    for i, (height, width) in enumerate(IMAGE_SIZES):
        images[i, :, :height, :width] = _image(str(i), height, width)
    return images


def frame_pairs(height: int = 128, width: int = 192) -> dict[str, torch.Tensor]:
    """Two pairs of normalised frames; the second is letterboxed (True in `padding`)."""
    padding = torch.zeros(2, height, width, dtype=torch.bool)
    padding[1, :16] = padding[1, -16:] = padding[1, :, -40:] = True
    current = torch.stack([_image(f"frame{i}", height, width) for i in range(2)])
    previous = current.roll((3, -5), dims=(2, 3))
    heat = _noise("heatmap", [2, 1, height // 4, width // 4])
    return {
        "current": current * ~padding[:, None],
        "previous": previous * ~padding[:, None],
        "padding": padding,
        "previous_heatmap": (heat - 0.75).clamp(min=0),
    }


def previous_centres(height: int = 128, width: int = 192) -> torch.Tensor:
    """Twelve (x, y) in cells for each of `frame_pairs()`; the last four at or past the edges."""
    w, h = width // 4, height // 4
    inside = (0.5 + 0.27 * _noise("centres", [2, 8, 2])) * torch.tensor([w, h])
    edges = torch.tensor([[0, 0], [-1.5, h / 2], [w - 0.25, h / 3], [w / 3, h + 2]])
    return torch.cat([inside, edges.expand(2, 4, 2)], dim=1)
