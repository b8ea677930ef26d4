"""The engine's entry points: every bucket's choice and its propensity, for either model."""

from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.formats.decisions import CONTROL, DEPLOY, HOLDOUT, LEARN, SHADOW
from banditstream.model.compiling import entry, helper, inline
from banditstream.model.kernels.layout import (
    ALPHA,
    NEVER,
    NO_TILE,
    ZERO,
    Estimates,
    opened,
    pad,
)
from banditstream.model.kernels.picking import (
    pick_best,
    rank,
    ranked_chance,
    sample,
    sampled_chance,
    uniform_at,
    win_chances,
)
from banditstream.model.kernels.scoring import score_eight, score_event
from banditstream.model.kernels.updates import shrink
from banditstream.model.lanes import WIDTH, load, spread, store
from banditstream.model.narrow import without_avx512
from banditstream.model.spec import Choices, Requests, Visits

_SHRINK_AT = 0.03  # the information an arm's new decisions must add up to before its width is redone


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
def _serve(
    weights: Floats, at: int, candidates: Ints, start: int, listed: int, count: int, out: Floats
) -> None:
    """A served policy's weights over the candidates, scaled to sum to 1."""
    mass = 0.0
    for i in range(count):
        out[i] = weights[at + (candidates[start + i] if listed else i)]
        mass += out[i]
    for i in range(pad(count)):
        out[i] = NEVER if i >= count else out[i] / mass if mass > 0 else 1.0 / count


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
    rank(s, row, count, s.alpha, learn_scores)
    if rule.deploy or bucket >= DEPLOY:
        rank(s, row, count, 0.0, deploy_scores)
    if rule.thompson:
        win_chances(s, row, count, learn_chances)

    # 2. What this request's bucket does.
    uniform = bucket == HOLDOUT or (
        bucket == LEARN and rule.epsilon > 0 and uniform_at(key, -1) < rule.epsilon
    )
    sampled = rule.thompson if bucket == LEARN else bucket == DEPLOY and served
    scores = learn_scores if bucket == LEARN else deploy_chances if sampled else deploy_scores
    if uniform:
        for i in range(0, count, WIDTH):
            store(left, i, spread(0.0))
        for i in range(count, pad(count)):
            left[i] = NEVER
    else:
        for i in range(0, count, WIDTH):
            store(left, i, load(scores, i))
    for slot in range(out.starts[event + 1] - first):
        if bucket == CONTROL:
            position = slot
        elif slot == 0 and sampled and not uniform:
            position = sample(
                learn_chances if bucket == LEARN else deploy_chances, count, uniform_at(key, slot)
            )
        else:
            position = pick_best(left, count, uniform_at(key, slot))
        left[position] = NEVER
        out.arms[first + slot] = position

        # 3. The chance of the same over all buckets.
        if rule.thompson:
            chance = sampled_chance(learn_scores, learn_chances, count, position, slot)
        else:
            chance = ranked_chance(learn_scores, count, position, slot)
        chance = (rule.holdout + rule.learn * rule.epsilon) / count + rule.learn * (1 - rule.epsilon) * chance
        if rule.deploy and served:
            chance += rule.deploy * sampled_chance(deploy_chances, deploy_chances, count, position, slot)
        elif rule.deploy:
            chance += rule.deploy * ranked_chance(deploy_scores, count, position, slot)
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
    s, tile, debts = opened(state), NO_TILE, scratch[0]
    estimates = Estimates(s.means, s.variances, state[ALPHA], s.work)
    for event in range(len(requests.buckets)):
        first, start = out.starts[event], requests.candidate_starts[event]
        listed = requests.candidate_starts[event + 1] - start
        count = listed if listed else s.arms
        row, tile = score_event(s, x, event, tile, requests.candidate_starts, requests.candidates)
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
                shrink(state, arm, x, event * s.dim, debts[arm])
                debts[arm] = 0.0
                if event + 1 < tile + WIDTH:
                    score_eight(state, x, tile * s.dim, arm // WIDTH, arm // WIDTH + 1)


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
    the information in decisions that the scores do not know of. `scratch` has eight padded rows.
    """
    without_avx512()
    estimates, mask = (
        Estimates(scratch[0], scratch[6], alpha, scratch[7]),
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
        for i in range(count, pad(count)):
            estimates.means[i], estimates.variances[i] = NEVER, 0.0
        if len(served):
            _serve(served, start, starts, ZERO, ZERO, count, scratch[4])
        _choose(estimates, ZERO, count, visits, event, len(served) > 0, rule, scratch, out)
        for at in range(out.starts[event], out.starts[event + 1]):
            out.arms[at] += start
            if visits.counted[event]:
                pending[arms[out.arms[at]] & mask] += _information(rule, at - out.starts[event])
