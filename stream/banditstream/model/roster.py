"""Arm ids and their positions. `7` and `"7"` are one arm, which is handed back as it was added."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditstream import frames
from banditstream.arrays import Ints
from banditstream.errors import InputError
from banditstream.kernel_cache import kernel
from banditstream.model.checks import listed

Arm = str | int
# A dict finds arm 1 under True and 1.0 as well, so only these types may be looked up unchecked.
ID_TYPES = frozenset({str, int, np.str_, np.int64, np.int32})
_INT = np.dtype(np.int64)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,999}")
_MASK = (
    "candidates must be arm ids, and these look like a mask; "
    "pass [arm for arm, keep in zip(model.arms, mask) if keep]"
)


def as_arm(value: object) -> Arm:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    raise InputError(f"an arm id must be a string or an integer, not {value!r}")


def _as_number(arm: Arm) -> Arm:
    """The integer that an id spells, if it spells one."""
    return int(arm) if isinstance(arm, str) and _INTEGER.fullmatch(arm) else arm


@kernel()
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
        self.index.update(zip(map(_as_number, ids), range(len(ids)), strict=True))

    def append(self, arm: Arm) -> None:
        self.index[_as_number(arm)] = self.index[str(arm)] = len(self.ids)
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

    def positions(self, arms: Iterable[Arm]) -> Ints:
        """Raises `InputError` for an unknown arm."""
        if isinstance(arms, np.ndarray) and arms.ndim == 1 and arms.dtype == self.array.dtype != object:
            found = np.empty(len(arms), np.int64)
            if _find(*self._table, _words(arms), found, False):
                return found
        ids = arms if type(arms) is list else listed("arms", arms)
        if ID_TYPES.issuperset(map(type, ids)):
            with suppress(KeyError):
                return np.fromiter(map(self.index.__getitem__, ids), np.int64, len(ids))
        return np.array([self.position(arm) for arm in ids], np.int64)

    def offered(self, arms: Iterable[Arm]) -> Ints:
        """As `candidates`, but a list of known ids keeps repeats and retired arms, for a kernel to find."""
        if type(arms) is list and arms and ID_TYPES.issuperset(map(type, arms)):
            try:
                return np.fromiter(map(self.index.__getitem__, arms), _INT, len(arms))
            except KeyError:
                pass
        return np.array(self.candidates(arms))

    def candidates(self, arms: Iterable[Arm]) -> list[int]:
        """The distinct positions of the live arms among these. Raises `InputError` if there are none."""
        ids = arms if type(arms) is list or type(arms) is tuple else _candidate_list(arms)
        if not ID_TYPES.issuperset(map(type, ids)):
            if any(isinstance(arm, bool | np.bool_) for arm in ids):
                raise InputError(_MASK)
            ids = list(map(as_arm, ids))
        found, live = dict.fromkeys(map(self.index.get, ids)), self.live
        if len(found) < len(ids) == live and {0, 1}.issuperset(ids):
            raise InputError(_MASK)
        positions = [position for position in found if position is not None and position < live]
        if not positions:
            raise InputError("none of the candidates is in the pool")
        return positions

    def candidates_by_row(self, candidates: Any, rows: int) -> tuple[Ints, Ints]:
        """Where each row's positions start, and the positions. There is one list for all, or one a row."""
        if frames.is_frame(candidates) and len(candidates.columns) > 1:
            candidates = [list(record.values()) for record in frames.records(candidates)]
        items = _candidate_list(candidates)
        if items and (items[0] is None or (isinstance(items[0], Iterable) and not isinstance(items[0], str))):
            if len(items) != rows:
                raise InputError(f"there are {rows} contexts but {len(items)} lists of candidates")
            lists = [[] if row is None else self.candidates(row) for row in items]
            return np.cumsum([0, *map(len, lists)]), np.fromiter(chain.from_iterable(lists), np.int64)
        common = self.candidates(items) if rows else []
        return np.arange(rows + 1) * len(common), np.tile(np.array(common, np.int64), rows)


def _candidate_list(arms: Any) -> list[Any]:
    if isinstance(arms, dict) and any(value is False or value is np.False_ for value in arms.values()):
        raise InputError(_MASK)
    return listed("candidates", arms)
