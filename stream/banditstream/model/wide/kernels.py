"""The wide model's kernels: scoring, and learning by one rank-one step an outcome.

They share helpers, and numba's cache does not see other files, so they stay in this one. In order: the
layout, weights, fields, terms, scoring, rewards and learning. docs/mathematics.md has the same symbols.

A showing has terms on two sides: the visit's on the left and the arm's on the right, each led by a
constant. There is a weight for each pair of a left and a right term.
"""

import math
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from banditstream.arrays import Bytes, Floats, Hashes, Ints, Mask
from banditstream.model.compiling import background, entry, helper, inline, int64, prefetch
from banditstream.model.wide.rows import MAX_VALUES, Offers, Showings, Sparse

Table = NDArray[np.uint32]
_U = np.uint64

# The kinds of term. A visitor is only on the left; an arm, its place and a number's bin only on the right.
CONSTANT, VISITOR, ARM, PLACE, LABEL, NUMBER, BIN, SLOT = range(8)
KINDS = 8

# `books` is one array of all that is not a weight. Its header:
(
    OUTCOMES, WEIGHTS, CLOCK, LATEST_MS, FLOOR, CEILING, COUNT, SUM, DISPERSION, SILENCE, SILENT_SINCE_MS,
    UNLEARNED, THINNED, TRUST, DOUBT, TYPICAL, LEFT_TERMS, RIGHT_TERMS, INFORMATION, CHANGES, USUAL,
) = range(21)  # fmt: skip
# Then a prior for each pair of kinds, the rewards by size, the users who are rewarded most, the fields,
# open windows, and sightings of labels that have no weight.
PRIORS = 32
_SIZES = PRIORS + 2 * KINDS * KINDS
_SIZE_BINS = 160  # for each sign, half an octave wide, with a count, a sum, a sum of squares and a largest
_KEEN, _KEEN_PLACES = _SIZES + 2 * 4 * _SIZE_BINS, 1 << 10
FIELDS = _KEEN + 3 * _KEEN_PLACES
FIELD_ROWS, FIELD_WIDTH, _FIELD_WAYS = 2048, 32, 8
NO_FIELD = FIELDS + FIELD_ROWS * FIELD_WIDTH  # a row for terms that have none, which is never learned
OPEN = NO_FIELD + FIELD_WIDTH
OPEN_PLACES = 1 << 15
_SIGHTINGS = OPEN + OPEN_PLACES
_SIGHTING_PLACES = 1 << 17
BOOKS = _SIGHTINGS + _SIGHTING_PLACES

# A field's row. `FACTORS` are four priors: for the value and for its label or bin, alone and in pairs.
KEY, SEEN, LAST, NUMBERS, CENTER, SCALE, LOG_CENTER, LOG_SCALE, NEGATIVE, FRACTIONAL, SKEWED = range(11)
FACTORS, _SAMPLES, _FIRST_NUMBERS = 12, 20, 9

# The table of weights is in buckets of one cache line: four keys, then their τ, their ν and their clock.
WAYS, BUCKET = 4, 16
_TAU, _NU, _STAMP = WAYS, 2 * WAYS, 3 * WAYS
_FULL = 0.4  # the share of places in use at which the table doubles

MAX_PAIRED = 32  # terms on each side that are paired with more than the other side's constant
_REACH = 6.0  # standard deviations at which a number is cut off
MEASURED = 1.0  # the τ from which a label is paired: about 20 showings at a CTR of 5%
_MOST_TAU, _MOST_LEVEL_TAU = 4000.0, 200.0  # so that no weight ever stops moving
MOST_EVIDENCE = 100.0  # the same for the precision of a log prior variance
# Once tastes have lost this share of their effect, with this log likelihood ratio, the clock jumps so far.
_LOST, _CONVINCED, _JUMP = 0.4, 10.0, 3.0
_OUTLYING = 10.0  # times the range of rewards, at which `screen` cuts one off
_KEEN_REWARDS, _KEEN_RATE = 12.0, 5.0  # what a user may earn beyond this many times the mean
_IMPOSSIBLE = 14.0  # rewards that were expected and did not come: a chance of one in a million
_LONGEST_SILENCE_MS = 86_400_000
_MEMO, _NO = 1024, cast(bool, np.False_)
_LOGS = np.log1p(np.arange(1024.0))

