"""Small numbers for the arm ids that open windows refer to."""

from collections.abc import Sequence

import numpy as np

from banditstream.arrays import Bytes, Ints, with_room
from banditstream.formats.text import Text, json_column


class Names:
    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.ids: list[str] = []
        self.numbers: dict[str, int] = {}
        self._data: Bytes = np.zeros(0, np.uint8)
        self._starts: Ints = np.zeros(1, np.int64)

    @property
    def text(self) -> Text:
        """Each number's id as JSON, with commas between."""
        return Text(self._data, self._starts[: len(self.ids) + 1])

    def number(self, arms: Sequence[str]) -> Ints:
        if new := [arm for arm in dict.fromkeys(arms) if arm not in self.numbers]:
            first, column = len(self.ids), json_column(new).with_commas()
            self.ids += new
            self.numbers.update(zip(new, range(first, len(self.ids)), strict=True))
            starts = column.starts + self._starts[first]
            self._starts, self._data = (
                with_room(self._starts, len(self.ids) + 1),
                with_room(self._data, starts[-1]),
            )
            self._starts[first : len(self.ids) + 1], self._data[starts[0] : starts[-1]] = starts, column.data
        return np.fromiter(map(self.numbers.__getitem__, arms), np.int64, len(arms))

    def keep_only(self, used: Sequence[Ints]) -> None:
        """Forget the ids that are in none of these arrays, which are renumbered in place."""
        ids, wanted = self.ids, np.zeros(len(self.ids), np.bool_)
        for numbers in used:
            wanted[numbers] = True
        self._clear()
        self.number([ids[number] for number in np.flatnonzero(wanted).tolist()])
        renumbered = wanted.cumsum() - 1
        for numbers in used:
            numbers[:] = renumbered[numbers]
