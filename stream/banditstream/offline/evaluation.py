"""Estimate, in one or two passes over a log, what each of several policies would have earned."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from banditstream.arrays import Floats, Mask
from banditstream.errors import InputError
from banditstream.inference import NetworkPolicy
from banditstream.model import LinUCB
from banditstream.offline import estimators as fixed_estimators
from banditstream.offline.estimators import Accumulator, Estimate, Predictions, targets
from banditstream.offline.estimators.reward_model import RewardModel
from banditstream.offline.estimators.targets import Target
from banditstream.offline.logs import Batch, Log
from banditstream.offline.policies import Background, is_policy_name, make_policy
from banditstream.offline.replay import Replay

ESTIMATORS = ("replay", *fixed_estimators.ESTIMATORS)
Tested = str | NetworkPolicy | LinUCB | Target
_MAX_CELLS = 1 << 18  # rows × arms at a time, which stays near the CPU's cache


class _Slots:
    """An accumulator for each slot."""

    def __init__(self) -> None:
        self._slots: dict[int, Accumulator] = defaultdict(Accumulator)

    def add(self, batch: Batch, probabilities: Floats, predictions: Predictions | None = None) -> None:
        slots = np.flatnonzero(np.bincount(batch.slots)).tolist()
        for slot in slots:
            rows = slice(None) if len(slots) == 1 else batch.slots == slot
            self._slots[slot].add(
                batch.rewards[rows],
                batch.propensities[rows],
                probabilities[rows],
                None if batch.users is None else batch.users[rows],
                None
                if predictions is None
                else Predictions(predictions.shown[rows], predictions.policy[rows]),
            )

    def estimate(self, name: str, estimator: str) -> Estimate:
        def of(evidence: Accumulator) -> Estimate:
            # For a policy that does not learn, replay with matches weighted by 1/propensity is SNIPS.
            formula = estimator if estimator in fixed_estimators.ESTIMATORS else "snips"
            return replace(evidence.estimate(formula, name), estimator=estimator)

        whole = Accumulator()
        for evidence in self._slots.values():
            whole.merge(evidence)
        slots = {str(slot + 1): of(self._slots[slot]) for slot in sorted(self._slots)}
        return replace(of(whole), slots=slots if len(slots) > 1 else {})


class _Logging:
    def __init__(self) -> None:
        self._evidence = _Slots()

    def add(self, batch: Batch) -> None:
        self._evidence.add(batch, batch.propensities)

    def estimates(self, name: str, estimators: Sequence[str]) -> list[Estimate]:
        return [self._evidence.estimate(name, "mean")]


class _Learning:
    def __init__(self, replay: Replay) -> None:
        self._replay, self.add = replay, replay.add

    def estimates(self, name: str, estimators: Sequence[str]) -> list[Estimate]:
        result = self._replay.result(name)
        return [result.learn, result.deploy]


class _Fixed:
    def __init__(self, target: Target) -> None:
        self.rewards: RewardModel | None = None
        self._target, self._evidence = target, _Slots()
        self._had_choice = False

    def add(self, batch: Batch) -> None:
        self._had_choice |= len(batch.arm_ids) > 1 or bool(batch.pool_sizes.max() > 1)
        applies = self._target.applies(batch)
        for part in _compact(batch if applies is None else batch.take(applies)):
            offered = _offered(part)
            chances, shown = self._target.chances(part, offered), (np.arange(len(part)), part.live.shown)
            predictions = None
            if self.rewards is not None:
                expected = self.rewards.predict(part)
                # Scaled by the total, for the pools of which the log names only some arms.
                value = np.einsum("ij,ij->i", chances, expected) / np.maximum(chances.sum(axis=1), 1e-300)
                predictions = Predictions(expected[shown], value)
            self._evidence.add(part, chances[shown], predictions)

    def estimates(self, name: str, estimators: Sequence[str]) -> list[Estimate]:
        found = [self._evidence.estimate(name, estimator) for estimator in estimators]
        if isinstance(self._target, targets.Uniform) and not self._had_choice:
            lone = "no support: the log names only one arm; list the others as candidates"
            return [
                Estimate(policy=name, estimator=each.estimator, rows=each.rows).doubted(lone)
                for each in found
            ]
        for doubt in self._target.doubts():
            found = [estimate.doubted(doubt) for estimate in found]
        absent = f"no support: {self._target.absence}"
        return [estimate if estimate.rows else replace(estimate, flag=absent) for estimate in found]


def evaluate(
    log: Log,
    policies: Sequence[str] | Mapping[str, Tested] = (),
    estimators: Sequence[str] = ESTIMATORS,
    *,
    learn_fraction: float = 1.0,
    seed: int = 0,
    on_rows: Callable[[int], object] = lambda rows: None,
) -> list[Estimate]:
    """One estimate for each policy and estimator. Memory does not grow with the log. Raises InputError.

    A policy is text, as for `banditstream evaluate --policy`, or in a mapping from labels also a
    `NetworkPolicy`, a `LinUCB` (frozen as it is) or a `Target`. With none, they are `logging`, `random` and,
    if the log has such traffic, `shadow`. `on_rows` gets the rows read so far in each pass.
    """
    for unknown in set(estimators) - set(ESTIMATORS):
        raise InputError(f"unknown estimator {unknown!r}; choose from {', '.join(ESTIMATORS)}")
    if isinstance(policies, str):
        policies = [policies]
    names = policies or ("logging", "random", "shadow")
    labelled = names if isinstance(names, Mapping) else {name: name for name in names}
    background = Background(log)
    jobs = {label: _job(each, background, learn_fraction, seed) for label, each in labelled.items()}
    for label, job in jobs.items():
        if isinstance(job, _Learning) and "replay" not in estimators:
            raise InputError(f"{label} learns as it goes, so its only estimator is replay")

    def batches() -> Iterator[Batch]:
        rows = 0
        for batch in log:
            yield batch
            on_rows(rows := rows + len(batch))

    fixed = [job for job in jobs.values() if isinstance(job, _Fixed)]
    if fixed and {"dm", "dr"} & set(estimators):
        model = RewardModel(batches())
        for each in fixed:
            each.rewards = model
    for batch in batches():
        for job in jobs.values():
            job.add(batch)
    found = [estimate for label, job in jobs.items() for estimate in job.estimates(label, estimators)]
    return [estimate for estimate in found if policies or estimate.rows]


def _job(
    policy: Tested, background: Background, learn_fraction: float, seed: int
) -> _Logging | _Learning | _Fixed:
    log = background.log
    if isinstance(policy, NetworkPolicy):
        return _Fixed(targets.Trained(policy, log))
    if isinstance(policy, LinUCB):
        return _Fixed(targets.Greedy(policy, log))
    if isinstance(policy, Target):
        return _Fixed(policy)
    word = policy.strip().lower()
    if word in ("logging", "logged"):
        return _Logging()
    if word in ("random", "uniform", "shadow"):
        return _Fixed(targets.Shadow() if word == "shadow" else targets.Uniform())
    if word.startswith("arm:"):
        return _Fixed(targets.FixedArm(policy.partition(":")[2].strip()))
    if Path(policy).is_file() and not is_policy_name(policy):
        return _Fixed(targets.load_target(Path(policy), log))
    try:
        return _Learning(Replay(make_policy(policy, background, seed), learn_fraction, seed))
    except InputError as error:
        if is_policy_name(policy):
            raise
        raise InputError(
            f"{error}, and logging, shadow, arm:ID, or the path of a file (none has this name)"
        ) from None


def _compact(batch: Batch) -> Iterator[Batch]:
    """The batch in parts whose rows × live arms are few, and not far above their real candidates."""
    if not len(batch):
        return
    arms = len(batch.live.arms)
    step = max(1, _MAX_CELLS // arms)
    if len(batch) > 64 and arms > 8 * batch.pool_sizes.mean():
        step = min(step, len(batch) // 2)
    if len(batch) <= step:
        yield batch
        return
    for start in range(0, len(batch), step):
        yield from _compact(batch.take(slice(start, start + step)))


def _offered(batch: Batch) -> Mask:
    live = batch.live
    offered = np.full((len(batch), len(live.arms)), not len(live.starts))
    if len(live.starts):
        offered[np.repeat(np.arange(len(batch)), np.diff(live.starts)), live.candidates] = True
    return offered
