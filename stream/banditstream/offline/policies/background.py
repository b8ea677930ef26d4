"""What some of the paper's policies know before the replay starts. Each part is worked out when needed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse, special

from banditstream.arrays import Floats, Ints
from banditstream.features.conjoint_bilinear import fit_bilinear, with_constant
from banditstream.offline.logs import ArmTally, Log

_SEGMENTS = 5
_SEGMENT_ROWS = 20_000
_WARM_CELLS = 10_000_000


@dataclass(frozen=True)
class Tastes:
    """The offline bilinear model, which says how much more than the average user this one likes an arm."""

    weights: Floats
    average_user: Floats
    ctr: float

    def by_arm(self, features: Floats) -> Floats:
        """One row an arm: the log-odds' weights on the context and on 1, then the average user's CTR."""
        odds = with_constant(features) @ self.weights.T
        return np.column_stack([odds, special.expit(odds[:, :-1] @ self.average_user + odds[:, -1])])


class Background:
    """The bilinear model is fitted to rows before `split`, which is a tenth of the log by default.

    Hindsight covers the rows from `split` on if one is given, and otherwise all of them.
    """

    def __init__(self, log: Log, split: int | None = None) -> None:
        self.log, self._split = log, split

    @cached_property
    def warm_rows(self) -> int:
        rows = self.log.summary.rows // 10 if self._split is None else self._split
        return max(1, min(rows, _WARM_CELLS // self.log.context_dim))

    @cached_property
    def tastes(self) -> Tastes:
        batches = list(self.log.between(0, self.warm_rows))
        contexts, arms, rewards = (
            np.concatenate([getattr(batch, name) for batch in batches])
            for name in ("contexts", "arms", "rewards")
        )
        weights = fit_bilinear(sparse.csr_array(contexts), batches[-1].arm_features, arms, rewards)
        return Tastes(weights, contexts.mean(axis=0), float(rewards.mean()))

    @cached_property
    def first_contexts(self) -> Floats:
        return np.concatenate([batch.contexts for batch in self.log.between(0, _SEGMENT_ROWS)])

    @cached_property
    def membership_columns(self) -> Ints | None:
        """Where the context holds cluster memberships, as in R6A: the varying columns, if they sum to 1."""
        columns = np.flatnonzero(np.ptp(self.first_contexts, axis=0) > 0)
        shares = self.first_contexts[:, columns]
        return (
            columns if np.mean(np.abs(shares.sum(axis=1) - 1) < 0.01) > 0.99 and shares.min() >= 0 else None
        )

    @cached_property
    def centres(self) -> Floats:
        """A user's segment is the nearest of these: the largest membership, or else a k-means cluster."""
        if self.membership_columns is not None:
            return np.eye(self.log.context_dim)[self.membership_columns]
        from sklearn.cluster import KMeans

        clusters = min(_SEGMENTS, len(np.unique(self.first_contexts, axis=0)))
        return np.asarray(
            KMeans(clusters, n_init=3, random_state=0).fit(self.first_contexts).cluster_centers_
        )

    @cached_property
    def hindsight(self) -> Floats:
        """Each arm's CTR, weighted by the propensities; −∞ for one that was never shown."""
        tally = ArmTally()
        for batch in self.log.between(self._split or 0):
            tally.add(batch, 1 / batch.propensities)
        return np.nan_to_num(tally.ctrs(), nan=-np.inf)
