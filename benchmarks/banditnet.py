"""The BanditNet paper's experiment: labelled data, turned into a bandit log, and learned from that log.

    python -m benchmarks.banditnet letter letter.csv.gz
    python -m benchmarks.banditnet fashion /usr/share/datasets/fashion-mnist
    python -m benchmarks.banditnet cifar-small cifar10-jpeg.tar.gz     # for two cores
    python -m benchmarks.banditnet cifar-resnet20 cifar10-jpeg.tar.gz  # the paper's; needs a GPU

Errors are on the test set, of each policy's most probable label unless marked as sampled. One run leaves
a GPU mostly idle: `--parts`, `--sizes` and `--cold` cut it into runs that can go side by side.
"""

import argparse
import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import softmax

from banditstream.banditnet import Feedback, Options, Result, train
from banditstream.banditnet.descent import SoftmaxPolicy, descend
from banditstream.banditnet.network import Network
from banditstream.banditnet.training import choose_device
from benchmarks import banditnet_data as data
from benchmarks.banditnet_data import Labelled

LOGGING_ERROR = 0.49
PAPER_SWEEP = (0.0, 0.2, 0.4, 0.65, 0.75, 0.85, 0.95, 1.05)  # plain IPS, two steps up, and the paper's range
LOGGING_FLOOR = 0.1  # the share of the logging policy's choices that are uniform
PARTS = ("banditnet", "labels", "cold")


@dataclass(frozen=True)
class Setting:
    load: Callable[[Path], tuple[Labelled, Labelled]]
    sizes: tuple[int, ...]
    options: Options
    resnet: tuple[int, int, int] | None = None  # blocks, stride, shift; else the default network
    logger: tuple[int, float] = (8, 0.40)  # its first try at a number of steps, and the error to get below
    cold: tuple[float, ...] = (0.0,)  # the λ values to train without a warm start


SETTINGS = {
    "letter": Setting(data.letter, (16_000, 48_000, 100_000), Options(), cold=PAPER_SWEEP),
    "fashion": Setting(data.fashion, (60_000, 180_000), Options()),
    "cifar-small": Setting(
        data.cifar,
        (50_000, 250_000),
        Options(steps=30_000, batch_size=128, learning_rate=0.01, translations=(0.5, 0.8, 1.0)),
        (1, 2, 2),
        (1200, 0.32),
    ),
    "cifar-resnet20": Setting(
        data.cifar,
        (50_000, 100_000, 150_000, 200_000, 250_000),
        Options(steps=64_000, batch_size=128),
        (3, 1, 4),
        (600, 0.32),
    ),
}


@dataclass(frozen=True)
class Repeated:
    """A log's contexts, without a copy of an image for each time it was logged."""

    contexts: np.ndarray
    examples: np.ndarray

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.contexts[self.examples[rows]]


def fully_labelled(labelled: Labelled) -> Feedback:
    ones = np.ones(len(labelled.labels))
    arms = [str(label) for label in range(labelled.labels.max() + 1)]
    return Feedback(labelled.contexts, arms, labelled.labels, ones, ones)


def supervise(network: torch.nn.Module, labelled: Labelled, options: Options, steps: int) -> SoftmaxPolicy:
    """Cross-entropy on every label, with BanditNet's own optimiser and schedule."""
    feedback = fully_labelled(labelled)
    policy = SoftmaxPolicy(copy.deepcopy(network)).to(choose_device(options.device))
    descend(
        policy,
        lambda policy, rows: -policy.log_probabilities(feedback, rows).mean(),
        np.arange(len(feedback)),
        steps=steps,
        batch_size=options.batch_size,
        rate=options.learning_rate,
        seed=options.seed,
    )
    return policy


