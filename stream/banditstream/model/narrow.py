"""Keeps a brief kernel from slowing down the code around it.

After one 512-bit instruction, many Xeons run a tenth to a quarter slower for about a millisecond. A process
that calls such a kernel for each request would never run at its full speed.
"""

from collections.abc import Callable
from typing import Any

from numba import extending, types

_intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


@_intrinsic
def without_avx512(_: Any) -> Any:
    """The kernel that calls this does its `Lanes` in halves, and so do the `inline` helpers in it."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        features = context.codegen().magic_tuple()[2]
        if "+avx512" in features:
            narrowed = f'"target-features"="{features.replace("+avx512", "-avx512")}"'
            set.update(builder.function.attributes, ["noinline", narrowed])  # `add` refuses named values
        return context.get_dummy_value()

    return types.none(), emit
