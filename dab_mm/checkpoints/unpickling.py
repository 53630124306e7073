"""Reading `torch.save` files without running code from them.

`weights_only=True` refuses the authors' and MMDetection's files, and is not safe on old PyTorch.
Here the few names that make up tensors are real, and any other is a stand-in that does nothing.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch

_TRUSTED = {
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "Counter"): dict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
    ("torch", "Size"): tuple,
}


class StandIn(dict):
    """An object of an untrusted class: a dict of its attributes, such as a `Namespace`'s."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *args: Any) -> "StandIn":
        return StandIn()

    def extend(self, items: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _TRUSTED.get((module, name), StandIn)


def _load(file: BinaryIO, **options: Any) -> Any:
    return _Unpickler(file, **options).load()


def load_pickled(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # `torch.load` would hand such a file to TorchScript, which runs it.
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")
    restricted = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=_load)
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)
