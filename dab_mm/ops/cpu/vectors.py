"""Vectors of float32 for Numba kernels, with ``+``, ``-`` and ``*`` among them and with numbers.

Left to itself, LLVM spends longer on checking a loop of 32 channels than on running it. It lowers
these to whatever registers the processor has. A number of `lanes` must be a constant. An `index`
is flat, or a matrix's (row, column) where rows are contiguous. It is not checked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, pointer_add, unpack_tuple, voidptr_t
from numba.extending import intrinsic, models, overload, register_model

from dab_mm.ops.cpu.kernels import FREEDOMS

_FLOAT, _INTEGER = ir.FloatType(), ir.IntType(32)
_CELL = types.UniTuple(types.intp, 2)


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"vector{lanes}")
        self.floats, self.integers = ir.VectorType(_FLOAT, lanes), ir.VectorType(_INTEGER, lanes)


@register_model(_Vector)
class _Register(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.floats)


def _index_type(index: Any) -> Any:
    return _CELL if isinstance(index, types.BaseTuple) else types.intp


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, lanes: int) -> Any:
    fields = context.make_array(kind)(context, builder, array)
    start = fields.data
    if isinstance(index.type, ir.ArrayType):
        row, index = unpack_tuple(builder, index)
        start = pointer_add(
            builder, start, builder.mul(row, unpack_tuple(builder, fields.strides)[0])
        )
    vector = ir.VectorType(context.get_data_type(kind.dtype), lanes)
    return builder.bitcast(builder.gep(start, [index]), vector.as_pointer())


def _call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(get_or_insert_function(builder.module, kind, name), values, **options)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> tuple:
    """int16 stands for bfloat16. Bytes give their values."""
    vector = _Vector(count := lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        found = builder.load(
            _pointer(context, builder, array, values[0], values[1], count), align=1
        )
        if array.dtype == types.int16:
            found = builder.shl(builder.zext(found, vector.integers), vector.integers([16] * count))
        if array.dtype == types.uint8:
            return builder.uitofp(found, vector.floats)
        return builder.bitcast(found, vector.floats)

    return vector(array, _index_type(index), lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> tuple:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        place = _pointer(context, builder, array, values[0], values[1], vector.floats.count)
        builder.store(values[2], place, align=4)

    return types.void(array, _index_type(index), vector), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> tuple:
    """Start to fetch a line from memory. It may lie outside the array."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        place = builder.bitcast(
            _pointer(context, builder, array, values[0], values[1], 1), voidptr_t
        )
        data_to_read_into_l2 = map(_INTEGER, (0, 2, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, *data_to_read_into_l2)

    return types.void(array, _index_type(index)), emit


@intrinsic
def transpose(_: Any, source: Any, corner: Any, target: Any, to: Any) -> tuple:
    """Copy 16 rows of 16 floats to 16 columns."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        def places(kind: Any, array: Any, first: Any) -> list:
            top = builder.extract_value(first, 0)
            cells = (
                builder.insert_value(first, builder.add(top, top.type(n)), 0) for n in range(16)
            )
            return [_pointer(context, builder, kind, array, cell, 16) for cell in cells]

        rows = [builder.load(place, align=4) for place in places(source, *values[:2])]
        zips = [
            _Vector(16).integers([half + n // 2 + n % 2 * 16 for n in range(16)]) for half in (0, 8)
        ]
        for _ in range(4):  # perfect shuffles
            rows = [builder.shuffle_vector(rows[n], rows[n + 8], z) for n in range(8) for z in zips]
        for row, place in zip(rows, places(target, *values[2:]), strict=True):
            builder.store(row, place, align=4)

    return types.void(source, _CELL, target, _CELL), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> tuple:
    vector = _Vector(lanes.literal_value)
    return vector(lanes), lambda *_: vector.floats(None)


def _larger(builder: Any, first: Any, second: Any) -> Any:
    """A NaN in `first` stays."""
    return builder.select(builder.fcmp_ordered("<", first, second), second, first)


@intrinsic
def larger(_: Any, vector: Any, other: Any) -> tuple:
    return vector(vector, vector), lambda _, builder, __, values: _larger(builder, *values)


@intrinsic
def rectified(_: Any, vector: Any) -> tuple:
    return vector(vector), lambda _, builder, __, x: _larger(builder, x[0], vector.floats(None))


@intrinsic
def exp2(_: Any, vector: Any) -> tuple:
    """Of exponents up to 0, to a relative error of 3e-7."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        def filled(number: float) -> Any:
            return vector.floats([number] * vector.floats.count)

        x = _larger(builder, values[0], filled(-127))
        whole = _call(builder, f"llvm.rint.v{x.type.count}f32", x.type, x)
        rest, series = builder.fsub(x, whole), filled(0)
        for n in reversed(range(7)):
            term = filled(math.log(2) ** n / math.factorial(n))
            series = builder.fadd(builder.fmul(series, rest), term)
        # The sum's lowest bits are the exponent of two to that power, and are shifted into place.
        bits = builder.bitcast(builder.fadd(whole, filled(2**23 + 127)), vector.integers)
        power = builder.shl(bits, vector.integers([23] * x.type.count))
        return builder.fmul(series, builder.bitcast(power, vector.floats))

    return vector(vector), emit


@intrinsic
def multiply_add(_: Any, number: Any, vector: Any, sums: Any) -> tuple:
    """``number * vector + sums``. An int32 `number` stands for two bfloat16, as each lane of
    `vector` then does, and both products are added. That needs AVX-512's bfloat16.
    """

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        first, second, added = values
        count = vector.floats.count
        if number != types.int32:
            return builder.fadd(builder.fmul(_spread(builder, first, count), second), added)
        second, register, parts = builder.bitcast(second, vector.integers), _Vector(16), []
        for start in range(0, count, 16):
            lanes = register.integers([*range(start, start + 16)])
            operands = [builder.shuffle_vector(x, x, lanes) for x in (added, second)]
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            parts.append(
                _call(builder, name, register.floats, *operands, _spread(builder, first, 16))
            )
        while len(parts) > 1:
            low, high, *parts = parts
            both = range(2 * low.type.count)
            parts.append(builder.shuffle_vector(low, high, _Vector(len(both)).integers([*both])))
        return parts[0]

    return vector(number, vector, vector), emit


def _spread(builder: Any, number: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, _INTEGER(0))
    return builder.shuffle_vector(first, first, _Vector(lanes).integers(None))


def _reduction(instruction: str, *start: Any) -> Callable:
    @intrinsic
    def reduce(_: Any, vector: Any) -> tuple:
        def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
            name = f"llvm.vector.reduce.{instruction}.v{vector.floats.count}f32"
            return _call(builder, name, _FLOAT, *start, *values, fastmath=FREEDOMS)

        return types.float32(vector), emit

    return reduce


total, highest = _reduction("fadd", _FLOAT(0)), _reduction("fmax")


def _define(operation: Callable, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, vector: Any) -> tuple:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            first, second = values
            if left != vector:
                number = context.cast(builder, first, left, types.float32)
                first = _spread(builder, number, vector.floats.count)
            return getattr(builder, instruction)(first, second, flags=FREEDOMS)

        return vector(left, vector), emit

    @overload(operation, strict=False, jit_options=dict(forceinline=True))
    def with_a_vector_second(a: Any, b: Any) -> Callable | None:
        return (lambda a, b: apply(a, b)) if isinstance(b, _Vector) else None


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
