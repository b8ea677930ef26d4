"""How kernels are compiled, and the instructions that numba has no name for."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, njit, types
from numba.core import cgutils

from banditstream.kernel_cache import kernel

# Without numba's runtime (`_nrt`), a kernel cannot allocate, and counts no references to arrays.
_LEAN = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def _part[F: Callable[..., Any]](**options: bool) -> Callable[[F], F]:
    """For what only other kernels call, and so is kept with them."""
    return cast(Callable[[F], F], cast(Any, njit)(no_cpython_wrapper=True, **_LEAN, **options))


entry = kernel(**_LEAN)
background = kernel(**_LEAN, nogil=True)  # for work that runs beside a deciding thread
allocating = kernel(**_LEAN | {"_nrt": True}, nogil=True)  # the same, if it makes arrays
helper = _part()
inline = _part(forceinline=True)
# A cast, also for a literal: numba would compile a helper again for each plain one that it is given.
int64 = cast(Callable[[Any], int], np.int64)


_intrinsic: Callable[[Callable[..., Any]], Any] = cast(Any, extending).intrinsic
_INT32 = ir.IntType(32)


def _address(context: Any, builder: Any, array: Any, values: Any, bits: int) -> Any:
    address = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
    return builder.bitcast(address, ir.IntType(bits).as_pointer())


@_intrinsic
def word_at(_: Any, data: Any, at: Any) -> Any:
    """The eight bytes from `at`, the first in the lowest place."""

    def emit(context: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, data, values, 64), align=1)

    return types.uint64(data, types.int64), emit


@_intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, __: Any, values: Any) -> Any:
        arguments = [_address(context, builder, array, values, 8), _INT32(0), _INT32(3), _INT32(1)]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(
            cast(Any, cgutils).get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), arguments
        )
        return context.get_dummy_value()

    return types.none(array, types.int64), emit
