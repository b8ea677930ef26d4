"""A small simulated site whose visits are encoded once, so that a test can play it many times quickly."""

from functools import cache

import msgspec
import numpy as np

from banditstream.features.catalogue import Catalogue
from banditstream.features.sparse import Values, encode_candidates, encode_contexts, hash_users
from banditstream.formats.decisions import HOLDOUT, LEARN
from banditstream.model.spec import Visits
from banditstream.model.wide.chooser import WideChooser
from banditstream.model.wide.rows import Showings
from banditstream.model.wide.spec import WideSpec
from banditstream.model.wide.weights import Weights

BATCH, ARMS, GROUPS = 1000, 8, 4


def values(rows):
    return Values.of(list(map(msgspec.json.encode, rows)))


def contexts_of(rows):
    return encode_contexts(values(rows))[0]


def offers_of(rows):
    return Catalogue().join(encode_candidates(values(rows))[0]).offers


@cache
def batch(number, unit=1.0):
    """Users, contexts as JSON, offers, and the log-odds that each offer's score and price give."""
    rng = np.random.default_rng(number)
    scores, prices = rng.normal(size=(BATCH, ARMS)).round(2), rng.lognormal(3, 1, (BATCH, ARMS)).round(2)
    contexts = [
        {"group": f"g{group}", "of": {"age": age, "heat": heat * unit}}
        for group, age, heat in zip(
            *rng.integers([0, 18, 0], [GROUPS, 30, 10**4], (BATCH, 3)).T.tolist(), strict=True
        )
    ]
    offers = offers_of(
        [
            {
                "id": arm,
                "features": {"score": score * unit, "price": price * unit, "tags": ["all", f"t{arm % 3}"]},
            }
            for arm, (score, price) in enumerate(zip(*row, strict=True))
        ]
        for row in zip(scores.tolist(), prices.tolist(), strict=True)
    )
    users = hash_users(rng.integers(300, size=BATCH).tolist())
    return users, contexts, offers, 0.3 * scores - 0.2 * (np.log(prices) - 3)


def play(
    batches=30, spoil=None, context=None, tastes=lambda at: 0, unit=1.0, worth=None, slots=1, **settings
):
    """Each batch's expected reward relative to random choice, and the weights. Rewards come a batch late.

    `spoil(at, showings, rewards)` gives what is learned, and `context(visit, fields)` what is sent.
    """
    spec = WideSpec(**settings)
    weights, chooser = Weights(spec), WideChooser(spec, (0.05, 0.95, 0, 0))
    lifts, waiting, rng = [], [], np.random.default_rng(0)
    for at in range(batches):
        users, fields, offers, logits = batch(at % 30, unit)
        groups = [int(each["group"][1]) for each in fields]
        logits = logits + np.random.default_rng(tastes(at)).normal(-2.5, 0.6, (GROUPS, ARMS))[groups]
        chances, worths = 1 / (1 + np.exp(-logits.ravel())), np.tile(worth or [1.0] * ARMS, BATCH)
        contexts = contexts_of(
            [context(at * BATCH + i, each) for i, each in enumerate(fields)] if context else fields
        )
        buckets, keys = (
            np.where(rng.random(BATCH) < 0.05, HOLDOUT, LEARN),
            rng.integers(2**64, size=BATCH, dtype="u8"),
        )
        chooser.forget_pending()
        starts, chosen, _ = chooser.decide(
            weights, users, contexts, offers, Visits(buckets, keys, np.full(BATCH, slots), keys > 0)
        )
        shown = Showings.of(users, contexts, offers, starts, chosen)
        lifts.append((chances * worths)[chosen[::slots]].mean() / (chances * worths).mean())
        rewards = (rng.random(len(chosen)) < chances[chosen] * 0.4**shown.slots) * worths[chosen]
        waiting.append((shown, rewards * (rng.lognormal(0, 1, len(chosen)) if worth else 1)))
        weights.expect(shown.arms)
        if at:
            shown, rewards = waiting.pop(0)
            weights.expect(shown.arms, -1)
            shown, rewards = spoil(at, shown, rewards) if spoil else (shown, rewards)
            weights.learn(shown, rewards, np.full(len(rewards), 10**12 + at * 600_000), chooser.work)
    return np.array(lifts), weights
