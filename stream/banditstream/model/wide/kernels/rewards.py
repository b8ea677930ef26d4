"""The range of rewards, and which outcomes cannot be believed."""

import math

import numpy as np

from banditstream.arrays import Floats, Hashes, Ints, Mask
from banditstream.model.compiling import background, helper, inline, int64
from banditstream.model.wide.kernels.layout import (
    CEILING,
    COUNT,
    DISPERSION,
    FLOOR,
    KEEN,
    KEEN_PLACES,
    LATEST_MS,
    SILENCE,
    SILENT_SINCE_MS,
    SIZE_BINS,
    SIZES,
    SUM,
    THINNED,
    UNLEARNED,
)
from banditstream.model.wide.kernels.terms import hash_key

_U = np.uint64
OUTLYING = 10.0  # times the range of rewards, at which `screen` cuts one off
_KEEN_REWARDS, _KEEN_RATE = 6.0, 5.0  # what a user may earn beyond this many times the mean
_IMPOSSIBLE = 14.0  # rewards that were expected and did not come: a chance of one in a million
_LONGEST_SILENCE_MS = 86_400_000


@inline
def logistic(logit: float) -> float:
    return 1.0 / (1.0 + math.exp(-min(max(logit, -30.0), 30.0)))


@inline
def mean_logit(books: Floats) -> float:
    """The log-odds of the mean reward, which all weights are relative to."""
    mean = min(max((books[SUM] + 0.5) / (books[COUNT] + 5.0), 1e-9), 1 - 1e-9)
    return math.log(mean / (1.0 - mean))


@inline
def _occupied(books: Floats) -> tuple[int, int]:
    """Where the first bin that holds anything begins, and where the last one ends."""
    first, end = _U(SIZES), _U(KEEN)
    while first < end and not books[first]:
        first += _U(4)
    while first < end and not books[end - _U(4)]:
        end -= _U(4)
    return int64(first), int64(end)


@inline
def _bound(books: Floats, first: int, end: int, spared: float) -> float:
    """The largest size among these bins, once up to `spared` rewards above it are set aside."""
    for at in range(end - 4, first - 1, -4):
        spared -= books[at]
        if spared < 0:
            return float(books[at + 3])
    return 0.0


@inline
def _tally(books: Floats, reward: float, times: float) -> None:
    """Count a reward that is not 0 among those of its size, or with -1 take it out again."""
    size, first = abs(reward), SIZES + 4 * SIZE_BINS * (reward < 0)
    at = first + 4 * min(max(int(2 * math.log2(size) + 80), 0), SIZE_BINS - 1)
    books[at + 3] = max(books[at + 3], size)
    for power in range(3):
        books[at + power] = max(books[at + power] + times * size**power, 0.0)
    if not books[at]:
        books[at + 1] = books[at + 2] = books[at + 3] = 0.0


@helper
def _survey(books: Floats, reward: float) -> None:
    """Work out the range and the spread of rewards again, after this one."""
    losses = SIZES + 4 * SIZE_BINS
    rewarded, (first, end) = 0.0, _occupied(books)
    for at in range(first, end, 4):
        rewarded += books[at]
    if rewarded > 1e5:  # so that a new currency or a new kind of reward takes over
        books[COUNT], rewarded = books[COUNT] / 2, rewarded / 2
        for at in range(SIZES, KEEN):
            books[at] /= 1 if (at - SIZES) % 4 == 3 else 2
    books[COUNT] = max(books[COUNT], rewarded)  # a correction may be of an outcome that was passed over
    spared = min(2.0 + math.sqrt(rewarded) / 4, rewarded / 2)
    high, low = _bound(books, first, min(end, losses), spared), -_bound(books, losses, end, spared)
    if high == low:
        high, low = (max(reward, 0.0), min(reward, 0.0)) if reward else (books[CEILING], books[FLOOR])
    total = squares = 0.0
    for at in range(first, end, 4):
        if books[at]:
            limit, sign = (high, 1.0) if at < losses else (-low, -1.0)
            total += sign * min(books[at + 1], books[at] * limit)
            squares += min(books[at + 2], books[at] * limit * limit)
    count, span = books[COUNT], high - low
    books[FLOOR], books[CEILING], books[SUM] = low, high, (total - low * count) / span
    variance, mean = (squares / count - (total / count) ** 2) / span**2, books[SUM] / count
    books[DISPERSION] = min(max((count * variance + 1) / (count * mean * (1 - mean) + 1), 1e-3), 1.0)


