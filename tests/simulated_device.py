"""A simulated accelerator: a second device, whose values the CPU computes.

It refuses to mix devices, follows CUDA's rules for autocast, and counts what a GPU would launch and
wait for. It says nothing of a real GPU's speed, kernels or rounding. `install` can't be undone, so
call it in a process of its own.
"""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from traceback import walk_stack
from unittest.mock import patch

import numpy as np
import torch
import torchvision
from torch import Tensor
from torch.utils import backend_registration

NAME = "sim"
IS_SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FILLING = {aten.fill_, aten.masked_fill, aten.masked_fill_}
_FREE = {aten.empty_like, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}
_INDEX_TYPES = str | slice | int | list | np.ndarray | Tensor
_NOT_CALLERS = (__file__, str(Path(torch.__file__).parent), str(Path(torchvision.__file__).parent))


@dataclass
class Counts:
    launches: int = 0  # operators that compute or copy, which views don't
    waits: list[str] = field(default_factory=list)  # why and where the host waited
    dtypes: set[torch.dtype] = field(default_factory=set)  # of the launches' inputs


_counters: list[Counts] = []
_refused_types: set[torch.dtype] = set()
_libraries = []  # their kernels are registered for as long as they live


@contextmanager
def counting():
    _counters.append(Counts())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


@contextmanager
def as_on_apple():
    """No float64. Outside `as_on_cuda`, mmengine already treats the device like ``mps``."""
    with patch(f"{__name__}._refused_types", {torch.float64}):
        yield


@contextmanager
def as_on_cuda():
    """mmengine allows mixed precision, and tensors as indices, only on devices that it knows."""

    def autocast(dtype=None, enabled=True):
        return torch.autocast(NAME, dtype, enabled)

    scaler = partial(torch.amp.GradScaler, NAME)
    wrapper = import_module("mmengine.optim.optimizer.amp_optimizer_wrapper")
    with (
        patch("mmengine.runner.amp.autocast", autocast),
        patch("mmengine.runner.loops.autocast", autocast),
        patch.multiple(wrapper, is_cuda_available=lambda: True, GradScaler=scaler),
        patch("mmengine.structures.instance_data.IndexType", _INDEX_TYPES),
    ):
        yield


class DeviceTensor(Tensor):
    """Keeps its values in `host`, a CPU tensor with the same shape and strides."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if host.dtype in _refused_types:
            raise TypeError(f"the simulated device doesn't support {host.dtype}")
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=f"{NAME}:0")
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.host = other.host

    def __setitem__(self, index, value):
        """For CUDA, PyTorch leaves a number on the host, and so some assignments wait."""
        is_number = isinstance(value, bool | int | float)
        super().__setitem__(index, torch.tensor(value, dtype=self.dtype) if is_number else value)

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"DeviceTensor({self.host})"


def _run(operator, args, kwargs):
    inputs = _tensors_in([*args, *kwargs.values()])
    _refuse_mixed_devices(operator, args, inputs)
    stays = "device" not in kwargs or kwargs["device"].type == NAME
    if _counters:
        _count(operator, inputs, _reason_to_wait(operator, args, kwargs, stays))

    host_kwargs = {name: _on_host(value) for name, value in kwargs.items() if name != "device"}
    result = operator(*_on_host(args), **host_kwargs)
    if not operator._schema.is_mutable:
        return _on_device(result, {}) if stays else result
    for tensor in filter(_is_on_device, inputs):
        if (tensor.shape, tensor.stride()) != (tensor.host.shape, tensor.host.stride()):
            tensor.data = DeviceTensor(tensor.host)  # as after `resize_` or `squeeze_`
    return _on_device(result, {id(_on_host(tensor)): tensor for tensor in inputs})


def _is_on_device(value):
    return isinstance(value, DeviceTensor)


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _on_host(value):
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    return value.host if _is_on_device(value) else value


def _on_device(value, inputs):
    """An in-place operator returns one of its `inputs`, which are given by their hosts' ids."""
    if isinstance(value, list | tuple):
        return type(value)(_on_device(item, inputs) for item in value)
    if not isinstance(value, Tensor):
        return value
    return inputs[id(value)] if id(value) in inputs else DeviceTensor(value)


def _refuse_mixed_devices(operator, args, inputs):
    """As on CUDA, the host may supply a copy's other side, indices, and some single numbers."""
    strays = [tensor for tensor in inputs if not _is_on_device(tensor)]
    family = operator.overloadpacket
    if not strays or family in (aten.copy_, aten._foreach_copy_):
        return
    if family in _INDEXING:
        strays = [x for x in _tensors_in(args[2:]) if not _is_on_device(x) and x.dim()]
    elif torch.Tag.pointwise in operator.tags or family in _FILLING:
        strays = [tensor for tensor in strays if tensor.dim()]
    needs_first = family in _INDEXING or operator._schema.is_mutable
    if strays or (needs_first and not _is_on_device(args[0])):
        raise RuntimeError(f"{operator} got tensors on two devices, {NAME}:0 and cpu")


