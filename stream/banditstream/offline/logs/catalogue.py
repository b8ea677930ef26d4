"""The pool and the arms' features at any moment of a recording, at a cost that follows the changes."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.formats.decisions import arm_term, pool_number, sorted_pool_number
from banditstream.offline.logs.arm_history import Change
from banditstream.offline.logs.log import arm_order


class Catalogue:
    """A moment is a number of changes made. An arm's number is its place in `arms`.

    One pool is kept, and moved from moment to moment, so ask for moments in order.
    """

    def __init__(self, changes: Sequence[Change], arm_dim: int) -> None:
        self.arms = list(dict.fromkeys(change.arm for change in changes if change.features is not None))
        numbers = {arm: number for number, arm in enumerate(self.arms)}
        self._times = np.array([change.time_ms for change in changes], np.int64)
        self._ranks = np.argsort(sorted(range(len(self.arms)), key=lambda arm: arm_order(self.arms[arm])))
        self._flips: list[int] = []  # the arm that each change puts in or takes out, or -1
        self.widest = 0
        live: set[int] = set()
        for change in changes:
            arm = numbers.get(change.arm, -1)
            self._flips.append(arm if (arm in live) == (change.features is None) else -1)
            live ^= {self._flips[-1]} - {-1}
            self.widest = max(self.widest, len(live))
        self._live, self._moment = live, len(changes)

        updates = [change for change in changes if change.features is not None]
        self._updates = np.array([change.features for change in updates]).reshape(len(updates), arm_dim)
        self._update_times = np.array([change.time_ms for change in updates], np.int64)
        self._update_arms = np.array([numbers[change.arm] for change in updates], np.int64)
        # Each arm's updates lie together, in order of time, under one ascending key.
        self._update_keys = np.sort(self._update_arms * len(updates) + np.arange(len(updates)))

    def moments(self, times: Ints) -> Ints:
        """A time before the first change has the first pool."""
        moments: Ints = np.searchsorted(self._times, np.maximum(times, self._times[0]), "right")
        return moments

    def pool(self, moment: int) -> Ints:
        """The live arms' numbers, in the order of their ids."""
        arms = np.fromiter(self._seek(moment), np.int64)
        return arms[np.argsort(self._ranks[arms])]

    def features(self, time: int) -> Floats:
        """As they were at `time`, so that no later update leaks back. Arms added later have their first."""
        keys, bases = self._update_keys, np.arange(len(self.arms)) * len(self._updates)
        done = np.searchsorted(self._update_times, time, "right")
        latest = np.maximum(np.searchsorted(keys, bases + done) - 1, np.searchsorted(keys, bases))
        return self._updates[keys[latest] - bases]

    @cached_property
    def summed(self) -> dict[int, int]:
        """A moment for each `pool_number`."""
        moments, total = {}, 0
        terms = list(map(arm_term, self.arms))  # each has the sign of its arm's next flip
        for moment, arm in enumerate(self._flips, 1):
            if arm >= 0:
                total, terms[arm] = total + terms[arm], -terms[arm]
                moments[pool_number(total)] = moment
        return moments

    def sorted_numbers(self, sizes: Mapping[int, int | None]) -> dict[int, int]:
        """A moment for these `sorted_pool_number`s, given their pools' sizes where known.

        Such a number takes the whole pool to work out, so only pools of those sizes are tried.
        """
        moments: dict[int, int] = {}
        wanted = set(sizes.values())
        for moment, arm in enumerate(self._flips, 1):
            if len(moments) == len(sizes):
                break
            live = self._seek(moment)
            if arm >= 0 and (len(live) in wanted or None in wanted):
                number = sorted_pool_number(map(self.arms.__getitem__, live))
                if number in sizes:
                    moments[number] = moment
        return moments

    def _seek(self, moment: int) -> set[int]:
        for arm in self._flips[min(moment, self._moment) : max(moment, self._moment)]:
            if arm >= 0:
                self._live ^= {arm}
        self._moment = moment
        return self._live
