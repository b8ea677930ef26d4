"""How kernels are compiled and cached, and the instructions that numba has no name for."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, njit, types
from numba.core import cgutils

from banditstream.kernel_cache import CACHE


@cache
def stamp(name: str) -> bytes:
    """A digest of all that a module's kernels can be built from, since numba would watch only its file.

    That is its source and what it has imported: numbers, tuples' fields, and this project's functions.
    """
    module = sys.modules[name]
    digest = hashlib.sha256(Path(cast(str, module.__file__)).read_bytes())
    for value in vars(module).values():
        if isinstance(value, type):
            digest.update(repr(getattr(value, "_fields", None)).encode())
        elif isinstance(value, int | float | np.number):
            digest.update(repr(value).encode())
        elif callable(value) or (isinstance(value, ModuleType) and not hasattr(value, "__path__")):
            home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", name)
            if home != name and str(home).startswith("banditstream."):
                digest.update(stamp(home))
    return digest.digest()


def _compiler[F: Callable[..., Any]](_nrt: bool = False, **options: bool) -> Callable[[F], F]:
    # Without numba's runtime (`_nrt`), a kernel cannot allocate, and counts no references to arrays.
    compile_with = cast(Any, njit)(error_model="numpy", no_cfunc_wrapper=True, _nrt=_nrt, **options)

    def decorate(function: F) -> F:
        kernel = compile_with(function)
        if options.get("cache") and extending.is_jitted(kernel):
            cast(Any, kernel)._cache._cache_file._source_stamp = stamp(function.__module__)
        return cast(F, kernel)

    return decorate


entry = _compiler(cache=CACHE)
background = _compiler(cache=CACHE, nogil=True)  # for work that runs beside a deciding thread
allocating = _compiler(cache=CACHE, nogil=True, _nrt=True)  # the same, if it makes arrays
helper = _compiler(no_cpython_wrapper=True)
inline = _compiler(no_cpython_wrapper=True, forceinline=True)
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