@inline
def scaled(books: Floats, reward: float) -> float:
    """From 0 to 1 over the range of rewards."""
    return min(max((reward - books[FLOOR]) / (books[CEILING] - books[FLOOR]), 0.0), 1.0)


@inline
def _is_silent(books: Floats, reward: float, now_ms: float) -> bool:
    """Whether so many rewards have failed to come that they cannot be getting through."""
    if reward:
        books[SILENCE], books[SILENT_SINCE_MS] = 0.0, now_ms
    return bool(books[SILENCE] > _IMPOSSIBLE and now_ms - books[SILENT_SINCE_MS] < _LONGEST_SILENCE_MS)


@inline
def _is_too_keen(books: Floats, user: np.uint64, y: float) -> bool:
    """Whether to pass over this outcome, of a user who earns far more than others do.

    Of such a user's outcomes, ever fewer are learned. A place is kept by whoever is rewarded most.
    """
    at, key = KEEN + 3 * int64(user & _U(KEEN_PLACES - 1)), hash_key(user)
    if not user or books[FLOOR]:
        return False
    if books[at] != key:
        books[at + 1] -= y
        if books[at + 1] < 0:
            books[at], books[at + 1], books[at + 2] = key, y, 0.0
        return False
    mean = logistic(mean_logit(books))
    allowed = min(_KEEN_RATE * mean, math.sqrt(mean))  # under 1 even where rewards are common
    books[at + 1] = max(books[at + 1] + y - allowed, 0.0)
    books[at + 2] += 1
    return bool(int64(books[at + 2]) % (1 + int64(min(books[at + 1] / _KEEN_REWARDS, 1e3) ** 4)))


@helper
def admits(books: Floats, user: np.uint64, reward: float, now_ms: float) -> bool:
    """Whether an outcome is to be learned. If so, it is counted."""
    books[LATEST_MS] = now_ms
    if _is_silent(books, reward, now_ms):
        books[UNLEARNED] += 1
        return False
    if _is_too_keen(books, user, scaled(books, reward)):
        books[THINNED] += 1
        return False
    books[COUNT] += 1
    if reward:
        _tally(books, reward, 1.0)
        _survey(books, reward)
    else:
        books[SUM] += scaled(books, 0.0)
    return True


@helper
def admits_correction(books: Floats, user: np.uint64, before: float, after: float) -> bool:
    """Whether an outcome's reward is to be changed. If so, it is counted as the new one."""
    if before == after or not books[COUNT]:
        return False
    if _is_too_keen(books, user, max(scaled(books, after) - scaled(books, before), 0.0)):
        return False
    if before:
        _tally(books, before, -1.0)
    if after:
        _tally(books, after, 1.0)
    _survey(books, after)
    return True


@inline
def listen(books: Floats, reward: float, expected: float) -> None:
    if not reward and books[FLOOR] == 0 and books[SUM] > _IMPOSSIBLE:
        books[SILENCE] += expected / books[DISPERSION]


@inline
def _tamed(books: Floats, reward: float) -> float:
    reach: float = OUTLYING * (books[CEILING] - books[FLOOR])
    return min(max(reward, -reach), reach)


@background
def screen(books: Floats, users: Hashes, rewards: Floats, times_ms: Ints, kept: Mask) -> None:
    """For `model.guard`, whose books end before the fields. With no prediction, it expects half the mean."""
    for row in range(len(rewards)):
        reward = rewards[row]
        kept[row] = kept[row] and admits(
            books, users[row], reward, max(float(times_ms[row]), books[LATEST_MS])
        )
        if kept[row]:
            listen(books, reward, books[SUM] / books[COUNT] / 2)
            rewards[row] = _tamed(books, reward)


@background
def rescreen(books: Floats, users: Hashes, before: Floats, after: Floats, kept: Mask) -> None:
    """As `screen`, for rewards that change from `before` to `after`."""
    for row in range(len(after)):
        kept[row] = kept[row] and admits_correction(books, users[row], before[row], after[row])
        if kept[row]:
            before[row], after[row] = _tamed(books, before[row]), _tamed(books, after[row])
