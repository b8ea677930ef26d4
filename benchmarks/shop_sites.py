"""Sites that have a recommender of their own: simulated shops, and one built from MovieLens ratings.

A site hands out visits as a team's services would write them, with the truth beside them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from banditstream.arrays import Floats, Ints

SLOT_EFFECTS = np.array([1.0, 0.6, 0.4])


class Traffic(NamedTuple):
    """Visits, each with candidates in the site's own order. The arrays are (visits, candidates)."""

    users: list[str | None]
    contexts: list[dict[str, Any]]
    arms: Ints
    features: dict[str, Floats]
    chances: Floats  # of a click in the first slot
    worths: Floats  # what a click earns on average
    luck: Floats  # a click comes if this is below the chance
    amounts: Floats  # and earns this


class Site(Protocol):
    arms: list[dict[str, Any]]

    def traffic(self, first: int, count: int) -> Traffic:
        """Call in order."""


@dataclass(frozen=True)
class Shop:
    name: str
    products: int
    candidates: int
    knows: float  # the share of the variance in log-odds, prices aside, that the site's score explains
    slots: int = 1
    revenue: bool = False
    ctr: float = 0.02  # of a typical candidate
    visits: int = 100_000
    delay: int = 2_500
    held_out: bool = field(default=False, repr=False)


_held_out = partial(Shop, held_out=True)
SHOPS = (
    Shop("strong-score", 5_000, 30, 0.7),
    Shop("weak-score", 20_000, 50, 0.2),
    Shop("useless-score", 5_000, 30, 0.0),
    Shop("carousel", 10_000, 40, 0.4, slots=3),
    Shop("revenue", 5_000, 30, 0.4, revenue=True),
    _held_out("large-catalogue", 100_000, 60, 0.5, ctr=0.03),
    _held_out("weak-carousel", 8_000, 30, 0.1, slots=3, ctr=0.04, delay=1_000),
    _held_out("rare-revenue", 30_000, 40, 0.6, revenue=True, ctr=0.01),
    _held_out("no-score", 50_000, 25, 0.0, ctr=0.05, delay=5_000),
)

DEVICES, CATEGORIES, COUNTRIES, _TASTES, _USERS = ("phone", "desktop", "tablet"), 20, 12, 4, 50_000


def price_effect(prices: Floats, discounts: Floats) -> Floats:
    return -1.2 * np.log1p(-discounts) - 0.3 * (np.log(prices) - 3.4)


class SimulatedShop:
    """The log-odds of a click add up a product's appeal, its brand's, the fit of its category with the
    visitor's country, device and age, tastes that no field shows, and today's discount.

    The site's score is a noisy view of all but the discount. A few products and users make most
    of the traffic.
    """

    def __init__(self, shop: Shop, seed: int) -> None:
        self._shop, self._random = shop, np.random.default_rng(seed)
        normal, integers, count = self._random.normal, self._random.integers, shop.products
        brands = count // 25
        self._brand, self._category = self._skewed(brands, count, 5), integers(CATEGORIES, size=count)
        self._price = np.exp(normal(3.4, 0.6, CATEGORIES)[self._category] + normal(0, 0.5, count))
        self._country, self._age = self._skewed(COUNTRIES, _USERS, 2), integers(18, 75, _USERS)
        self.change_tastes()
        self.arms = [
            {"brand": f"b{brand}", "category": f"c{category}", "title": f"Product {number}"}
            for number, (brand, category) in enumerate(zip(self._brand, self._category, strict=True))
        ]

    def change_tastes(self) -> None:
        normal, count = self._random.normal, self._shop.products
        self._appeal = normal(0, 0.35, count) + normal(0, 0.35, count // 25)[self._brand]
        self._appeal += normal(0, 0.2, CATEGORIES)[self._category]
        self._by_country = normal(0, 0.3, (COUNTRIES, CATEGORIES))
        self._by_device = normal(0, 0.2, (len(DEVICES), CATEGORIES))
        self._by_age = normal(0, 0.25, CATEGORIES)
        self._likes, self._has = normal(0, 0.4, (_USERS, _TASTES)), normal(0, 0.4, (count, _TASTES))

    def traffic(self, first: int, count: int) -> Traffic:
        shop, random = self._shop, self._random
        users, devices = self._skewed(_USERS, count, 500), random.choice(3, count, p=(0.6, 0.3, 0.1))
        arms = np.array([self._retrieve() for _ in range(count)])
        category, ages = self._category[arms], self._age[users]
        taste = self._appeal[arms] + np.einsum("vt,vct->vc", self._likes[users], self._has[arms])
        taste += (
            self._by_country[self._country[users, None], category]
            + self._by_device[devices[:, None], category]
        )
        taste += self._by_age[category] * (ages[:, None] - 46) / 16
        score = shop.knows**0.5 * taste + (1 - shop.knows) ** 0.5 * random.normal(0, 0.77, arms.shape)
        # Each product's discount is drawn anew every 20,000 visits.
        discounts = np.random.default_rng(first // 20_000).choice([0, 0, 0, 0.1, 0.25, 0.5], shop.products)[
            arms
        ]
        prices = self._price[arms] * (1 - discounts)
        logits = np.log(shop.ctr) + taste + price_effect(prices, discounts)
        worths = prices if shop.revenue else np.ones(arms.shape)
        amounts = worths * random.lognormal(-0.125, 0.5, arms.shape) if shop.revenue else worths
        order = np.argsort(-score, axis=1)
        in_order = partial(np.take_along_axis, indices=order, axis=1)
        contexts = [
            {"device": DEVICES[device], "geo": {"country": f"n{country}"}, "age": age}
            for device, country, age in zip(devices, self._country[users], ages.tolist(), strict=True)
        ]
        features = {"score": score.round(3), "price": prices.round(2), "discount": discounts}
        return Traffic(
            [f"u{user}" for user in users], contexts, in_order(arms),
            {name: in_order(values) for name, values in features.items()},
            in_order(1 / (1 + np.exp(-logits))), in_order(worths),
            random.random(arms.shape), in_order(amounts),
        )  # fmt: skip

    def _skewed(self, values: int, count: int, head: int) -> Ints:
        """Numbers below `values`, each with a chance of about 1 / (head + itself)."""
        return (head * (1 + values / head) ** self._random.random(count) - head).astype(np.int64)

    def _retrieve(self) -> list[int]:
        drawn = self._skewed(self._shop.products, 3 * self._shop.candidates, 100)
        return list(dict.fromkeys(drawn.tolist()))[: self._shop.candidates]


def batches(site: Site, visits: int, size: int = 250) -> Iterator[Traffic]:
    return (site.traffic(first, size) for first in range(0, visits, size))
