"""Arm ids and their positions. `7` and `"7"` are one arm, which is handed back as it was added."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from banditstream.arrays import Ints
from banditstream.errors import InputError

Arm = str | int


def as_arm(value: object) -> Arm:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    raise InputError(f"an arm id must be a string or an integer, not {value!r}")


@njit(cache=True)
def _find(
    known: NDArray[np.uint32], table: Ints, wanted: NDArray[np.uint32], found: Ints, insert: bool
) -> bool:
    """Look rows of words up in an open-addressed table of positions in `known`. False at a stranger."""
    mask = len(table) - 1
    for i in range(len(wanted)):
        code = 0
        for word in range(wanted.shape[1]):
            code = code * 1_000_003 + wanted[i, word]
        place = (code * 0x2545F4914F6CDD1D >> 32) & mask
        while table[place] >= 0:
            differs = 0
            for word in range(wanted.shape[1]):
                differs |= known[table[place], word] ^ wanted[i, word]
            if not differs:
                break
            place = (place + 1) & mask
        if insert:
            table[place] = i
        found[i] = table[place]
        if found[i] < 0:
            return False
    return True


def _words(ids: NDArray[Any]) -> NDArray[np.uint32]:
    return np.ascontiguousarray(ids).view(np.uint32).reshape(len(ids), ids.itemsize // 4)


class Roster:
    """Arms by position. In a tidy ledger the `live` ones come first, in pool order."""

    def __init__(self, ids: list[Arm], live: int) -> None:
        self.ids, self.live = ids, live
        self.names = list(map(str, ids))
        self.index: dict[Arm, int] = dict(zip(self.names, range(len(ids)), strict=True))
        self.index.update(zip(ids, range(len(ids)), strict=True))

    def append(self, arm: Arm) -> None:
        self.index[arm] = self.index[str(arm)] = len(self.ids)
        self.ids.append(arm)
        self.names.append(str(arm))
        self.live += 1
        for cached in ("array", "_table"):
            vars(self).pop(cached, None)

    def get(self, arm: object) -> int | None:
        return self.index.get(str(as_arm(arm)))

    def position(self, arm: object) -> int:
        position = self.get(arm)
        if position is None:
            raise InputError(f"unknown arm {as_arm(arm)!r}: it was never added, or was retired long ago")
        return position

    @cached_property
    def array(self) -> NDArray[Any]:
        """The ids as integers or as text if that loses nothing, and otherwise as objects."""
        plain = np.array(self.ids)
        return (
            plain if plain.dtype.kind in "iU" and plain.tolist() == self.ids else np.array(self.ids, object)
        )

    @cached_property
    def _table(self) -> tuple[NDArray[np.uint32], Ints]:
        known, table = _words(self.array), np.full(8 << len(self.ids).bit_length(), -1)
        _find(known, table, known, np.empty(len(known), np.int64), True)
        return known, table

    def positions(self, arms: Sequence[Arm] | NDArray[Any]) -> Ints:
        """Raises `InputError` for an unknown arm."""
        if isinstance(arms, np.ndarray):
            if arms.ndim == 1 and arms.dtype == self.array.dtype != object:
                found = np.empty(len(arms), np.int64)
                if _find(*self._table, _words(arms), found, False):
                    return found
            arms = arms.tolist()
        try:
            return np.fromiter(map(self.index.__getitem__, arms), np.int64, len(arms))
        except (KeyError, TypeError):
            return np.array([self.position(arm) for arm in arms], np.int64)

    def candidates(self, arms: Iterable[Arm]) -> list[int]:
        """The distinct positions of the live arms among these. Raises `InputError` if there are none."""
        if isinstance(arms, str | int):
            raise InputError(f"candidates must be a list of arm ids, not {arms!r}")
        index, live = self.index, self.live
        found = dict.fromkeys([index[arm] if arm in index else index.get(str(arm), live) for arm in arms])
        positions = [position for position in found if position < live]
        if not positions:
            raise InputError("none of the candidates is in the pool")
        return positions
