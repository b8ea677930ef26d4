"""Whether compiled kernels can be kept. Where no folder is writable, each start compiles them again."""

from numba import njit

try:
    njit(cache=True)(lambda: None)
except RuntimeError:
    CACHE = False
else:
    CACHE = True
