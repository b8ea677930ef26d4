"""What every source of traffic offers. It has no state: all follows from a seed and a visit's number."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints, Mask
from banditstream.errors import InputError

# Independent families of random numbers.
VISITOR, ARTICLE, _LUCK, _DELAY, _LOGGED, NAMED, RETRIEVED, MISJUDGED = range(8)


class Visits(NamedTuple):
    """`n` visits. Arms are numbered, and the pool at visit `i` is `first_arm[i] + range(source.live)`."""

    numbers: Ints
    users: Ints
    contexts: Floats  # (n, context_dim)
    first_arm: Ints


class Source(ABC):
    """Visits, the arms that are live at each, and the true chance of a click on any of them."""

    contexts: Floats  # a row for each user

    def __init__(self, live: int, slots: int, seed: int) -> None:
        if not 1 <= slots <= live:
            raise InputError(f"{slots} slots cannot be filled from {live} live arms")
        self.live, self.slots, self.seed = live, slots, seed
        self.choices = live  # how many arms a visit offers
        self.position_bias: Floats = 1 / (1 + 0.5 * np.arange(slots))
        self._keys = np.random.SeedSequence(seed).generate_state(MISJUDGED + 1, np.uint64)

    @abstractmethod
    def visits(self, numbers: Ints) -> Visits:
        """The visits with these numbers, such as `np.arange(start, stop)`, in any order."""

    @abstractmethod
    def probabilities(self, visits: Visits, arms: Ints) -> Floats:
        """The true click probability, in the top slot, of each of `arms` (n, k)."""

    @abstractmethod
    def arm_ids(self, arms: Ints) -> list[str]: ...

    @abstractmethod
    def arm_number(self, arm_id: str) -> int:
        """The inverse of `arm_ids`; -1 for an id that is not this source's."""

    @abstractmethod
    def arm_features(self, arms: Ints) -> Floats: ...

    def recommended(self, visits: Visits) -> tuple[Ints, Floats] | None:
        """The site's own candidates (n, choices), best first, and their scores. None if it lists none."""
        return None

    def pool_at(self, visit: int) -> range:
        first = int(self.visits(np.array([visit])).first_arm[0])
        return range(first, first + self.live)

    def pools(self, visits: Visits) -> Ints:
        """The live arms at each visit, (n, live)."""
        return visits.first_arm[:, None] + np.arange(self.live)

    def clicks(self, visits: Visits, shown: Ints) -> Mask:
        """Which of `shown` (n, slots) get a click. A visit's luck is the same whatever it is shown."""
        chances = self.probabilities(visits, shown) * self.position_bias
        return self.uniform(_LUCK, visits.numbers, self.slots) < chances

    def click_delays(self, visits: Visits, mean: float) -> Floats:
        """How long after each visit its clicks come, in the unit of `mean`. Always under 3 means."""
        return 3 * mean * self.uniform(_DELAY, visits.numbers, 1)[:, 0] ** 2

    def random_arms(self, visits: Visits) -> Ints:
        """What a uniformly random policy shows, (n, slots). Each propensity is `1 / choices`."""
        draws = self.uniform(_LOGGED, visits.numbers, self.slots)
        places = (draws * (self.choices - np.arange(self.slots))).astype(np.int64)
        for slot in range(1, self.slots):
            for taken in np.sort(places[:, :slot], axis=1).T:
                places[:, slot] += places[:, slot] >= taken
        if listed := self.recommended(visits):
            return np.take_along_axis(listed[0], places, 1)
        return visits.first_arm[:, None] + places

    def uniform(self, family: int, numbers: Ints, width: int) -> Floats:
        """(n, width) draws in (0, 1), each a SplitMix64 output that depends on its own number alone."""
        counters = (numbers.astype(np.uint64)[:, None] << np.uint64(16)) + np.arange(width, dtype=np.uint64)
        bits = counters * np.uint64(0x9E3779B97F4A7C15) + self._keys[family]
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        draws: Floats = ((bits >> np.uint64(12)) + 0.5) / 2**52
        return draws
