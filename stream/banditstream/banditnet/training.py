"""BanditNet (Joachims, Swaminathan and de Rijke, 2018): train for each λ, check S, select by SNIPS."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from banditstream import frames
from banditstream.arrays import Floats, Ints, Mask
from banditstream.banditnet.descent import (
    SoftmaxPolicy,
    descend,
    mean_loss,
    rebalanced,
    translated_loss,
    warm_loss,
)
from banditstream.banditnet.feedback import Feedback, Split
from banditstream.banditnet.network import HIDDEN, Network
from banditstream.errors import InputError
from banditstream.inference import NetworkPolicy, Origin
from banditstream.inference.columns import columns_by_name
from banditstream.offline.estimators import Estimate
from banditstream.offline.estimators.screening import Sample, Screening
from banditstream.offline.estimators.slates import SlateEvidence

Progress = Callable[[int, int], None]  # steps done, steps in all
# The grid's baselines 1 − λ, as multiples of the odds of the log's mean reward.
_ODDS = (4.0, 2.0, 1.0, 0.5, 0.25, 0.0)
_SLOW_RATE, _FINE_RATE = 1 / 25, 1 / 100  # of the learning rate: for a noisy log, and after the warm start
_NOISY = 0.8  # a warm start that leaves this share of the loss
_CHECKED_ROWS = 20_000
_S_ERRORS, _S_SLACK = 3.0, 0.05


@dataclass(frozen=True, kw_only=True)
class Options:
    hidden: Sequence[int] = HIDDEN  # the default network's layers
    translations: Sequence[float] = ()  # the λ grid; by default it follows the log's rewards
    steps: int | None = (
        None  # at most, for the warm start; each λ gets a tenth. By default from the log's size
    )
    warm_start: bool = True  # without it, each λ trains a fresh network for all the steps, as in the paper
    batch_size: int = 256
    learning_rate: float = 5e-3
    device: str | None = None  # by default a CUDA GPU if there is one
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "learning_rate"):
            if getattr(self, name) is not None and not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{name} must be a positive number")
        if any(size < 1 for size in self.hidden):
            raise InputError("each hidden layer needs at least one unit")
        if not all(map(math.isfinite, self.translations)):
            raise InputError("each λ must be a finite number")

    def steps_for(self, rows: int) -> int:
        """40 epochs, but enough for a small log, and no more than 3 epochs of a very large one."""
        epoch = rows // self.batch_size
        return self.steps or max(min(max(40 * epoch, 4000), 12_000), 3 * epoch)


@dataclass(frozen=True)
class Trial:
    """The policy trained at one λ."""

    translation: float
    training_weight: float  # S on training rows: it rises with λ, and shows propensity overfitting
    selection: Estimate  # SNIPS and S on the selection rows
    passed: bool  # both S are near enough to 1
    policy: SoftmaxPolicy = field(repr=False)


@dataclass(frozen=True)
class Result:
    trials: list[Trial]
    chosen: Trial
    test: Estimate  # the chosen policy's slates, on rows used for neither training nor selection
    split: Split = field(repr=False)
    screening: Screening = field(default_factory=Screening)  # of named columns
    origin: Origin = field(default_factory=Origin, repr=False)  # the feedback's
    context_names: Sequence[str] = field(default=(), repr=False)

    @property
    def _is_read(self) -> Mask:
        return np.array([name in self.screening.used for name in self.context_names] or [True])

    @torch.no_grad()
    def probabilities(self, contexts: Any) -> Floats:
        """The chosen policy over all arms, for any network. A frame's columns go by name."""
        if frames.is_frame(contexts):
            origin = self.origin
            contexts = columns_by_name(contexts, origin.columns, origin.context_schema, self._is_read)
        if self.screening.columns:
            contexts = self.screening.applied(np.asarray(contexts, np.float64))
        probabilities: Floats = self.chosen.policy(contexts).double().softmax(dim=1).cpu().numpy()
        return probabilities

    def export(self, origin: Origin | None = None) -> NetworkPolicy:
        """The chosen policy for `banditstream.inference.save_policy`. Only the default network exports."""
        policy = self.chosen.policy
        if not isinstance(policy.network, Network):
            raise InputError("only the default network exports; yours is `result.chosen.policy.network`")
        exported = policy.network.export(policy.sharpness.item(), origin or self.origin)
        columns = exported.origin.columns
        kept = [at for at, name in enumerate(columns) if name and name not in self.screening.left_out]
        return exported.only_columns(kept) if columns else exported


def translation_grid(mean_gain: float) -> list[float]:
    """λ values whose baselines 1 − λ bracket the logged mean, whether that is 0.005 or 0.8."""
    return [1 - odds * mean_gain / (1 - mean_gain + odds * mean_gain) for odds in _ODDS]


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, dtype=torch.float64, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"cannot train on the device {name!r}: {str(error).splitlines()[0]}") from None
    return device


