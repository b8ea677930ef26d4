"""`RelativeCtr`: each bucket's CTR relative to the holdout, safe to watch."""

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numba import njit
from numpy.typing import ArrayLike

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.errors import InputError
from banditstream.formats.decisions import BUCKETS, CONTROL, DEPLOY, HOLDOUT, LEARN, SHADOW
from banditstream.formats.text import Text, hash_ids, json_column
from banditstream.sidecar import users as user_counts
from banditstream.sidecar.interval import MIN_CLICKING_GROUPS, REWARD, SHOWN, counts, ratio

GROUPS = 256
MAX_REWARD = 1e100  # sums of squares stay finite
Shares = tuple[float, ...]  # of holdout, learn, deploy and, optionally, control
_SPLIT = (HOLDOUT, LEARN, DEPLOY, CONTROL)
# Not the seed that assigns buckets: groups and sketches need a hash that says nothing of the bucket.
# Checkpoints depend on it.
_SEED = 0xC3A5_C85C_97CB_3127


def hash_users(ids: Text) -> Hashes:
    return hash_ids(ids, _SEED)


def alarm(name: str, message: str) -> dict[str, str]:
    return {"name": name, "message": message}


class RelativeCtr:
    """Counts impressions and clicks by bucket, in memory that does not grow with the number of users.

    `shares`, the intended shares of holdout, learn, deploy and control, turns on the sample-ratio alarm.
    """

    def __init__(self, shares: Shares | None = None) -> None:
        if shares and not (len(shares) in (3, 4) and min(shares) >= 0 and abs(sum(shares) - 1) < 1e-6):
            raise InputError(
                f"shares must be those of holdout, learn, deploy and control, and sum to 1: got {shares}"
            )
        self.shares = shares and (*shares, 0.0)[:4]
        self.sums = np.zeros((len(BUCKETS), GROUPS, 2))
        self.sketches = np.zeros((len(BUCKETS), user_counts.REGISTERS), np.uint8)

    def add(
        self, users: Sequence[object] | ArrayLike, buckets: Sequence[str] | ArrayLike, rewards: ArrayLike
    ) -> None:
        """Count one impression a row. A user is a string or an integer; each `None` is a different user.

        Raises `InputError`, and then counts nothing.
        """
        ids, codes, values = _ids(users), _codes(buckets), _rewards(rewards)
        if not len(ids) == len(codes) == len(values):
            raise InputError(
                f"users, buckets and rewards differ in length: {len(ids)}, {len(codes)} and {len(values)}"
            )
        column = json_column(ids)
        hashes = hash_users(column)
        nameless = column.data[column.starts[:-1]] == ord("n")
        if nameless.any():
            # Seeded by the data: repeatable, yet different in accumulators that will be merged.
            seed = int(self.sums[..., SHOWN].sum()), zlib.crc32(codes.data), zlib.crc32(values.data)
            hashes[nameless] = np.random.default_rng(seed).integers(
                2**64, size=nameless.sum(), dtype=np.uint64
            )
        self.add_hashed(hashes, codes, values)

    def add_hashed(self, users: Hashes, buckets: Ints, rewards: Floats) -> None:
        """`add` for columns that are already checked: `hash_users` values and bucket numbers."""
        _add(self.sums, users, buckets, rewards)
        user_counts.note_users(self.sketches, buckets, users)

    def merge(self, other: "RelativeCtr") -> None:
        """Take in everything that `other` has counted. The two may have seen the same users."""
        self.sums += other.sums
        np.maximum(self.sketches, other.sketches, out=self.sketches)

    def report(self) -> dict[str, Any]:
        """`{"buckets", "verdict", "alarms"}`, with `None` for what cannot be known yet."""
        report = compare(self.sums, self.shares)
        users = [user_counts.distinct(sketch) for sketch in self.sketches]
        for name, figures in report["buckets"].items():
            figures["users"] = users[BUCKETS.index(name)]
        report["alarms"] = []
        users = [users[code] for code in _SPLIT]
        if self.shares and user_counts.mismatched(users, self.shares):
            split = "; ".join(
                f"{BUCKETS[code]} has {count / sum(users):.1%} and should have {share:.1%}"
                for code, count, share in zip(_SPLIT, users, self.shares, strict=True)
                if count or share
            )
            message = (
                f"Users are not split as the settings say: {split}. Relative CTR may be biased. Check that "
                "workers and sidecar have the same [buckets], and that no bucket's events are being dropped."
            )
            report["alarms"].append(alarm("sample_ratio", message))
        return report


