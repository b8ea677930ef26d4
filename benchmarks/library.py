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


def single(load: Workload, target: float = 1.0, tuned: bool = False, all_peers: bool = False) -> Row:
    few = load.first(max(len(load.contexts) // 10, 5))
    contenders = {
        OURS: sides.ours_single(load, tuned),
        "gittins": sides.gittins(few),
        "vowpal-wabbit-next": sides.vowpal_wabbit(few),
    }
    if all_peers:  # coba is far behind, and its matrix grows with the square of the pool
        contenders["coba"] = sides.coba(load.first(50))
    work = f"Choose and learn, one at a time: {_describe(load)}" + ", self-tuned" * tuned
    return Row(work, interleave(contenders), target=target)


def batched(load: Workload, size: int, target: float = 1.0, tuned: bool = False, cold: bool = False) -> Row:
    """Small batches also face the peers that take one event at a time."""
    few = load if cold else load.first(max(len(load.contexts) // 10, size))
    contenders = {OURS: sides.ours_batch(load, size, tuned, cold)}
    contenders["contextualbandits chol"] = sides.contextualbandits(few, size, "chol", cold)
    if size <= 100:
        contenders["contextualbandits sm"] = sides.contextualbandits(few, size, "sm")
        contenders["gittins"] = sides.gittins(few)
    work = f"Choose and learn, batches of {size:,}: {_describe(load)}" + ", self-tuned" * tuned
    work += f", the first {len(load.contexts):,} events" * cold
    return Row(work, interleave(contenders), target=target)


def _chooser(load: Workload, size: int, slots: int = 1, policy: str = "linucb") -> dict[str, sides.Work]:
    """Loading statistics that have open windows, and deciding with propensities. Defaults throughout."""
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

    reload()
    return {"load": reload, "decide": decide}


def learner_rows(load: Workload, size: int, slots: int = 1) -> tuple[Row, Row]:
    costs = interleave(_chooser(load, size, slots))
    work = f"Chooser.decide, batches of {size:,}, {slots} slot(s): {_describe(load)}"
    loading = Row(f"Chooser.load: {_describe(load)}", {OURS: costs["load"]}, "µs a call")
    return Row(work, {OURS: costs["decide"]}), loading


def thompson(load: Workload, size: int) -> Row:
    policies = {OURS: "thompson", "the same with linucb": "linucb"}
    costs = interleave({name: _chooser(load, size, 1, each)["decide"] for name, each in policies.items()})
    return Row(f"Chooser.decide, thompson, batches of {size:,}: {_describe(load)}", costs, target=0.1)


def _others() -> Iterator[Row]:
    yield single(workload(20_000), 10, tuned=True)
    yield batched(workload(200_000, 7, 5, 23), 10_000, 4, tuned=True, cold=True)
    for size, events in ((1, 500), (100, 10_000)):
        yield batched(workload(events), size)
    for d in (16, 64, 256):
        for m in (0, 6):
            yield single(workload(2000, d, m), tuned=True)
            yield batched(workload(10_000, d, m), 10_000, tuned=True)
    for arms, events in ((5, 10_000), (200, 1000)):
        yield single(workload(events, arms=arms))
        yield batched(workload(10_000, arms=arms), 10_000)
    for tuned in (False, True):
        yield single(workload(10_000, arms=10_000, candidates=20), 5, tuned)
    yield thompson(workload(50_000), 10_000)
    yield learner_rows(workload(2000), 1)[0]
    yield learner_rows(workload(100_000), 10_000, slots=3)[0]
    yield from learner_rows(workload(10_000, d=64), 10_000)
    yield from learner_rows(workload(10_000, arms=1000), 10_000)


def rows(quick: bool) -> Iterator[Row]:
    with threadpool_limits(1):
        yield single(workload(20_000), 10, all_peers=True)
        yield batched(workload(200_000, m=0), 10_000, 5)
        yield batched(workload(200_000), 10_000, 3)
        yield from learner_rows(workload(200_000), 10_000)
        if not quick:
            yield from _others()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="only the first rows")
    show(rows(parser.parse_args().quick))
