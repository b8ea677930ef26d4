"""Learning by one rank-one step an outcome."""

import math

from banditstream.arrays import Bytes, Floats, Ints
from banditstream.model.compiling import background, helper, inline, int64
from banditstream.model.wide.kernels.fields import observe
from banditstream.model.wide.kernels.layout import (
    AMENDED,
    ARM,
    BUCKET,
    CHANGES,
    CLOCK,
    CONSTANT,
    DISPERSION,
    DOUBT,
    FACTORS,
    FIELDS,
    INFORMATION,
    KIND,
    KINDS,
    LABEL,
    LATEST_MS,
    LEFT_TERMS,
    MAX_PAIRED,
    NO,
    NO_FIELD,
    NUMBER,
    OUTCOMES,
    PRIORS,
    RIGHT_TERMS,
    SLOT,
    TERM_FACTOR,
    TERM_KEY,
    TRUST,
    TYPICAL,
    VALUE,
    VISITOR,
    WEIGHTS,
    YES,
    Rule,
    Table,
    Work,
)
from banditstream.model.wide.kernels.rewards import (
    admits,
    admits_correction,
    listen,
    logistic,
    mean_logit,
    scaled,
)
from banditstream.model.wide.kernels.table import pair_key, posterior, recurs, write_weight
from banditstream.model.wide.kernels.terms import (
    add_feature,
    arm_terms,
    factor_of,
    of_kinds,
    partners,
    put_term,
    visit_terms,
)
from banditstream.model.wide.rows import Showings

_FULL = 0.4  # the share of places in use at which the table doubles
_MOST_TAU, _MOST_LEVEL_TAU = 4000.0, 200.0  # so that no weight ever stops moving
MOST_EVIDENCE = 100.0  # the same for the precision of a log prior variance
# Once tastes have lost this share of their effect, with this log likelihood ratio, the clock jumps so far.
_LOST, _CONVINCED, _JUMP = 0.4, 10.0, 3.0
# `AMENDED` stays above 1 while corrections bring more than this share of all rewards.
_AMENDED_SHARE, _MOST_AMENDED = 0.1, 1e4
_KEY, _X, _MEAN, _VARIANCE, _PRIOR, _LEFT, _RIGHT = range(7)  # the columns of `Work.pairs`


@inline
def _add_pair(
    books: Floats, table: Table, work: Work, count: int, i: int, j: int, fresh: bool
) -> tuple[int, float]:
    """Add a weight to the showing's, unless it is a label's that has yet to recur. Also returns its τ."""
    left, right, pair = work.left, work.right, work.pairs[count]
    key, prior = pair_key(left[i, TERM_KEY], right[j, TERM_KEY]), of_kinds(books, left, i, right, j)
    prior *= factor_of(books, left, i, LEFT_TERMS, j > 0) * factor_of(books, right, j, RIGHT_TERMS, i > 0)
    pair[_MEAN], pair[_VARIANCE], tau = posterior(table, key, prior, books[CLOCK])
    pair[_KEY], pair[_X], pair[_PRIOR] = key, left[i, VALUE] * right[j, VALUE], prior
    pair[_LEFT], pair[_RIGHT] = i, j
    kind = right[j, KIND] if i == 0 else left[i, KIND] if j == 0 else CONSTANT
    if not pair[_X] or (not tau and (not fresh or (kind in (LABEL, VISITOR) and not recurs(books, key)))):
        return count, tau
    return count + 1, tau


@helper
def _gather(books: Floats, table: Table, shown: Showings, row: int, work: Work, fresh: bool) -> int:
    """Fill `work.pairs` with the weights of one showing, and return their number.

    Unless the showing is `fresh`, nothing of it is noted, and it has only the weights that exist.
    """
    paired, lefts = visit_terms(books, table, shown.users[row], shown.contexts, row, work.left)
    rights, features = arm_terms(shown.arms[row], shown.places[row], work.right), shown.features
    for i in range(features.starts[row], features.starts[row + 1]):
        rights = add_feature(books, features.keys[i], features.values[i], work.right, rights)
    rate = max(1.0 / (1.0 + books[OUTCOMES]), 1e-3) * fresh
    books[LEFT_TERMS] += rate * (max(paired - 2, 1) - books[LEFT_TERMS])
    books[RIGHT_TERMS] += rate * (max((rights - 3) / 8, 1.0) - books[RIGHT_TERMS])
    if shown.slots[row]:
        rights = put_term(work.right, rights, 2.0 + 2 * shown.slots[row], 1.0, SLOT, NO_FIELD + FACTORS)
    count = 0
    for j in range(rights):
        count, tau = _add_pair(books, table, work, count, 0, j, fresh)
        first, last = partners(work.left, paired, work.right[j, KIND], tau) if j else (1, lefts)
        for i in range(first, last if j < 3 + MAX_PAIRED else first):
            count, _ = _add_pair(books, table, work, count, i, j, fresh)
    return count


