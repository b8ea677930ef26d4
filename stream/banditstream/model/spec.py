"""What defines a model, and the arrays that pass between the engine and the learner."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Hashes, Ints, Mask
from banditstream.errors import SettingsError
from banditstream.model.past import Past

LINEAR_POLICIES = ("linucb", "thompson", "epsilon-greedy")
CONTEXT_FREE_POLICIES = ("context-free-epsilon-greedy", "context-free-ucb", "ucb1", "beta-thompson")
POLICIES = LINEAR_POLICIES + CONTEXT_FREE_POLICIES

MAX_DIM = 2048
MAX_SHARED = 4096  # the shared block is a square of this side: 128 MB


class Checked:
    """Range checks for a frozen dataclass, which also give each value its plain type."""

    def _whole(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        if not isinstance(value, Integral) or not least <= int(value) <= most:
            raise SettingsError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
        object.__setattr__(self, name, int(value))

    def _number(self, name: str, least: float, most: float) -> None:
        value = getattr(self, name)
        if not least <= (float(value) if isinstance(value, Real) else math.nan) <= most:
            raise SettingsError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
        object.__setattr__(self, name, float(value))


@dataclass(frozen=True)
class ModelSpec(Checked):
    """A model's shape and settings. `None` for alpha or a ridge means that it tunes itself."""

    context_dim: int
    arm_dim: int = 0
    policy: str = "linucb"
    alpha: float | None = None
    ridge: float | None = None
    shared_ridge: float | None = None
    epsilon: float = 0.05
    half_life_s: float | None = None
    seed: int = 0
    beta_prior: tuple[float, float] | None = None  # beta-thompson's clicks and misses

    def __post_init__(self) -> None:
        self._whole("context_dim", 1, MAX_DIM)
        self._whole("arm_dim", 0, MAX_DIM)
        self._whole("seed", 0, 2**64 - 1)
        if self.context_dim * self.arm_dim > MAX_SHARED:
            raise SettingsError(
                f"context_dim × arm_dim is {self.context_dim * self.arm_dim:,}, over the limit of "
                f"{MAX_SHARED:,} shared coefficients; use fewer features, or arm_dim = 0"
            )
        if self.policy not in POLICIES:
            raise SettingsError(f"unknown policy {self.policy!r}; choose from {', '.join(POLICIES)}")
        self._number("epsilon", 0, 1)
        for name, least in (("alpha", 0), ("ridge", 1e-12), ("shared_ridge", 1e-12), ("half_life_s", 1e-12)):
            if getattr(self, name) is not None:
                self._number(name, least, 1e15)
        if self.beta_prior is not None:
            if len(self.beta_prior) != 2 or not all(0 < part <= 1e15 for part in self.beta_prior):
                raise SettingsError(f"beta_prior must be two positive numbers, not {self.beta_prior!r}")
            object.__setattr__(self, "beta_prior", tuple(self.beta_prior))

    @property
    def tunes_shared_prior(self) -> bool:
        """If so, arms also share a constant feature, which starts a new arm from the average one."""
        return (self.shared_ridge if self.arm_dim else self.ridge) is None

    @property
    def tunes_priors(self) -> bool:
        return self.ridge is None or self.tunes_shared_prior

    @property
    def adapts(self) -> bool:
        """To bad data, changed features and changed tastes. With a ridge given, the fit is the paper's."""
        return self.ridge is None and self.shared_ridge is None

    @property
    def watches_tastes(self) -> bool:
        return self.adapts and self.half_life_s is None and self.policy in LINEAR_POLICIES

    @property
    def tunes_itself(self) -> bool:
        return self.alpha is None or self.tunes_priors


class Totals(NamedTuple):
    """Everything a model has learned, as additive statistics."""

    arms: list[str]
    features: Floats  # (arms, arm_dim)
    live: int  # the first `live` arms are the pool, in order; the rest are retired but not yet folded
    rows: Floats  # see `statistics`; an (arm, slot) may have none, or several, which are summed
    row_arm: Ints
    row_slot: Ints
    archive: Floats  # what folded arms left behind; empty at first
    past: Mapping[str, Past] = {}  # of the arms whose features have changed: a part of their rows
    absent: Floats | None = None  # for each context column, the outcomes from before a schema added it

    @classmethod
    def by_arm(cls, arms: list[str], features: Floats, live: int, rows: Floats, archive: Floats) -> Totals:
        """Totals with one row an arm, all in the first slot."""
        return cls(arms, features, live, rows, np.arange(len(arms)), np.zeros(len(arms), np.int64), archive)


class Requests(NamedTuple):
    """A batch of visits to decide."""

    contexts: Floats
    buckets: Ints
    keys: Hashes  # all of a request's randomness comes from its key and the seed
    slots: Ints  # from 1 to the number of its candidates
    counted: Mask  # the decision will train the model, so widths shrink at once
    candidate_starts: Ints  # request i owns candidates[starts[i]:starts[i + 1]]; none means the whole pool
    candidates: Ints  # distinct pool positions
    deploy_probabilities: Floats | None  # (requests, pool) weights for the deploy bucket's first slot


class Visits(NamedTuple):
    """What `Requests` holds besides contexts and candidates, which the wide model has in its own form."""

    buckets: Ints
    keys: Hashes
    slots: Ints
    counted: Mask


class Choices(NamedTuple):
    """Request i shows `arms[starts[i]:starts[i + 1]]`, which are pool positions, one a slot."""

    starts: Ints
    arms: Ints
    propensities: Floats  # the whole system's probability of that arm in that slot
