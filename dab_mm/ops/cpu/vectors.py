"""SIMD vectors of float32 for Numba kernels, with ``+``, ``-`` and ``*`` on vectors and scalars.

LLVM's own vectoriser spends longer on checking a loop of 32 channels than on running it. These
vectors may have any constant number of `lanes`, and LLVM splits them into the target's registers.

An `index` is either a flat offset, or the (row, column) of a matrix whose rows are contiguous. It
is not checked against the array's bounds.

As with every Numba intrinsic, a function's parameters here are the types of its arguments, and its
`codegen` receives their values.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, pointer_add, unpack_tuple, voidptr_t
from numba.extending import intrinsic, models, overload, register_model

from dab_mm.ops.cpu.jit import FASTMATH_FLAGS

CACHE_LINE = 16  # in floats

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)
_ROW_AND_COLUMN = types.UniTuple(types.intp, 2)
_AVX512_LANES = 16


class _Vector(types.Type):
    """Numba's type of a vector. `floats` and `integers` are LLVM's types of the same length."""

    def __init__(self, lanes: int) -> None:
        super().__init__(f"vector{lanes}")
        self.lanes = lanes
        self.floats = ir.VectorType(_FLOAT, lanes)
        self.integers = ir.VectorType(_INT32, lanes)


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.floats)


@intrinsic(prefer_literal=True)
def zeros(typing_context: Any, lanes: Any) -> tuple:
    vector = _Vector(lanes.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return vector.floats(0)

    return vector(lanes), codegen


@intrinsic(prefer_literal=True)
def load(typing_context: Any, array: Any, index: Any, lanes: Any) -> tuple:
    """Read float32, or convert to it from uint8 or from bfloat16 that is stored as int16."""
    vector = _Vector(lanes.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, array, values[0], values[1], vector.lanes)
        loaded = builder.load(pointer, align=1)
        if array.dtype == types.uint8:
            return builder.uitofp(loaded, vector.floats)
        if array.dtype == types.int16:
            loaded = builder.shl(builder.zext(loaded, vector.integers), vector.integers(16))
        return builder.bitcast(loaded, vector.floats)

    return vector(array, _index_type(index), lanes), codegen


@intrinsic
def store(typing_context: Any, array: Any, index: Any, vector: Any) -> tuple:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _pointer(context, builder, array, values[0], values[1], vector.lanes)
        builder.store(values[2], pointer, align=4)

    return types.void(array, _index_type(index), vector), codegen


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> tuple:
    """Start to fetch a cache line. It may lie outside the array."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _pointer(context, builder, array, values[0], values[1], 1)
        for_reading, into_l2, is_data = _INT32(0), _INT32(2), _INT32(1)
        operands = builder.bitcast(pointer, voidptr_t), for_reading, into_l2, is_data
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), *operands)

    return types.void(array, _index_type(index)), codegen


@intrinsic
def transpose_16x16(
    typing_context: Any, source: Any, source_corner: Any, target: Any, target_corner: Any
) -> tuple:
    """Copy a block of 16 rows and 16 columns, transposed. A corner is a (row, column)."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def row_pointer(array_type: Any, array: Any, corner: Any, row: int) -> Any:
            top = builder.extract_value(corner, 0)
            index = builder.insert_value(corner, builder.add(top, top.type(row)), 0)
            return _pointer(context, builder, array_type, array, index, 16)

        sources = [row_pointer(source, values[0], values[1], row) for row in range(16)]
        rows = [builder.load(pointer, align=4) for pointer in sources]
        # Interleaving row i with row i + 8, four times over, transposes the block.
        interleaved = [lane // 2 + lane % 2 * 16 for lane in range(32)]
        for _ in range(4):
            pairs, rows = zip(rows[:8], rows[8:], strict=True), []
            for upper, lower in pairs:
                rows.append(_shuffle(builder, upper, lower, interleaved[:16]))
                rows.append(_shuffle(builder, upper, lower, interleaved[16:]))
        for row in range(16):
            builder.store(rows[row], row_pointer(target, values[2], values[3], row), align=4)

    return types.void(source, _ROW_AND_COLUMN, target, _ROW_AND_COLUMN), codegen


@intrinsic
def maximum(typing_context: Any, first: Any, second: Any) -> tuple:
    """The larger value in each lane. A NaN in `first` is kept."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _maximum(builder, *values)

    return first(first, first), codegen


