"""Fit the paper's features to a log of raw ones, and write a log again with them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from scipy import sparse

from banditstream import tables
from banditstream.errors import InputError
from banditstream.features.conjoint import Conjoint, Side
from banditstream.features.conjoint_fit import fit_conjoint
from banditstream.features.drops import some
from banditstream.features.schema import entries
from banditstream.features.values import dotted
from banditstream.files import drafting
from banditstream.offline.logs import Batch, Log

_JSON = msgspec.json.Encoder()


def fit_to_log(log: Log, max_rows: int, *, clusters: int, min_support: float, seed: int) -> Conjoint:
    """Fit to a random sample of about `max_rows` rows, which bounds the memory."""
    _check_raw(log)
    rng, share = np.random.default_rng(seed), max_rows / log.summary.rows
    samples = (batch.take(rng.random(len(batch)) < share) for batch in log)
    users, shown, clicks = zip(
        *((sparse.csr_array(b.contexts), b.arms, b.rewards) for b in samples), strict=True
    )
    arms, places = np.unique(np.concatenate(shown), return_inverse=True)
    fitted = fit_conjoint(
        sparse.vstack(users),
        log.summary.arm_features[arms],
        places,
        np.concatenate(clicks),
        clusters=clusters,
        min_support=min_support,
        seed=seed,
    )
    return fitted.named(*_column_names(log))


def apply_to_log(features: Conjoint, log: Log, folder: Path) -> int:
    """Write outcomes.jsonl and arms.jsonl, which must not exist yet, and give the number of rows."""
    _check_raw(log)
    if (log.context_dim, log.arm_dim) != (features.users.raw_dim, features.articles.raw_dim):
        raise InputError(
            f"{log.name} has {log.context_dim} user and {log.arm_dim} arm features, but these features "
            f"were fitted to {features.users.raw_dim} and {features.articles.raw_dim}"
        )
    user_columns, arm_columns = map(
        _places, (features.users, features.articles), _column_names(log), strict=True
    )
    if any(folder.glob("outcomes.jsonl*")) or any(folder.glob("arms.jsonl*")):
        raise InputError(f"{folder} already holds a log; choose another folder")
    rows = 0
    with drafting(folder) as drafts:
        with Path(drafts, "outcomes.jsonl").open("wb") as file:
            for batch in log:
                file.write(
                    _JSON.encode_lines(
                        _outcomes(features, replace(batch, contexts=batch.contexts[:, user_columns]), rows)
                    )
                )
                rows += len(batch)
        vectors = features.articles.transform(batch.arm_features[:, arm_columns]).tolist()
        arms = [{"id": arm, "features": vector} for arm, vector in zip(batch.arm_ids, vectors, strict=True)]
        Path(drafts, "arms.jsonl").write_bytes(_JSON.encode_lines(arms))
    return rows


def _outcomes(features: Conjoint, batch: Batch, first: int) -> list[dict[str, Any]]:
    """One outcome a row. A user is written as the hash of its id."""
    pools = {
        pool: [batch.arm_ids[arm] for arm in batch.pools.members(pool)]
        for pool in set(batch.pool_of.tolist())
    }
    nothing = [None] * len(batch)
    columns: dict[str, Any] = {
        "id": range(first, first + len(batch)),
        "user": nothing if batch.users is None else map(str, batch.users.tolist()),
        "ts": nothing if batch.times is None else batch.times.tolist(),
        "arms": ([batch.arm_ids[arm]] for arm in batch.arms.tolist()),
        "propensities": batch.propensities[:, None].tolist(),
        "rewards": batch.rewards[:, None].tolist(),
        "context": features.users.transform(batch.contexts).tolist(),
        "candidates": map(pools.get, batch.pool_of.tolist()),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _column_names(log: Log) -> tuple[Sequence[str], Sequence[str]]:
    """A table's. Other logs hold vectors, whose columns go by place."""
    return (log.context_names, log.arm_names) if log.feature_names else ((), ())


def _places(side: Side, names: Sequence[str]) -> list[int]:
    """Where each of the side's raw features is among a log's columns."""
    if not (side.names and names):
        return list(range(side.raw_dim))
    places = {tables.key(name): at for at, name in enumerate(names)}
    if lacking := [repr(name) for name in side.names if tables.key(name) not in places]:
        raise InputError(f"these features were fitted to columns that this log lacks: {some(lacking)}")
    return [places[tables.key(name)] for name in side.names]


def _check_raw(log: Log) -> None:
    need = "the paper's features start from raw numbers, such as one 0 or 1 for each category"
    for schema, where, fix in (
        (log.schema, log.name, ", or leave it out with --ignore"),
        (log.arm_schema, "the arms' features", ", or remove it"),
    ):
        found = [(repr(dotted(path)), entry) for path, entry in entries(schema or {})]
        if text := [name for name, entry in found if entry == "hashed" or isinstance(entry, list)]:
            raise InputError(
                f"{need}, but in {where} {some(text)} holds text. Turn it into such columns{fix}"
            )
        if found:
            raise InputError(f"{need}, but {where} has named fields: give each row the same list of numbers")
    stated = log.options.settings and log.options.settings.features
    if stated and (stated.file or stated.context or stated.arm):
        raise InputError(f"{need}, but the settings encode them: leave [features] out of --config")
    if not log.arm_dim:
        raise InputError(
            f"{log.name} has no arm features: put arms.jsonl beside outcomes, or give a table --arms-table"
        )
