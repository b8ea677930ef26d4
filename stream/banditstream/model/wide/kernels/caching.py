"""numba judges a cached kernel by its own file alone, so these are judged by every file that they use."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from numba.extending import is_jitted

from banditstream.kernel_cache import CACHE
from banditstream.model import compiling
from banditstream.model.wide import rows

SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(compiling.__file__), Path(rows.__file__)]
STAMP = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).digest()


def _stamped(kernel: Any) -> Any:
    if CACHE and is_jitted(kernel):
        cast(Any, kernel)._cache._cache_file._source_stamp = STAMP
    return kernel


def entry[F: Callable[..., Any]](function: F) -> F:
    return cast(F, _stamped(compiling.entry(function)))


def background[F: Callable[..., Any]](function: F) -> F:
    return cast(F, _stamped(compiling.background(function)))