def train(
    feedback: Feedback,
    network: nn.Module | None = None,
    options: Options | None = None,
    progress: Progress = lambda done, total: None,
) -> Result:
    """Learn a policy from the log. `network` maps a batch of contexts to (rows, arms) scores.

    It is copied, not changed. Raises InputError if the log is too small or its rewards never vary.
    """
    options = options or Options()
    split = feedback.split(options.seed)
    seen = feedback.rewards[split.training]
    if seen.min() == seen.max():
        raise InputError(f"every training row has the reward {seen[0]:g}, so there is nothing to learn")
    if len(feedback.latest) < 2:
        raise InputError("the log has only one arm, so there is nothing to choose")
    feedback, screening = _screened(feedback)
    gains = np.clip((feedback.rewards - seen.min()) / np.ptp(seen), 0, 1)
    translations = sorted(options.translations or translation_grid(float(gains[split.training].mean())))

    steps = options.steps_for(len(split.training))
    warm_steps, each_steps = (steps + steps // 4, math.ceil(steps / 10)) if options.warm_start else (0, steps)
    done = 0

    def advance(more: int) -> None:
        nonlocal done
        done += more
        progress(done, warm_steps + each_steps * len(translations))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(options.seed)
        fresh = (
            Network(feedback, split.training, options.hidden) if network is None else copy.deepcopy(network)
        )
        start = SoftmaxPolicy(fresh).to(choose_device(options.device))
        _check_network(start, feedback)
        if options.warm_start:
            start = _warm_start(start, feedback, gains, split, options, advance)
        trials = []
        for translation in translations:
            policy = copy.deepcopy(start)
            descend(
                policy,
                translated_loss(feedback, gains, translation),
                split.training,
                steps=each_steps,
                batch_size=options.batch_size,
                rate=options.learning_rate * (_FINE_RATE if options.warm_start else 1),
                seed=options.seed + 1,
                sharpen=options.warm_start,
                advance=advance,
            )
            trials.append(_trial(translation, policy, feedback, split))

    def merit(trial: Trial) -> tuple[bool, float]:
        return trial.passed, -math.inf if trial.selection.value is None else trial.selection.value

    chosen = max(trials, key=merit)
    test = _evidence(chosen.policy, feedback, split.test).estimate("snips", "banditnet")
    if not chosen.passed:
        test = test.doubted("no λ passed the check on S")
    if feedback.context_names:
        test = screening.noted_in(test)
    return Result(trials, chosen, test, split, screening, feedback.origin, feedback.context_names)


def _screened(feedback: Feedback) -> tuple[Feedback, Screening]:
    """Without the named columns that were recorded after the decision."""
    if not any(feedback.context_names):
        return feedback, Screening()
    sample = Sample.of(feedback.batches(np.arange(len(feedback)), with_contexts=True))
    screening = Screening.of(sample, feedback.context_names)
    if screening.columns:
        feedback = replace(feedback, contexts=screening.applied(np.asarray(feedback.contexts)))
    return feedback, screening


def _warm_start(
    fresh: SoftmaxPolicy,
    feedback: Feedback,
    gains: Floats,
    split: Split,
    options: Options,
    advance: Callable[[int], None],
) -> SoftmaxPolicy:
    """Labels want a high learning rate, at which clicks teach mostly noise. So a noisy log tries both."""
    steps, loss = options.steps_for(len(split.training)), warm_loss(feedback, gains, split.training)
    rows, held_out = rebalanced(feedback, split.training), _sample(rebalanced(feedback, split.selection))

    def attempt(steps: int, rate: float) -> tuple[float, SoftmaxPolicy]:
        policy = copy.deepcopy(fresh)
        descend(
            policy,
            loss,
            rows,
            steps=steps,
            batch_size=options.batch_size,
            rate=rate,
            seed=options.seed,
            stop_on=held_out,
            advance=advance,
        )
        return mean_loss(policy, loss, held_out), policy

    quick = attempt(steps, options.learning_rate)
    if quick[0] < _NOISY * mean_loss(fresh, loss, held_out):
        advance(steps // 4)
        return quick[1]
    return min(quick, attempt(steps // 4, options.learning_rate * _SLOW_RATE), key=lambda pair: pair[0])[1]


def _check_network(policy: SoftmaxPolicy, feedback: Feedback) -> None:
    if feedback.candidate_features is not None and not isinstance(policy.network, Network):
        raise InputError("only the default network takes `candidate_features`")
    with torch.no_grad():
        shape = tuple(policy.eval()(feedback.contexts[np.arange(2)]).shape)
    if shape != (2, len(feedback.arms)):
        raise InputError(f"the network must score {len(feedback.arms)} arms a row; 2 rows gave {shape}")


def _trial(translation: float, policy: SoftmaxPolicy, feedback: Feedback, split: Split) -> Trial:
    training = _evidence(policy, feedback, _sample(split.training)).whole().mean_weight()
    held_out = _evidence(policy, feedback, split.selection)
    selection = held_out.estimate("snips", f"λ = {translation:.4g}")
    passed = selection.value is not None and all(
        abs(weight.value - 1) <= _S_ERRORS * weight.standard_error + _S_SLACK
        for weight in (training, held_out.whole().mean_weight())
    )
    return Trial(translation, training.value, selection, passed, policy)


def _evidence(policy: SoftmaxPolicy, feedback: Feedback, rows: Ints) -> SlateEvidence:
    evidence = SlateEvidence()
    for batch in feedback.batches(rows):
        evidence.add(batch, policy.served_probabilities(feedback, batch.lines - 1))
    return evidence


def _sample(rows: Ints) -> Ints:
    return rows if len(rows) <= _CHECKED_ROWS else np.random.default_rng(0).choice(rows, _CHECKED_ROWS, False)
