"""Running a compiled function on PyTorch's OpenMP threads, which neither library offers.

PyTorch's threads spin between its operators, so a second pool would compete with them for the
cores. They call the function directly, because passing the GIL from one to the next would take
longer than a small matrix product does.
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
from dab_mm.ops.cpu.jit import kernel

# The fields of the structure that the threads of a parallel region have in common.
_STARTED, _SUCCEEDED, _ADDRESS, _NUM_THREADS, _ARGUMENTS = range(5)


def run_in_parallel(
    function: Any, arrays: tuple, settings: tuple, num_threads: int, layout: str
) -> None:
    """Call ``function(arrays, *settings, thread, num_threads)`` once for each thread."""
    array_types = tuple((array.dtype, array.ndim, layout) for array in arrays)
    entry_point, address = _compile(function, array_types, tuple(map(type, settings)))
    arguments = arrays, *settings
    if num_threads == 1:  # This includes a data loader's workers, where OpenMP would hang.
        entry_point(*arguments, 0, 1)
    elif openmp.START_TEAM:
        succeeded = _run_on_openmp(openmp.START_TEAM, address, num_threads, arguments)
        if succeeded < num_threads:
            raise MemoryError(f"in {function.__name__}")  # Our kernels raise nothing else.
    else:
        with ThreadPoolExecutor(num_threads) as pool:
            calls = [
                pool.submit(entry_point, *arguments, thread, num_threads)
                for thread in range(num_threads)
            ]
        for call in calls:
            call.result()


@cache
def _compile(function: Any, array_types: tuple, setting_types: tuple) -> tuple[Any, int]:
    """The compiled function as Python calls it, and the address of its machine code."""
    arrays = [types.Array(numba.from_dtype(dtype), *rest) for dtype, *rest in array_types]
    settings = [numba.typeof(setting_type()) for setting_type in setting_types]
    signature = types.void(types.Tuple(arrays), *settings, types.intp, types.intp)
    compiled = function.get_compile_result(signature)
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    # Nothing checks a call through the address, so a mistake here would crash the process.
    if not address or tuple(compiled.fndesc.argtypes) != signature.args:
        raise RuntimeError(
            f"Numba {numba.__version__} has not compiled {function.__name__} as expected"
        )
    return compiled.entry_point, address


@kernel
def _run_on_openmp(gomp_parallel: int, address: int, num_threads: int, arguments: tuple) -> int:
    """Returns the number of calls that raised no exception."""
    return _parallel_region(gomp_parallel, address, num_threads, arguments)


@intrinsic
def _parallel_region(
    typing_context: Any, gomp_parallel: Any, address: Any, num_threads: Any, arguments: Any
) -> tuple:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        gomp_parallel, address, num_threads, argument_values = values
        zero, int32 = num_threads.type(0), ir.IntType(32)
        fields = [zero, zero, address, num_threads, argument_values]
        job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        worker = _define_worker(context, builder.module, job.type, arguments)

        # This is GOMP_parallel(worker, job, num_threads, flags), which returns when all are done.
        operands = [worker, job, builder.trunc(num_threads, int32), int32(0)]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(builder.inttoptr(gomp_parallel, function_type.as_pointer()), operands)
        return builder.load(cgutils.gep(builder, job, 0, _SUCCEEDED))

    return types.intp(types.intp, types.intp, types.intp, arguments), codegen


def _define_worker(context: Any, module: Any, job_type: Any, argument_types: Any) -> Any:
    """The function that each OpenMP thread runs.

    OpenMP may start fewer threads than it was asked for, so each makes calls until none is left.
    """
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [job_type]), "openmp_worker")
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())

    def field(index: int) -> Any:
        return cgutils.gep(builder, worker.args[0], 0, index)

    parameter_types = *argument_types, types.intp, types.intp
    function_type = context.call_conv.get_function_type(types.void, parameter_types)
    function = builder.inttoptr(builder.load(field(_ADDRESS)), function_type.as_pointer())
    num_threads = builder.load(field(_NUM_THREADS))
    arguments = cgutils.unpack_tuple(builder, builder.load(field(_ARGUMENTS)), len(argument_types))

    loop = worker.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    thread = builder.atomic_rmw("add", field(_STARTED), num_threads.type(1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", thread, num_threads)):
        builder.ret_void()
    status, _ = context.call_conv.call_function(
        builder, function, types.void, parameter_types, [*arguments, thread, num_threads]
    )
    succeeded = builder.zext(status.is_ok, num_threads.type)
    builder.atomic_rmw("add", field(_SUCCEEDED), succeeded, "monotonic")
    builder.branch(loop)
    return worker
