"""From means and variances to an arm, and to the chance of it."""

from typing import Any

import numpy as np

from banditstream.arrays import Floats
from banditstream.model import lanes
from banditstream.model.compiling import helper, inline
from banditstream.model.kernels.layout import (
    DRAWS,
    NEVER,
    SEED,
    Estimates,
    State,
)
from banditstream.model.lanes import WIDTH, fma, load, spread, store

# Thompson sampling takes (1 − t²)⁸ for the normal density, which makes the CDF a polynomial.
_REACH = 19**0.5  # standard deviations at t = 1
_INTEGRAL = (np.polynomial.Polynomial([1, 0, -1]) ** 8).integ()
_CDF = tuple(np.divide(_INTEGRAL.coef[::-2], 2 * _INTEGRAL(1)).tolist())
_GRID = np.linspace(0, 1, 2 * WIDTH) ** 2  # finest at the bottom, where a narrow arm can be
_BELOW, _ABOVE = 3.0, 3.5  # standard deviations that the grid covers


@inline
def uniform_at(key: np.uint64, draw: int) -> float:
    """Draw number `draw` of the SplitMix64 stream that starts at `key`, in [0, 1)."""
    z = key + np.uint64(draw + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53)


@inline
def next_uniform(header: Floats) -> float:
    header[DRAWS] += 1
    return uniform_at(np.uint64(np.int64(header[SEED])), int(header[DRAWS]))


@inline
def rank(s: State | Estimates, row: int, count: int, alpha: float, scores: Floats) -> None:
    """Mean + alpha × width, rounded to 37 bits so that rounding error does not split a tie."""
    for at in range(0, count, WIDTH):
        score = load(s.means, row + at)
        if alpha:
            half = lanes.maximum(load(s.variances, row + at), spread(0.0))
            score = fma(spread(alpha), lanes.sqrt(half + half), score)
        coarse = score * spread(65537.0)
        store(scores, at, coarse - (coarse - score))


@inline
def standing(scores: Floats, count: int, score: float) -> tuple[int, int]:
    """How many scores are above this one, and how many equal it."""
    higher = tied = 0
    for at in range(0, count, WIDTH):
        higher += lanes.count_bits(lanes.above(load(scores, at), score))
        tied += lanes.count_bits(lanes.equal(load(scores, at), score))
    return higher, tied


@inline
def pick_best(scores: Floats, count: int, draw: float) -> int:
    """The position of the highest score; `draw` in [0, 1) chooses among ties."""
    top = load(scores, 0)
    for at in range(WIDTH, count, WIDTH):
        top = lanes.maximum(load(scores, at), top)
    best = lanes.largest(top)
    skip = int(draw * standing(scores, count, best)[1])
    for start in range(0, count, 64):  # a word of flags at a time, so that the branches are predictable
        bits = 0
        for at in range(start, min(start + 64, count), WIDTH):
            bits |= lanes.equal(load(scores, at), best) << (at - start)
        if skip < lanes.count_bits(bits):
            for _ in range(skip):
                bits &= bits - 1
            return int(start + lanes.lowest_bit(bits))
        skip -= lanes.count_bits(bits)
    return 0


@inline
def ranked_chance(scores: Floats, count: int, position: int, slot: int) -> float:
    """The probability that ranking by score, with ties in random order, puts `position` in `slot`."""
    higher, tied = standing(scores, count, scores[position])
    return 1.0 / tied if higher <= slot < higher + tied else 0.0


@inline
def _cdf(levels: Any, mean: float, scale: float) -> Any:
    t = lanes.minimum((levels - spread(mean)) * spread(scale), spread(1.0))
    square, series = t * t, spread(0.0)
    for term in _CDF:
        series = fma(series, square, spread(term))
    return fma(series, t, spread(0.5))


@helper
def win_chances(s: Estimates, row: int, count: int, chances: Floats) -> None:
    """Each arm's chance of the highest draw from N(mean, (alpha × width)²), by numerical integration.

    That is the integral, over the arm's own CDF, of the product of the others'. A lane is a level of reward.
    """
    low = high = NEVER
    for at in range(0, count, WIDTH):
        half = lanes.maximum(load(s.variances, row + at), spread(0.0))
        store(s.deviations, at, spread(s.alpha) * lanes.sqrt(half + half))
    for i in range(count):
        s.deviations[i] = deviation = max(s.deviations[i], 1e-9 * abs(s.means[row + i]), 1e-150)
        low = max(low, s.means[row + i] - _BELOW * deviation)
        high = max(high, s.means[row + i] + _ABOVE * deviation)
    lower = fma(load(_GRID, 0), spread(high - low), spread(low))
    upper = fma(load(_GRID, WIDTH), spread(high - low), spread(low))
    one = all_lower = all_upper = spread(1.0)
    for i in range(count):
        mean, reach = s.means[row + i], _REACH * s.deviations[i]
        scale = (mean + reach > low) / reach  # 0 if it never wins
        s.deviations[i] = scale
        if scale:
            all_lower, all_upper = all_lower * _cdf(lower, mean, scale), all_upper * _cdf(upper, mean, scale)
    mass = 0.0
    for i in range(count):
        chances[i], scale = 0.0, s.deviations[i]
        if scale:
            first, second = _cdf(lower, s.means[row + i], scale), _cdf(upper, s.means[row + i], scale)
            both = one / (first * second)
            others, later = all_lower * second * both, all_upper * first * both
            area = (lanes.following(first, second) - first) * (lanes.following(others, later) + others)
            area = fma(lanes.following(second, one) - second, lanes.following(later, one) + later, area)
            chances[i] = max(lanes.total(area), 0.0)
            mass += chances[i]
    share, even = (1 / mass, 0.0) if mass > 0 else (0.0, 1 / count)
    for i in range(count):
        chances[i] = chances[i] * share + even


@helper
def sampled_chance(scores: Floats, chances: Floats, count: int, position: int, slot: int) -> float:
    """Like `ranked_chance`, when the first slot is drawn by `chances` and only the rest are ranked."""
    if slot == 0:
        return float(chances[position])
    higher, tied = standing(scores, count, scores[position])
    chance = 0.0
    for first in range(count):
        ahead = higher - (scores[first] > scores[position])
        level = tied - (scores[first] == scores[position])
        if first != position and ahead <= slot - 1 < ahead + level:
            chance += chances[first] / level
    return chance


@helper
def sample(chances: Floats, count: int, draw: float) -> int:
    last = 0
    for i in range(count):
        if chances[i] > 0:
            last, draw = i, draw - chances[i]
            if draw < 0:
                break
    return last
