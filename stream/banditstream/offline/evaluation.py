"""Estimate, in up to three passes over a log, what each of several policies would have earned."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from banditstream.errors import InputError
from banditstream.inference import NetworkPolicy
from banditstream.model import LinUCB
from banditstream.offline import choosing
from banditstream.offline import estimators as fixed_estimators
from banditstream.offline.estimators import Estimate, Predictions, targets
from banditstream.offline.estimators.estimate import cross_checked
from banditstream.offline.estimators.reward_model import RewardModel
from banditstream.offline.estimators.screening import Screening
from banditstream.offline.estimators.slates import SlateEvidence
from banditstream.offline.estimators.targets import Target
from banditstream.offline.logs import Batch, Log
from banditstream.offline.policies import Background, check_policy, is_policy_name, make_policy
from banditstream.offline.replay import Replay
from banditstream.offline.screened import ScreenedLog, as_log, by_visit, screen

ESTIMATORS = ("replay", *fixed_estimators.ESTIMATORS)
Tested = str | NetworkPolicy | LinUCB | Target
_BLIND = (targets.Uniform, targets.FixedArm, targets.Shadow)  # to the context


class _Logging:
    def __init__(self) -> None:
        self._evidence = SlateEvidence()

    def add(self, batch: Batch) -> None:
        certain = np.ones(len(batch))  # its own rows all weigh the same, whatever their propensities
        self._evidence.add(replace(batch, propensities=certain), certain)

    def estimates(self, name: str, estimators: Sequence[str]) -> list[Estimate]:
        return [_renamed(self._evidence.estimate("snips", name), "mean")]


class _Learning:
    def __init__(self, replay: Replay) -> None:
        self._replay, self.add = replay, replay.add

    def estimates(self, name: str, estimators: Sequence[str]) -> list[Estimate]:
        result = self._replay.result(name)
        return [result.learn, result.deploy]


class _Fixed:
    def __init__(self, target: Target) -> None:
        self.rewards: RewardModel | None = None
        self.target, self._evidence = target, SlateEvidence()
        self._had_choice = False

    def add(self, batch: Batch) -> None:
        self._had_choice |= len(batch.arm_ids) > 1 or bool(batch.pool_sizes.max() > 1)
        applies = self.target.applies(batch)
        for _, part, offered in choosing.dense(batch if applies is None else batch.take(applies)):
            chances, shown = self.target.chances(part, offered), (np.arange(len(part)), part.live.shown)
            predictions = None
            if self.rewards is not None:
                expected = self.rewards.predict(part)
                # Scaled by the total, for the pools of which the log names only some arms.
                value = np.einsum("ij,ij->i", chances, expected) / np.maximum(chances.sum(axis=1), 1e-300)
                predictions = Predictions(expected[shown], value)
            self._evidence.add(part, chances[shown], predictions)

    def estimates(self, name: str, estimators: Sequence[str]) -> list[Estimate]:
        known = fixed_estimators.ESTIMATORS if self.rewards else ("ips", "snips")
        checked = dict(
            zip(known, cross_checked([self._evidence.estimate(e, name) for e in known]), strict=True)
        )
        # For a policy that does not learn, replay with matches weighted by 1/propensity is SNIPS.
        checked["replay"] = _renamed(checked["snips"], "replay")
        found = [checked[estimator] for estimator in estimators]
        if isinstance(self.target, targets.Uniform) and not self._had_choice:
            lone = "no support: the log names only one arm; list the others as candidates"
            return [
                Estimate(policy=name, estimator=each.estimator, rows=each.rows).doubted(lone)
                for each in found
            ]
        for doubt in self.target.doubts():
            found = [estimate.doubted(doubt) for estimate in found]
        absent = f"no support: {self.target.absence}"
        return [estimate if estimate.rows else replace(estimate, flag=absent) for estimate in found]


def evaluate(
    log: Log | Any,
    policies: Sequence[str] | Mapping[str, Tested] = (),
    estimators: Sequence[str] = ESTIMATORS,
    *,
    learn_fraction: float = 1.0,
    seed: int = 0,
    on_rows: Callable[[int], object] = lambda rows: None,
) -> list[Estimate]:
    """One estimate for each policy and estimator. Memory does not grow with the log. Raises InputError.

    `log` may be a pandas or Polars frame. A policy is text, as for `banditstream evaluate --policy`, or in
    a mapping from labels also a `NetworkPolicy`, a `LinUCB` (frozen as it is) or a `Target`. With none, they
    are `logging`, `random` and, if the log has such traffic, `shadow`. `on_rows` gets the rows read so far in
    each pass.
    """
    for unknown in set(estimators) - set(ESTIMATORS):
        raise InputError(f"unknown estimator {unknown!r}; choose from {', '.join(ESTIMATORS)}")
    if isinstance(policies, str):
        policies = [policies]
    names = policies or ("logging", "random", "shadow")
    labelled = names if isinstance(names, Mapping) else {name: name for name in names}
    log = as_log(log)
    jobs = {label: _job(each, log) for label, each in labelled.items()}
    if all(isinstance(job, _Logging) for job in jobs.values()):
        log = log.without_propensities()
    fixed = [job for job in jobs.values() if isinstance(job, _Fixed)]
    learners = [label for label, job in jobs.items() if isinstance(job, str)]
    for label in learners if "replay" not in estimators else ():
        raise InputError(f"{label} learns as it goes, so its only estimator is replay")
    needs_model = bool(fixed and {"dm", "dr"} & set(estimators))
    reads_contexts = needs_model or learners or any(not isinstance(job.target, _BLIND) for job in fixed)
    screened = screen(log, on_rows) if reads_contexts else ScreenedLog(log, Screening())

    background = Background(screened)
    running = {
        label: _Learning(Replay(make_policy(job, background, seed), learn_fraction, seed))
        if isinstance(job, str)
        else job
        for label, job in jobs.items()
    }
    if needs_model:
        model = RewardModel(by_visit(screened, on_rows), screened.typical)
        for each in fixed:
            each.rewards = model
    for batch in by_visit(screened, on_rows):
        for job in running.values():
            job.add(batch)
    found = [estimate for label, job in running.items() for estimate in job.estimates(label, estimators)]
    return [
        screened.screening.noted_in(estimate) if reads_contexts else estimate
        for estimate in found
        if policies or estimate.rows
    ]


def _job(policy: Tested, log: Log) -> _Logging | _Fixed | str:
    """A policy that learns stays a name, since it must be made from the screened log."""
    log = log.unscreened if isinstance(log, ScreenedLog) else log
    if isinstance(policy, NetworkPolicy):
        return _Fixed(targets.Trained(policy, log))
    if isinstance(policy, LinUCB):
        return _Fixed(targets.Greedy(policy, log))
    if isinstance(policy, Target):
        return _Fixed(policy.on(log) if isinstance(policy, targets.Function) else policy)
    word = policy.strip().lower()
    if word in ("logging", "logged"):
        return _Logging()
    if word in ("random", "uniform", "shadow"):
        return _Fixed(targets.Shadow() if word == "shadow" else targets.Uniform())
    if word.startswith("arm:"):
        return _Fixed(targets.FixedArm(policy.partition(":")[2].strip()))
    if Path(policy).is_file() and not is_policy_name(policy):
        return _Fixed(targets.load_target(Path(policy), log))
    check_policy(policy, ", and logging, shadow, arm:ID, or the path of a file (none has this name)")
    return policy


def _renamed(estimate: Estimate, estimator: str) -> Estimate:
    slots = {slot: replace(each, estimator=estimator) for slot, each in estimate.slots.items()}
    return replace(estimate, estimator=estimator, slots=slots)
