"""Read a deployment's model from Kafka, without joining its group."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from banditstream.engine.learning.journal import Journal
from banditstream.engine.learning.wide import WideCells
from banditstream.errors import ClusterError, InputError
from banditstream.features.drops import some
from banditstream.following.replica import Replica
from banditstream.following.tenure import Tenure
from banditstream.kafka.link import KafkaLink
from banditstream.kafka.ports import Interrupted, Link
from banditstream.kafka.topics import ROLES
from banditstream.kafka.waiting import Waiter
from banditstream.model import LinUCB
from banditstream.model.statistics import COUNT, OPEN, REWARD, add_rows, columns
from banditstream.model.wide import kernels as wide
from banditstream.model.wide.chooser import exploration
from banditstream.settings import Settings
from banditstream.settings.sections import Kafka, Role

_PATIENCE_S = 120.0


@contextmanager
def connected(settings: Settings | Kafka, needed: Sequence[Role] = ROLES) -> Iterator[KafkaLink]:
    """A link whose failures end the command with `ClusterError`, where a worker would try again."""
    try:
        with closing(KafkaLink(settings, needed=needed)) as link:
            yield link
    except Interrupted as error:
        raise ClusterError(str(error)) from None


def patient(link: Link) -> Waiter:
    """A waiter that raises `ClusterError` when it has waited long and read nothing."""
    progress, deadline = 0, time.monotonic() + _PATIENCE_S

    def breathe() -> None:
        nonlocal progress, deadline
        if progress != waiter.records_read:
            progress, deadline = waiter.records_read, time.monotonic() + _PATIENCE_S
        elif time.monotonic() > deadline:
            raise ClusterError(
                f"reading made no progress in {_PATIENCE_S:.0f} s: "
                "a broker is down, or a transaction was left open"
            )

    waiter = Waiter(link, breathe, time.sleep)
    return waiter


def follow(settings: Settings, waiter: Waiter) -> Journal:
    """The stored model, and on top of it all that the learner has yet to take in. Nothing is written."""
    until = waiter.offsets("lessons", [0], end=True)[0]
    replica = Replica(settings, waiter)
    tenure = Tenure(replica, replica.mark, None)
    tenure.arms.sync()
    tenure.learn(until)
    tenure.forget(0)
    tenure.end()
    return replica.journal


def read_model(settings: Settings) -> Journal:
    """Raises `SettingsError` if the stored model does not fit the settings, or `ClusterError`."""
    with connected(settings) as link:
        return check_placement(follow(settings, patient(link)))


def check_placement(journal: Journal) -> Journal:
    """Raises `InputError` unless the deployment has the journal's placement."""
    models = journal.models
    if journal.placement not in models.each.keys() | models.pools.settings.placements.keys():
        known = some([repr(name) for name in sorted(models.each) if name]) or "none"
        raise InputError(f"there is no placement {journal.placement!r}. Those with a model: {known}")
    return journal


def describe(journal: Journal) -> dict[str, Any]:
    """The document of `model show`. Arms of the pool come first, the most shown at the top."""
    if isinstance(cells := journal.knowledge.cells, WideCells):
        return _describe_wide(cells, journal.knowledge.pool.size)
    model, totals = journal.model(), journal.knowledge.totals()
    assert isinstance(model, LinUCB)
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
        "model": "exact",
        "policy": spec.policy,
        "context_dim": spec.context_dim,
        "arm_dim": spec.arm_dim,
        "alpha": model.alpha,
        "learned": journal.knowledge.cells.standing.learned,
        "open_windows": int(pooled[OPEN]),
        "arms": arms,
    }


def _describe_wide(cells: WideCells, pool_size: int) -> dict[str, Any]:
    """It keeps hashes and no totals by arm, so `arms` is empty: the sidecar has those."""
    weights, books = cells.weights, cells.weights.books
    return {
        "model": "wide",
        "policy": cells.spec.policy,
        "alpha": exploration(cells.spec, weights),
        "learned": cells.standing.learned,
        "open_windows": int(weights.open_windows.sum()),
        "pool_size": pool_size,
        "weights": int(books[wide.WEIGHTS]),
        "memory_mb": (weights.table.nbytes + books.nbytes) / 2**20,
        "reward_range": [float(books[wide.FLOOR]), float(books[wide.CEILING])],
        "passed_over_in_silence": int(books[wide.UNLEARNED]),
        "passed_over_of_keen_users": int(books[wide.THINNED]),
        "changes_of_taste": int(books[wide.CHANGES]),
        "arms": [],
    }
