"""The protocol: tune ε and α on the first part of a log, then run each policy afresh on the rest."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.offline.compare.trials import OnRows, Part, Trial, run_trials
from banditstream.offline.logs import ArmTally, Log
from banditstream.offline.policies import Background
from banditstream.offline.policies.names import FORMS, NEED_ARM_FEATURES
from banditstream.offline.replay import ReplayResult
from banditstream.offline.screened import screen

PERCENTS = (100, 30, 20, 10, 5, 1)
BUCKETS = ("deploy", "learn")
_EPSILONS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.7, 1.0)
_ALPHAS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.6, 1.0, 1.5)
_TUNE_FRACTION = 0.1
_ROUGH = 1.15  # an interval's top, over its value
_RANDOM, _OMNISCIENT = Trial("random"), Trial("omniscient")


@dataclass(frozen=True)
class Cell:
    """One bucket of one run. The interval is that of `ctr`, over the random policy's CTR."""

    stage: str  # "tuning" or "evaluation"
    policy: str
    parameter: float | None
    data_pct: int
    bucket: str
    ctr: float | None
    relative_ctr: float | None
    low: float | None
    high: float | None
    lift_pct: float | None  # over context-free ε-greedy with the same data and bucket, as in Table 1
    effective_rows: float
    flag: str | None


@dataclass(frozen=True)
class Comparison:
    tuning_rows: int
    evaluation_rows: int
    cells: list[Cell]
    arms: Mapping[str, ArmTally]  # each policy's learning bucket, with all the data
    memberships: Floats | None  # some users' largest membership, where contexts are memberships
    notes: list[str]

    def select(self, **wanted: object) -> list[Cell]:
        return [cell for cell in self.cells if all(getattr(cell, key) == wanted[key] for key in wanted)]

    @property
    def policies(self) -> list[str]:
        return list(dict.fromkeys(cell.policy for cell in self.select(stage="evaluation")))


def compare(
    log: Log,
    *,
    tune_fraction: float | None = None,
    jobs: int | None = 1,
    seed: int = 0,
    on_stage: Callable[[str, int | None], OnRows] = lambda stage, rows: lambda done: None,
) -> Comparison:
    """Run the experiment. Raises `InputError`.

    By default it tunes on the first file if there are several, and otherwise on a tenth of the rows.
    `jobs=None` uses every core, in spawned processes. `on_stage(name, rows)` gives a function
    that takes the count of rows done.
    """
    log = screen(log)
    counts: Counter[str] = Counter()
    are_clicks, on_rows = True, on_stage("Reading", None)
    for batch in log:
        counts[batch.source] += len(batch)
        are_clicks &= bool(batch.rewards.min() >= 0 and batch.rewards.max() <= 1)
        on_rows(counts.total())
    split, rows = _split(counts, tune_fraction), counts.total()
    background = Background(log, split)
    forms, notes = _usable_forms(background)
    notes += log.screening.notes
    columns = background.membership_columns

    grid = [
        Trial(policy, parameter)
        for form in forms
        for policy, parameters in zip(FORMS[form], (_EPSILONS, _ALPHAS), strict=True)
        for parameter in parameters
    ]
    tuning = run_trials([_RANDOM, *grid], Part(background, 0, split, seed), jobs, on_stage("Tuning", split))
    cells = _cells("tuning", tuning)
    tuned = [
        max((trial for trial in grid if trial.policy == policy), key=lambda trial: _merit(tuning[trial]))
        for form in forms
        for policy in FORMS[form]
    ]
    best = [tuning[trial].deploy for trial in tuned]
    if any(each.value is None or each.high is None or each.high > _ROUGH * each.value for each in best):
        notes.append(
            "The tuning part is too short to tell the parameters apart: the choices are partly chance."
        )
    if widest := [trial.policy for trial in tuned if trial.parameter == _ALPHAS[-1]]:
        notes.append(f"The largest α tried was the best for {', '.join(widest)}; a larger one may do better.")

    extras = [Trial("ucb1"), *([Trial("beta-thompson")] if are_clicks else [])]
    runs = [trial._replace(percent=percent) for trial in (*tuned, *extras) for percent in PERCENTS]
    part = Part(background, split, rows, seed)
    results = run_trials([_RANDOM, _OMNISCIENT, *runs], part, jobs, on_stage("Evaluating", rows - split))
    return Comparison(
        tuning_rows=split,
        evaluation_rows=rows - split,
        cells=cells + _cells("evaluation", results),
        arms={trial.policy: result.arms for trial, result in results.items() if trial.percent == 100},
        memberships=None if columns is None else background.first_contexts[:, columns].max(axis=1),
        notes=notes,
    )


def _split(counts: Counter[str], tune_fraction: float | None) -> int:
    rows = counts.total()
    if tune_fraction is None and len(counts) > 1:
        return next(iter(counts.values()))
    split = round(rows * (_TUNE_FRACTION if tune_fraction is None else tune_fraction))
    if not 0 < split < rows:
        raise InputError(f"the log has {rows:,} rows, which leaves none to tune on or none to evaluate on")
    return split


def _usable_forms(background: Background) -> tuple[list[str], list[str]]:
    """Also works out what the policies share, so that each process need not."""
    _ = background.centres
    if not background.log.arm_dim:
        forms = [form for form in FORMS if form not in NEED_ARM_FEATURES]
        return forms, ["The log has no arm features, so the warm and hybrid policies are left out."]
    try:
        _ = background.tastes
    except InputError as error:
        return [form for form in FORMS if form != "warm"], [f"The warm policies are left out: {error}."]
    return list(FORMS), []


def _merit(result: ReplayResult) -> float:
    """Both buckets count: alone, the deployment bucket would choose to explore for free."""
    values = (result.learn.value, result.deploy.value)
    return sum(-np.inf if value is None else value for value in values)


def _cells(stage: str, results: Mapping[Trial, ReplayResult]) -> list[Cell]:
    random = results[_RANDOM].learn
    if random.value is None or random.value <= 0:
        cause = random.flag if random.value is None else "its mean reward is not above 0"
        raise InputError(f"the {stage} part of the log cannot value the random policy: {cause}")
    plain = {trial.percent: results[trial] for trial in results if trial.policy == FORMS["context-free"][0]}
    cells = []
    for trial, result in results.items():
        for bucket in BUCKETS:
            estimate, lift = getattr(result, bucket), None
            if stage == "evaluation":
                lift = _ratio(estimate.value, getattr(plain[trial.percent], bucket).value)
            cells.append(
                Cell(
                    stage,
                    *trial,
                    bucket,
                    estimate.value,
                    _ratio(estimate.value, random.value),
                    _ratio(estimate.low, random.value),
                    _ratio(estimate.high, random.value),
                    None if lift is None else 100 * (lift - 1),
                    estimate.effective_rows,
                    estimate.flag,
                )
            )
    return cells


def _ratio(value: float | None, unit: float | None) -> float | None:
    return value / unit if value is not None and unit else None
