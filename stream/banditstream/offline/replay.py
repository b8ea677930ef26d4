"""Replay evaluation (Li et al. 2010, Algorithm 3): what a policy that learns would have earned."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from banditstream.errors import InputError
from banditstream.offline.estimators import Accumulator, Estimate
from banditstream.offline.logs import ArmTally, Batch, Log
from banditstream.offline.policies import Background, EventPolicy, Policy, Stepwise, make_policy
from banditstream.offline.screened import as_log, by_visit, screen


class ReplayResult(NamedTuple):
    learn: Estimate  # the learning bucket; its estimator is "replay"
    deploy: Estimate  # the deployment bucket; its estimator is "replay-deploy"
    arms: ArmTally  # the learning bucket, by arm


class Replay:
    """One policy's walk through a log, batch by batch.

    A match counts with weight 1/propensity, so small pools and favoured arms, which match more often, do
    not count for more. The policy learns from `learn_fraction` of the matches. Those of a favoured arm
    are thinned to the rate of a uniform log, so that it does not learn the logging policy's habits.
    """

    def __init__(self, policy: Policy | EventPolicy, learn_fraction: float = 1.0, seed: int = 0) -> None:
        if not 0 <= learn_fraction <= 1:
            raise InputError(f"the fraction to learn from must be from 0 to 1, not {learn_fraction}")
        self._policy = Stepwise(policy) if isinstance(policy, EventPolicy) else policy
        self._learn_fraction = learn_fraction
        self._rng = np.random.default_rng([seed, 1])  # not the stream of a policy with the same seed
        self._learn, self._deploy, self._arms = Accumulator(), Accumulator(), ArmTally()

    def add(self, batch: Batch) -> None:
        favour = np.maximum(batch.propensities * batch.pool_sizes, 1)
        chances = self._policy.replay(batch, self._rng.random(len(batch)) * favour < self._learn_fraction)
        self._learn.add(batch.rewards, batch.propensities, chances.learn, batch.users)
        self._deploy.add(batch.rewards, batch.propensities, chances.deploy, batch.users)
        self._arms.add(batch, chances.learn / batch.propensities)

    @property
    def evidence(self) -> dict[str, Accumulator]:
        return {"learn": self._learn, "deploy": self._deploy}

    def result(self, name: str) -> ReplayResult:
        return ReplayResult(
            replace(self._learn.estimate("snips", name), estimator="replay"),
            replace(self._deploy.estimate("snips", name), estimator="replay-deploy"),
            self._arms,
        )


def walk(replays: Iterable[Replay], batches: Iterable[Batch], on_rows: Callable[[int], object]) -> None:
    """Read each batch once, for all the replays."""
    replays = list(replays)
    for batch in by_visit(batches, on_rows):
        for each in replays:
            each.add(batch)


def evaluate_by_replay(
    log: Log | Any,
    policies: Sequence[str] | Mapping[str, str | Policy | EventPolicy],
    *,
    learn_fraction: float = 1.0,
    seed: int = 0,
    on_rows: Callable[[int], object] = lambda rows: None,
) -> dict[str, ReplayResult]:
    """Replay every policy over `log`, which may be a frame, in constant memory. Raises `InputError`.

    `policies` are names for `make_policy`, such as "random" or "linucb-hybrid:alpha=0.3", or a mapping
    from labels to names or to your own policies. `on_rows` gets the count of rows done so far. An estimate
    that the log cannot support has no value, and a flag that says why.
    """
    log = screen(as_log(log), on_rows)
    background = Background(log)
    labelled = policies if isinstance(policies, Mapping) else {name: name for name in policies}
    replays = {
        label: Replay(
            make_policy(each, background, seed) if isinstance(each, str) else each, learn_fraction, seed
        )
        for label, each in labelled.items()
    }
    walk(replays.values(), log, on_rows)
    results, noted = {label: each.result(label) for label, each in replays.items()}, log.screening.noted_in
    return {
        label: ReplayResult(noted(learn), noted(deploy), arms)
        for label, (learn, deploy, arms) in results.items()
    }
