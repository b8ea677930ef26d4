"""The wide model's equations in plain Python, over a dictionary of weights."""

import math
from typing import NamedTuple

import numpy as np

from banditstream.model.wide.kernels import layout as k


class Term(NamedTuple):
    key: int
    value: float
    kind: int
    factors: tuple = (1.0, 1.0)  # of the prior: alone, and in a pair


CONSTANT = Term(0, 1.0, k.CONSTANT)


def pair_key(left, right):
    mixed = (left << 32 | right) * 0xBF58476D1CE4E5B9 % 2**64
    return max((mixed ^ mixed >> 32) * 0x94D049BB133111EB % 2**64 >> 32, 1)


def logistic(logit):
    return 1 / (1 + math.exp(-logit))


class Naive:
    """Weights are as they stand in `table`. Scales and priors are as they stand in `books`."""

    def __init__(self, books, table, trust):
        self.books, self.trust = books, trust
        cells = table.reshape(-1, 4, k.WAYS).transpose(0, 2, 1).reshape(-1, 4)
        self.stored = dict(zip(cells[:, 0].tolist(), cells[:, 1:].copy().view("f4").tolist(), strict=True))
        rows = books[k.FIELDS : k.NO_FIELD].reshape(-1, k.FIELD_WIDTH)
        self.fields = {int(row[k.KEY]) - 1: row for row in rows if row[k.KEY]}

    def terms(self, features, at):
        own = slice(*features.starts[at : at + 2])
        for key, value in zip(features.keys[own].tolist(), features.values[own].tolist(), strict=True):
            name, label = divmod(key, 2**32)
            row = self.fields.get(name, self.books[k.NO_FIELD :])
            as_number, as_label = row[k.FACTORS : k.FACTORS + 8 : 2].reshape(2, 2).tolist()
            if label:
                yield Term(label, value, k.LABEL, as_label)
            elif row[k.NUMBERS] >= 9:
                z = (value - row[k.CENTER]) / row[k.SCALE]
                if row[k.SKEWED]:
                    z = (math.log(value + 0.02 * row[k.CENTER]) - row[k.LOG_CENTER]) / row[k.LOG_SCALE]
                z = min(max(z, -6), 6)
                yield Term(name, z, k.NUMBER, as_number)
                if row[k.FRACTIONAL] < 0.01:
                    yield Term(pair_key(name, int(value)), 1.0, k.LABEL, as_label)
                else:
                    yield Term(pair_key(name + 1, int(z + 16.5)), 1.0, k.BIN, as_label)

    def weight(self, left, right):
        """Its key, mean, variance and prior variance."""
        prior = self.books[k.PRIORS + 2 * (left.kind * k.KINDS + right.kind)]
        for term, other, crowd in ((left, right, k.LEFT_TERMS), (right, left, k.RIGHT_TERMS)):
            prior *= term.factors[other is not CONSTANT] / (self.books[crowd] if term.kind >= k.LABEL else 1)
        key = pair_key(left.key, right.key)
        tau, nu, stamp = self.stored.get(key, (0, 0, 0))
        kept = 1 / (1 + tau * prior * max(self.books[k.CLOCK] - stamp, 0))
        variance = 1 / (1 / prior + tau * kept)
        return key, nu * kept * variance, variance, prior

    def tau(self, left, right):
        return self.stored.get(pair_key(left.key, right.key), [0])[0]

    def pairs(self, user, contexts, visit, arm, place, features, offer):
        """Every pair of terms that has a weight, for a visit with a user."""
        visitor, arm = Term(int(user) >> 32 | 1, 1.0, k.VISITOR), Term(int(arm) >> 32 | 1, 1.0, k.ARM)
        lefts = [visitor, *self.terms(contexts, visit)]
        rights = [arm, Term(2, -math.log1p(place), k.PLACE), *self.terms(features, offer)]

        def paired(term, tau):
            return term.kind in (k.NUMBER, k.PLACE) or (term.kind != k.BIN and tau >= k.MEASURED)

        yield from ((left, CONSTANT) for left in [CONSTANT, *lefts])
        for right in rights:
            yield CONSTANT, right
            for left in lefts:
                both = paired(left, self.tau(left, CONSTANT)) and paired(right, self.tau(CONSTANT, right))
                if both or (left is visitor and right is arm and self.tau(left, CONSTANT)):
                    yield left, right

    def score(self, *showing):
        mean = variance = 0.0
        for left, right in self.pairs(*showing):
            if right is not CONSTANT:
                _, mu, v, _ = self.weight(left, right)
                mean += mu * left.value * right.value
                variance += v * (left.value * right.value) ** 2 * (right.kind != k.PLACE)
        return mean - self.trust * math.log1p(showing[4]), variance

    def step(self, click, admitted, *showing):
        """Each weight's τ and ν after this outcome. A label that has yet to recur is not `admitted`."""
        pairs = [
            (a.value * b.value, *self.weight(a, b))
            for a, b in self.pairs(*showing)
            if a.value * b.value and (k.LABEL not in (a.kind, b.kind) or pair_key(a.key, b.key) in admitted)
        ]
        x, keys, mu, v, prior = map(np.array, zip(*pairs, strict=True))
        rate, s2 = (self.books[k.SUM] + 0.5) / (self.books[k.COUNT] + 5), v @ x**2
        m = math.log(rate / (1 - rate)) - self.trust * math.log1p(showing[4]) + mu @ x
        m /= math.sqrt(1 + math.pi * s2 / 8)
        p = logistic(m)
        h = p * (1 - p)
        reach = s2 * (click - p) / (1 + h * s2)
        mu = mu + v * x * (click - p) / (1 + max(h, (logistic(m + reach) - p) / reach) * s2)
        v = v - (v * x) ** 2 * h / (1 + h * s2)
        return dict(zip(keys.tolist(), zip(1 / v - 1 / prior, mu / v, strict=True), strict=True))
