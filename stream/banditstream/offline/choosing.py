"""From scores to the chance of each arm in a slot, as a worker fills a slate.

Scores are (rows, arms). Those that are not `offered` may be anything; among those that are, −∞ ranks last.
Ties are in random order. The worker's own kernel gives only the chance of the arm that it picked.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from banditstream.arrays import Floats, Ints, Mask
from banditstream.inference import Offers
from banditstream.offline.logs import Batch

_LAST = -1e300
_MAX_CELLS = 1 << 18  # rows × arms at a time, which stays near the CPU's cache


def dense(batch: Batch, first: int = 0) -> Iterator[tuple[slice, Batch, Mask]]:
    """The batch in parts whose rows × live arms are few, and not far above their real candidates.

    Each comes with its rows in the batch, and with which of its live arms each row offers.
    """
    if not len(batch):
        return
    live = batch.live
    step = max(1, _MAX_CELLS // len(live.arms))
    if len(batch) > 64 and len(live.arms) > 8 * batch.pool_sizes.mean():
        step = min(step, len(batch) // 2)
    if len(batch) > step:
        for start in range(0, len(batch), step):
            yield from dense(batch.take(slice(start, start + step)), first + start)
        return
    offered = np.full((len(batch), len(live.arms)), not len(live.starts))
    if len(live.starts):
        offered[np.repeat(np.arange(len(batch)), np.diff(live.starts)), live.candidates] = True
    yield slice(first, first + len(batch)), batch, offered


def offers(batch: Batch) -> Offers | None:
    """The candidates' features, by row and position in `batch.live.arms`."""
    if batch.candidate_features is None:
        return None
    (starts, entries), live = batch.entries(), batch.live
    arms = live.candidates if len(live.starts) else np.tile(np.arange(len(live.arms)), len(batch))
    return Offers(np.repeat(np.arange(len(batch)), np.diff(starts)), arms, batch.candidate_features[entries])


def ranked(scores: Floats, offered: Mask, slots: Ints) -> Floats:
    """Slots go to the candidates in order of score."""
    scores = _among(scores, offered)
    tied = scores == _level(scores, offered, slots)
    return tied / tied.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


def drawn(scores: Floats, offered: Mask, slots: Ints) -> Floats:
    """The first slot is drawn by the softmax of the scores, and the others are ranked."""
    scores = _among(scores, offered)
    chances: Floats = softmax(scores, axis=1)
    lower = np.flatnonzero((slots > 0) & (slots < offered.sum(axis=1)))
    if not len(lower):
        return chances
    scores, offered, slots, first = scores[lower], offered[lower], slots[lower], chances[lower]
    # The slot goes to the next rank if the first slot took an arm from above it, and else to the one before.
    high, low = _level(scores, offered, slots - 1), _level(scores, offered, slots)
    filled = np.zeros_like(first)
    for level, taken in ((low, scores >= high), (high, scores < high)):
        tied = scores == level
        count, among_tied = tied.sum(axis=1, keepdims=True), first * (taken & tied)
        elsewhere = (first * (taken & ~tied)).sum(axis=1, keepdims=True)
        others = among_tied.sum(axis=1, keepdims=True) - among_tied
        filled += tied * (elsewhere / count + others / np.maximum(count - 1, 1))
    chances[lower] = filled
    return chances


def explored(chances: Floats, epsilon: float, pool_sizes: Ints) -> Floats:
    """Each row's chance of one arm, when a share `epsilon` of the slates are random."""
    return epsilon / pool_sizes + (1 - epsilon) * chances


def _among(scores: Floats, offered: Mask) -> Floats:
    return np.where(offered, np.maximum(scores, _LAST), -np.inf)


def _level(scores: Floats, offered: Mask, ranks: Ints) -> Floats:
    """The score at each row's rank, as a column."""
    if not ranks.any():
        return scores.max(axis=1, keepdims=True)
    ranks = np.minimum(ranks, offered.sum(axis=1) - 1)
    return np.take_along_axis(np.sort(scores, axis=1), -1 - ranks[:, None], axis=1)
