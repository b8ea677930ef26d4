"""A yardstick for the shops: a Bayesian learner that is told the simulator's formula.

It knows the typical CTR, what prices and discounts do, how good the score is, what each click earns, which
effects exist and how large they tend to be. It has only to learn those effects. It keeps every outcome,
and refits them all together whenever there are 3% more. It is a good policy and not a proven bound.
"""

from collections import deque
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit

from banditstream.arrays import Floats, Ints
from benchmarks.shop_sites import CATEGORIES, COUNTRIES, DEVICES, SLOT_EFFECTS, Shop, Traffic, price_effect

ALPHA = 0.3


class Informed:
    def __init__(self, shop: Shop, arms: list[dict[str, Any]]) -> None:
        self._shop, self._fitted = shop, 0
        self._brand, self._category = (
            np.array([int(arm[name][1:]) for arm in arms]) for name in ("brand", "category")
        )
        # Product, brand, category, and category by country, device and age. The score holds part of each.
        sizes = [len(arms), len(arms) // 25, *(CATEGORIES * np.array([1, COUNTRIES, len(DEVICES), 1])), 1, 1]
        spreads = [*np.array([0.35, 0.35, 0.2, 0.3, 0.2, 0.25]) * (1 - shop.knows) ** 0.5, 0.1, 0.3]
        self._firsts, self._prior = np.cumsum([0, *sizes[:-1]]), np.repeat(spreads, sizes) ** -2.0
        self._weights, self._variances = np.zeros(len(self._prior)), 1 / self._prior
        self._waiting: deque[tuple[Any, ...]] = deque()
        self._seen: list[tuple[Any, ...]] = []

    def choose(self, traffic: Traffic) -> Ints:
        shop, arms, features = self._shop, traffic.arms, traffic.features
        country, device, age = np.array(
            [
                (int(each["geo"]["country"][1:]), DEVICES.index(each["device"]), each["age"])
                for each in traffic.contexts
            ]
        ).T[..., None]
        category = self._category[arms]
        by_visitor = category + CATEGORIES * country, category + CATEGORIES * device
        columns = np.stack(
            np.broadcast_arrays(arms, self._brand[arms], category, *by_visitor, category, 0, 0), -1
        )
        columns += self._firsts
        values = np.ones(columns.shape)
        values[..., 5], values[..., 6] = (age - 46) / 16, features["score"]
        known = np.log(shop.ctr) + shop.knows**0.5 * features["score"]
        known += price_effect(features["price"], features["discount"])
        bounds = known + np.einsum("vct,vct->vc", self._weights[columns], values)
        bounds += ALPHA * np.sqrt(self._variances[columns[..., :5]].sum(axis=-1))
        picks = np.argsort(-expit(bounds) * traffic.worths)[:, : shop.slots]
        shown = np.arange(len(picks))[:, None], picks
        self._waiting.append(
            (columns[shown], values[shown], known[shown] + np.log(SLOT_EFFECTS[: shop.slots]))
        )
        return picks

    def learn(self, rewards: Floats) -> None:
        self._seen.append((*self._waiting.popleft(), rewards > 0))
        if len(self._seen) > 1.03 * self._fitted:
            self._fitted = len(self._seen)
            self._refit(*(np.concatenate(part).ravel() for part in zip(*self._seen, strict=True)))

    def _refit(self, columns: Ints, values: Floats, known: Floats, clicks: Floats) -> None:
        """One Newton step on the whole posterior, from the last fit."""
        count, prior = len(self._prior), self._prior
        starts = np.arange(len(clicks) + 1) * len(self._firsts)
        design = sparse.csr_array((values, columns, starts), (len(clicks), count))
        across, chances = design.T, expit(known + design @ self._weights)
        slopes = chances * (1 - chances)
        self._variances = 1 / (prior + np.bincount(columns, values**2 * slopes.repeat(starts[1]), count))
        curvature = LinearOperator(
            (count, count), lambda step: across @ (slopes * (design @ step)) + prior * step
        )
        gradient = across @ (clicks - chances) - prior * self._weights
        self._weights += cg(curvature, gradient, rtol=0.05, M=sparse.diags_array(self._variances))[0]
