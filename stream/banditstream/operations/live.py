"""Read a deployment's model from Kafka, without joining its group."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from banditstream.engine.pipeline import Engine
from banditstream.errors import ClusterError
from banditstream.kafka.link import KafkaLink
from banditstream.kafka.ports import Interrupted, Link
from banditstream.model.statistics import COUNT, OPEN, REWARD, add_rows, columns
from banditstream.settings import Settings
from banditstream.settings.sections import Kafka
from banditstream.worker.following import Follower

_PATIENCE_S = 120.0


@contextmanager
def connected(kafka: Kafka) -> Iterator[KafkaLink]:
    """A link whose failures end the command with `ClusterError`, where a worker would try again."""
    try:
        with closing(KafkaLink(kafka)) as link:
            yield link
    except Interrupted as error:
        raise ClusterError(str(error)) from None


def follow(settings: Settings, link: Link) -> Follower:
    """An engine that owns no partition, with the arms and model topics read to their ends."""
    counts = link.partition_counts()
    engine = Engine(settings, counts["impressions"])
    progress, deadline = (0, 0), time.monotonic() + _PATIENCE_S

    def breathe() -> None:
        nonlocal progress, deadline
        if progress != (engine.sharing.position, engine.pool.changes):
            progress = engine.sharing.position, engine.pool.changes
            deadline = time.monotonic() + _PATIENCE_S
        elif time.monotonic() > deadline:
            raise ClusterError(
                f"reading the model made no progress in {_PATIENCE_S:.0f} s: "
                "a broker is down, or a transaction was left open"
            )

    follower = Follower(link, engine, counts["arms"], breathe)
    follower.sync()
    engine.advance(engine.sharing.heard_ms)
    return follower


def read_engine(settings: Settings) -> Engine:
    """Raises `SettingsError` if the stored model does not fit the settings, or `ClusterError`."""
    with connected(settings.kafka) as link:
        return follow(settings, link).engine


def describe(engine: Engine) -> dict[str, Any]:
    """The document of `model show`. Arms of the pool come first, the most shown at the top."""
    model, totals = engine.model(), engine.ledger.totals(engine.pool.lineup)
    spec = model.spec
    rows = np.zeros((len(totals.arms), totals.rows.shape[1]))
    add_rows(rows, totals.row_arm, totals.rows)
    pooled = rows.sum(axis=0)
    estimates: list[tuple[float | None, float | None]] = [(None, None)] * len(rows)
    if pooled[COUNT]:
        means, widths = model.score(pooled[columns(spec.context_dim).x] / pooled[COUNT])
        estimates[: totals.live] = zip(means[0].tolist(), (model.alpha * widths[0]).tolist(), strict=True)
    arms = []
    for at in sorted(range(len(rows)), key=lambda at: (at >= totals.live, -rows[at, COUNT])):
        outcomes, reward, open_windows = rows[at, [COUNT, REWARD, OPEN]].tolist()
        arms.append(
            {
                "id": totals.arms[at],
                "in_pool": at < totals.live,
                "outcomes": outcomes,
                "share": outcomes / pooled[COUNT].item() if pooled[COUNT] else None,
                "reward": reward,
                "ctr": reward / outcomes if outcomes else None,
                "estimate": estimates[at][0],
                "bonus": estimates[at][1],
                "open_windows": int(open_windows),
            }
        )
    return {
        "policy": spec.policy,
        "context_dim": spec.context_dim,
        "arm_dim": spec.arm_dim,
        "alpha": model.alpha,
        "learned": engine.sharing.learned,
        "open_windows": int(pooled[OPEN]),
        "arms": arms,
    }
