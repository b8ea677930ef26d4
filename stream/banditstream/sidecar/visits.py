"""A batch of visits, and what each adds to the plain totals and to each comparison.

A comparison has two *sides*. A visit in bucket `a` enters the comparison with `b` with the weight
`share[b] / (share[a] + share[b])`, by the split under which it was decided. Both sides then draw alike on
every period, so a change of the split biases nothing, and a period that lacks one side counts for neither.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Hashes, Ints, Mask
from banditstream.errors import InputError
from banditstream.formats.decisions import BUCKETS, CONTROL, DEPLOY, HOLDOUT, LEARN
from banditstream.formats.text import Text, hash_ids
from banditstream.kernel_cache import kernel

MAX_REWARD = 1e100  # sums of squares stay finite
RANDOMISED = (HOLDOUT, LEARN, DEPLOY, CONTROL)
Split = tuple[float, ...]  # the shares of `RANDOMISED`

# Comparison number `i` has the sides `2i` and `2i + 1`. The last is the model's own choice against
# what another system showed.
PAIRS = ((LEARN, HOLDOUT), (DEPLOY, HOLDOUT), (CONTROL, HOLDOUT), (LEARN, CONTROL), (DEPLOY, CONTROL))
WOULD_CHOOSE = 2 * len(PAIRS)
POOLED = WOULD_CHOOSE + 2  # not a side: all visits and the sizes of their rewards, unweighted, for the caps
SIDES = POOLED + 1
# Totals: visits, reward, arms shown, visits with a reward, and visits for which that is known.
SHOWN, REWARD, SHOWINGS, REWARDED, KNOWN = range(5)

# Not the seed that assigns buckets: groups and sketches need a hash that says nothing of the bucket.
# Checkpoints depend on it.
_SEED = 0xC3A5_C85C_97CB_3127
_GRAIN = 2.0**24  # weights on this grid add up exactly, in any order


class Estimates(NamedTuple):
    """For the shadow visits that have propensities: the model's own choice, by inverse propensity."""

    rows: Ints
    weights: Floats
    rewards: Floats


class Visits(NamedTuple):
    users: Hashes
    buckets: Ints
    rewards: Floats
    slots: Ints
    names: Sequence[object]  # what to call a visit whose reward is out of the ordinary
    splits: Sequence[Split | None]
    split_of: Ints  # into `splits`
    estimates: Estimates | None = None
    before: Floats | None = None  # in a correction: the rewards with which they were counted

    def take(self, wanted: Mask) -> Visits:
        if estimates := self.estimates:
            kept, rows = wanted[estimates.rows], (wanted.cumsum() - 1)[estimates.rows]
            estimates = Estimates(rows[kept], estimates.weights[kept], estimates.rewards[kept])
        columns = self.users[wanted], self.buckets[wanted], self.rewards[wanted], self.slots[wanted]
        return Visits(
            *columns, list(compress(self.names, wanted)), self.splits, self.split_of[wanted], estimates
        )


class Entries(NamedTuple):
    """What the visits add to the sides: a few entries a visit."""

    rows: Ints
    sides: Ints
    shown: Floats
    rewards: Floats


def hash_users(ids: Text) -> Hashes:
    return hash_ids(ids, _SEED)


def nameless(users: Text) -> Ints:
    """The rows of a `json_column` that are null or the empty string."""
    return np.flatnonzero(
        (users.data[users.starts[:-1]] == ord("n")) | (users.data[users.starts[:-1] + 1] == ord('"'))
    )


def checked_split(shares: Sequence[float] | None) -> Split | None:
    """The share of control may be left out. Raises `InputError`."""
    if shares is None:
        return None
    if not (len(shares) in (3, 4) and min(shares) >= 0 and abs(sum(shares) - 1) < 1e-6):
        raise InputError(
            f"shares must be those of holdout, learn, deploy and control, and sum to 1: got {shares}"
        )
    return tuple(round(float(share), 12) for share in (*shares, 0)[:4])


def share_against(split: Split | None, ours: Sequence[int], theirs: Sequence[int]) -> float:
    """The weight of a visit in the buckets `ours`, compared with those in `theirs`."""
    if split is None:
        return 0.5
    own, other = (sum(split[RANDOMISED.index(each)] for each in side) for side in (ours, theirs))
    return round(_GRAIN * other / (own + other)) / _GRAIN if own else 0.0