# A term in the working memory. `FACTOR` is where its field's two priors are in the books.
_TERM_KEY, _VALUE, _KIND, _FACTOR, _OWN_TAU, _IN_PAIRS = range(6)
_TERMS = 2 * MAX_VALUES * 2 + 8
_PAIRS = 2 * _TERMS + (MAX_PAIRED + 2) ** 2


class Work(NamedTuple):
    """Working memory, for one thread. Only the pages in use take any room."""

    left: Floats
    right: Floats
    pairs: Floats
    memo: Floats
    slopes: Floats

    @classmethod
    def new(cls) -> "Work":
        terms, memo = np.empty((2, _TERMS, 6)), np.zeros((_MEMO + 1, 4))
        return cls(terms[0], terms[1], np.empty((_PAIRS, 8)), memo, np.zeros(OPEN))


class Rule(NamedTuple):
    trust: float  # the prior mean of the weight on the site's own order
    fading: float  # what a millisecond adds to the clock
    most_buckets: int


# Weights. One is kept as τ and ν, the precision and the precision × mean that the data alone gave it,
# so that a prior which is learned later applies to it as well.


@inline
def _pair_key(left: float, right: float) -> int:
    mixed = (_U(int64(left)) << _U(32) | _U(int64(right))) * _U(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> _U(32))) * _U(0x94D049BB133111EB)
    return max(int64(mixed >> _U(32)), 1)


@inline
def _float(table: Table, at: int) -> float:
    return float(np.uint32(table[_U(at)]).view(np.float32))


@inline
def _bucket(table: Table, key: int) -> int:
    return (key * BUCKET) & (len(table) - 1)


@inline
def _find(table: Table, key: int) -> tuple[int, bool]:
    """The key's place, or its bucket's first. No branch depends on the table, so that reads overlap."""
    at = _bucket(table, key)
    second, third, fourth = table[_U(at + 1)] == key, table[_U(at + 2)] == key, table[_U(at + 3)] == key
    return at + ((second + 2 * third + 3 * fourth) & 3), (table[_U(at)] == key) | second | third | fourth


@inline
def _posterior(table: Table, key: int, prior: float, clock: float) -> tuple[float, float, float]:
    """The weight's mean and variance, and its τ before any fading."""
    at, found = _find(table, key)
    tau = _float(table, at + _TAU) * found
    faded = 1.0 + tau * prior * max(clock - _float(table, at + _STAMP), 0.0)
    share = prior / (faded + tau * prior)
    return _float(table, at + _NU) * found * share, faded * share, tau


