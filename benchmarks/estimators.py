"""Speed of the off-policy estimators against vw-estimators, and of BanditNet serving against PyTorch."""

from collections.abc import Iterator

import numpy as np

from banditstream.offline.estimators import Accumulator
from benchmarks.harness import OURS, Row, interleave, show


def _estimators(count: int, rounds: int) -> Row:
    from estimators.bandits import gaussian, ips, snips

    rng = np.random.default_rng(0)
    log = (rng.random(count) < 0.04).astype(float), rng.uniform(0.02, 0.2, count), rng.uniform(0, 0.2, count)
    examples, repeats = list(zip(*(column.tolist() for column in log), strict=True)), 1 + 20_000 // count

    def ours() -> int:
        for _ in range(repeats):
            evidence = Accumulator()
            for start in range(0, count, 32_768):
                evidence.add(*(column[start : start + 32_768] for column in log))
            evidence.estimate("ips"), evidence.estimate("snips")
        return count * repeats

    def peer() -> int:
        for _ in range(repeats):
            for estimator in (ips.Estimator(), snips.Estimator(), gaussian.Interval()):
                add = estimator.add_example
                for reward, propensity, probability in examples:
                    add(propensity, reward, probability)
                estimator.get()
        return count * repeats

    samples = interleave({OURS: ours, "vw-estimators": peer}, rounds)
    return Row(f"IPS, SNIPS and an interval from {count:,} rows", samples, "µs a row")


def _serving(batch: int, arms: int, rounds: int) -> Row:
    import torch

    from banditstream.banditnet import Feedback
    from banditstream.banditnet.network import Network
    from banditstream.inference import Origin

    torch.set_num_threads(1)
    rng, ones = np.random.default_rng(0), np.ones(10_000)
    log = Feedback(
        rng.random((10_000, 6)), list(map(str, range(arms))), np.zeros(10_000, np.int64), ones, ones
    )
    network = Network(log, np.arange(10_000)).eval()
    policy, contexts, repeats = network.export(1.0, Origin()), log.contexts[:batch], max(1, 2000 // batch)

    def ours() -> int:
        for _ in range(repeats):
            policy.probabilities(contexts)
        return batch * repeats

    @torch.inference_mode()
    def peer() -> int:
        for _ in range(repeats):
            network(torch.from_numpy(contexts)).softmax(dim=1, dtype=torch.float64).numpy()
        return batch * repeats

    samples = interleave({OURS: ours, "PyTorch": peer}, rounds)
    return Row(f"BanditNet probabilities, {arms:,} arms, batches of {batch:,}", samples)


def rows(quick: bool) -> Iterator[Row]:
    rounds = 2 if quick else 5
    for count in (100_000,) if quick else (1000, 100_000, 1_000_000):
        yield _estimators(count, rounds)
    for batch, arms in [(100, 20)] if quick else [(1, 20), (100, 20), (10_000, 20), (1000, 1000)]:
        yield _serving(batch, arms, rounds)


if __name__ == "__main__":
    show(rows(quick=False))
