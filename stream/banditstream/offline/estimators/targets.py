"""Policies that do not learn, as probabilities over each logged row's candidates."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from banditstream import frames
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
from banditstream.offline import choosing
from banditstream.offline.logs import Batch, Log

_Places = slice | list[int]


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
        self._has_slates = False

    def applies(self, batch: Batch) -> Mask:
        holds = np.isin(batch.pools.arms, batch.live.arms[self._is_arm(batch)])
        in_pool: Mask = np.logical_or.reduceat(holds, batch.pools.starts[:-1])
        return in_pool[batch.pool_of]

    def chances(self, batch: Batch, offered: Mask) -> Floats:
        self._has_slates |= bool(batch.slots.any())
        return (offered & self._is_arm(batch)).astype(np.float64)

    def doubts(self) -> list[str]:
        return ["no slate shows one arm in every slot, so go by the slots"] * self._has_slates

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
    """Your own policy: `function(contexts, arm_ids)` gives (rows, arms) weights, scaled here to sum to 1.

    A frame of weights names each column for its arm. Slates are filled as for a trained policy.
    """

    def __init__(self, function: Callable[[Floats, Sequence[str]], ArrayLike]) -> None:
        self._function = function

    def on(self, log: Log) -> Function:
        """Given only the log's own columns: whether its reader adds a constant depends on the values."""
        return Function(lambda contexts, arms: self._function(contexts[:, _own_columns(log)], arms))

    def chances(self, batch: Batch, offered: Mask) -> Floats:
        given = self._function(batch.contexts, ids := _live_ids(batch))
        is_named = frames.is_frame(given) and not _only_numbered(given, ids)
        weights = frames.numbers(given, ids) if is_named else np.asarray(given, np.float64)
        if weights.shape != offered.shape:
            raise InputError(f"the policy gave the shape {weights.shape}, not (rows, arms) = {offered.shape}")
        weights = np.where(offered, weights, 0)
        totals = weights.sum(axis=1, keepdims=True)
        for row in np.flatnonzero((weights < 0).any(axis=1) | ~((totals > 0) & (totals < np.inf))[:, 0])[:1]:
            raise InputError(f"{batch.where(row)}: the policy's weights must be finite, ≥ 0 and not all 0")
        with np.errstate(divide="ignore"):
            return choosing.drawn(np.log(weights), offered, batch.slots)


class _Scoring(Target):
    """A model that scores arms. It scores a new one by its features, or else as the average arm."""

    _blind = 0

    def _count_blind(self, known: Container[str], ids: list[str], offered: Mask) -> None:
        is_known = np.array([arm in known for arm in ids])
        self._blind += int(np.count_nonzero(~(offered & is_known).any(axis=1)))

    def doubts(self) -> list[str]:
        return [f"the policy knows none of the candidates on {self._blind:,} rows"] * bool(self._blind)


class Greedy(_Scoring):
    """A LinUCB model as the deploy bucket serves it: slots in order of the mean, and ties at random."""

    def __init__(self, model: LinUCB, log: Log, name: str = "the model") -> None:
        spec, (context, arm) = model.spec, _encoders_of(log)
        self._columns, self._arm_columns = _places(
            "the model", model.context_names or spec.context_dim, model.arm_names or spec.arm_dim, log
        )
        arm = (arm or Vectors(spec.arm_dim)) if spec.arm_dim else Ignored()
        fix = "give --config the settings that it was learned with"
        check_features(name, model.encoding, context or Vectors(spec.context_dim), arm, fix)
        self._model = LinUCB.from_totals(model.spec, model.totals())
        self._own = set(map(str, self._model.arms))

    def chances(self, batch: Batch, offered: Mask) -> Floats:
        model, ids = self._model, _live_ids(batch)
        has_features = bool(model.spec.arm_dim and batch.arm_features.shape[1])
        if has_features or not model.spec.arm_dim:
            for gone in set(model.arms) - self._own - set(ids):
                model.retire_arm(gone)
            present = set(model.arms)
            for arm, features in zip(ids, batch.arm_features[batch.live.arms], strict=True):
                if arm not in present:
                    model.add_arm(arm, features[self._arm_columns] if has_features else None)
        if not has_features:
            self._count_blind(self._own, ids, offered)
        column = {arm: at for at, arm in enumerate(model.arms)}
        means = np.pad(
            model.score(batch.contexts[:, self._columns])[0], ((0, 0), (0, 1)), constant_values=-np.inf
        )
        return choosing.ranked(means[:, [column.get(arm, -1) for arm in ids]], offered, batch.slots)


