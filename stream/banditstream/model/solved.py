"""A model that is ready to decide, and that can add or change one arm for one arm's work."""

from collections.abc import Sequence

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.model.archive import Archive
from banditstream.model.context_free import context_free_state
from banditstream.model.kernels import ALPHA
from banditstream.model.posterior import ArmTerms, Posterior
from banditstream.model.slots import merge_slots
from banditstream.model.spec import CONTEXT_FREE_POLICIES, ModelSpec, Totals
from banditstream.model.state import blank_state, get_lanes, lanes_of, set_lanes

_AT_ONCE = 1 << 21  # numbers in each temporary array


class Solved:
    """`state` scores the live arms of the totals. Only arms with rows are solved: the rest share one blank.

    `information` is what a decision in each slot will teach, relative to a whole observation.
    """

    def __init__(self, spec: ModelSpec, totals: Totals) -> None:
        seen, row_arm = np.unique(totals.row_arm, return_inverse=True)
        self._places = {totals.arms[arm]: at for at, arm in enumerate(seen.tolist())}
        archive = Archive(spec, totals.archive, int(totals.row_slot.max(initial=0)) + 1)
        # The tuned priors still follow the features of all arms, and not those of the blank.
        unseen = np.delete(totals.features, seen, axis=0)
        archive.feature_moments[:, :-1] += np.stack([unseen, unseen**2]).sum(axis=1)
        archive.feature_moments[:, -1] += len(unseen) - 1
        features = np.vstack([totals.features[seen], np.zeros(spec.arm_dim)])
        few = totals._replace(
            arms=[*self._places, ""], features=features, live=0, row_arm=row_arm, archive=archive.flat
        )
        self._terms: ArmTerms | None = None
        if spec.policy in CONTEXT_FREE_POLICIES:
            rows, effects, _ = merge_slots(few, spec.context_dim, archive)
            rows[:-1][seen >= totals.live] = 0.0
            self._table, information = context_free_state(spec, rows)
            self.dim, alpha = 1, self._table[ALPHA]
        else:
            posterior = Posterior(spec, few, pool=totals.features)
            self._terms = posterior.arm_terms()
            effects, information = posterior.slot_effects, float(posterior.counts_open)
            self.dim, alpha = (
                spec.context_dim,
                0.0 if spec.policy.endswith("epsilon-greedy") else posterior.alpha,
            )
        self.alpha = float(alpha)
        self.information: Floats = information * effects**2
        self.state = blank_state(self.dim, totals.live, alpha, room=totals.live + totals.live // 8 + 8)
        self.place(self.state, np.arange(totals.live), totals.arms, totals.features)

    @property
    def beta(self) -> Floats:
        """A linear policy's shared coefficients: a row for each context feature."""
        assert self._terms is not None
        return self._terms.beta.reshape(self.dim, -1) * self._terms.used

    def coefficients(self, ids: Sequence[str], features: Floats) -> tuple[Floats, Floats]:
        """A linear policy's θ and Q of these arms."""
        assert self._terms is not None
        return self._terms.of(self._rows(ids), features)

    def _rows(self, ids: Sequence[str]) -> Ints:
        return np.array([self._places.get(arm, len(self._places)) for arm in ids], np.int64)

    def place(self, state: Floats, positions: Ints, ids: Sequence[str], features: Floats) -> None:
        """Write these arms into a state like `self.state`."""
        step = max(1, _AT_ONCE // (self.dim + features.shape[1]) ** 2)
        for first in range(0, len(positions), step):
            some = slice(first, min(first + step, len(positions)))
            if self._terms is None:
                values = get_lanes(self._table, self._rows(ids[some]))
            else:
                values = lanes_of(*self.coefficients(ids[some], features[some]))
            set_lanes(state, positions[some], values)