@intrinsic
def exp2(typing_context: Any, vector: Any) -> tuple:
    """``2 ** vector`` for exponents up to 0, to a relative error of 3e-7, and 0 from -127 down."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        exponent = _maximum(builder, values[0], vector.floats(-127))
        whole = _call(builder, f"llvm.rint.v{vector.lanes}f32", vector.floats, exponent)
        fraction = builder.fsub(exponent, whole)

        # 2 ** fraction is a Taylor series, which Horner's rule evaluates.
        series = vector.floats(0)
        for degree in reversed(range(7)):
            coefficient = vector.floats(math.log(2) ** degree / math.factorial(degree))
            series = builder.fadd(builder.fmul(series, fraction), coefficient)

        # Adding 2 ** 23 leaves the biased exponent of 2 ** whole in the lowest bits.
        biased = builder.fadd(whole, vector.floats(2**23 + 127))
        power = builder.shl(builder.bitcast(biased, vector.integers), vector.integers(23))
        return builder.fmul(series, builder.bitcast(power, vector.floats))

    return vector(vector), codegen


@intrinsic
def multiply_add(typing_context: Any, scalar: Any, vector: Any, sums: Any) -> tuple:
    """``scalar * vector + sums``.

    An int32 `scalar` holds a pair of bfloat16, as each lane of `vector` then does, and both
    products are added. The target must have the feature "avx512bf16" for that.
    """

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if scalar == types.int32:
            return _multiply_add_bfloat16(builder, *values)
        products = builder.fmul(_broadcast(builder, values[0], vector.lanes), values[1])
        return builder.fadd(products, values[2])

    return vector(scalar, vector, vector), codegen


def _multiply_add_bfloat16(builder: Any, pair: Any, vector: Any, sums: Any) -> Any:
    """LLVM doesn't split this instruction into registers, so that is done here."""
    lanes = vector.type.count
    pairs = builder.bitcast(vector, ir.VectorType(_INT32, lanes))
    factor = _broadcast(builder, pair, _AVX512_LANES)
    registers = []
    for start in range(0, lanes, _AVX512_LANES):
        selection = range(start, start + _AVX512_LANES)
        addend = _shuffle(builder, sums, sums, selection)
        operands = addend, _shuffle(builder, pairs, pairs, selection), factor
        registers.append(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", addend.type, *operands))
    while len(registers) > 1:
        low, high, *registers = registers
        registers.append(_shuffle(builder, low, high, range(2 * low.type.count)))
    return registers[0]


def _define_reduction(instruction: str, *initial: Any) -> Callable:
    @intrinsic
    def reduce(typing_context: Any, vector: Any) -> tuple:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            name = f"llvm.vector.reduce.{instruction}.v{vector.lanes}f32"
            return _call(builder, name, _FLOAT, *initial, *values, fastmath=FASTMATH_FLAGS)

        return types.float32(vector), codegen

    return reduce


reduce_sum = _define_reduction("fadd", _FLOAT(0))
reduce_max = _define_reduction("fmax")


def _define_operator(operation: Callable, instruction: str) -> None:
    @intrinsic
    def apply(typing_context: Any, left: Any, right: Any) -> tuple:
        vector = left if isinstance(left, _Vector) else right

        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = []
            for value, value_type in zip(values, signature.args, strict=True):
                if value_type != vector:
                    scalar = context.cast(builder, value, value_type, types.float32)
                    value = _broadcast(builder, scalar, vector.lanes)
                operands.append(value)
            return getattr(builder, instruction)(*operands, flags=FASTMATH_FLAGS)

        return vector(left, right), codegen

    @overload(operation, strict=False, jit_options=dict(forceinline=True))
    def on_vectors(left: Any, right: Any) -> Callable | None:
        if isinstance(left, _Vector) or isinstance(right, _Vector):
            return lambda left, right: apply(left, right)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def _index_type(index: Any) -> Any:
    return _ROW_AND_COLUMN if isinstance(index, types.BaseTuple) else types.intp


def _pointer(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, lanes: int
) -> Any:
    """A pointer to the `lanes` elements of `array` that start at `index`."""
    fields = context.make_array(array_type)(context, builder, array)
    start = fields.data
    if isinstance(index.type, ir.ArrayType):
        row, index = unpack_tuple(builder, index)
        row_stride = unpack_tuple(builder, fields.strides)[0]
        start = pointer_add(builder, start, builder.mul(row, row_stride))
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), lanes)
    return builder.bitcast(builder.gep(start, [index]), vector_type.as_pointer())


def _call(builder: Any, name: str, result_type: Any, *operands: Any, **options: Any) -> Any:
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, operands, **options)


def _shuffle(builder: Any, first: Any, second: Any, selection: Iterable[int]) -> Any:
    """The selected lanes of `first` and `second`, which are numbered as one long vector."""
    lanes = list(selection)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _INT32(0))
    return _shuffle(builder, vector, vector, [0] * lanes)


def _maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", first, second), second, first)