@lru_cache(16)
def side_weights(split: Split | None) -> Floats:
    """(buckets, sides). Shared between callers, so not to be changed."""
    weights = np.zeros((len(BUCKETS), SIDES))
    for number, (bucket, base) in enumerate(PAIRS):
        weights[bucket, 2 * number] = share_against(split, [bucket], [base])
        weights[base, 2 * number + 1] = share_against(split, [base], [bucket])
    return weights


def entries(visits: Visits) -> Entries:
    weights = np.array([side_weights(split) for split in visits.splits])
    columns = _entries(weights, visits.split_of, visits.buckets, visits.rewards)
    if visits.estimates is None:
        return Entries(*columns)
    rows, ones = visits.estimates.rows, np.ones(len(visits.estimates.rows), np.int64)
    model = rows, WOULD_CHOOSE * ones, visits.estimates.weights, visits.estimates.rewards
    shown = rows, (WOULD_CHOOSE + 1) * ones, ones, visits.rewards[rows]
    return Entries._make(map(np.concatenate, zip(columns, model, shown, strict=True)))


def changed_entries(before: Visits, after: Visits) -> Entries:
    """What takes the sides from the one to the other."""
    old, new = entries(before), entries(after)
    return new._replace(shown=np.zeros(len(new.shown)), rewards=new.rewards - old.rewards)


def add(totals: Floats, sums: Floats, periods: Ints, visits: Visits, added: Entries, trust: Floats) -> None:
    """Add to totals (periods, buckets, 5) and to sums (periods, groups, sides, 2).

    `trust` scales each visit's entries. The number of groups is a power of two. A visit whose period is
    negative is skipped.
    """
    _add_totals(totals, periods, visits.buckets, visits.rewards, visits.slots, 1.0)
    if visits.before is not None:
        _add_totals(totals, periods, visits.buckets, visits.before, visits.slots, -1.0)
    _add_entries(sums, periods, visits.users, trust, *added)


@kernel()
def _entries(
    weights: Floats, split_of: Ints, buckets: Ints, rewards: Floats
) -> tuple[Ints, Ints, Floats, Floats]:
    size = 4 * len(buckets) + 1  # a bucket is in at most three pairs
    rows, sides = np.empty(size, np.int64), np.empty(size, np.int64)
    shown, earned = np.empty(size), np.empty(size)
    at = 0
    for row in range(len(buckets)):
        for side in range(WOULD_CHOOSE):
            weight = weights[split_of[row], buckets[row], side]
            if weight:
                rows[at], sides[at], shown[at], earned[at] = row, side, weight, weight * rewards[row]
                at += 1
        rows[at], sides[at], shown[at], earned[at] = row, POOLED, 1.0, abs(rewards[row])
        at += 1
    return rows[:at], sides[:at], shown[:at], earned[:at]


@kernel()
def _add_totals(
    totals: Floats, periods: Ints, buckets: Ints, rewards: Floats, slots: Ints, sign: float
) -> None:
    for row in range(len(buckets)):
        period, bucket = periods[row], buckets[row]
        if period >= 0:
            totals[period, bucket, SHOWN] += sign
            totals[period, bucket, REWARD] += sign * rewards[row]
            totals[period, bucket, SHOWINGS] += sign * slots[row]
            totals[period, bucket, REWARDED] += sign * (rewards[row] != 0)
            totals[period, bucket, KNOWN] += sign


@kernel()
def _add_entries(
    sums: Floats,
    periods: Ints,
    users: Hashes,
    trust: Floats,
    rows: Ints,
    sides: Ints,
    shown: Floats,
    rewards: Floats,
) -> None:
    last_group = np.uint64(sums.shape[1] - 1)
    for at in range(len(rows)):
        row = np.uint64(rows[at])  # unsigned indices spare numba's check for negative ones
        if periods[row] >= 0:
            period, group, side = np.uint64(periods[row]), users[row] & last_group, np.uint64(sides[at])
            sums[period, group, side, SHOWN] += trust[row] * shown[at]
            sums[period, group, side, REWARD] += trust[row] * rewards[at]