@torch.no_grad()
def logits(policy: SoftmaxPolicy, contexts: np.ndarray) -> np.ndarray:
    chunks = np.array_split(contexts, max(1, len(contexts) // 500))
    return torch.cat([policy(chunk) for chunk in chunks]).double().cpu().numpy()


def error(scores: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(scores.argmax(axis=1) != labels))


def sampled_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(1 - probabilities[np.arange(len(labels)), labels].mean())


def logging_policy(
    network: torch.nn.Module, labelled: Labelled, setting: Setting
) -> Callable[[np.ndarray], np.ndarray]:
    """A briefly trained network, softened until its samples are wrong 49% of the time."""
    options, (steps, most_error) = setting.options, setting.logger
    probe = np.random.default_rng(options.seed).permutation(len(labelled.labels))[:5000]
    labels = labelled.labels[probe]
    while True:
        policy = supervise(network, labelled, options, steps)
        scores = logits(policy, labelled.contexts[probe])
        if error(scores, labels) < most_error:
            break
        steps = round(steps * 1.6)

    def soften(scores: np.ndarray, sharpness: float) -> np.ndarray:
        return (1 - LOGGING_FLOOR) * softmax(scores * sharpness, axis=1) + LOGGING_FLOOR / scores.shape[1]

    sharpness = brentq(lambda value: sampled_error(soften(scores, value), labels) - LOGGING_ERROR, 0, 1e3)
    return lambda contexts: soften(logits(policy, contexts), sharpness)


def bandit_log(labelled: Labelled, probabilities: np.ndarray, size: int, seed: int) -> Feedback:
    """`size` rows from passes over the data: one sampled label each, and whether it was right."""
    generator = np.random.default_rng(seed)
    examples = np.resize(generator.permutation(len(labelled.labels)), size)
    shown = generator.multinomial(1, probabilities[examples]).argmax(axis=1)
    return Feedback(
        Repeated(labelled.contexts, examples),
        fully_labelled(labelled).arms,
        shown,
        (shown == labelled.labels[examples]).astype(float),
        probabilities[examples, shown],
    )


def run(setting: Setting, path: Path, bfloat16: bool, parts: Collection[str]) -> None:
    options = setting.options
    training, test = setting.load(path)
    torch.manual_seed(options.seed)
    if setting.resnet:
        network = own = data.ResNet(*setting.resnet, bfloat16)
    else:
        network, own = Network(fully_labelled(training), np.arange(len(training.labels))), None

    def show(name: str, scores: np.ndarray, more: str = "") -> None:
        sampled = sampled_error(softmax(scores, axis=1), test.labels)
        print(f"{name:<40} error {error(scores, test.labels):6.1%}, sampled {sampled:6.1%}{more}", flush=True)

    def show_sweep(result: Result) -> None:
        for trial in result.trials:
            notes = f", S {trial.training_weight:.3f}, held-out S {trial.selection.mean_weight:.3f}"
            notes += f", SNIPS {trial.selection.value or np.nan:.3f}"
            notes += ", fails the S check" * (not trial.passed) + ", chosen" * (trial is result.chosen)
            show(f"  λ = {trial.translation:.2f}", logits(trial.policy, test.contexts), notes)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):  # so that every run has the same logs
        logger = logging_policy(network, training, setting)
        show("logging policy", np.log(logger(test.contexts)))
        probabilities = logger(training.contexts)
    logs = [bandit_log(training, probabilities, size, options.seed) for size in setting.sizes]
    if "banditnet" in parts:
        for log in logs:
            result = train(log, own, options)
            show(f"BanditNet, {len(log):,} rows", logits(result.chosen.policy, test.contexts))
        show_sweep(result)

    # The baselines get at least as many steps as BanditNet's warm start and one λ together.
    steps = round(1.1 * options.steps_for(len(logs[-1].split(options.seed).training)))
    if "labels" in parts:
        show("full labels", logits(supervise(network, training, options, steps), test.contexts))
    if "cold" in parts:
        plain = replace(options, warm_start=False, steps=steps, learning_rate=options.learning_rate / 3)
        print("Without the warm start, as in the paper; λ = 0 is plain IPS")
        show_sweep(train(logs[-1], own, replace(plain, translations=setting.cold)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", help="log sizes; the last gets the full comparison")
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS, help="what to train")
    parser.add_argument("--cold", type=float, nargs="+", help="the λ values to train without a warm start")
    parser.add_argument("--steps", type=int, help="of the warm start")
    parser.add_argument("--batch-size", type=int, help="the rows of one step")
    parser.add_argument("--bfloat16", action="store_true", help="faster ResNets, where the hardware has it")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    setting = SETTINGS[arguments.setting]
    given = {name: getattr(arguments, name) for name in ("seed", "steps", "batch_size")}
    options = replace(setting.options, **{name: value for name, value in given.items() if value is not None})
    sizes, cold = tuple(arguments.sizes or setting.sizes), tuple(arguments.cold or setting.cold)
    setting = replace(setting, sizes=sizes, options=options, cold=cold)
    torch.backends.cudnn.benchmark = True
    run(setting, arguments.data, arguments.bfloat16, arguments.parts)


if __name__ == "__main__":
    main()
