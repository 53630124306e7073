"""Inference as a CUDA graph. Launching a detector's operators takes longer than running them.

A shape of input is recorded when it comes for the second time. The graph reads the weights where
they are, so new values take effect. Any other change to the model discards its graphs.
"""

import os
from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import chain
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.compat.torch_modes import cuda_settings, is_hooked, is_ordinary
from dab_mm.ops.backends import CHOICE
from dab_mm.ops.graphs import RECORDINGS, Forward

MAX_GRAPHS, REMEMBERED_SHAPES = 16, 64
MAX_PIXELS = 4_000_000  # a larger batch keeps the GPU busy by itself

# Other modules may wait for the host, or do something in Python that a graph would leave out.
_RECORDABLE = (
    "dab_mm.",
    "torch.nn.modules.",
    "mmcv.cnn.bricks.conv_module",
    "mmengine.model.",
    "mmdet.models.backbones.resnet",
    "mmdet.models.layers.res_layer",
    "mmdet.models.losses.",
    "mmdet.models.necks.channel_mapper",
)
_SETTING_TYPES = {bool, int, float, str, tuple, type(None)}
_lock = RLock()  # a model's graphs share their memory


def run_network(
    images: Tensor, padding: Tensor | None, forward: Forward, model: nn.Module
) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled() or model.training or images[:, 0].numel() > MAX_PIXELS:
        return NotImplemented
    with torch.cuda.device_of(images), _lock:
        if torch.cuda.current_stream() != torch.cuda.default_stream():
            return NotImplemented
        if model not in RECORDINGS:
            RECORDINGS[model] = _Recordings(model)
        return RECORDINGS[model].run(images, padding, forward, model)


class _Recordings:
    def __init__(self, model: nn.Module) -> None:
        self.graphs: dict[tuple, _Graph] = {}
        self.recent_keys: deque[tuple] = deque(maxlen=REMEMBERED_SHAPES)
        self.state = _state(model)
        # So that a graph never reads freed memory.
        self.weights = [x.detach() for x in chain(model.parameters(), model.buffers())]

    def run(
        self, images: Tensor, padding: Tensor | None, forward: Forward, model: nn.Module
    ) -> tuple[Tensor, ...]:
        settings = cuda_settings(), os.environ.get(CHOICE)
        key = images.shape, images.dtype, images.device, padding is None, settings
        if key in self.graphs:
            outputs = self.graphs[key].replay(images, padding)
            return outputs if self._is_current(model) else NotImplemented  # while the GPU works

        is_repeated = key in self.recent_keys
        self.recent_keys.append(key)
        has_room = len(self.graphs) < MAX_GRAPHS
        if not (is_repeated and has_room and self._is_current(model) and _can_record(model)):
            return NotImplemented
        pool = next((x.graph.pool() for x in self.graphs.values()), None)
        try:
            self.graphs[key] = _Graph(images, padding, forward, pool)
        except torch.cuda.OutOfMemoryError:
            self.recent_keys = deque(maxlen=0)  # no shape will seem repeated again
            return NotImplemented
        return self.graphs[key].replay(images, padding)

    def _is_current(self, model: nn.Module) -> bool:
        if _state(model) != self.state:
            del RECORDINGS[model]
        return model in RECORDINGS


class _Graph:
    def __init__(self, images: Tensor, padding: Tensor | None, forward: Forward, pool: Any) -> None:
        self.images, self.padding = images.clone(), None if padding is None else padding.clone()
        self.graph = torch.cuda.CUDAGraph()
        stream = _side_stream(images.device)
        stream.wait_stream(torch.cuda.current_stream())
        # Autocast's cached copies of the weights would be freed under the graph.
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with torch.cuda.stream(stream):
                forward(self.images, self.padding)  # the libraries set up for a new stream
                self.outputs = self._record(forward, pool)
        finally:
            torch.set_autocast_cache_enabled(was_caching)
            torch.cuda.current_stream().wait_stream(stream)

    def _record(self, forward: Forward, pool: Any) -> tuple[Tensor, ...]:
        """`torch.cuda.graph` would collect garbage and empty the cache first."""
        self.graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            return forward(self.images, self.padding)
        finally:
            self.graph.capture_end()

    def replay(self, images: Tensor, padding: Tensor | None) -> tuple[Tensor, ...]:
        self.images.copy_(images)
        if self.padding is not None and padding is not None:
            self.padding.copy_(padding)
        self.graph.replay()
        return tuple(output.clone() for output in self.outputs)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _can_record(model: nn.Module) -> bool:
    for module in model.modules():
        is_known = type(module).__module__.startswith(_RECORDABLE)
        if module.training or is_hooked(module) or not is_known:
            return False
    return all(map(is_ordinary, model.parameters()))


def _state(model: nn.Module) -> list:
    """All that a graph takes for granted: the modules, their settings, and where tensors lie."""
    return [(id(x), type(x), is_hooked(x), *_settings(x)) for x in model.modules()]


def _settings(module: nn.Module) -> Iterator:
    yield [x for x in vars(module).values() if type(x) in _SETTING_TYPES]
    tensors = chain(module._parameters.values(), module._buffers.values())
    yield [x.data_ptr() for x in tensors if x is not None and is_ordinary(x)]
