"""Compiles kernels and keeps them. Where no folder is writable, each start compiles them again."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np
from numba import extending, njit
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys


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


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        cast(Any, super()).__init__(function)
        cast(Any, self)._cache_file._source_stamp = stamp(function.__module__)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba would first load its whole compiler, and SciPy with it. A kernel needs only the runtime."""
        cast(Any, rtsys).initialize(target_context)
        return cast(Any, self)._load_overload(sig, target_context)


def kernel[F: Callable[..., Any]](**options: object) -> Callable[[F], F]:
    """`numba.njit`, with a cache."""

    def decorate(function: F) -> F:
        compiled = cast(Any, njit)(**options)(function)
        if extending.is_jitted(compiled):
            with suppress(RuntimeError):  # no folder
                cast(Any, compiled)._cache = _Cache(function)
        return cast(F, compiled)

    return decorate
