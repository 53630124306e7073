"""Vectors of float32 for Numba kernels, with ``+``, ``-`` and ``*`` among them and with numbers.

Left to itself, LLVM spends longer on checking a loop of 32 channels than on running it. It lowers
these to whatever registers the processor has. A number of `lanes` must be a constant.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model
from torch import Tensor

from dab_mm.compat.openmp import in_parallel

# All of `fastmath=True` but its promise that no value is NaN or infinite.
_FREEDOMS = ("contract", "reassoc", "nsz")
_FLOAT, _INTEGER = ir.FloatType(), ir.IntType(32)

kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=set(_FREEDOMS))
inlined = numba.njit(forceinline=True, error_model="numpy", fastmath=set(_FREEDOMS))


def launch(work: Callable, tensors: tuple[Tensor, ...], *settings: Any) -> None:
    """Run ``work(arrays, *settings, part, parts)`` on each of PyTorch's threads."""
    bits = (t.view(torch.int16) if t.dtype == torch.bfloat16 else t for t in tensors)
    arrays, parts = tuple(tensor.detach().numpy() for tensor in bits), torch.get_num_threads()
    in_parallel(lambda part: work(arrays, *settings, part, parts), parts)


@inlined
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"vector{lanes}")
        self.floats, self.integers = ir.VectorType(_FLOAT, lanes), ir.VectorType(_INTEGER, lanes)


@register_model(_Vector)
class _Register(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.floats)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, lanes: int) -> Any:
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(
        first, ir.VectorType(context.get_data_type(kind.dtype), lanes).as_pointer()
    )


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> tuple:
    """From a contiguous array's flat `index` on, unchecked. int16 stands for bfloat16."""
    vector = _Vector(count := lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        found = builder.load(
            _pointer(context, builder, array, values[0], values[1], count), align=2
        )
        if array.dtype == types.int16:
            found = builder.shl(builder.zext(found, vector.integers), vector.integers([16] * count))
        return builder.bitcast(found, vector.floats)

    return vector(array, types.intp, lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> tuple:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        place = _pointer(context, builder, array, values[0], values[1], vector.floats.count)
        builder.store(values[2], place, align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> tuple:
    vector = _Vector(lanes.literal_value)
    return vector(lanes), lambda *_: vector.floats(None)


@intrinsic
def rectified(_: Any, vector: Any) -> tuple:
    """ReLU. NaN stays NaN."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        zero = vector.floats(None)
        return builder.select(builder.fcmp_ordered("<", values[0], zero), zero, values[0])

    return vector(vector), emit


@intrinsic
def total(_: Any, vector: Any) -> tuple:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, vector.floats])
        name = f"llvm.vector.reduce.fadd.v{vector.floats.count}f32"
        add = get_or_insert_function(builder.module, kind, name)
        return builder.call(add, [_FLOAT(0), *values], fastmath=_FREEDOMS)

    return types.float32(vector), emit


def _define(operation: Callable, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, vector: Any) -> tuple:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            first, second = values
            if left != vector:
                number = context.cast(builder, first, left, types.float32)
                first = builder.insert_element(vector.floats(None), number, _INTEGER(0))
                first = builder.shuffle_vector(first, first, vector.integers(None))
            return getattr(builder, instruction)(first, second, flags=_FREEDOMS)

        return vector(left, vector), emit

    @overload(operation, strict=False, jit_options=dict(forceinline=True))
    def with_a_vector_second(a: Any, b: Any) -> Callable | None:
        return (lambda a, b: apply(a, b)) if isinstance(b, _Vector) else None


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
