"""What replay asks of a policy, and an adapter for one that decides an event at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from banditstream.arrays import Floats, Mask
from banditstream.errors import InputError
from banditstream.offline.logs import Batch


class Chances(NamedTuple):
    """For each row, the probability that the policy would have shown the logged arm in its slot."""

    learn: Floats  # in the learning bucket, which explores
    deploy: Floats  # in the deployment bucket, which shows the best estimate


class Policy(Protocol):
    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        """Decide each row in turn, and learn from it only if it is `learnable` and its arm was chosen."""


@runtime_checkable
class EventPolicy(Protocol):
    """The simplest policy to write. `banditstream.LinUCB` is one.

    Two more methods are called if they exist: `add_arm(arm, features)` before an arm is first offered, and
    `best(context, candidates)` for the deployment bucket, which otherwise shows what `choose` gives.
    """

    def choose(self, context: Floats, candidates: Sequence[str]) -> str | int: ...

    def learn(self, context: Floats, arm: str, reward: float) -> None: ...


class Stepwise:
    """An `EventPolicy` as a `Policy`. It fills a slate by choosing again among the arms that are left."""

    def __init__(self, policy: EventPolicy) -> None:
        self._policy = policy
        self._added: set[int] = set()

    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        policy, best = self._policy, getattr(self._policy, "best", None)
        pools = {pool: self._offer(batch, pool) for pool in dict.fromkeys(batch.pool_of.tolist())}
        chances = Chances(np.zeros(len(batch)), np.zeros(len(batch)))
        for row, context in enumerate(batch.contexts):
            candidates, logged = pools[batch.pool_of[row]], batch.arm_ids[batch.arms[row]]
            chosen = _in_slot(policy.choose, batch, row, candidates)
            deployed = chosen if best is None else _in_slot(best, batch, row, candidates)
            chances.learn[row], chances.deploy[row] = chosen == logged, deployed == logged
            if chosen == logged and learnable[row]:
                policy.learn(context, logged, float(batch.rewards[row]))
        return chances

    def _offer(self, batch: Batch, pool: int) -> tuple[str, ...]:
        arms = batch.pools.members(pool).tolist()
        if add_arm := getattr(self._policy, "add_arm", None):
            for arm in arms:
                if arm not in self._added:
                    add_arm(batch.arm_ids[arm], batch.arm_features[arm])
            self._added.update(arms)
        return tuple(batch.arm_ids[arm] for arm in arms)


def _in_slot(
    choose: Callable[[Floats, Sequence[str]], object], batch: Batch, row: int, candidates: Sequence[str]
) -> str:
    slot = min(batch.slots[row], len(candidates) - 1)
    while True:
        arm = str(choose(batch.contexts[row], candidates))
        if arm not in candidates:
            raise InputError(f"{batch.where(row)}: the policy chose {arm!r}, which is not a candidate")
        if not slot:
            return arm
        candidates, slot = tuple(other for other in candidates if other != arm), slot - 1
