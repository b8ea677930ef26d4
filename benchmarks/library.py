"""Choosing and learning through the library, against its peers, on one core.

    python -m benchmarks.library [--quick]

The peers are `gittins`, `vowpal-wabbit-next`, `coba` and `contextualbandits`. The events are random
numbers. The last rows time the learner that the worker uses, which has no peer.
"""

import argparse
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from banditstream.formats.decisions import HOLDOUT, LEARN
from banditstream.model import Chooser, ModelSpec, Requests, Totals, statistics
from benchmarks import library_peers as sides
from benchmarks.harness import OURS, Row, interleave, show
from benchmarks.library_peers import Workload


def workload(events: int, d: int = 6, m: int = 6, arms: int = 20, candidates: int = 0) -> Workload:
    rng = np.random.default_rng(0)
    lists = np.array([rng.choice(arms, candidates, False) for _ in range(events)]) if candidates else None
    return Workload(rng.random((arms, m)), rng.random((events, d)), 1.0 * (rng.random(events) < 0.04), lists)


def _describe(load: Workload) -> str:
    (arms, m), d = load.features.shape, load.contexts.shape[1]
    listed = "" if load.candidates is None else f", {load.candidates.shape[1]} candidates"
    return f"{f'hybrid, d = {d}, m = {m}' if m else f'disjoint, d = {d}'}, {arms:,} arms{listed}"


def single(load: Workload, target: float = 1.0, tuned: bool = False) -> Row:
    few = load.first(max(len(load.contexts) // 10, 5))
    contenders = {
        OURS: sides.ours_single(load, tuned),
        "gittins": sides.gittins(few),
        "vowpal-wabbit-next": sides.vowpal_wabbit(few),
    }
    if target > 1:  # coba is far behind, and its matrix grows with the square of the pool
        contenders["coba"] = sides.coba(load.first(50))
    work = f"Choose and learn, one at a time: {_describe(load)}" + ", self-tuned" * tuned
    return Row(work, interleave(contenders), target=target, headline=target > 1 and not tuned)


def batched(load: Workload, size: int, target: float = 1.0, tuned: bool = False) -> Row:
    """Small batches also face the peers that take one event at a time."""
    few = load.first(max(len(load.contexts) // 10, size))
    contenders = {OURS: sides.ours_batch(load, size, tuned)}
    contenders["contextualbandits chol"] = sides.contextualbandits(few, size, "chol")
    if size <= 100:
        contenders["contextualbandits sm"] = sides.contextualbandits(few, size, "sm")
        contenders["gittins"] = sides.gittins(few)
    work = f"Choose and learn, batches of {size:,}: {_describe(load)}" + ", self-tuned" * tuned
    return Row(work, interleave(contenders), target=target, headline=target > 1 and not tuned)


def learner_rows(load: Workload, size: int, slots: int = 1, policy: str = "linucb") -> tuple[Row, Row]:
    """Deciding with propensities, and loading statistics that have open windows. Defaults throughout."""
    (arms, m), d, rng = load.features.shape, load.contexts.shape[1], np.random.default_rng(2)
    rows = np.zeros((arms, statistics.row_width(d)))
    contexts, shown, rewards = sides.history(load)
    statistics.add_outcomes(rows, shown, contexts, rewards, np.full(len(shown), 50.0))
    statistics.add_open(rows, shown, contexts, 1.0)
    totals = Totals.by_arm(list(map(str, range(arms))), load.features, arms, rows, np.empty(0))
    learner = Chooser(ModelSpec(d, m, policy), (0.05, 0.95, 0.0))
    ones, nobody = np.ones(size, np.int64), np.zeros(size + 1, np.int64)
    buckets = rng.choice([HOLDOUT, LEARN], size, p=[0.05, 0.95])
    keys = rng.integers(2**64, size=size, dtype=np.uint64)
    batches = [
        Requests(x, buckets, keys, slots * ones, ones > 0, nobody, nobody[:0], None)
        for x, _ in load.batches(size, np.float64)
    ]

    def decide() -> int:
        for requests in batches:
            learner.decide(requests)
        return len(load.contexts)

    def reload() -> int:
        learner.load(totals)
        return 1

    costs = interleave({"load": reload, "decide": decide})
    work = f"Chooser.decide, {policy}, batches of {size:,}, {slots} slot(s): {_describe(load)}"
    return Row(work, {OURS: costs["decide"]}), Row(
        f"Chooser.load: {_describe(load)}", {OURS: costs["load"]}, "µs a call"
    )


def _wide() -> Iterator[Row]:
    yield single(workload(20_000), 10, tuned=True)
    yield batched(workload(200_000), 10_000, 3, tuned=True)
    for size, events in ((1, 500), (10, 2000), (100, 10_000), (1000, 50_000), (100_000, 200_000)):
        yield batched(workload(events), size)
    for d, events in ((16, 5000), (64, 500), (256, 100)):
        for m in (0, 6):
            yield single(workload(events, d, m))
            yield batched(workload(10_000, d, m), 10_000)
    for arms, events in ((5, 10_000), (200, 2000), (10_000, 50)):
        yield single(workload(events, arms=arms))
        size = min(10_000, 10_000_000 // arms)
        yield batched(workload(size, arms=arms), size)
    for arms in (200, 10_000):
        yield single(workload(3000, arms=arms, candidates=20))
    yield learner_rows(workload(2000), 1)[0]
    yield learner_rows(workload(100_000), 10_000, slots=3)[0]
    yield learner_rows(workload(10_000), 10_000, policy="thompson")[0]
    yield from learner_rows(workload(10_000, d=64), 10_000)
    yield from learner_rows(workload(10_000, arms=1000), 10_000)


def rows(quick: bool) -> Iterator[Row]:
    with threadpool_limits(1):
        yield single(workload(20_000), 10)
        yield batched(workload(200_000, m=0), 10_000, 5)
        yield batched(workload(200_000), 10_000, 3)
        yield from learner_rows(workload(200_000), 10_000)
        if not quick:
            yield from _wide()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="only the headline rows")
    show(rows(parser.parse_args().quick))
