"""Every kernel that scores arms, picks among them or updates them by rank one.

They call each other, and numba's cache does not see other files, so they stay in this one. In order:
the state, scoring, picking, rank-one updates, the library's entry points and the learner's.

Arms lie in blocks of eight, one a lane. A block of the table holds a floor (0, or `NEVER` in a lane
without an arm), θ and the lower triangle of Q: an arm's mean is xᵀθ and its variance xᵀQx, in the
disjoint and the hybrid model alike. docs/mathematics.md derives the updates, with the same symbols.
No kernel allocates or checks an index.
"""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from banditstream.arrays import Floats, Hashes, Ints, Mask
from banditstream.formats.decisions import CONTROL, DEPLOY, HOLDOUT, LEARN, SHADOW
from banditstream.model import lanes
from banditstream.model.compiling import entry, helper, inline
from banditstream.model.lanes import WIDTH, broadcast, fma, load, spread, store
from banditstream.model.spec import Choices, Requests, Visits
from banditstream.model.statistics import LIMIT

# The state is one array, because each array argument costs more than scoring an event. Its header:
DIM, SHARED_DIM, ARMS, ALPHA, ROOM, SEED, DRAWS = range(7)  # ROOM: updates left until a refactor
NEVER = -1e290
_OWN_ROW, _SPARE_ROW = WIDTH, WIDTH + 1  # rows of `means` and `variances` after a tile's eight
# numba would compile a helper again for each plain literal that it is given.
_ZERO, _NO_TILE = cast(int, np.int64(0)), cast(int, np.int64(-WIDTH))
_CREDIT = 16.0  # unread updates after which rebuilding a block is cheaper than keeping it current
_SURPRISE = 1e5  # an update that divides a variance by more than this loses digits, so refactor
_SHRINK_AT = 0.03  # the information an arm's new decisions must add up to before its width is redone
_CELLS = 24  # of the integral behind Thompson sampling


class State(NamedTuple):
    """Views into the state array. Those from `inverses` to `credit` are empty in a disjoint model."""

    dim: int
    shared_dim: int
    arms: int
    padded: int
    block_size: int
    header: Floats
    table: Floats
    inverses: Floats  # by block: b and the triangle of C = A⁻¹, laid out like the table
    features: Floats  # by block: v
    covariance: Floats  # S, with padded rows
    beta: Floats
    credit: Floats  # by block; negative once its part of the table is out of date
    means: Floats
    variances: Floats
    work: Floats


@inline
def _pad(count: int) -> int:
    return (count + WIDTH - 1) & -WIDTH


