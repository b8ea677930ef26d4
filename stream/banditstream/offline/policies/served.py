"""Any of a worker's policies, replayed by the worker's own model and choosing."""

import numpy as np

from banditstream.arrays import Floats, Ints, Mask
from banditstream.formats.decisions import DEPLOY, LEARN
from banditstream.model import Chooser, ModelSpec, Requests, Totals, statistics
from banditstream.model.spec import CONTEXT_FREE_POLICIES
from banditstream.offline import choosing
from banditstream.offline.logs import Batch
from banditstream.offline.policies.interface import Chances
from banditstream.offline.policies.steps import steps


class Served:
    """A row in slot s is matched against slot s of the slate that a worker would fill."""

    def __init__(self, spec: ModelSpec, totals: Totals | None = None) -> None:
        self._spec, self._rng = spec, np.random.default_rng(spec.seed)
        self._chooser = Chooser(spec, (0.0, 1.0, 0.0))
        rows = np.zeros((0, statistics.row_width(spec.context_dim)))
        self._totals = totals or Totals.by_arm([], np.zeros((0, spec.arm_dim)), 0, rows, np.zeros(0))

    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        spec, live = self._spec, batch.live
        self._totals = with_pool(self._totals, batch)
        contexts = np.ones((len(batch), 1)) if spec.policy in CONTEXT_FREE_POLICIES else batch.contexts
        chances, is_solved = Chances(*np.empty((2, len(batch)))), False
        for rows in steps(batch, learnable, self._outcomes, spec.context_dim * spec.arm_dim):
            if not is_solved:
                self._chooser.load(self._totals)
            requests = self._requests(batch, contexts, rows)
            chances.deploy[rows] = best = self._last_picks(requests, DEPLOY) == live.shown[rows]
            if spec.policy.endswith("epsilon-greedy"):
                chances.learn[rows] = choosing.explored(best * 1.0, spec.epsilon, batch.pool_sizes[rows])
            else:
                chances.learn[rows] = self._last_picks(requests, LEARN) == live.shown[rows]
            is_matched = learnable[rows] & (self._rng.random(len(best)) < chances.learn[rows])
            matched = rows.start + np.flatnonzero(is_matched)
            is_solved = not len(matched)
            if not is_solved:
                self._learn(
                    contexts[matched], live.shown[matched], batch.slots[matched], batch.rewards[matched]
                )
        return chances

    def _last_picks(self, requests: Requests, bucket: int) -> Ints:
        choices = self._chooser.decide(requests._replace(buckets=np.full(len(requests.keys), bucket)))
        return choices.arms[choices.starts[1:] - 1]

    def _outcomes(self) -> float:
        totals = self._totals
        return float(totals.rows[totals.row_arm < totals.live, statistics.COUNT].sum())

    def _requests(self, batch: Batch, contexts: Floats, rows: slice) -> Requests:
        live, count = batch.live, rows.stop - rows.start
        starts = (
            live.starts[rows.start : rows.stop + 1] if len(live.starts) else np.zeros(count + 1, np.int64)
        )
        sizes = np.diff(starts) if len(live.starts) else len(live.arms)
        return Requests(
            contexts=contexts[rows],
            buckets=np.empty(0, np.int64),
            keys=self._rng.integers(2**64, size=count, dtype=np.uint64),
            slots=np.minimum(batch.slots[rows] + 1, sizes),
            counted=np.zeros(count, np.bool_),  # only a match was really shown
            candidate_starts=starts - starts[0],
            candidates=live.candidates[starts[0] : starts[-1]],
            deploy_probabilities=None,
        )

    def _learn(self, contexts: Floats, arms: Ints, slots: Ints, rewards: Floats) -> None:
        totals = self._totals
        count, known = len(totals.arms), len(totals.rows)
        keys = np.concatenate([totals.row_slot * count + totals.row_arm, slots * count + arms])
        keys, places = np.unique(keys, return_inverse=True)
        rows = np.zeros((len(keys), totals.rows.shape[1]))
        statistics.add_rows(rows, places[:known], totals.rows)
        statistics.add_outcomes(rows, places[known:], contexts, rewards, np.ones(len(arms)))
        self._totals = totals._replace(rows=rows, row_arm=keys % count, row_slot=keys // count)


def with_pool(totals: Totals, batch: Batch) -> Totals:
    """With the batch's arms as the pool. The others keep their statistics, as they may be offered again."""
    arms = batch.live.arms
    pool = [batch.arm_ids[arm] for arm in arms.tolist()]
    offered = set(pool)
    resting = [at for at, arm in enumerate(totals.arms) if arm not in offered]
    order = [*pool, *(totals.arms[at] for at in resting)]
    place = {arm: at for at, arm in enumerate(order)}
    features = batch.arm_features[arms, : totals.features.shape[1]]
    return totals._replace(
        arms=order,
        live=len(pool),
        features=np.concatenate([features, totals.features[resting]]),
        row_arm=np.array([place[arm] for arm in totals.arms], np.int64)[totals.row_arm],
    )
