"""Folding, converting and laying out weights once, for a model that is only used for inference."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Prepared = TypeVar("Prepared")

# For each weight, the form that was last asked for, and the weight in that form.
WeightCache = dict[Hashable, tuple[object, Any]]

_cache: ContextVar[WeightCache | None] = ContextVar("cache", default=None)


@contextmanager
def inference_with(cache: WeightCache | None) -> Iterator[None]:
    """As `torch.no_grad`, and the operators keep their prepared weights in `cache`, if given.

    Nothing can see every change to a tensor, so the caller must know that the model stays as it is.
    """
    token = _cache.set(cache)
    try:
        with torch.no_grad():
            yield
    finally:
        _cache.reset(token)


def is_constant(weight: Tensor) -> bool:
    """Whether `prepared` keeps what is made of it. A tensor that a layer computes isn't kept."""
    is_inferring = _cache.get() is not None and not torch.is_grad_enabled()
    return is_inferring and isinstance(_base_of(weight), nn.Parameter)


def prepared(weight: Tensor, form: object, prepare: Callable[[], Prepared]) -> Prepared:
    """The result of `prepare`, which for a constant `weight` is reused until `form` changes."""
    cache = _cache.get()
    if cache is None or not is_constant(weight):
        return prepare()
    key = id(_base_of(weight)), weight.storage_offset(), weight.shape, weight.stride()
    entry = cache.get(key)
    if entry is None or entry[0] != form:
        entry = cache[key] = form, prepare()
    return entry[1]


def _base_of(weight: Tensor) -> Tensor:
    return weight if weight._base is None else weight._base
