"""The entry points of `LinUCB`."""

import math
from typing import NamedTuple

from banditstream.arrays import Floats, Ints, Mask
from banditstream.model.compiling import entry, inline
from banditstream.model.kernels.layout import (
    ALPHA,
    DIM,
    NO_TILE,
    OWN_ROW,
    ROOM,
    SPARE_ROW,
    ZERO,
    State,
    opened,
)
from banditstream.model.kernels.picking import (
    next_uniform,
    pick_best,
    rank,
    ranked_chance,
)
from banditstream.model.kernels.scoring import score_event
from banditstream.model.kernels.updates import freshen, score_fresh, update
from banditstream.model.lanes import WIDTH
from banditstream.model.statistics import LIMIT


@inline
def _magnitude(x: Floats) -> float:
    """Σ|x|, which is NaN if any of them is."""
    magnitude = 0.0
    for value in x:
        magnitude += abs(value)
    return magnitude


@inline
def _are_distinct_and_live(s: State, candidates: Ints) -> bool:
    marks = s.means[SPARE_ROW * s.padded :]
    for i in range(len(candidates)):
        if candidates[i] >= s.arms:
            return False
        marks[candidates[i]] = i
    repeats = 0
    for i in range(len(candidates)):
        repeats += marks[candidates[i]] != i
    return not repeats


@entry
def choose_one(state: Floats, x: Floats, candidates: Ints) -> int:
    """The chosen arm, or -1 if the state needs a refactor or the arguments need a closer look."""
    if state[ROOM] < 0 or not 0 < _magnitude(x) <= LIMIT:
        return -1
    s = opened(state)
    if not _are_distinct_and_live(s, candidates):
        return -1
    count = len(candidates) if len(candidates) else s.arms
    score_fresh(s, x, ZERO, candidates, ZERO, len(candidates))
    rank(s, OWN_ROW * s.padded, count, state[ALPHA], s.work)
    position = pick_best(s.work, count, next_uniform(state))
    return int(candidates[position]) if len(candidates) else position


@entry
def learn_one(state: Floats, journal: Floats, line: int, x: Floats, arm: int, reward: float) -> bool:
    """Learn, and write x, arm and reward on a line of the journal. False, with no change, if unsure."""
    if not _magnitude(x) + abs(reward) <= LIMIT:
        return False
    for i in range(len(x)):
        journal[line, i] = x[i]
    journal[line, len(x)], journal[line, len(x) + 1] = arm, reward
    update(state, arm, x, ZERO, reward)
    return True


@entry
def learn_many(state: Floats, x: Floats, arms: Ints, rewards: Floats) -> None:
    for event in range(len(arms)):
        update(state, arms[event], x, event * int(state[DIM]), rewards[event])


@entry
def choose_many(state: Floats, x: Floats, starts: Ints, candidates: Ints, chosen: Ints) -> None:
    s, tile = opened(state), NO_TILE
    for event in range(len(chosen)):
        listed = starts[event + 1] - starts[event] if len(candidates) else 0
        if listed and len(candidates) < s.arms:  # too few for a rebuilt block to be read again
            row = OWN_ROW * s.padded
            score_fresh(s, x, event * s.dim, candidates, starts[event], listed)
        else:
            if listed or event >= tile + WIDTH:
                freshen(s, candidates, starts[event] if listed else 0, listed)
            row, tile = score_event(s, x, event, tile, starts, candidates)
        count = listed if listed else s.arms
        rank(s, row, count, state[ALPHA], s.work)
        position = pick_best(s.work, count, next_uniform(state))
        chosen[event] = candidates[starts[event] + position] if listed else position


@entry
def score_many(state: Floats, x: Floats, nobody: Ints, means: Floats, widths: Floats) -> None:
    """Fill (events, arms) matrices. `nobody` is an empty array."""
    s, tile = opened(state), NO_TILE
    freshen(s, nobody, ZERO, ZERO)
    for event in range(len(means)):
        row, tile = score_event(s, x, event, tile, nobody, nobody)
        for arm in range(s.arms):
            means[event, arm] = s.means[row + arm]
            widths[event, arm] = math.sqrt(max(2.0 * s.variances[row + arm], 0.0))


class LoggedEvents(NamedTuple):
    """Logged events. Arms are pool positions, and event i's pool is `pools[starts[i]:starts[i + 1]]`."""

    x: Floats
    arms: Ints
    rewards: Floats
    learnable: Mask
    starts: Ints
    pools: Ints


class Walked(NamedTuple):
    """For each event: the policy's pick and the greedy one, and each one's chance of being picked."""

    picks: Ints
    greedy_picks: Ints
    probabilities: Floats
    greedy_probabilities: Floats
    logged_probabilities: Floats  # the policy's chance of picking the logged arm
    greedy_logged_probabilities: Floats


@inline
def _chance(scores: Floats, count: int, position: int, pick: int, random_ties: bool) -> float:
    if position < 0:
        return 0.0
    return ranked_chance(scores, count, position, ZERO) if random_ties else 1.0 * (position == pick)


@entry
def walk_log(
    state: Floats, log: LoggedEvents, first: int, epsilon: float, random_ties: bool, out: Walked
) -> int:
    """Replay from event `first` until a refactor is due, and return the next event.

    A negative `epsilon` means UCB. Outcomes that are learned here are not yet in any statistics.
    """
    s = opened(state)
    for event in range(first, len(log.arms)):
        if state[ROOM] < 0:
            return event
        start = log.starts[event] if len(log.pools) else 0
        listed = log.starts[event + 1] - start if len(log.pools) else 0
        count, logged = (listed, -1) if listed else (s.arms, log.arms[event])
        for i in range(listed):
            if log.pools[start + i] == log.arms[event]:
                logged = i
        score_fresh(s, log.x, event * s.dim, log.pools, start, listed)

        rank(s, OWN_ROW * s.padded, count, 0.0, s.work)
        best = pick_best(s.work, count, next_uniform(state) * random_ties)
        out.greedy_picks[event] = log.pools[start + best] if listed else best
        out.greedy_probabilities[event] = _chance(s.work, count, best, best, random_ties)
        out.greedy_logged_probabilities[event] = _chance(s.work, count, logged, best, random_ties)

        if epsilon < 0:
            rank(s, OWN_ROW * s.padded, count, state[ALPHA], s.work)
            best = pick_best(s.work, count, next_uniform(state) * random_ties)
        explore = max(epsilon, 0.0)
        pick = int(next_uniform(state) * count) if explore and next_uniform(state) < explore else best
        out.picks[event] = log.pools[start + pick] if listed else pick
        chance = _chance(s.work, count, pick, best, random_ties)
        out.probabilities[event] = explore / count + (1 - explore) * chance
        chance = _chance(s.work, count, logged, best, random_ties)
        out.logged_probabilities[event] = explore / count * (logged >= 0) + (1 - explore) * chance
        if pick == logged and log.learnable[event]:
            update(state, log.arms[event], log.x, event * s.dim, log.rewards[event])
    return len(log.arms)
