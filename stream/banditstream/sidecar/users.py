"""Count each bucket's distinct users in fixed memory, and test the counts against the intended shares."""

import math
from collections.abc import Sequence

import numpy as np

from banditstream.arrays import Bytes, Hashes, Ints
from banditstream.formats.decisions import BUCKETS
from banditstream.kernel_cache import kernel
from banditstream.sidecar.figures import alarm
from banditstream.sidecar.stored import Stored
from banditstream.sidecar.visits import RANDOMISED, Split, Visits

_INDEX_BITS = 14
_RANK_BITS = 40  # the lowest 8 bits of a hash choose the user's group, so they are left alone
REGISTERS = 1 << _INDEX_BITS
_SKETCH_VARIANCE = 1.04**2 / REGISTERS  # of a count's logarithm
_ERROR_RATE = 0.001
_PRIOR_USERS = 100
_SPLITS = 4  # while workers restart one by one, outcomes of several splits come mixed


class SplitCheck(Stored):
    """Counts users under each of the latest splits, and tests the newest."""

    STORED = ("splits", "last_seen", "sketches")

    def __init__(self) -> None:
        self.splits = np.zeros((_SPLITS, len(RANDOMISED)))
        self.last_seen = np.full(_SPLITS, -1, np.int64)
        self.sketches = np.zeros((_SPLITS, len(BUCKETS), REGISTERS), np.uint8)

    @property
    def newest(self) -> Split | None:
        return tuple(self.splits[self.last_seen.argmax()].tolist()) if self.last_seen.max() >= 0 else None

    def add(self, visits: Visits, times: Ints | None) -> None:
        """Without `times`, what comes later is newer."""
        for number, split in enumerate(visits.splits):
            rows = visits.split_of == number
            if split is not None and rows.any():
                seen = self.last_seen.max() + 1 if times is None else times[rows].max()
                note_users(self.sketch(split, int(seen)), visits.buckets[rows], visits.users[rows])

    def merge(self, other: SplitCheck) -> None:
        for row in np.flatnonzero(other.last_seen >= 0).tolist():
            sketch = self.sketch(other.splits[row].tolist(), other.last_seen[row])
            np.maximum(sketch, other.sketches[row], out=sketch)

    def sketch(self, split: Sequence[float], seen: int) -> Bytes:
        """A split that is new takes the place of the one seen longest ago."""
        found = np.flatnonzero((self.splits == split).all(1))
        row = found[0] if len(found) else self.last_seen.argmin()
        if not len(found):
            self.splits[row], self.sketches[row] = split, 0
        self.last_seen[row] = max(self.last_seen[row], seen)
        sketch: Bytes = self.sketches[row]
        return sketch

    def alarms(self) -> list[dict[str, str]]:
        split = self.newest
        users = [distinct(self.sketches[self.last_seen.argmax(), code]) for code in RANDOMISED]
        if split is None or not mismatched(users, split):
            return []
        found = "; ".join(
            f"{BUCKETS[code]} has {count / sum(users):.1%} and should have {share:.1%}"
            for code, count, share in zip(RANDOMISED, users, split, strict=True)
            if count or share
        )
        message = (
            f"Users are not split as [buckets] says: {found}. Relative CTR may be biased. "
            "Check that no bucket's events are being dropped, and that all workers have the same salt."
        )
        return [alarm("sample_ratio", message)]


@kernel()
def note_users(sketches: Bytes, buckets: Ints, users: Hashes) -> None:
    """Add users to `sketches`, a HyperLogLog of `REGISTERS` bytes a bucket. Sketches merge by maximum."""
    for row in range(len(users)):
        register = users[row] >> np.uint64(64 - _INDEX_BITS)
        bits = users[row] >> np.uint64(8)
        rank = 1
        while rank <= _RANK_BITS and not bits & np.uint64(1):
            bits >>= np.uint64(1)
            rank += 1
        sketches[buckets[row], register] = max(sketches[buckets[row], register], rank)


def distinct(sketch: Bytes) -> int:
    """The number of users in one sketch, with a standard error of at most 0.8%.

    Ertl's estimator, which needs no bias table, without its term for counts near 2^54.
    """
    ranks = np.bincount(sketch)
    empty = float(ranks[0]) / REGISTERS
    if empty == 1:
        return 0
    sigma = empty + sum(empty ** (2**power) * 2 ** (power - 1) for power in range(1, 24))
    filled = float(ranks[1:] @ 0.5 ** np.arange(1, len(ranks)))
    return round(REGISTERS**2 / (2 * math.log(2)) / (REGISTERS * sigma + filled))


def mismatched(users: Sequence[int], shares: Sequence[float]) -> bool:
    """Whether these counts of users contradict the shares. Safe to ask at any time, and repeatedly."""
    total = sum(users)
    for count, share in zip(users, shares, strict=True):
        if share < 1e-9:
            if count:
                return True
        elif total and share < 1 - 1e-9 and _log_evidence(count, total, share) > -math.log(_ERROR_RATE):
            return True
    return False


def _log_evidence(count: int, total: int, share: float) -> float:
    """The beta-binomial likelihood ratio against `share`, which is a martingale while `share` is true."""
    # The sketches' own error is allowed for by treating the sample as smaller than it is.
    size = 1 / (1 / total + 2 * _SKETCH_VARIANCE * share * (1 - share))
    inside = size * count / total
    outside = size - inside
    a, b = _PRIOR_USERS * share, _PRIOR_USERS * (1 - share)
    mixed = _log_beta(a + inside, b + outside) - _log_beta(a, b)
    return mixed - inside * math.log(share) - outside * math.log1p(-share)


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
