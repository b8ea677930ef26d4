"""Policies that do not learn, as probabilities over each logged row's candidates."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from banditstream.arrays import Floats, Mask
from banditstream.errors import InputError
from banditstream.features.encoders import (
    Encoder,
    Ignored,
    Named,
    Vectors,
    check_features,
    meaning,
    stated_encoders,
)
from banditstream.inference import NetworkPolicy, Origin, is_policy_file, load_policy
from banditstream.model import LinUCB
from banditstream.offline.logs import Batch, Log


class Target(ABC):
    absence = ""  # why `applies` might hold for no row

    def applies(self, batch: Batch) -> Mask | None:
        """The rows that this policy is judged on, if not all."""
        return None

    @abstractmethod
    def chances(self, batch: Batch, offered: Mask) -> Floats:
        """The probability of each of `batch.live.arms` in the row's slot. `offered` has the same shape."""

    def doubts(self) -> list[str]:
        """Reasons, found so far, not to trust an estimate for this policy."""
        return []


class Uniform(Target):
    def chances(self, batch: Batch, offered: Mask) -> Floats:
        return offered / batch.pool_sizes[:, None]


class FixedArm(Target):
    """Always this arm, judged on the rows where it is a candidate."""

    def __init__(self, arm: str) -> None:
        self._arm, self.absence = arm, f"arm {arm!r} is never a candidate in the log"

    def applies(self, batch: Batch) -> Mask:
        holds = np.isin(batch.pools.arms, batch.live.arms[self._is_arm(batch)])
        in_pool: Mask = np.logical_or.reduceat(holds, batch.pools.starts[:-1])
        return in_pool[batch.pool_of]

    def chances(self, batch: Batch, offered: Mask) -> Floats:
        return (offered & self._is_arm(batch)).astype(np.float64)

    def _is_arm(self, batch: Batch) -> Mask:
        return np.array([arm == self._arm for arm in _live_ids(batch)])


class Shadow(Target):
    """What the worker would have shown, judged on the rows where another system decided."""

    absence = "the log has no shadow traffic (outcomes of impressions with `shown`)"

    def applies(self, batch: Batch) -> Mask:
        return np.zeros(len(batch), np.bool_) if batch.would_choose is None else batch.would_choose >= 0

    def chances(self, batch: Batch, offered: Mask) -> Floats:
        return np.where(np.asarray(batch.would_choose)[:, None] == batch.live.arms, 1.0, 0.0)


class Function(Target):
    """Your own policy: `function(contexts, arm_ids)` gives (rows, arms) weights, scaled here to sum to 1."""

    def __init__(self, function: Callable[[Floats, Sequence[str]], ArrayLike]) -> None:
        self._function = function

    def chances(self, batch: Batch, offered: Mask) -> Floats:
        weights = np.asarray(self._function(batch.contexts, _live_ids(batch)), np.float64)
        if weights.shape != offered.shape:
            raise InputError(f"the policy gave the shape {weights.shape}, not (rows, arms) = {offered.shape}")
        weights = np.where(offered, weights, 0)
        totals = weights.sum(axis=1, keepdims=True)
        for row in np.flatnonzero((weights < 0).any(axis=1) | ~((totals > 0) & (totals < np.inf))[:, 0])[:1]:
            raise InputError(f"{batch.where(row)}: the policy's weights must be finite, ≥ 0 and not all 0")
        return weights / totals  # type: ignore[no-any-return]


class _Scoring(Target):
    """A model that scores arms. Where it can score no candidate it picks at random, as a worker does."""

    _blind = 0

    def _among(self, scores: Floats, offered: Mask) -> Floats:
        scores[~offered] = -np.inf
        blind = np.flatnonzero(np.isneginf(scores.max(axis=1)))
        scores[blind] = np.where(offered[blind], 0, -np.inf)
        self._blind += len(blind)
        return scores

    def doubts(self) -> list[str]:
        return [f"the policy knows none of the candidates on {self._blind:,} rows"] * bool(self._blind)


class Greedy(_Scoring):
    """A LinUCB model as the deploy bucket serves it: slots in order of the mean, and ties at random."""

    def __init__(self, model: LinUCB, log: Log, name: str = "the model") -> None:
        spec, (context, arm) = model.spec, _encoders_of(log)
        _check_sizes("the model", spec.context_dim, spec.arm_dim, log)
        arm = (arm or Vectors(spec.arm_dim)) if spec.arm_dim else Ignored()
        fix = "give --config the settings that it was learned with"
        check_features(name, model.encoding, context or Vectors(spec.context_dim), arm, fix)
        self._model = LinUCB.from_totals(model.spec, model.totals())
        self._own = set(self._model.arms)

    def chances(self, batch: Batch, offered: Mask) -> Floats:
        model, ids = self._model, _live_ids(batch)
        if model.spec.arm_dim and batch.arm_features.shape[1]:
            for gone in set(model.arms) - self._own - set(ids):
                model.retire_arm(gone)
            present = set(model.arms)
            for arm, features in zip(ids, batch.arm_features[batch.live.arms], strict=True):
                if arm not in present:
                    model.add_arm(arm, features)
        column = {arm: at for at, arm in enumerate(model.arms)}
        means = np.pad(model.score(batch.contexts)[0], ((0, 0), (0, 1)), constant_values=-np.inf)
        scores = self._among(means[:, [column.get(arm, -1) for arm in ids]], offered)
        ranks = np.minimum(batch.slots, len(ids) - 1)
        level = np.take_along_axis(np.sort(scores, axis=1), -1 - ranks[:, None], axis=1)
        tied = (scores == level) & offered
        return tied / tied.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