@inline
def _priors_of(work: Work, pair: int) -> tuple[int, int, int]:
    """Where the three factors of a weight's prior are in the books."""
    ours, theirs = (
        work.left[int64(work.pairs[pair, _LEFT])],
        work.right[int64(work.pairs[pair, _RIGHT])],
    )
    return (
        PRIORS + 2 * int64(ours[KIND] * KINDS + theirs[KIND]),
        int64(ours[TERM_FACTOR]) + 2 * (theirs[KIND] != CONSTANT),
        int64(theirs[TERM_FACTOR]) + 2 * (ours[KIND] != CONSTANT),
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
    if books[AMENDED] > 1.0:  # rewards that have yet to be corrected would look like a change
        books[DOUBT] = 0.0
    if books[DOUBT] > _CONVINCED:
        books[DOUBT], books[CLOCK], books[CHANGES] = 0.0, books[CLOCK] + _JUMP, books[CHANGES] + 1


@inline
def _predict(books: Floats, work: Work, count: int) -> tuple[float, float, float]:
    """The showing's log-odds, their variance, and the part of them that is a matter of taste."""
    pairs, variance, taste = work.pairs, 0.0, 0.0
    logit = mean_logit(books) + books[TRUST] * work.right[2, VALUE]
    for i in range(count):
        term = pairs[i, _X] * pairs[i, _MEAN]
        logit, variance = logit + term, variance + pairs[i, _VARIANCE] * pairs[i, _X] ** 2
        kind = work.right[int64(pairs[i, _RIGHT]), KIND]
        taste += term * (kind in (ARM, LABEL) or (kind == NUMBER and pairs[i, _LEFT] > 0))
    return logit / math.sqrt(1.0 + math.pi * variance / 8), variance, taste


@inline
def _gain(books: Floats, logit: float, variance: float, surprise: float) -> tuple[float, float]:
    """g and h, for a scaled reward that is `surprise` above what the weights account for."""
    p, dispersion = logistic(logit), books[DISPERSION]
    error, h = surprise / dispersion, p * (1.0 - p) / dispersion
    # The curve's slope over the whole step, or else one large reward would overshoot.
    reach = min(max(variance * error / (1.0 + h * variance), -4.0), 4.0)
    secant = (logistic(logit + reach) - p) / reach / dispersion if abs(reach) > 1e-6 else h
    return error / (1.0 + max(h, secant) * variance), h


@helper
def _move(
    books: Floats,
    table: Table,
    touched: Bytes,
    work: Work,
    count: int,
    gain: float,
    h: float,
    variance: float,
) -> None:
    pairs = work.pairs
    for i in range(count):
        x, v = pairs[i, _X], pairs[i, _VARIANCE]
        tau = max(1.0 / v - 1.0 / pairs[i, _PRIOR], 0.0) + h * x * x / (
            1.0 + h * max(variance - v * x * x, 0.0)
        )
        tau = min(max(tau, 1e-30), _MOST_TAU if i else _MOST_LEVEL_TAU)
        nu = (pairs[i, _MEAN] + v * x * gain) * (tau + 1.0 / pairs[i, _PRIOR])
        write_weight(books, table, touched, int64(pairs[i, _KEY]), tau, nu)
    _tune_priors(books, work, count, gain, h)


@helper
def _step(books: Floats, table: Table, touched: Bytes, work: Work, count: int, y: float) -> float:
    """Learn one scaled reward, and return what had been expected of it."""
    logit, variance, taste = _predict(books, work, count)
    p = logistic(logit)
    gain, h = _gain(books, logit, variance, y - p)
    _move(books, table, touched, work, count, gain, h, variance)
    _watch_tastes(books, taste, gain, h)
    books[AMENDED] = max(books[AMENDED] - _AMENDED_SHARE * h, 0.0)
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
        if not admits(books, shown.users[row], reward, now_ms):
            continue
        if not books[OUTCOMES]:
            books[TRUST] = rule.trust
        observe(books, shown.contexts, row)
        observe(books, shown.features, row)
        count = _gather(books, table, shown, row, work, YES)
        p = _step(books, table, touched, work, count, scaled(books, reward))
        listen(books, reward, p)
        books[OUTCOMES] += 1
    return len(rewards)


@background
def correct(
    books: Floats, table: Table, touched: Bytes, shown: Showings, before: Floats, after: Floats, work: Work
) -> None:
    """Change rewards that were learned. The likelihood's slope is linear in them, so only means move."""
    for row in range(len(after)):
        if admits_correction(books, shown.users[row], before[row], after[row]):
            count = _gather(books, table, shown, row, work, NO)
            logit, variance, _ = _predict(books, work, count)
            change = scaled(books, after[row]) - scaled(books, before[row])
            gain, _ = _gain(books, logit, variance, change)
            _move(books, table, touched, work, count, gain, 0.0, variance)
            books[AMENDED] = min(books[AMENDED] + abs(change) / books[DISPERSION], _MOST_AMENDED)
