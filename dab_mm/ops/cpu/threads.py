"""Numba's compiled functions on PyTorch's OpenMP team, which neither library offers.

PyTorch's threads spin between its operators, so a second pool would fight them for the cores. And
were each to enter through Python, passing the GIL would take longer than a small product does.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dab_mm.compat import openmp


def in_parallel(work: Any, arrays: tuple, settings: tuple, parts: int, layout: str) -> None:
    """Call ``work(arrays, *settings, part, parts)`` for each part, on a thread of its own."""
    kinds = tuple((array.dtype, array.ndim, layout) for array in arrays)
    function, address = _compiled(work, kinds, tuple(map(type, settings)))
    if parts == 1:  # as in a data loader's worker, where OpenMP has not survived the fork
        function(arrays, *settings, 0, 1)
    elif not openmp.START_TEAM:
        with ThreadPoolExecutor(parts) as pool:
            list(pool.map(lambda part: function(arrays, *settings, part, parts), range(parts)))
    elif _on_team(openmp.START_TEAM, address, parts, (arrays, *settings)) < parts:
        raise MemoryError(f"in {work.__name__}")  # a kernel raises nothing else


@cache
def _compiled(work: Any, arrays: tuple, settings: tuple) -> tuple[Any, int]:
    kinds = [types.Array(numba.from_dtype(dtype), *rest) for dtype, *rest in arrays]
    signature = types.Tuple(kinds), *(numba.typeof(kind()) for kind in (*settings, int, int))
    result = work.get_compile_result(types.void(*signature))
    return result.entry_point, result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


@numba.njit(cache=True, nogil=True)
def _on_team(start_team: int, work: int, parts: int, arguments: tuple) -> int:
    return _fork(start_team, work, parts, arguments)


@intrinsic
def _fork(_: Any, start_team: Any, work: Any, parts: Any, arguments: Any) -> tuple:
    """The number of parts that were done without an exception."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        start_team, *given = values
        zero = start_team.type(0)
        fields = cgutils.make_anonymous_struct(builder, [zero, zero, *given])
        job = cgutils.alloca_once_value(builder, fields)
        member = _team_member(context, builder.module, job.type, arguments)
        int32 = ir.IntType(32)
        passed = [member, job, builder.trunc(given[1], int32), int32(0)]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        builder.call(builder.inttoptr(start_team, kind.as_pointer()), passed)
        return builder.load(cgutils.gep(builder, job, 0, 1))

    return types.intp(types.intp, types.intp, types.intp, arguments), emit


def _team_member(context: Any, module: Any, job_type: Any, arguments: Any) -> Any:
    """A function that takes parts of a job while any are left. A job is (parts taken, parts done,
    work, parts, arguments).
    """
    member = ir.Function(module, ir.FunctionType(ir.VoidType(), [job_type]), "team_member")
    member.linkage = "internal"
    builder = ir.IRBuilder(member.append_basic_block())
    taken, done, *fields = (cgutils.gep(builder, member.args[0], 0, n) for n in range(5))
    address, parts, values = map(builder.load, fields)
    kinds = *arguments, types.intp, types.intp
    kind = context.call_conv.get_function_type(types.void, kinds)
    work = builder.inttoptr(address, kind.as_pointer())
    builder.branch(loop := member.append_basic_block())
    builder.position_at_end(loop)
    part = builder.atomic_rmw("add", taken, parts.type(1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", part, parts)):
        builder.ret_void()
    passed = [*cgutils.unpack_tuple(builder, values, len(arguments)), part, parts]
    status, _ = context.call_conv.call_function(builder, work, types.void, kinds, passed)
    builder.atomic_rmw("add", done, builder.zext(status.is_ok, parts.type), "monotonic")
    builder.branch(loop)
    return member