class Trained(_Scoring):
    """A BanditNet policy as a worker serves it: the first slot is drawn, and the rest are ranked."""

    def __init__(self, policy: NetworkPolicy, log: Log) -> None:
        ours, theirs = policy.origin, origin_of(log)
        self._policy, self._seen = policy, ours.log_digest == theirs.log_digest
        self._columns: slice | list[int] = slice(None)
        if ours.context_encoding != theirs.context_encoding or (
            policy.arm_dim and log.arm_dim and ours.arm_encoding != theirs.arm_encoding
        ):
            raise InputError(
                "this log's features are encoded differently from those the policy was trained on. "
                "Give --config the same feature schema; `train` saves one it proposed as POLICY.features.toml"
            )
        if ours.columns and theirs.columns:
            names = [name.casefold() for name in theirs.columns]
            for missing in (name for name in ours.columns if name.casefold() not in names):
                raise InputError(f"the policy needs the feature column {missing!r}, which {log.name} lacks")
            self._columns = [names.index(name.casefold()) for name in ours.columns]
        width = len(self._columns) if isinstance(self._columns, list) else None
        _check_sizes("the policy", log.context_dim if width else policy.context_dim, policy.arm_dim, log)

    def chances(self, batch: Batch, offered: Mask) -> Floats:
        features = batch.arm_features[batch.live.arms] if batch.arm_features.shape[1] else None
        scores = self._policy.pool_scores(batch.contexts[:, self._columns], _live_ids(batch), features)
        scores = self._among(scores, offered)
        chances: Floats = softmax(scores, axis=1)
        # Slot s gets the arm ranked s if the first slot drew one above it, and otherwise the one before.
        lower = np.flatnonzero((batch.slots > 0) & (batch.slots < batch.pools.sizes()[batch.pool_of]))
        slots, each = batch.slots[lower], np.arange(len(lower))
        order = np.lexsort((-scores[lower], ~offered[lower]))
        above = np.take_along_axis(chances[lower], order, axis=1).cumsum(axis=1)[each, slots - 1].clip(max=1)
        chances[lower] = 0
        chances[lower, order[each, slots]], chances[lower, order[each, slots - 1]] = above, 1 - above
        return chances

    def doubts(self) -> list[str]:
        return super().doubts() + ["the policy was trained on this log, which flatters it"] * self._seen


def load_target(path: Path, log: Log) -> Target:
    """A file from `train`, or a model file. Raises `InputError` if it was learned on other features."""
    if is_policy_file(path):
        return Trained(load_policy(path), log)
    return Greedy(LinUCB.load(path), log, str(path))


def origin_of(log: Log) -> Origin:
    """What a policy trained on `log` must remember in order to be used on the right inputs."""
    context, arm = map(meaning, _encoders_of(log))
    head = next(iter(log)).take(slice(256))
    content = b"".join(
        column.tobytes() for column in (np.sort(head.contexts), head.rewards, head.propensities)
    )
    digest = hashlib.sha256(content + "\n".join(head.arm_ids[arm] for arm in head.arms).encode())
    return Origin(tuple(log.feature_names), context, arm if log.arm_dim else "", digest.hexdigest()[:16])


def _encoders_of(log: Log) -> tuple[Encoder | None, Encoder | None]:
    """Of contexts and of arm features: proposed or stated. None where vectors came as they were."""
    context, arm = stated_encoders(log.options.settings)
    return Named(log.schema) if log.schema else context, Named(log.arm_schema) if log.arm_schema else arm


def _live_ids(batch: Batch) -> list[str]:
    return [batch.arm_ids[arm] for arm in batch.live.arms.tolist()]


def _check_sizes(what: str, context_dim: int, arm_dim: int, log: Log) -> None:
    if context_dim != log.context_dim:
        raise InputError(f"{what} takes {context_dim} context features, and {log.name} has {log.context_dim}")
    if arm_dim and log.arm_dim and arm_dim != log.arm_dim:
        raise InputError(f"{what} takes {arm_dim} arm features, and {log.name} has {log.arm_dim}")