@inline
def bounds(dim: int, shared_dim: int, arms: int) -> tuple[int, ...]:
    """Where each array of `State` ends."""
    padded, shared = (arms + WIDTH - 1) & -WIDTH, (dim * shared_dim + WIDTH - 1) & -WIDTH
    table = WIDTH + padded * (1 + dim + dim * (dim + 1) // 2)
    inverses = table + (table - WIDTH if shared else 0)
    features = inverses + padded * shared_dim
    covariance = features + shared * shared
    credit = covariance + shared + (padded if shared else 0)
    means = credit + (_SPARE_ROW + 1) * padded
    variances = means + (_SPARE_ROW + 1) * padded
    work = variances + padded + 2 * shared + 4 * WIDTH * dim + (WIDTH * dim * dim if shared else 0)
    return table, inverses, features, covariance, covariance + shared, credit, means, variances, work


@inline
def _open(state: Floats) -> State:
    dim, shared_dim, arms = int(state[DIM]), int(state[SHARED_DIM]), int(state[ARMS])
    a, b, c, d, e, f, g, h, i = bounds(dim, shared_dim, arms)
    size = WIDTH * (1 + dim + dim * (dim + 1) // 2)
    return State(
        dim, shared_dim, arms, _pad(arms), size, state, state[WIDTH:a], state[a:b], state[b:c],
        state[c:d], state[d:e], state[e:f], state[f:g], state[g:h], state[h:i],
    )  # fmt: skip


# Scoring. `x` is flat, with the event's context at `at`. Variances are kept halved until `_rank`.


@inline
def _score_block(s: State, block: int, x: Floats, at: int, row: int) -> None:
    theta = block * s.block_size + WIDTH
    cell = theta + WIDTH * s.dim
    mean, half = load(s.table, theta - WIDTH), spread(0.0)
    for i in range(s.dim):
        value = broadcast(x, at + i)
        mean = fma(load(s.table, theta + WIDTH * i), value, mean)
        inner = spread(0.5) * load(s.table, cell + WIDTH * i) * value
        for j in range(i):
            inner = fma(load(s.table, cell + WIDTH * j), broadcast(x, at + j), inner)
        half = fma(inner, value, half)
        cell += WIDTH * (i + 1)
    store(s.means, row * s.padded + WIDTH * block, mean)
    store(s.variances, row * s.padded + WIDTH * block, half)


@inline
def _score_tile(s: State, block: int, x: Floats, at: int) -> None:
    """`_score_block` for eight events at once, into rows 0 to 7, reading the table only once."""
    theta = block * s.block_size + WIDTH
    cell = theta + WIDTH * s.dim
    zeros = lanes.repeat(spread(0.0))
    mean, half = lanes.repeat(load(s.table, theta - WIDTH)), zeros
    for i in range(s.dim):
        mean = lanes.tile_fma(x, at + i, s.dim, lanes.repeat(load(s.table, theta + WIDTH * i)), mean)
    lanes.store_tile(s.means, WIDTH * block, s.padded, mean)
    for i in range(s.dim):
        diagonal = lanes.repeat(spread(0.5) * load(s.table, cell + WIDTH * i))
        inner = lanes.tile_fma(x, at + i, s.dim, diagonal, zeros)
        for j in range(i):
            inner = lanes.tile_fma(x, at + j, s.dim, lanes.repeat(load(s.table, cell + WIDTH * j)), inner)
        half = lanes.tile_fma(x, at + i, s.dim, inner, half)
        cell += WIDTH * (i + 1)
    lanes.store_tile(s.variances, WIDTH * block, s.padded, half)


@helper
def _score_eight(state: Floats, x: Floats, at: int, first_block: int, end_block: int) -> None:
    s = _open(state)
    for block in range(first_block, end_block):
        _score_tile(s, block, x, at)


@helper
def _score_one(state: Floats, x: Floats, at: int, candidates: Ints, first: int, count: int) -> None:
    """One event into `_OWN_ROW`: its `count` candidates in their order, or the pool if there are none."""
    s = _open(state)
    blocks = s.padded // WIDTH
    sparse = 0 < count < blocks
    for i in range(count if sparse else blocks):
        block = candidates[first + i] // WIDTH if sparse else i
        _score_block(s, block, x, at, _SPARE_ROW if count else _OWN_ROW)
    own, spare = _OWN_ROW * s.padded, _SPARE_ROW * s.padded
    for i in range(_pad(count)):
        s.means[own + i] = s.means[spare + candidates[first + i]] if i < count else NEVER
        s.variances[own + i] = s.variances[spare + candidates[first + i]] if i < count else 0.0


@inline
def _score(s: State, x: Floats, event: int, tile: int, starts: Ints, candidates: Ints) -> tuple[int, int]:
    """Score an event of a batch. `tile` is the first of the eight events already scored.

    Returns the event's offset in `means` and `variances`, and the new `tile`.
    """
    count = starts[event + 1] - starts[event] if len(candidates) else 0
    if count == 0 and event >= tile + WIDTH and (event + WIDTH) * s.dim <= len(x):
        tile = event
        _score_eight(s.header, x, event * s.dim, _ZERO, s.padded // WIDTH)
    if count == 0 and event < tile + WIDTH:
        return (event - tile) * s.padded, tile
    _score_one(s.header, x, event * s.dim, candidates, starts[event] if count else 0, count)
    return _OWN_ROW * s.padded, tile


# Picking


@inline
def _uniform(key: np.uint64, draw: int) -> float:
    """Draw number `draw` of the SplitMix64 stream that starts at `key`, in [0, 1)."""
    z = key + np.uint64(draw + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53)


@inline
def _next_uniform(header: Floats) -> float:
    header[DRAWS] += 1
    return _uniform(np.uint64(np.int64(header[SEED])), int(header[DRAWS]))


class Estimates(NamedTuple):
    """What choosing needs of either model: padded means and halved variances, and room to work."""

    means: Floats
    variances: Floats
    alpha: float
    deviations: Floats
    growth: Floats


@inline
def _rank(s: State | Estimates, row: int, count: int, alpha: float, scores: Floats) -> None:
    """Mean + alpha × width, rounded to 37 bits so that rounding error does not split a tie."""
    for at in range(0, count, WIDTH):
        score = load(s.means, row + at)
        if alpha:
            half = lanes.maximum(load(s.variances, row + at), spread(0.0))
            score = fma(spread(alpha), lanes.sqrt(half + half), score)
        coarse = score * spread(65537.0)
        store(scores, at, coarse - (coarse - score))


@inline
def _standing(scores: Floats, count: int, score: float) -> tuple[int, int]:
    """How many scores are above this one, and how many equal it."""
    higher = tied = 0
    for at in range(0, count, WIDTH):
        higher += lanes.count_bits(lanes.above(load(scores, at), score))
        tied += lanes.count_bits(lanes.equal(load(scores, at), score))
    return higher, tied


@inline
def _pick(scores: Floats, count: int, draw: float) -> int:
    """The position of the highest score; `draw` in [0, 1) chooses among ties."""
    top = load(scores, 0)
    for at in range(WIDTH, count, WIDTH):
        top = lanes.maximum(load(scores, at), top)
    best = lanes.largest(top)
    skip = int(draw * _standing(scores, count, best)[1])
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
def _ranked_chance(scores: Floats, count: int, position: int, slot: int) -> float:
    """The probability that ranking by score, with ties in random order, puts `position` in `slot`."""
    higher, tied = _standing(scores, count, scores[position])
    return 1.0 / tied if higher <= slot < higher + tied else 0.0


# Rank-one updates. A vector here is `dim` Lanes in `work`: one d-vector for each arm of a block.


@inline
def _vectors(s: State) -> tuple[int, int, int, int]:
    first, size = s.padded + 2 * len(s.beta), WIDTH * s.dim
    return first, first + size, first + 2 * size, first + 3 * size


@inline
def _multiply(s: State, blocks: Floats, block: int, vector: int, product: int) -> None:
    """The block's symmetric matrices times a vector."""
    cell = block * s.block_size + WIDTH * (1 + s.dim)
    for i in range(s.dim):
        value = load(s.work, vector + WIDTH * i)
        row = load(blocks, cell + WIDTH * i) * value
        for j in range(0, WIDTH * i, WIDTH):
            element = load(blocks, cell + j)
            row = fma(element, load(s.work, vector + j), row)
            store(s.work, product + j, fma(element, value, load(s.work, product + j)))
        store(s.work, product + WIDTH * i, row)
        cell += WIDTH * (i + 1)


@inline
def _downdate(s: State, blocks: Floats, block: int, vector: int, scale: float, step: float) -> None:
    """With h the vector: the block's matrices lose scale × hhᵀ, and its vectors gain step × h."""
    theta = block * s.block_size + WIDTH
    cell = theta + WIDTH * s.dim
    for i in range(0, WIDTH * s.dim, WIDTH):
        value = load(s.work, vector + i)
        store(blocks, theta + i, fma(spread(step), value, load(blocks, theta + i)))
        value = value * spread(-scale)
        for j in range(0, i + WIDTH, WIDTH):
            store(blocks, cell + j, fma(value, load(s.work, vector + j), load(blocks, cell + j)))
        cell += i + WIDTH


@inline
def _project(s: State, blocks: Floats, arm: int, x: Floats, at: int) -> tuple[float, float]:
    """Put x, and the arm's matrix times x, in its lane of the first two vectors, with zeros elsewhere.

    Returns x's product with that, and with the arm's own vector.
    """
    masked, product, _, _ = _vectors(s)
    block, lane = arm // WIDTH, lanes.only(arm % WIDTH)
    for i in range(s.dim):
        store(s.work, masked + WIDTH * i, lane * broadcast(x, at + i))
    _multiply(s, blocks, block, masked, product)
    quadratic = linear = spread(0.0)
    for i in range(0, WIDTH * s.dim, WIDTH):
        quadratic = fma(load(s.work, masked + i), load(s.work, product + i), quadratic)
        linear = fma(load(s.work, masked + i), load(blocks, block * s.block_size + WIDTH + i), linear)
    return lanes.total(quadratic), lanes.total(linear)


@inline
def _contract(s: State, block: int, shared: Floats, at: int) -> Any:
    """The product of each arm's v with `shared_dim` numbers of `shared`."""
    product = spread(0.0)
    for k in range(s.shared_dim):
        product = fma(
            broadcast(shared, at + k), load(s.features, WIDTH * (block * s.shared_dim + k)), product
        )
    return product


@helper
def _rebuild(state: Floats, block: int) -> None:
    """A hybrid block's table from scratch: θ = C(b + βv) and Q = C + CPC, with P = (I ⊗ v)ᵀS(I ⊗ v)."""
    s = _open(state)
    vector, product, _, _ = _vectors(s)
    square, size, start = vector + 4 * WIDTH * s.dim, WIDTH * s.dim, block * s.block_size + WIDTH
    for i in range(s.dim):
        shared = _contract(s, block, s.beta, i * s.shared_dim)
        store(s.work, vector + WIDTH * i, load(s.inverses, start + WIDTH * i) + shared)
    _multiply(s, s.inverses, block, vector, product)
    for i in range(0, size, WIDTH):
        store(s.table, start + i, load(s.work, product + i))
    for i in range(s.dim):
        for j in range(s.dim):
            element = spread(0.0)
            for k in range(s.shared_dim):
                inner = _contract(
                    s, block, s.covariance, (i * s.shared_dim + k) * len(s.beta) + j * s.shared_dim
                )
                element = fma(inner, load(s.features, WIDTH * (block * s.shared_dim + k)), element)
            store(s.work, vector + WIDTH * j, element)
        _multiply(s, s.inverses, block, vector, square + size * i)
    cell = start + size
    for i in range(s.dim):
        for j in range(s.dim):
            store(s.work, vector + WIDTH * j, load(s.work, square + size * j + WIDTH * i))
        _multiply(s, s.inverses, block, vector, product)
        for j in range(0, WIDTH * (i + 1), WIDTH):
            store(s.table, cell + j, load(s.inverses, cell + j) + load(s.work, product + j))
        cell += WIDTH * (i + 1)


@inline
def _freshen(s: State, candidates: Ints, first: int, count: int) -> None:
    """Bring the table up to date for these candidates, or for the pool if there are none."""
    if s.shared_dim:
        for i in range(count if count else s.padded // WIDTH):
            block = candidates[first + i] // WIDTH if count else i
            if s.credit[block] < 0:
                _rebuild(s.header, block)
            s.credit[block] = _CREDIT


@inline
def _update_hybrid(s: State, arm: int, x: Floats, at: int, reward: float) -> float:
    masked, u, vector, h = _vectors(s)
    size, own, lane = len(s.beta), arm // WIDTH, arm % WIDTH
    w, g = s.padded, s.padded + size
    c = 1.0 + _project(s, s.inverses, arm, x, at)[0]
    mean, spread_of_reward = 0.0, c
    for i in range(s.dim):
        value = s.work[u + WIDTH * i + lane]
        mean += value * s.inverses[own * s.block_size + WIDTH * (1 + i) + lane]
        for k in range(s.shared_dim):
            s.work[w + i * s.shared_dim + k] = value * s.features[WIDTH * (own * s.shared_dim + k) + lane]
    for column in range(0, size, WIDTH):
        product = spread(0.0)
        for row in range(s.dim * s.shared_dim):
            product = fma(broadcast(s.work, w + row), load(s.covariance, row * size + column), product)
        store(s.work, g + column, product)
        spread_of_reward += lanes.total(product * load(s.work, w + column))
        mean += lanes.total(load(s.beta, column) * load(s.work, w + column))
    scale = 1.0 / spread_of_reward
    step = (reward - mean) * scale
    for column in range(0, size, WIDTH):
        store(s.beta, column, fma(spread(step), load(s.work, g + column), load(s.beta, column)))
    for row in range(s.dim * s.shared_dim):
        factor = broadcast(s.work, g + row) * spread(-scale)
        for column in range(size * row, size * (row + 1), WIDTH):
            gain = load(s.work, g + column - size * row)
            store(s.covariance, column, fma(factor, gain, load(s.covariance, column)))
    for block in range(s.padded // WIDTH):
        s.credit[block] -= 1
        if s.credit[block] >= 0:
            for i in range(s.dim):
                store(s.work, vector + WIDTH * i, _contract(s, block, s.work, g + i * s.shared_dim))
            if block == own:
                for i in range(0, WIDTH * s.dim, WIDTH):
                    store(s.work, vector + i, load(s.work, vector + i) + load(s.work, masked + i))
            _multiply(s, s.inverses, block, vector, h)
            _downdate(s, s.table, block, h, scale, step)
    _downdate(s, s.inverses, own, u, 1.0 / c, 0.0)
    for i in range(s.dim):
        s.inverses[own * s.block_size + WIDTH * (1 + i) + lane] += reward * x[at + i]
    return spread_of_reward


@helper
def _update(state: Floats, arm: int, x: Floats, at: int, reward: float) -> None:
    """Take in one outcome by Sherman-Morrison, or leave ROOM negative to ask for a refactor."""
    state[ROOM] -= 1
    if state[ROOM] < 0:
        return
    s = _open(state)
    if arm >= s.arms:  # retired: it has no lane, but it informs the shared block
        surprise = math.inf if s.shared_dim else 1.0
    elif s.shared_dim:
        surprise = _update_hybrid(s, arm, x, at, reward)
    else:
        variance, mean = _project(s, s.table, arm, x, at)
        surprise = 1.0 + variance
        _downdate(s, s.table, arm // WIDTH, _vectors(s)[1], 1.0 / surprise, (reward - mean) / surprise)
    if not 0.5 < surprise < _SURPRISE:
        state[ROOM] = -1


# The library's entry points


@inline
def _magnitude(x: Floats) -> float:
    """Σ|x|, which is NaN if any of them is."""
    magnitude = 0.0
    for value in x:
        magnitude += abs(value)
    return magnitude


@entry
def choose_one(state: Floats, x: Floats, candidates: Ints) -> int:
    """The chosen arm, or -1 if the state needs a refactor or the context needs a closer look."""
    if state[ROOM] < 0 or not 0 < _magnitude(x) <= LIMIT:
        return -1
    s = _open(state)
    count = len(candidates) if len(candidates) else s.arms
    _freshen(s, candidates, _ZERO, len(candidates))
    _score_one(state, x, _ZERO, candidates, _ZERO, len(candidates))
    _rank(s, _OWN_ROW * s.padded, count, state[ALPHA], s.work)
    position = _pick(s.work, count, _next_uniform(state))
    return int(candidates[position]) if len(candidates) else position


@entry
def learn_one(state: Floats, journal: Floats, line: int, x: Floats, arm: int, reward: float) -> bool:
    """Learn, and write x, arm and reward on a line of the journal. False, with no change, if unsure."""
    if not _magnitude(x) + abs(reward) <= LIMIT:
        return False
    for i in range(len(x)):
        journal[line, i] = x[i]
    journal[line, len(x)], journal[line, len(x) + 1] = arm, reward
    _update(state, arm, x, _ZERO, reward)
    return True


@entry
def learn_many(state: Floats, x: Floats, arms: Ints, rewards: Floats) -> None:
    for event in range(len(arms)):
        _update(state, arms[event], x, event * int(state[DIM]), rewards[event])


@entry
def choose_many(state: Floats, x: Floats, starts: Ints, candidates: Ints, chosen: Ints) -> None:
    s, tile = _open(state), _NO_TILE
    for event in range(len(chosen)):
        listed = starts[event + 1] - starts[event] if len(candidates) else 0
        if listed or event >= tile + WIDTH:
            _freshen(s, candidates, starts[event] if listed else 0, listed)
        row, tile = _score(s, x, event, tile, starts, candidates)
        count = listed if listed else s.arms
        _rank(s, row, count, state[ALPHA], s.work)
        position = _pick(s.work, count, _next_uniform(state))
        chosen[event] = candidates[starts[event] + position] if listed else position


@entry
def score_many(state: Floats, x: Floats, nobody: Ints, means: Floats, widths: Floats) -> None:
    """Fill (events, arms) matrices. `nobody` is an empty array."""
    s, tile = _open(state), _NO_TILE
    _freshen(s, nobody, _ZERO, _ZERO)
    for event in range(len(means)):
        row, tile = _score(s, x, event, tile, nobody, nobody)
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
    return _ranked_chance(scores, count, position, _ZERO) if random_ties else 1.0 * (position == pick)


@entry
def walk_log(
    state: Floats, log: LoggedEvents, first: int, epsilon: float, random_ties: bool, out: Walked
) -> int:
    """Replay from event `first` until a refactor is due, and return the next event.

    A negative `epsilon` means UCB. Outcomes that are learned here are not yet in any statistics.
    """
    s = _open(state)
    for event in range(first, len(log.arms)):
        if state[ROOM] < 0:
            return event
        start = log.starts[event] if len(log.pools) else 0
        listed = log.starts[event + 1] - start if len(log.pools) else 0
        count, logged = (listed, -1) if listed else (s.arms, log.arms[event])
        for i in range(listed):
            if log.pools[start + i] == log.arms[event]:
                logged = i
        _freshen(s, log.pools, start, listed)
        _score_one(state, log.x, event * s.dim, log.pools, start, listed)

        _rank(s, _OWN_ROW * s.padded, count, 0.0, s.work)
        best = _pick(s.work, count, _next_uniform(state) * random_ties)
        out.greedy_picks[event] = log.pools[start + best] if listed else best
        out.greedy_probabilities[event] = _chance(s.work, count, best, best, random_ties)
        out.greedy_logged_probabilities[event] = _chance(s.work, count, logged, best, random_ties)

        if epsilon < 0:
            _rank(s, _OWN_ROW * s.padded, count, state[ALPHA], s.work)
            best = _pick(s.work, count, _next_uniform(state) * random_ties)
        explore = max(epsilon, 0.0)
        pick = int(_next_uniform(state) * count) if explore and _next_uniform(state) < explore else best
        out.picks[event] = log.pools[start + pick] if listed else pick
        chance = _chance(s.work, count, pick, best, random_ties)
        out.probabilities[event] = explore / count + (1 - explore) * chance
        chance = _chance(s.work, count, logged, best, random_ties)
        out.logged_probabilities[event] = explore / count * (logged >= 0) + (1 - explore) * chance
        if pick == logged and log.learnable[event]:
            _update(state, log.arms[event], log.x, event * s.dim, log.rewards[event])
    return len(log.arms)


# The learner's entry point


class Mixture(NamedTuple):
    """How the system decides: the learn bucket's policy, and each bucket's share of traffic."""

    epsilon: float
    thompson: bool
    holdout: float
    learn: float
    deploy: float
    seed: np.uint64
    information: Floats  # what a decision in each slot will teach, relative to a whole observation
    control: float = 0.0


@helper
def _win_chances(s: Estimates, row: int, count: int, chances: Floats, previous: Floats) -> None:
    """Each arm's chance of the highest draw from N(mean, (alpha × width)²), by numerical integration.

    The maximum's mass in each cell of a grid is shared out by the arms' growth in log CDF there.
    """
    low = high = NEVER
    for i in range(count):
        deviation = s.alpha * math.sqrt(max(2.0 * s.variances[row + i], 0.0))
        s.deviations[i] = deviation = max(deviation, 1e-9 * abs(s.means[row + i]), 1e-150)
        low = max(low, s.means[row + i] - 3.5 * deviation)
        high = max(high, s.means[row + i] + 4.0 * deviation)
        chances[i] = 0.0
    below = mass = 0.0
    for cell in range(_CELLS + 1):
        level = low + (high - low) * (cell / _CELLS) ** 2
        log_cdf = 0.0
        for i in range(count):
            z = (level - s.means[row + i]) / s.deviations[i]
            own = math.log(0.5 * math.erfc(-z * 0.7071067811865476)) if z < 4.5 else 0.0
            s.growth[i], previous[i] = own - previous[i], own
            log_cdf += own
        if cell and log_cdf > below:
            gained = math.exp(log_cdf) - math.exp(below)
            mass += gained
            for i in range(count):
                chances[i] += gained * s.growth[i] / (log_cdf - below)
        below = log_cdf
    for i in range(count):
        chances[i] = chances[i] / mass if mass > 0 else 1.0 / count


@helper
def _sampled_chance(scores: Floats, chances: Floats, count: int, position: int, slot: int) -> float:
    """Like `_ranked_chance`, when the first slot is drawn by `chances` and only the rest are ranked."""
    if slot == 0:
        return float(chances[position])
    higher, tied = _standing(scores, count, scores[position])
    chance = 0.0
    for first in range(count):
        ahead = higher - (scores[first] > scores[position])
        level = tied - (scores[first] == scores[position])
        if first != position and ahead <= slot - 1 < ahead + level:
            chance += chances[first] / level
    return chance


@helper
def _sample(chances: Floats, count: int, draw: float) -> int:
    last = 0
    for i in range(count):
        if chances[i] > 0:
            last, draw = i, draw - chances[i]
            if draw < 0:
                break
    return last


@helper
def _serve(
    weights: Floats, at: int, candidates: Ints, start: int, listed: int, count: int, out: Floats
) -> None:
    """A served policy's weights over the candidates, scaled to sum to 1."""
    mass = 0.0
    for i in range(count):
        out[i] = weights[at + (candidates[start + i] if listed else i)]
        mass += out[i]
    for i in range(_pad(count)):
        out[i] = NEVER if i >= count else out[i] / mass if mass > 0 else 1.0 / count


@helper
def _shrink(state: Floats, arm: int, x: Floats, at: int, information: float) -> None:
    """Narrow an arm as if by enough visits like x to carry this much information. Means stay."""
    s = _open(state)
    variance = _project(s, s.table, arm, x, at)[0]
    if variance > 0:
        kept = max(1.0 / (1.0 + information), 1e-9)  # any less would be rounding error
        _downdate(s, s.table, arm // WIDTH, _vectors(s)[1], (1.0 - kept) / variance, 0.0)


@inline
def _choose(
    s: Estimates,
    row: int,
    count: int,
    requests: Requests | Visits,
    event: int,
    served: bool,
    rule: Mixture,
    scratch: Floats,
    out: Choices,
) -> None:
    """Fill one request's slots of `out` with positions among its `count` scores, and their propensities.

    Rows 1 to 5 of `scratch` are used. If a policy is `served`, row 4 comes with its chances.
    """
    learn_scores, deploy_scores = scratch[1], scratch[2]
    learn_chances, deploy_chances, left = scratch[3], scratch[4], scratch[5]
    bucket, key, first = requests.buckets[event], requests.keys[event] ^ rule.seed, out.starts[event]

    # 1. What each bucket would do.
    _rank(s, row, count, s.alpha, learn_scores)
    if rule.deploy or bucket >= DEPLOY:
        _rank(s, row, count, 0.0, deploy_scores)
    if rule.thompson:
        _win_chances(s, row, count, learn_chances, left)

    # 2. What this request's bucket does.
    uniform = bucket == HOLDOUT or (bucket == LEARN and rule.epsilon > 0 and _uniform(key, -1) < rule.epsilon)
    sampled = rule.thompson if bucket == LEARN else bucket == DEPLOY and served
    scores = learn_scores if bucket == LEARN else deploy_chances if sampled else deploy_scores
    if uniform:
        for i in range(0, count, WIDTH):
            store(left, i, spread(0.0))
        for i in range(count, _pad(count)):
            left[i] = NEVER
    else:
        for i in range(0, count, WIDTH):
            store(left, i, load(scores, i))
    for slot in range(out.starts[event + 1] - first):
        if bucket == CONTROL:
            position = slot
        elif slot == 0 and sampled and not uniform:
            position = _sample(
                learn_chances if bucket == LEARN else deploy_chances, count, _uniform(key, slot)
            )
        else:
            position = _pick(left, count, _uniform(key, slot))
        left[position] = NEVER
        out.arms[first + slot] = position

        # 3. The chance of the same over all buckets.
        if rule.thompson:
            chance = _sampled_chance(learn_scores, learn_chances, count, position, slot)
        else:
            chance = _ranked_chance(learn_scores, count, position, slot)
        chance = (rule.holdout + rule.learn * rule.epsilon) / count + rule.learn * (1 - rule.epsilon) * chance
        if rule.deploy and served:
            chance += rule.deploy * _sampled_chance(deploy_chances, deploy_chances, count, position, slot)
        elif rule.deploy:
            chance += rule.deploy * _ranked_chance(deploy_scores, count, position, slot)
        out.propensities[first + slot] = min(chance + rule.control * (position == slot), 1.0)


@inline
def _information(rule: Mixture, slot: int) -> float:
    return float(rule.information[min(slot, len(rule.information) - 1)])


@entry
def decide(
    state: Floats, x: Floats, requests: Requests, served: Floats, rule: Mixture, scratch: Floats, out: Choices
) -> None:
    """Fill in `out`, whose `starts` are set. `served` is the flat deploy probabilities, or empty.

    `scratch` has six padded rows. The first holds each arm's unapplied information between calls.
    """
    s, tile, debts = _open(state), _NO_TILE, scratch[0]
    estimates = Estimates(s.means, s.variances, state[ALPHA], s.work, s.means[_SPARE_ROW * s.padded :])
    for event in range(len(requests.buckets)):
        first, start = out.starts[event], requests.candidate_starts[event]
        listed = requests.candidate_starts[event + 1] - start
        count = listed if listed else s.arms
        row, tile = _score(s, x, event, tile, requests.candidate_starts, requests.candidates)
        if len(served):
            _serve(served, event * s.arms, requests.candidates, start, listed, count, scratch[4])
        _choose(estimates, row, count, requests, event, len(served) > 0, rule, scratch, out)

        # Open windows narrow the widths of the requests that follow.
        narrows = estimates.alpha and requests.counted[event] and requests.buckets[event] != SHADOW
        for at in range(first, out.starts[event + 1]):
            position = out.arms[at]
            out.arms[at] = requests.candidates[start + position] if listed else position
            if narrows:
                debts[out.arms[at]] += 2.0 * s.variances[row + position] * _information(rule, at - first)
        for at in range(first, out.starts[event + 1]):
            arm = out.arms[at]
            if debts[arm] > _SHRINK_AT:
                _shrink(state, arm, x, event * s.dim, debts[arm])
                debts[arm] = 0.0
                if event + 1 < tile + WIDTH:
                    _score_eight(state, x, tile * s.dim, arm // WIDTH, arm // WIDTH + 1)


@entry
def decide_scored(
    scores: Floats,
    alpha: float,
    starts: Ints,
    arms: Hashes,
    visits: Visits,
    served: Floats,
    rule: Mixture,
    pending: Floats,
    scratch: Floats,
    out: Choices,
) -> None:
    """As `decide`, from the wide model's three rows of `scores`. `out` gets places in `arms`.

    `served` has a weight for each offer, or is empty. `pending` holds, by the low bits of an arm's hash,
    the information in decisions that the scores do not know of. `scratch` has nine padded rows.
    """
    estimates, mask = (
        Estimates(scratch[0], scratch[6], alpha, scratch[7], scratch[8]),
        np.uint64(len(pending) - 1),
    )
    for event in range(len(visits.buckets)):
        start, count = starts[event], starts[event + 1] - starts[event]
        for i in range(count):
            own = scores[2, start + i]
            estimates.means[i] = scores[0, start + i]
            estimates.variances[i] = (
                scores[1, start + i] + own / (1 + own * pending[arms[start + i] & mask])
            ) / 2
        for i in range(count, _pad(count)):
            estimates.means[i], estimates.variances[i] = NEVER, 0.0
        if len(served):
            _serve(served, start, starts, _ZERO, _ZERO, count, scratch[4])
        _choose(estimates, _ZERO, count, visits, event, len(served) > 0, rule, scratch, out)
        for at in range(out.starts[event], out.starts[event + 1]):
            out.arms[at] += start
            if visits.counted[event]:
                pending[arms[out.arms[at]] & mask] += _information(rule, at - out.starts[event])