class Trained(_Scoring):
    """A BanditNet policy as a worker serves it: the first slot is drawn, and the rest are ranked."""

    def __init__(self, policy: NetworkPolicy, log: Log) -> None:
        ours, theirs = policy.origin, origin_of(log)
        self._policy, self._seen = policy, ours.log_digest == theirs.log_digest
        if policy.candidate_dim and not log.candidate_dim:
            raise InputError(f"the policy takes features of each candidate, and {log.name} has none")
        if (
            ours.context_encoding != theirs.context_encoding
            or (policy.arm_dim and log.arm_dim and ours.arm_encoding != theirs.arm_encoding)
            or (policy.candidate_dim and _candidate_meaning(ours) != _candidate_meaning(theirs))
        ):
            raise InputError(
                "this log's features are encoded differently from those the policy was trained on. "
                "Give --config the same feature schema; `train` saves one it proposed as POLICY.features.toml"
            )
        context = (ours.columns or policy.context_dim) if policy.reads_context else log.context_dim
        self._columns, self._arm_columns = _places(
            "the policy", context, ours.arm_columns or policy.arm_dim, log
        )
        if not policy.reads_context:
            self._columns = [0] * policy.context_dim
        self._known = set(policy.arms)

    def chances(self, batch: Batch, offered: Mask) -> Floats:
        ids, features = _live_ids(batch), None
        if self._policy.arm_dim and batch.arm_features.shape[1]:
            features = batch.arm_features[batch.live.arms][:, self._arm_columns]
        else:
            self._count_blind(self._known, ids, offered)
        scores = self._policy.pool_scores(
            batch.contexts[:, self._columns], ids, features, choosing.offers(batch)
        )
        return choosing.drawn(scores, offered, batch.slots)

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
    given = head.contexts[:, _own_columns(log)]
    content = b"".join(column.tobytes() for column in (np.sort(given), head.rewards, head.propensities))
    digest = hashlib.sha256(content + "\n".join(head.arm_ids[arm] for arm in head.arms).encode())
    stated = log.options.settings and log.options.settings.features
    return Origin(
        columns=tuple(log.feature_names),
        context_encoding=context,
        arm_encoding=arm if log.arm_dim else "",
        log_digest=digest.hexdigest()[:16],
        arm_columns=_arm_columns(log),
        context_schema=log.schema or (stated and stated.context) or None,
        arm_schema=(log.arm_schema or (stated and stated.arm) or None) if log.arm_dim else None,
        candidate_schema=log.candidate_schema or (stated and stated.candidate) or None,
    )


def _candidate_meaning(origin: Origin) -> str:
    return meaning(Named(origin.candidate_schema, "candidate") if origin.candidate_schema else None)


def _own_columns(log: Log) -> slice:
    """Without a constant that the reader added."""
    return slice(int("" in log.feature_names), None)


def _arm_columns(log: Log) -> tuple[str, ...]:
    is_table = log.options.arms_table is not None and not meaning(_encoders_of(log)[1])
    return tuple(log.arm_names) if is_table else ()


def _places(
    what: str, context: Sequence[str] | int, arm: Sequence[str] | int, log: Log
) -> tuple[_Places, _Places]:
    """Where the log has the context and arm features that a model takes, given their names or number."""

    def find(side: str, wanted: Sequence[str] | int, present: Sequence[str], width: int) -> _Places:
        if present and not isinstance(wanted, int):
            names = [name.casefold() for name in present]
            for missing in (name for name in wanted if name.casefold() not in names):
                raise InputError(f"{what} needs the feature column {missing!r}, which {log.name} lacks")
            return [names.index(name.casefold()) for name in wanted]
        count = wanted if isinstance(wanted, int) else len(wanted)
        if "" in present and count == width - 1:
            return slice(1, None)
        if count and width and count != width:
            raise InputError(f"{what} takes {count} {side} features, and {log.name} has {width}")
        return slice(None)

    return find("context", context, log.feature_names, log.context_dim), find(
        "arm", arm, _arm_columns(log), log.arm_dim
    )


def _encoders_of(log: Log) -> tuple[Encoder | None, Encoder | None]:
    """Of contexts and of arm features: proposed or stated. None where vectors came as they were."""
    context, arm = stated_encoders(log.options.settings)
    return Named(log.schema) if log.schema else context, Named(log.arm_schema) if log.arm_schema else arm


def _only_numbered(frame: object, ids: list[str]) -> bool:
    """Whether the columns have the names that pandas or Polars makes up, which are not the arms'."""
    names = frames.names(frame)
    return frames.is_unnamed(frame) and not set(ids) <= set(names)


def _live_ids(batch: Batch) -> list[str]:
    return [batch.arm_ids[arm] for arm in batch.live.arms.tolist()]