@inline
def _write(books: Floats, table: Table, touched: Bytes, key: int, tau: float, nu: float) -> None:
    """A new weight in a full bucket takes the place of the one that knows least."""
    at, found = _find(table, key)
    if not found:
        least, first = math.inf, at
        for way in range(first, first + WAYS):
            known = _float(table, way + _TAU)
            known /= 1.0 + known * 0.1 * (books[CLOCK] - _float(table, way + _STAMP))
            if known < least:
                least, at = known, way
        books[WEIGHTS] += table[at] == 0
    table[at], table[at + _TAU] = key, np.float32(tau).view(np.uint32)
    table[at + _NU], table[at + _STAMP] = (
        np.float32(nu).view(np.uint32),
        np.float32(books[CLOCK]).view(np.uint32),
    )
    touched[at // BUCKET * WAYS + at % WAYS] = 1


@inline
def _recurs(books: Floats, key: int) -> bool:
    """Note a label that has no weight, and say whether it was also seen a good while ago.

    Ids are seen once, and timestamps only in a burst, so neither ever gets a weight.
    """
    at, now = _SIGHTINGS + (key & (_SIGHTING_PLACES - 1)), int64(books[OUTCOMES]) >> 3
    noted = int64(books[at])
    if noted >> 20 != key:
        books[at] = key << 20 | now & 0xFFFFF
        return False
    return bool((now - noted) & 0xFFFFF > min(now >> 5, 512))


# Fields


@inline
def _field(books: Floats, key: np.uint64) -> int:
    """Where the field's row is, or `NO_FIELD`."""
    name = int64(key >> _U(32))
    first = FIELDS + (name * _FIELD_WAYS & (FIELD_ROWS - 1)) * FIELD_WIDTH
    for row in range(first, first + _FIELD_WAYS * FIELD_WIDTH, FIELD_WIDTH):
        if books[_U(row + KEY)] == name + 1:
            return row
    return NO_FIELD


@helper
def _new_field(books: Floats, key: np.uint64) -> int:
    """Take the row of the field that has been of least use lately."""
    name = int64(key >> _U(32))
    first = FIELDS + (name * _FIELD_WAYS & (FIELD_ROWS - 1)) * FIELD_WIDTH
    least, row = math.inf, first
    for way in range(first, first + _FIELD_WAYS * FIELD_WIDTH, FIELD_WIDTH):
        use = min(books[way + SEEN], 1e5) / (1000.0 + books[OUTCOMES] - books[way + LAST])
        if use < least:
            least, row = use, way
    for column in range(FIELD_WIDTH):
        books[row + column] = FACTORS <= column < _SAMPLES
    books[row + KEY] = name + 1
    return row


@inline
def _logarithm(books: Floats, row: int, value: float) -> float:
    return math.log(max(value, 0.0) + 0.02 * abs(books[row + CENTER]) + 1e-300)


@inline
def _standard(books: Floats, at: int, value: float) -> float:
    """In standard deviations from the center at `at`."""
    return min(max((value - books[_U(at)]) / (books[_U(at + 1)] + 1e-300), -_REACH), _REACH)


@inline
def _follow(books: Floats, at: int, value: float, rate: float) -> None:
    """Move a center and its scale towards a value, by a step that an outlier cannot enlarge."""
    if books[at + 1] <= 1e-14 * abs(books[at]) and value != books[at]:  # it has been constant so far
        books[at + 1] = min(abs(value - books[at]), abs(books[at]) or math.inf) / _REACH
    z = _standard(books, at, value)
    books[at] += rate * z * books[at + 1]
    books[at + 1] *= math.sqrt(1.0 + rate * (z * z - 1.0))


@helper
def _start_scale(books: Floats, row: int, at: int) -> None:
    """A center and a scale from the field's first numbers, without their two lowest and two highest."""
    first = row + _SAMPLES
    low, middle, high = books[first + 2], books[first + 4], books[first + 6]
    if at == LOG_CENTER:
        low, middle = _logarithm(books, row, low), _logarithm(books, row, middle)
        high = _logarithm(books, row, high)
    books[row + at], books[row + at + 1] = middle, high - low


@helper
def _observe(books: Floats, features: Sparse, showing: int) -> None:
    """Bring the fields' rows up to date with one showing's values."""
    for i in range(features.starts[showing], features.starts[showing + 1]):
        key, value = features.keys[i], min(max(features.values[i], -1e150), 1e150)
        row = _field(books, key)
        if row == NO_FIELD:
            row = _new_field(books, key)
        books[row + SEEN] += 1
        books[row + LAST] = books[OUTCOMES]
        if key << _U(32):
            continue
        count = books[row + NUMBERS] = books[row + NUMBERS] + 1
        rate = max(1.0 / count, 2e-4)
        books[row + NEGATIVE] += rate * ((value < 0) - books[row + NEGATIVE])
        books[row + FRACTIONAL] += rate * ((value != np.floor(value)) - books[row + FRACTIONAL])
        if count <= _FIRST_NUMBERS:
            at = row + _SAMPLES + int(count) - 1
            while at > row + _SAMPLES and books[at - 1] > value:
                books[at], at = books[at - 1], at - 1
            books[at] = value
            if count == _FIRST_NUMBERS:
                _start_scale(books, row, int64(CENTER))
                _start_scale(books, row, int64(LOG_CENTER))
            continue
        _follow(books, row + CENTER, value, rate)
        _follow(books, row + LOG_CENTER, _logarithm(books, row, value), rate)
        spread = 0.5 if books[row + SKEWED] else 0.8
        books[row + SKEWED] = (
            books[row + NEGATIVE] < 1e-3 and books[row + SCALE] > spread * books[row + CENTER]
        )


# Terms


@inline
def _put(terms: Floats, at: int, key: float, value: float, kind: int, factor: int) -> int:
    terms[_U(at), _TERM_KEY], terms[_U(at), _VALUE] = key, value
    terms[_U(at), _KIND], terms[_U(at), _FACTOR] = kind, factor
    return at + 1


@inline
def _add_feature(books: Floats, key: np.uint64, value: float, terms: Floats, count: int) -> int:
    """A label is one term. A number is two: its standard value, and itself as a label or else its bin."""
    row, label = _field(books, key), int64(key & _U(0xFFFFFFFF))
    if label:
        return _put(terms, count, label, value, LABEL, row + FACTORS + 4)
    if books[_U(row + NUMBERS)] < _FIRST_NUMBERS:
        return count
    name = int64(key >> _U(32))
    if books[_U(row + SKEWED)]:
        z = _standard(books, row + LOG_CENTER, _logarithm(books, row, value))
    else:
        z = _standard(books, row + CENTER, value)
    count = _put(terms, count, name, z, NUMBER, row + FACTORS)
    if books[_U(row + FRACTIONAL)] < 0.01 and abs(value) < 1e18:
        whole = int64(value)
        return _put(
            terms,
            count,
            _pair_key(name ^ whole >> 32 & 0xFFFFFFFF, whole & 0xFFFFFFFF),
            1.0,
            LABEL,
            row + FACTORS + 4,
        )
    return _put(terms, count, _pair_key(name + 1, int64(z + 16.5)), 1.0, BIN, row + FACTORS + 4)


@inline
def _of_kinds(books: Floats, left: Floats, i: int, right: Floats, j: int) -> float:
    """A weight's prior variance is this, times a factor for each of its two terms."""
    return float(books[_U(PRIORS + 2 * int64(left[_U(i), _KIND] * KINDS + right[_U(j), _KIND]))])


@inline
def _factor(books: Floats, terms: Floats, i: int, crowd: int, in_pair: bool) -> float:
    """That of the term's field, shared out among the usual number of terms, which is at `crowd`."""
    factor: float = books[_U(int64(terms[_U(i), _FACTOR]) + 2 * in_pair)]
    return factor / books[crowd] if terms[_U(i), _KIND] >= LABEL else factor


@inline
def _is_paired(kind: float, tau: float) -> bool:
    """A label is paired with the other side's terms once its own weight has been measured a little."""
    return kind in (NUMBER, PLACE) or (kind <= LABEL and tau >= MEASURED)


@inline
def _hash_key(hashed: np.uint64) -> int:
    return int64(hashed >> _U(32)) | 1


@helper
def _visit(
    books: Floats, table: Table, user: np.uint64, contexts: Sparse, row: int, left: Floats
) -> tuple[int, int]:
    """Lay out the left terms: the constant, the visitor, those that are paired and the rest.

    Returns where the paired ones end, and where all do. With no user, visits that have the same known
    labels count as one visitor.
    """
    _put(left, 0, 0.0, 1.0, CONSTANT, NO_FIELD + FACTORS)
    count = paired = 2
    for i in range(contexts.starts[row], contexts.starts[row + 1]):
        count = _add_feature(books, contexts.keys[i], contexts.values[i], left, count)
    segment = _U(0)
    for i in range(2, count):
        tau = _posterior(table, _pair_key(left[i, _TERM_KEY], 0.0), 1.0, 0.0)[2]
        if paired < 2 + MAX_PAIRED and _is_paired(left[i, _KIND], tau):
            segment += _U(_pair_key(left[i, _TERM_KEY], 1.0) * (left[i, _KIND] == LABEL)) << _U(32)
            for column in range(_OWN_TAU):
                left[i, column], left[paired, column] = left[paired, column], left[i, column]
            paired += 1
    _put(left, 1, _hash_key(user or segment), 1.0, VISITOR, NO_FIELD + FACTORS)
    left[1, _OWN_TAU] = _posterior(table, _pair_key(left[1, _TERM_KEY], 0.0), 1.0, 0.0)[2]
    for i in range(count):
        left[i, _IN_PAIRS] = _factor(books, left, i, LEFT_TERMS, True)
    return paired, count


@inline
def _partners(left: Floats, paired: int, kind: float, tau: float) -> tuple[int, int]:
    """The range of left terms, besides the constant, that a right term has weights with."""
    if _is_paired(kind, tau):
        return 1 if left[1, _OWN_TAU] >= MEASURED or (kind == ARM and left[1, _OWN_TAU]) else 2, paired
    return 1, 2 if kind == ARM and left[1, _OWN_TAU] else 1


@inline
def _arm_terms(arm: np.uint64, place: int, right: Floats) -> int:
    _put(right, 0, 0.0, 1.0, CONSTANT, NO_FIELD + FACTORS)
    _put(right, 1, _hash_key(arm), 1.0, ARM, NO_FIELD + FACTORS)
    return _put(
        right, 2, 2.0, -_LOGS[place] if place < len(_LOGS) else -math.log1p(place), PLACE, NO_FIELD + FACTORS
    )


# Scoring


@inline
def _column(
    books: Floats, table: Table, work: Work, paired: int, j: int, alone: bool
) -> tuple[float, float, float]:
    """A right term's coefficient in this visit, its variance, and the part of that which is the visitor's."""
    left, right, clock = work.left, work.right, books[CLOCK]
    key = right[_U(j), _TERM_KEY]
    prior = _of_kinds(books, left, 0, right, j) * _factor(books, right, j, RIGHT_TERMS, False)
    mean, variance, tau = _posterior(table, _pair_key(0.0, key), prior, clock)
    personal, factor = 0.0, _factor(books, right, j, RIGHT_TERMS, True)
    first, last = _partners(left, paired, right[_U(j), _KIND], tau)
    for i in range(first, first if alone else last):
        prior, x = _of_kinds(books, left, i, right, j) * left[_U(i), _IN_PAIRS] * factor, left[_U(i), _VALUE]
        mu, v, _ = _posterior(table, _pair_key(left[_U(i), _TERM_KEY], key), prior, clock)
        mean, variance, personal = mean + mu * x, variance + v * x * x, v if i == 1 else personal
    return mean, variance, personal


@inline
def _remembered(
    books: Floats, table: Table, work: Work, paired: int, j: int, alone: bool
) -> tuple[float, float]:
    """`_column`, worked out once a request for a term that several of its offers have."""
    memo, key = work.memo, work.right[_U(j), _TERM_KEY]
    at = _U((int64(key) >> 1) & (_MEMO - 1))
    if memo[at, 0] != key + 0.5 * alone or memo[at, 1] != memo[_MEMO, 0]:
        memo[at, 2], memo[at, 3], _ = _column(books, table, work, paired, j, alone)
        memo[at, 0], memo[at, 1] = key + 0.5 * alone, memo[_MEMO, 0]
    return memo[at, 2], memo[at, 3]


@inline
def _fetch(table: Table, offers: Offers, offer: int, left: Floats, paired: int) -> None:
    """Start reading an offer's own weights from memory, which takes longer than scoring them."""
    arm, features = _hash_key(offers.arms[offer]), offers.features
    for i in range(paired):
        prefetch(table, _bucket(table, _pair_key(left[_U(i), _TERM_KEY], arm)))
    for i in range(features.starts[offer], features.starts[offer + 1]):
        prefetch(table, _bucket(table, _pair_key(0.0, int64(features.keys[_U(i)] & _U(0xFFFFFFFF)))))


@inline
def _offset(books: Floats) -> float:
    """The log-odds of the mean reward, which all weights are relative to."""
    mean = min(max((books[SUM] + 0.5) / (books[COUNT] + 5.0), 1e-9), 1 - 1e-9)
    return math.log(mean / (1.0 - mean))


@entry
def score(
    books: Floats,
    table: Table,
    trust: float,
    users: Hashes,
    contexts: Sparse,
    offers: Offers,
    work: Work,
    out: Floats,
) -> None:
    """Rows of `out` get each offer's mean, and its variance in two parts: the second is what open windows
    on its arm narrow. What is the same for all of a request's offers is left out of all three.
    """
    right, memo, features = work.right, work.memo, offers.features
    for request in range(len(users)):
        paired, _ = _visit(books, table, users[request], contexts, request, work.left)
        visit = memo[_MEMO, 0] = memo[_MEMO, 0] + 1
        for offer in range(offers.starts[request], offers.starts[request + 1]):
            _fetch(table, offers, min(offer + 3, offers.starts[request + 1] - 1), work.left, paired)
            _arm_terms(offers.arms[offer], offers.places[offer], right)
            mean, own, variance = _column(books, table, work, paired, int64(1), _NO)
            own, terms = own - variance, 3
            mean += (trust + _remembered(books, table, work, paired, int64(2), _NO)[0]) * right[2, _VALUE]
            for i in range(features.starts[offer], features.starts[offer + 1]):
                key, x = features.keys[_U(i)], features.values[_U(i)]
                label = int64(key & _U(0xFFFFFFFF))
                at = _U((label >> 1) & (_MEMO - 1))
                if memo[at, 0] == label and memo[at, 1] == visit and terms < 3 + MAX_PAIRED and label:
                    mean, variance, terms = mean + memo[at, 2] * x, variance + memo[at, 3] * x * x, terms + 1
                    continue
                for j in range(3, _add_feature(books, key, x, right, int64(3))):
                    mu, v = _remembered(books, table, work, paired, j, terms >= 3 + MAX_PAIRED)
                    x = right[_U(j), _VALUE]
                    mean, variance, terms = mean + mu * x, variance + v * x * x, terms + 1
            waiting = max(books[OPEN + int64(offers.arms[offer] & _U(OPEN_PLACES - 1))], 0.0)
            out[0, offer], out[1, offer] = mean, variance
            out[2, offer] = own / (1.0 + waiting * books[INFORMATION] * own)


# Rewards


@inline
def _bound(books: Floats, first: int, spared: float) -> float:
    """The largest size among the bins from `first`, once up to `spared` rewards above it are set aside."""
    for at in range(first + 4 * (_SIZE_BINS - 1), first - 1, -4):
        spared -= books[at]
        if spared < 0:
            return float(books[at + 3])
    return 0.0


@helper
def _note_reward(books: Floats, reward: float) -> None:
    """Count a reward that is not 0, and work out the range and the spread of rewards again."""
    size, losses = abs(reward), _SIZES + 4 * _SIZE_BINS
    at = (losses if reward < 0 else _SIZES) + 4 * min(max(int(2 * math.log2(size) + 80), 0), _SIZE_BINS - 1)
    books[at], books[at + 1], books[at + 2] = books[at] + 1, books[at + 1] + size, books[at + 2] + size * size
    books[at + 3] = max(books[at + 3], size)
    rewarded = 0.0
    for at in range(_SIZES, _KEEN, 4):
        rewarded += books[at]
    if rewarded > 1e5:  # so that a new currency or a new kind of reward takes over
        books[COUNT], rewarded = books[COUNT] / 2, rewarded / 2
        for at in range(_SIZES, _KEEN):
            books[at] /= 1 if (at - _SIZES) % 4 == 3 else 2
    spared = min(2.0 + math.sqrt(rewarded) / 4, rewarded / 2)
    high, low = _bound(books, _SIZES, spared), -_bound(books, losses, spared)
    if high == low:
        high, low = max(reward, 0.0), min(reward, 0.0)
    total = squares = 0.0
    for at in range(_SIZES, _KEEN, 4):
        if books[at]:
            limit, sign = (high, 1.0) if at < losses else (-low, -1.0)
            total += sign * min(books[at + 1], books[at] * limit)
            squares += min(books[at + 2], books[at] * limit * limit)
    count, span = books[COUNT], high - low
    books[FLOOR], books[CEILING], books[SUM] = low, high, (total - low * count) / span
    variance, mean = (squares / count - (total / count) ** 2) / span**2, books[SUM] / count
    books[DISPERSION] = min(max((count * variance + 1) / (count * mean * (1 - mean) + 1), 1e-3), 1.0)


@inline
def _scaled(books: Floats, reward: float) -> float:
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
    at, key = _KEEN + 3 * int64(user & _U(_KEEN_PLACES - 1)), _hash_key(user)
    if not user or books[FLOOR]:
        return False
    if books[at] != key:
        books[at + 1] -= y
        if books[at + 1] < 0:
            books[at], books[at + 1], books[at + 2] = key, y, 0.0
        return False
    books[at + 1] = max(books[at + 1] + y - _KEEN_RATE * _logistic(_offset(books)), 0.0)
    books[at + 2] += 1
    return bool(int64(books[at + 2]) % (1 + int64((books[at + 1] / _KEEN_REWARDS) ** 2)))


@helper
def _admits(books: Floats, user: np.uint64, reward: float, now_ms: float) -> bool:
    """Whether an outcome is to be learned. If so, it is counted."""
    books[LATEST_MS] = now_ms
    if _is_silent(books, reward, now_ms):
        books[UNLEARNED] += 1
        return False
    if _is_too_keen(books, user, _scaled(books, reward)):
        books[THINNED] += 1
        return False
    books[COUNT] += 1
    if reward:
        _note_reward(books, reward)
    else:
        books[SUM] += _scaled(books, 0.0)
    return True


@inline
def _listen(books: Floats, reward: float, expected: float) -> None:
    if not reward and books[FLOOR] == 0 and books[SUM] > _IMPOSSIBLE:
        books[SILENCE] += expected / books[DISPERSION]


@background
def screen(books: Floats, users: Hashes, rewards: Floats, times_ms: Ints, kept: Mask) -> None:
    """For `model.guard`, whose books end before the fields. With no prediction, it expects half the mean."""
    for row in range(len(rewards)):
        reward = rewards[row]
        kept[row] = kept[row] and _admits(
            books, users[row], reward, max(float(times_ms[row]), books[LATEST_MS])
        )
        if kept[row]:
            _listen(books, reward, books[SUM] / books[COUNT] / 2)
            reach = _OUTLYING * (books[CEILING] - books[FLOOR])
            rewards[row] = min(max(reward, -reach), reach)


# Learning

_KEY, _X, _MEAN, _VARIANCE, _PRIOR, _LEFT, _RIGHT = range(7)  # the columns of `Work.pairs`


@inline
def _add_pair(books: Floats, table: Table, work: Work, count: int, i: int, j: int) -> tuple[int, float]:
    """Add a weight to the showing's, unless it is a label's that has yet to recur. Also returns its τ."""
    left, right, pair = work.left, work.right, work.pairs[count]
    key, prior = _pair_key(left[i, _TERM_KEY], right[j, _TERM_KEY]), _of_kinds(books, left, i, right, j)
    prior *= _factor(books, left, i, LEFT_TERMS, j > 0) * _factor(books, right, j, RIGHT_TERMS, i > 0)
    pair[_MEAN], pair[_VARIANCE], tau = _posterior(table, key, prior, books[CLOCK])
    pair[_KEY], pair[_X], pair[_PRIOR] = key, left[i, _VALUE] * right[j, _VALUE], prior
    pair[_LEFT], pair[_RIGHT] = i, j
    kind = right[j, _KIND] if i == 0 else left[i, _KIND] if j == 0 else CONSTANT
    if not pair[_X] or (not tau and (kind in (LABEL, VISITOR)) and not _recurs(books, key)):
        return count, tau
    return count + 1, tau


@helper
def _gather(books: Floats, table: Table, shown: Showings, row: int, work: Work) -> int:
    """Fill `work.pairs` with the weights of one showing, and return their number."""
    paired, lefts = _visit(books, table, shown.users[row], shown.contexts, row, work.left)
    rights, features = _arm_terms(shown.arms[row], shown.places[row], work.right), shown.features
    for i in range(features.starts[row], features.starts[row + 1]):
        rights = _add_feature(books, features.keys[i], features.values[i], work.right, rights)
    rate = max(1.0 / (1.0 + books[OUTCOMES]), 1e-3)
    books[LEFT_TERMS] += rate * (max(paired - 2, 1) - books[LEFT_TERMS])
    books[RIGHT_TERMS] += rate * (max((rights - 3) / 8, 1.0) - books[RIGHT_TERMS])
    if shown.slots[row]:
        rights = _put(work.right, rights, 2.0 + 2 * shown.slots[row], 1.0, SLOT, NO_FIELD + FACTORS)
    count = 0
    for j in range(rights):
        count, tau = _add_pair(books, table, work, count, 0, j)
        first, last = _partners(work.left, paired, work.right[j, _KIND], tau) if j else (1, lefts)
        for i in range(first, last if j < 3 + MAX_PAIRED else first):
            count, _ = _add_pair(books, table, work, count, i, j)
    return count


@inline
def _priors_of(work: Work, pair: int) -> tuple[int, int, int]:
    """Where the three factors of a weight's prior are in the books."""
    ours, theirs = (
        work.left[int64(work.pairs[pair, _LEFT])],
        work.right[int64(work.pairs[pair, _RIGHT])],
    )
    return (
        PRIORS + 2 * int64(ours[_KIND] * KINDS + theirs[_KIND]),
        int64(ours[_FACTOR]) + 2 * (theirs[_KIND] != CONSTANT),
        int64(theirs[_FACTOR]) + 2 * (ours[_KIND] != CONSTANT),
    )


@helper
def _tune_priors(books: Floats, work: Work, count: int, error: float, information: float) -> None:
    """One Newton step on each log prior variance, up the likelihood of the reward that was just predicted."""
    pairs, slopes = work.pairs, work.slopes
    for pair in range(count):
        slope = pairs[pair, _X] * pairs[pair, _MEAN] * pairs[pair, _VARIANCE] / pairs[pair, _PRIOR]
        for at in _priors_of(work, pair):
            slopes[at] += slope
    for pair in range(count):
        for at in _priors_of(work, pair):
            slope, slopes[at] = slopes[at], 0.0
            if slope and at < NO_FIELD:
                books[at + 1] = min(books[at + 1] + information * slope * slope, MOST_EVIDENCE)
                step = min(max(error * slope / books[at + 1], -0.3), 0.3)
                books[at] = min(max(books[at] * (2 + step) / (2 - step), 1e-5), 2.0 if at < FIELDS else 30.0)


@inline
def _watch_tastes(books: Floats, taste: float, error: float, information: float) -> None:
    """Move the clock on when what was learned about tastes has clearly stopped predicting rewards (CUSUM)."""
    books[TYPICAL] += min(information / 20, 1.0) * (taste - books[TYPICAL])
    lost = _LOST * (taste - books[TYPICAL])
    books[DOUBT] = max(books[DOUBT] - error * lost - information * lost * lost / 2, 0.0)
    if books[DOUBT] > _CONVINCED:
        books[DOUBT], books[CLOCK], books[CHANGES] = 0.0, books[CLOCK] + _JUMP, books[CHANGES] + 1


@inline
def _logistic(logit: float) -> float:
    return 1.0 / (1.0 + math.exp(-min(max(logit, -30.0), 30.0)))


@helper
def _step(
    books: Floats, table: Table, touched: Bytes, work: Work, count: int, logit: float, y: float
) -> float:
    """Learn one scaled reward, and return what had been expected of it."""
    pairs, variance, taste = work.pairs, 0.0, 0.0
    for i in range(count):
        term = pairs[i, _X] * pairs[i, _MEAN]
        logit, variance = logit + term, variance + pairs[i, _VARIANCE] * pairs[i, _X] ** 2
        kind = work.right[int64(pairs[i, _RIGHT]), _KIND]
        taste += term * (kind in (ARM, LABEL) or (kind == NUMBER and pairs[i, _LEFT] > 0))
    logit /= math.sqrt(1.0 + math.pi * variance / 8)
    p, dispersion = _logistic(logit), books[DISPERSION]
    error, h = (y - p) / dispersion, p * (1.0 - p) / dispersion
    # The curve's slope over the whole step, or else one large reward would overshoot.
    reach = min(max(variance * error / (1.0 + h * variance), -4.0), 4.0)
    secant = (_logistic(logit + reach) - p) / reach / dispersion if abs(reach) > 1e-6 else h
    gain = error / (1.0 + max(h, secant) * variance)
    for i in range(count):
        x, v = pairs[i, _X], pairs[i, _VARIANCE]
        tau = max(1.0 / v - 1.0 / pairs[i, _PRIOR], 0.0) + h * x * x / (
            1.0 + h * max(variance - v * x * x, 0.0)
        )
        tau = min(max(tau, 1e-30), _MOST_TAU if i else _MOST_LEVEL_TAU)
        nu = (pairs[i, _MEAN] + v * x * gain) * (tau + 1.0 / pairs[i, _PRIOR])
        _write(books, table, touched, int64(pairs[i, _KEY]), tau, nu)
    _tune_priors(books, work, count, gain, h)
    _watch_tastes(books, taste, gain, h)
    books[INFORMATION] += max(1.0 / (20.0 + books[OUTCOMES]), 1e-3) * (h - books[INFORMATION])
    return p


@background
def learn(
    books: Floats,
    table: Table,
    touched: Bytes,
    rule: Rule,
    shown: Showings,
    rewards: Floats,
    times_ms: Ints,
    first: int,
    work: Work,
) -> int:
    """Learn from row `first` on, until the table must grow. Returns the next row."""
    for row in range(first, len(rewards)):
        if books[WEIGHTS] > _FULL * len(touched) and len(table) < rule.most_buckets * BUCKET:
            return row
        reward, now_ms = rewards[row], max(float(times_ms[row]), books[LATEST_MS])
        books[CLOCK] += rule.fading * (now_ms - (books[LATEST_MS] or now_ms))
        if not _admits(books, shown.users[row], reward, now_ms):
            continue
        if not books[OUTCOMES]:
            books[TRUST] = rule.trust
        _observe(books, shown.contexts, row)
        _observe(books, shown.features, row)
        count = _gather(books, table, shown, row, work)
        start = _offset(books) + books[TRUST] * work.right[2, _VALUE]
        p = _step(books, table, touched, work, count, start, _scaled(books, reward))
        _listen(books, reward, p)
        books[OUTCOMES] += 1
    return len(rewards)
