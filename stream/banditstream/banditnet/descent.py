"""Minibatch SGD on a softmax policy: a warm start, then the λ-translated objective."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from banditstream.arrays import Floats, Ints
from banditstream.banditnet.feedback import Feedback
from banditstream.banditnet.network import Network
from banditstream.errors import InputError
from banditstream.offline import choosing

Loss = Callable[["SoftmaxPolicy", Ints], Tensor]
_EXCLUDED = -1e9  # the score of padding; -inf would make its gradient NaN
_SHARPNESS_RATES = (0.03, 0.3)
_MAX_SHARPNESS = 50.0
_PATIENCE = 10
# Below 1, the logits can still rise together for a visitor who clicks on everything.
_RIVALRY = 0.9
# Rarely shown arms count for more, but short of 1/propensity, whose variance costs more than it gains.
_RARITY_POWER, _MAX_RARITY = 0.7, 100


class SoftmaxPolicy(nn.Module):
    """π(a|x) ∝ exp(sharpness · network(x)[a]) over the candidates."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.log_sharpness = nn.Parameter(torch.zeros(()))

    @property
    def sharpness(self) -> Tensor:
        return self.log_sharpness.exp().clamp(max=_MAX_SHARPNESS)

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.log_sharpness.device)

    def forward(self, contexts: Any, candidates: Ints | None = None, offered: Floats | None = None) -> Tensor:
        """Logits for every arm, or in the layout of `candidates`. `offered` has their features."""
        inputs = self.tensor(contexts)
        columns = None if candidates is None else self.tensor(np.maximum(candidates, 0))
        if isinstance(self.network, Network):
            scores: Tensor = self.network(inputs, columns, offered)
        else:
            scores = self.network(inputs.float() if inputs.dtype == torch.float64 else inputs).float()
            scores = scores if columns is None else scores.gather(1, columns)
        logits = scores * self.sharpness
        return logits if candidates is None else logits.masked_fill(self.tensor(candidates < 0), _EXCLUDED)

    def logged(self, feedback: Feedback, rows: Ints) -> tuple[Tensor, Tensor]:
        """For these rows, the candidates' logits and the shown arm's column, as (rows, 1)."""
        candidates, column = feedback.candidates(rows)
        offered = None if feedback.candidate_features is None else feedback.candidate_features[rows]
        return self.forward(feedback.contexts[rows], candidates, offered), self.tensor(column).long()[:, None]

    def log_probabilities(self, feedback: Feedback, rows: Ints) -> Tensor:
        """log π(shown arm) for these rows."""
        logits, column = self.logged(feedback, rows)
        return logits.log_softmax(dim=1).gather(1, column)[:, 0]

    @torch.no_grad()
    def served_probabilities(self, feedback: Feedback, rows: Ints) -> Floats:
        """The chance that a worker would put each row's arm in that row's slot."""
        logits, column = (each.cpu().numpy() for each in self.eval().logged(feedback, rows))
        slots = np.zeros_like(rows) if feedback.slots is None else feedback.slots[rows]
        chances = choosing.drawn(logits.astype(np.float64), logits > _EXCLUDED, slots)
        return np.take_along_axis(chances, column, axis=1)[:, 0]


def _rarities(propensities: Floats) -> Floats:
    """1/propensity, in units of a common row's, and bounded."""
    common = np.quantile(propensities, 0.75)
    return common / np.maximum(propensities, common / _MAX_RARITY)


def rebalanced(feedback: Feedback, rows: Ints) -> Ints:
    """`rows`, with those of rarely shown arms repeated. A batch wastes less on repeats than on weights."""
    repeats = np.rint(_rarities(feedback.propensities[rows]) ** _RARITY_POWER)
    return np.repeat(rows, np.maximum(repeats, 1).astype(np.int64))


def warm_loss(feedback: Feedback, gains: Floats, training: Ints) -> Loss:
    """The log-likelihood of each row's gain, in [0, 1], given the shown arm's lead over its rivals.

    The λ-translated gradient is proportional to π(shown), so an arm that loses early never recovers:
    with many arms, most of them. This loss has no such factor, and it too ranks arms by expected reward.
    """
    slots = np.zeros(len(feedback), np.int64) if feedback.slots is None else feedback.slots
    # With no lead, an arm earns what a random one does in that slot, so a low slot is not blamed on its arm.
    weights = _rarities(feedback.propensities[training])
    earned, missed = (
        np.bincount(slots[training], weights * share[training], slots.max() + 1)
        for share in (gains, 1 - gains)
    )
    offsets, targets = np.log((earned + 0.5) / (missed + 0.5)).astype(np.float32), gains.astype(np.float32)

    def loss(policy: SoftmaxPolicy, rows: Ints) -> Tensor:
        logits, column = policy.logged(feedback, rows)
        others = logits.scatter(1, column, _EXCLUDED)
        count = (others > _EXCLUDED).sum(dim=1)
        rivals = torch.where(count > 0, others.logsumexp(dim=1) - count.clamp(min=1).log(), 0)
        lead = logits.gather(1, column)[:, 0] - _RIVALRY * rivals
        return functional.binary_cross_entropy_with_logits(
            lead + policy.tensor(offsets[slots[rows]]), policy.tensor(targets[rows])
        )

    return loss


