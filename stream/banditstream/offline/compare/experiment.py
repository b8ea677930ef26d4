"""The protocol: tune ε and α on the first part of a log, then run each policy afresh on the rest."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from banditstream.errors import InputError
from banditstream.offline.compare.results import (
    BASELINE,
    BUCKETS,
    PERCENTS,
    REFERENCES,
    Cell,
    Comparison,
    Standing,
)
from banditstream.offline.compare.trials import OnRows, Part, Run, Trial, run_trials
from banditstream.offline.logs import Log
from banditstream.offline.pages.template import Rewards, facts_of
from banditstream.offline.policies import Background
from banditstream.offline.policies.names import FORMS, NEED_ARM_FEATURES
from banditstream.offline.replay import ReplayResult
from banditstream.offline.screened import as_log, screen

_EPSILONS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.7, 1.0)
_ALPHAS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.6, 1.0, 1.5)  # in units of a typical reward
_TUNE_FRACTION = 0.1
_ROUGH = 1.15  # an interval's top, over its value
_FALSE_LEADS = 0.05  # shared between all the cells that could show one
_RANDOM, _OMNISCIENT = map(Trial, REFERENCES)


def compare(
    log: Log | Any,
    *,
    tune_fraction: float | None = None,
    jobs: int | None = 1,
    seed: int = 0,
    on_stage: Callable[[str, int | None], OnRows] = lambda stage, rows: lambda done: None,
) -> Comparison:
    """Run the experiment, without the columns that were recorded after the decision. Raises `InputError`.

    By default it tunes on the first file if there are several, and otherwise on a tenth of the rows.
    `jobs=None` uses every core, in spawned processes. `on_stage(name, rows)` gives a function
    that takes the count of rows done.
    """
    log = screen(as_log(log), on_stage("Screening", None))
    counts, rewards = _read(log, on_stage("Reading", None))
    facts = facts_of(log.unscreened, log.screening)
    split, rows = _split(counts, tune_fraction), counts.total()
    tuned_on, size = Rewards(are_clicks=rewards.are_clicks), 0.0
    for batch in log.between(0, split):
        tuned_on.add(batch.rewards)
        size += float(np.abs(batch.rewards).sum())
    unit = float(f"{size / tuned_on.rewarded:.2g}") if size else 1.0
    alphas = tuple(float(f"{alpha * unit:.4g}") for alpha in _ALPHAS)
    background = Background(log, split)
    forms, notes = _usable_forms(background)
    columns = background.membership_columns

    grid = [
        Trial(policy, parameter)
        for form in forms
        for policy, parameters in zip(FORMS[form], (_EPSILONS, alphas), strict=True)
        for parameter in parameters
    ]
    tuning = run_trials([_RANDOM, *grid], Part(background, 0, split, seed), jobs, on_stage("Tuning", split))
    cells = _cells("tuning", tuning)
    tuned = [
        max(
            (trial for trial in grid if trial.policy == policy),
            key=lambda trial: _merit(tuning[trial].result),
        )
        for form in forms
        for policy in FORMS[form]
    ]
    best = [tuning[trial].result.deploy for trial in tuned]
    if any(each.value is None or each.high is None or each.high > _ROUGH * each.value for each in best):
        notes.append(
            "The tuning part is too short to tell the parameters apart: the choices are partly chance."
        )
    if widest := [
        trial.policy for trial in tuned if (trial.parameter_name, trial.parameter) == ("alpha", alphas[-1])
    ]:
        notes.append(f"The largest α tried was the best for {', '.join(widest)}; a larger one may do better.")

    extras = [Trial("ucb1"), Trial("beta-thompson")]
    runs = [trial._replace(percent=percent) for trial in (*tuned, *extras) for percent in PERCENTS]
    part = Part(background, split, rows, seed, 1 - _FALSE_LEADS / (len(runs) * len(BUCKETS)))
    results = run_trials([_RANDOM, _OMNISCIENT, *runs], part, jobs, on_stage("Evaluating", rows - split))
    return Comparison(
        whole=rewards,
        tuning=tuned_on,
        cells=cells + _cells("evaluation", results),
        standing=_standing({trial.policy: results[trial] for trial in runs if trial.percent == 100}),
        arms={trial.policy: run.result.arms for trial, run in results.items() if trial.percent == 100},
        memberships=None if columns is None else background.first_contexts[:, columns].max(axis=1),
        notes=notes,
        facts=facts,
        screening=log.screening,
        seed=seed,
    )


def _read(log: Log, on_rows: OnRows) -> tuple[Counter[str], Rewards]:
    """The rows of each file, and the rewards of all."""
    counts, rewards = Counter[str](), Rewards()
    for batch in log:
        counts[batch.source] += len(batch)
        on_rows(rewards.add(batch.rewards).rows)
    return counts, rewards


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


def _cells(stage: str, runs: Mapping[Trial, Run]) -> list[Cell]:
    random = runs[_RANDOM].result.learn
    if random.value is None or random.value <= 0:
        cause = random.flag if random.value is None else "its mean reward is not above 0"
        raise InputError(f"the {stage} part of the log cannot value the random policy: {cause}")
    baselines = {trial.percent: run for trial, run in runs.items() if trial.policy == BASELINE}
    cells = []
    for trial, run in runs.items():
        for bucket in BUCKETS:
            estimate = getattr(run.result, bucket)
            value, low, high = (
                _ratio(each, random.value) for each in (estimate.value, estimate.low, estimate.high)
            )
            cell = Cell(
                stage,
                *trial,
                bucket,
                estimate.value,
                value,
                low,
                high,
                None,
                estimate.effective_rows,
                estimate.flag,
            )
            cells.append(
                _compared(cell, run, baselines[trial.percent], runs[_RANDOM]) if run.paired else cell
            )
    return cells


def _compared(cell: Cell, run: Run, baseline: Run, random: Run) -> Cell:
    """The cell with its lift, and with the leads that it clearly has. Weak evidence has none."""
    mine, plain, chance = (each.paired[cell.bucket] for each in (run, baseline, random))
    ratio = _ratio(cell.ctr, plain.value if plain else None)
    cell = replace(cell, lift_pct=None if ratio is None else 100 * (ratio - 1))
    if mine is None or cell.policy in REFERENCES:
        return cell
    beats_random = not cell.flag and mine.leads(chance)
    cell = replace(cell, beats_random=beats_random, leads=beats_random and mine.leads(plain))
    if run is baseline or not (ends := mine.lift_interval(plain)):
        return cell
    return replace(cell, lift_low_pct=ends[0], lift_high_pct=ends[1])


def _standing(learners: Mapping[str, Run]) -> Standing:
    deployed = {policy: run.paired["deploy"] for policy, run in learners.items()}
    values = {policy: -np.inf if paired is None else paired.value for policy, paired in deployed.items()}
    highest = max(values, key=values.__getitem__)
    top = deployed.pop(highest)
    return Standing(highest, [policy for policy, other in deployed.items() if not (top and top.leads(other))])


def _ratio(value: float | None, unit: float | None) -> float | None:
    return value / unit if value is not None and unit else None