def compare(sums: Floats, shares: Shares | None) -> dict[str, Any]:
    """The `buckets` and `verdict` of a report, from sums of shape (buckets, groups, 2)."""
    buckets = {}
    for code, (shown, reward) in enumerate(sums.sum(1)):
        if shown or code in (HOLDOUT, LEARN):
            figures = buckets[BUCKETS[code]] = counts(shown, reward)
            if code != HOLDOUT:
                figures.update(ratio(sums[code], sums[HOLDOUT]).fields())
                # Shadow traffic is not randomised against the holdout; and with no holdout now,
                # an earlier one is no fair base.
                if code == SHADOW or (shares and not shares[HOLDOUT]):
                    figures.update(relative_ctr=None, low=None, high=None)
    state, text = _verdict(buckets, shares)
    return {"buckets": buckets, "verdict": {"state": state, "text": text}}


def _verdict(buckets: dict[str, dict[str, Any]], shares: Shares | None) -> tuple[str, str]:
    seen = [name for name, figures in buckets.items() if figures["impressions"]]
    if not seen:
        return "empty", "No outcomes have been counted yet."
    if seen == [BUCKETS[SHADOW]]:
        return "no_holdout", "All traffic is in shadow mode, so there is no relative CTR."
    if shares and not shares[HOLDOUT]:
        return "no_holdout", "There is no holdout to compare with, so there is no relative CTR."
    name = max(BUCKETS[LEARN], BUCKETS[DEPLOY], key=lambda name: buckets.get(name, {}).get("impressions", 0))
    figures = buckets[name]
    if figures["relative_ctr"] is None:
        if min(figures["clicks"], buckets[BUCKETS[HOLDOUT]]["clicks"]) < 0:
            return "too_little_data", "The mean reward is negative, so a ratio would have no meaning."
        return "too_little_data", (
            f"Too little data to say: the holdout and the {name} bucket each need clicks "
            f"from {MIN_CLICKING_GROUPS} or more users, and no one user may dominate."
        )
    value, low, high = (figures[key] for key in ("relative_ctr", "low", "high"))
    interval = f"(95% interval {low:.2f}× to {high:.2f}×)"
    if low > 1:
        size = f"{value:.1f} times the clicks of" if value >= 2 else f"{value - 1:.0%} more clicks than"
        return "lift", f"The {name} bucket gets {size} random choice {interval}."
    if high < 1:
        return "loss", f"The {name} bucket gets {1 - value:.0%} fewer clicks than random choice {interval}."
    return "undecided", f"No clear difference yet between the {name} bucket and random choice {interval}."


def _listed(column: Any) -> Any:
    """Arrays and data-frame columns as lists of plain values."""
    return np.asarray(column).tolist() if hasattr(column, "__array__") else column


def _ids(users: Any) -> list[str | int | None]:
    users = _listed(users)
    try:
        return msgspec.convert(users, list[str | int | None])
    except msgspec.ValidationError:
        pass
    try:
        return msgspec.convert([_plain_id(user) for user in users], list[str | int | None])
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f"users must be a sequence of strings, integers or None: {error}") from None


def _plain_id(user: object) -> object:
    """NumPy scalars, and the floats that a column of integers with missing values turns into."""
    user = user.item() if isinstance(user, np.generic) else user
    if isinstance(user, float) and (user != user or user.is_integer()):
        return int(user) if user == user else None
    return user


def _codes(buckets: Any) -> Ints:
    codes = {name: code for code, name in enumerate(BUCKETS)}
    try:
        return np.fromiter(map(codes.__getitem__, _listed(buckets)), np.int64)
    except (KeyError, TypeError) as error:
        raise InputError(f"buckets must be a sequence of {', '.join(BUCKETS)}: got {error}") from None


def _rewards(rewards: ArrayLike) -> Floats:
    try:
        values = np.ascontiguousarray(rewards, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"rewards must be numbers: {error}") from None
    if values.ndim != 1:
        raise InputError(f"rewards must be one number an impression, not of shape {values.shape}")
    for row in np.flatnonzero(~(np.abs(values) <= MAX_REWARD))[:1]:
        raise InputError(f"rewards[{row}] is {values[row]}: it must be finite and within ±{MAX_REWARD:g}")
    return values


@njit(cache=True)
def _add(sums: Floats, users: Hashes, buckets: Ints, rewards: Floats) -> None:
    for row in range(len(users)):
        group = users[row] % np.uint64(GROUPS)
        sums[buckets[row], group, SHOWN] += 1
        sums[buckets[row], group, REWARD] += rewards[row]
