"""Which model the settings ask for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import msgspec
import numpy as np

from banditstream.arrays import Floats, Hashes
from banditstream.errors import SettingsError
from banditstream.features.encoders import Encoder, Value, encoders, model_spec
from banditstream.features.schema import entries, parse_schema
from banditstream.features.sparse import Values, encode_arms, encode_contexts
from banditstream.model import ModelSpec
from banditstream.model.wide.rows import Sparse
from banditstream.model.wide.spec import WideSpec
from banditstream.settings import Settings

Spec = ModelSpec | WideSpec


class AsItComes:
    """Stands where the exact model has an encoder. It makes no columns, and checks arms' features."""

    dim, plain, fingerprint = 0, False, "wide"

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()

    def encode(self, values: Sequence[Value]) -> tuple[Floats, dict[int, str]]:
        return np.zeros((len(values), 0)), encode_arms(Values.of(list(map(msgspec.json.encode, values))))[1]


def is_wide(settings: Settings) -> bool:
    """Unless the settings fix the exact model's columns. Only the wide model takes candidates' features."""
    model, features = settings.model, settings.features
    return bool(features.candidate) or not (
        model.context_dim or model.arm_dim or features.context or features.arm or features.file
    )


def chosen_spec(settings: Settings) -> Spec:
    """Raises `SettingsError`."""
    if not is_wide(settings):
        return model_spec(settings)
    model, buckets = settings.model, settings.buckets
    exact_only = {
        "model.context_dim": model.context_dim,
        "model.arm_dim": model.arm_dim,
        "model.ridge": model.ridge,
        "model.shared_ridge": model.shared_ridge,
        "features.file": settings.features.file,
    }
    for key in filter(exact_only.get, exact_only):
        fix = "[features.candidate]" if settings.features.candidate else ""
        fix = (
            f"remove it or {fix}" if fix else "set model.context_dim or name the fields in [features.context]"
        )
        raise SettingsError(f"{key} is for the exact model, and these settings give the wide one: {fix}")
    Fields(settings)
    return WideSpec(
        buckets.control > 0,
        model.policy,
        model.alpha,
        model.epsilon,
        model.half_life_s,
        model.max_memory_mb,
        model.seed,
    )


def chosen_encoders(settings: Settings) -> tuple[Encoder, Encoder]:
    return (AsItComes(), AsItComes()) if is_wide(settings) else encoders(settings)


class Fields:
    """The fields that the wide model may learn from: on each side all, unless a schema names some."""

    def __init__(self, settings: Settings) -> None:
        context, arm, candidate = (
            _examples(getattr(settings.features, side), side) for side in ("context", "arm", "candidate")
        )
        self._contexts = encode_contexts(Values.of(context))[0].keys >> np.uint64(32)
        self._items = encode_arms(Values.of(arm + candidate))[0].keys >> np.uint64(32)

    def of_contexts(self, rows: Sparse) -> Sparse:
        return _only(rows, self._contexts)

    def of_arms(self, rows: Sparse) -> Sparse:
        return _only(rows, self._items)


def _examples(table: Mapping[str, Any], side: str) -> list[bytes]:
    """For each field of a schema, an object that has only it."""
    parse_schema(table, f"features.{side}")
    paths = {spelling for path, _ in entries(table) for spelling in (path, tuple(".".join(path).split(".")))}
    empty: Any = 0
    return [
        msgspec.json.encode(reduce(lambda inner, name: {name: inner}, path[::-1], empty)) for path in paths
    ]


def _only(rows: Sparse, fields: Hashes) -> Sparse:
    return without(rows, fields, invert=True) if len(fields) else rows


def without(rows: Sparse, fields: Hashes, invert: bool = False) -> Sparse:
    kept = np.isin(rows.keys >> np.uint64(32), fields, invert=not invert)
    return Sparse(np.concatenate([[0], kept.cumsum()])[rows.starts], rows.keys[kept], rows.values[kept])