def _count(operator, inputs, reason):
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return
    for counts in _counters:
        counts.launches += operator.overloadpacket not in _FREE
        counts.dtypes.update(tensor.dtype for tensor in inputs)
        if reason:
            counts.waits.append(f"{reason} in {operator}, at {_caller()}")


def _reason_to_wait(operator, args, kwargs, stays):
    family = operator.overloadpacket
    if family is aten._to_copy:
        return "a read" if not stays and args[0].numel() else None
    if family is aten.copy_:
        return _reason_in_copy(*args, **kwargs)
    if family in _INDEXING:
        return _reason_in_indexing(*args[:4])
    if torch.Tag.data_dependent_output in operator.tags:
        return "a read"
    if torch.Tag.dynamic_output_shape in operator.tags or operator.name() == "torchvision::nms":
        return None if kwargs.get("output_size") else "a shape that depends on the data"
    return None


def _reason_in_copy(target, source, non_blocking=False):
    if not target.numel():
        return None
    if not _is_on_device(target):
        return "a read"
    return None if _is_on_device(source) or non_blocking else "a blocking upload"


def _reason_in_indexing(tensor, indices, values=None, accumulate=False):
    indices = _tensors_in(indices)
    if not all(_is_on_device(index) for index in indices if index.numel()):
        return "a blocking upload"
    has_mask = any(index.dtype == torch.bool for index in indices)
    assigns_number = values is not None and not _is_on_device(values)
    if has_mask and assigns_number and len(indices) == 1 and not accumulate:
        return None  # PyTorch turns this into `masked_fill_`
    if has_mask:
        return "a shape that depends on the data"
    return "a blocking upload" if assigns_number else None


def _caller():
    for frame, line in walk_stack(None):
        code = frame.f_code
        if not code.co_filename.startswith(_NOT_CALLERS) and code.co_name != "__torch_function__":
            return f"{Path(code.co_filename).name}:{line}"


def install():
    """Add the device to PyTorch, and have mmengine's `get_device` choose it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that `to` keeps parameters
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        import_module(module)._foreach_supported_types.append(DeviceTensor)
    _register_memory()
    _register_autocast()
    import_module("mmengine.device.utils").DEVICE = NAME


class _DeviceModule(getattr(backend_registration, "_DummyBackendModule", object)):
    """``torch.sim``. The device draws the CPU's random numbers, so that results can be compared."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    @contextmanager
    def device(self, device):
        yield


def _library(namespace):
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


def _register_memory():
    """What PyTorch calls before there is a `DeviceTensor` to dispatch on."""

    def allocate(operator, *args, device=None, **kwargs):
        return DeviceTensor(operator(*args, **kwargs))

    def copy_from(source, target, non_blocking=False):  # for `torch.tensor`, and list indices
        return _run(aten.copy_.default, (target, source, non_blocking), {})

    library = _library("aten")
    for operator in (aten.empty.memory_format, aten.empty_strided.default):
        library.impl(operator, partial(allocate, operator), "PrivateUse1")
    library.impl("_copy_from", copy_from, "PrivateUse1")


def _register_autocast():
    """PyTorch has no autocast for a device of one's own. Its headers list CUDA's rules."""
    key = "AutocastPrivateUse1"
    _library("_").fallback(torch.library.fallthrough_kernel, key)
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    policies = dict(
        LOWER_PRECISION_FP=_in_low_precision,
        FP32=_in_float32,
        FP32_SET_OPT_DTYPE=_in_float32,
        PROMOTE=_in_widest_type,
    )
    library = _library("aten")
    for macro, policy in policies.items():
        listed = header.split(f"#define AT_FORALL_{macro}(_)")[1].split("\n\n")[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            operator = getattr(getattr(aten, name), overload or "default")
            library.impl(operator, partial(_autocast, operator, policy), key)
    library.impl("binary_cross_entropy", _refuse_to_autocast, key)
    library = _library("torchvision")
    for operator in (torch.ops.torchvision.nms, torch.ops.torchvision.deform_conv2d):
        library.impl(operator.default, partial(_autocast, operator.default, _in_float32), key)


def _in_low_precision(tensors):
    return torch.get_autocast_dtype(NAME)


def _in_float32(tensors):
    return torch.float32


def _in_widest_type(tensors):
    is_single = any(tensor.dtype == torch.float32 for tensor in tensors)
    return torch.float32 if is_single else torch.get_autocast_dtype(NAME)


def _refuse_to_autocast(*args, **kwargs):
    raise RuntimeError("binary_cross_entropy is unsafe to autocast")


def _autocast(operator, policy, *args, **kwargs):
    def is_eligible(tensor):
        return _is_on_device(tensor) and tensor.is_floating_point() and tensor.itemsize < 8

    def cast(value):
        if isinstance(value, list | tuple):
            return [cast(item) for item in value]
        return value.to(dtype) if is_eligible(value) else value

    dtype = policy(filter(is_eligible, _tensors_in(args)))
    autocast_key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(autocast_key):
        return operator(*cast(args), **{name: cast(value) for name, value in kwargs.items()})
