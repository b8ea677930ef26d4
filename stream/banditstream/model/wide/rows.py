"""The arrays that the wide model scores and learns from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.formats.text import join_starts

MAX_VALUES = 4096  # in one context, or in one arm's or candidate's features


class Sparse(NamedTuple):
    """Row i has the features from `starts[i]` to `starts[i + 1]`.

    A key's high half is the hash of a field's path. Its low half is the hash of a label, whose value is
    its weight, or 0 for a number, whose value is as it was sent.
    """

    starts: Ints
    keys: Hashes
    values: Floats

    def take(self, rows: Ints) -> Sparse:
        starts, places = ragged_take(self.starts, rows)
        return Sparse(starts, self.keys[places], self.values[places])

    @staticmethod
    def concat(parts: Sequence[Sparse]) -> Sparse:
        starts, keys, values = zip(*parts, strict=True)
        return Sparse(join_starts(starts), np.concatenate(keys), np.concatenate(values))


class Offers(NamedTuple):
    """Request i chooses among the arms from `starts[i]` to `starts[i + 1]`."""

    starts: Ints
    arms: Hashes
    places: Ints  # in the site's own order, from 0; all 0 where the site gave no order
    features: Sparse


class Showings(NamedTuple):
    """One row for each arm that was shown, with all that the model needs to learn from it."""

    users: Hashes  # 0 for a visit with no user
    contexts: Sparse
    arms: Hashes
    places: Ints
    features: Sparse
    slots: Ints

    def take(self, rows: Ints) -> Showings:
        contexts, features = self.contexts.take(rows), self.features.take(rows)
        return Showings(
            self.users[rows], contexts, self.arms[rows], self.places[rows], features, self.slots[rows]
        )

    @classmethod
    def of(cls, users: Hashes, contexts: Sparse, offers: Offers, starts: Ints, shown: Ints) -> Showings:
        """Request i showed the offers `shown[starts[i]:starts[i + 1]]`."""
        requests = np.repeat(np.arange(len(users)), np.diff(starts))
        slots = np.arange(len(shown)) - starts[requests]
        contexts, features = contexts.take(requests), offers.features.take(shown)
        return cls(users[requests], contexts, offers.arms[shown], offers.places[shown], features, slots)


def ragged_take(starts: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """The starts of these rows laid end to end, and where each of their items comes from."""
    lengths = starts[rows + 1] - starts[rows]
    taken = np.zeros(len(rows) + 1, np.int64)
    lengths.cumsum(out=taken[1:])
    return taken, np.repeat(starts[rows] - taken[:-1], lengths) + np.arange(taken[-1])