def translated_loss(feedback: Feedback, gains: Floats, translation: float) -> Loss:
    """BanditNet's objective mean((δ − λ) π/π₀), with the loss δ = 1 − gain."""
    costs = ((1 - gains - translation) / np.maximum(feedback.propensities, 1e-12)).astype(np.float32)

    def loss(policy: SoftmaxPolicy, rows: Ints) -> Tensor:
        return (policy.tensor(costs[rows]) * policy.log_probabilities(feedback, rows).exp()).mean()

    return loss


@torch.no_grad()
def mean_loss(policy: SoftmaxPolicy, loss: Loss, rows: Ints) -> float:
    return sum(float(loss(policy.eval(), chunk)) * len(chunk) for chunk in _chunks(rows)) / len(rows)


def descend(
    policy: SoftmaxPolicy,
    loss: Loss,
    rows: Ints,
    *,
    steps: int,
    batch_size: int,
    rate: float,
    seed: int,
    sharpen: bool = False,
    stop_on: Ints | None = None,
    advance: Callable[[int], None] = lambda steps: None,
) -> None:
    """Train `policy` in place with AdamW and a cosine schedule, and leave it in evaluation mode.

    With `stop_on`, a running average of the weights is checked on those rows, the best one is kept,
    and training ends once it stops improving.
    """
    groups: list[dict[str, Any]] = [{"params": list(policy.network.parameters())}]
    if sharpen:
        # However few the steps, they must be able to cross the whole range of sharpness.
        own_rate = float(np.clip(12 / max(steps, 1), *_SHARPNESS_RATES))
        groups.append({"params": [policy.log_sharpness], "lr": own_rate, "weight_decay": 0.0})
    optimizer = torch.optim.AdamW(groups, lr=rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 20) * (1 + math.cos(math.pi * step / max(steps, 1))) / 2
    )
    watch = None if stop_on is None else _EarlyStop(policy, loss, stop_on, steps, len(rows) // batch_size)
    policy.train()
    step = 0
    for step, batch in zip(range(1, steps + 1), _batches(rows, batch_size, seed), strict=False):
        policy.zero_grad()
        value = loss(policy, batch)
        if not value.isfinite():
            raise InputError("the loss is not finite: check the contexts, or lower the learning rate")
        value.backward()  # type: ignore[no-untyped-call]
        # One row with a tiny propensity must not undo the steps before it.
        nn.utils.clip_grad_norm_(policy.network.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        advance(1)
        if watch is not None and watch.is_done(step):
            break
    advance(steps - step)
    if watch is not None:
        policy.load_state_dict(watch.best)
    policy.eval()


class _EarlyStop:
    def __init__(self, policy: SoftmaxPolicy, loss: Loss, rows: Ints, steps: int, epoch: int) -> None:
        self._average = copy.deepcopy(policy).eval()
        pairs = zip(self._average.state_dict().values(), policy.state_dict().values(), strict=True)
        self._pairs = [pair for pair in pairs if pair[0].is_floating_point()]
        self._loss, self._rows, self._steps = loss, rows, steps
        self._interval = max(10, min(epoch // 2, steps // 10))
        self._lowest, self._misses = math.inf, 0
        self.best = copy.deepcopy(policy.state_dict())

    @torch.no_grad()
    def is_done(self, step: int) -> bool:
        for average, current in self._pairs:
            average.lerp_(current, max(0.005, 10 / (step + 9)))
        if step % self._interval and step < self._steps:
            return False
        value = mean_loss(self._average, self._loss, self._rows)
        if not math.isfinite(value):
            raise InputError("the loss on held-out rows is not finite: check the contexts and the network")
        self._misses += 1
        if value < self._lowest:
            self._lowest, self._misses = value, 0
            self.best = copy.deepcopy(self._average.state_dict())
        return self._misses >= _PATIENCE


def _chunks(rows: Ints) -> list[Ints]:
    return np.array_split(rows, math.ceil(len(rows) / 1024))


def _batches(rows: Ints, size: int, seed: int) -> Iterator[Ints]:
    generator = np.random.default_rng(seed)
    while True:
        yield from np.array_split(generator.permutation(rows), max(1, len(rows) // size))
