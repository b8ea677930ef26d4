"""Why an impression got its arms, and which features the live model uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from banditstream.arrays import Floats
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.journal import Journal
from banditstream.engine.learning.wide import WideCells
from banditstream.errors import InputError
from banditstream.features.drops import some
from banditstream.features.encoders import Encoder, Ignored, Named, encoders, model_spec
from banditstream.formats.decisions import Decision, candidate_ids
from banditstream.formats.events import Arm
from banditstream.formats.text import json_column
from banditstream.kafka.ports import Link
from banditstream.kafka.waiting import Waiter
from banditstream.model import LinUCB
from banditstream.model.spec import LINEAR_POLICIES
from banditstream.model.wide.chooser import exploration
from banditstream.operations.ablation import IN_NO_FIELD, Ablation
from banditstream.operations.doctor import latest_records
from banditstream.operations.influence import Influence
from banditstream.operations.live import check_placement, connected, describe, follow, patient
from banditstream.settings import Settings
from banditstream.settings.sections import Role
from banditstream.worker.agreement import find_layout

_FROM_THE_POOL = 100  # candidates listed, besides those shown, when the impression named none
_FEATURES = 5
_SAMPLE = 2000
_ROUNDING = 1e-12
_DASHBOARD_BYTES = 40 << 20  # of statistics; a solve takes about ten times that
_FIRST_STEP, _LONGEST_STEP = 10_000, 1_000_000
_REASONS = {
    "holdout": "chosen at random, without the model",
    "control": "the site's own ranking, without the model",
    "learn": "the highest estimate plus exploration bonus",
    "deploy": "the highest estimate",
    "shadow": "another system's choice",
}
_RANDOMISED = {
    "thompson": "the highest of a random draw around each estimate",
    "epsilon-greedy": "the highest estimate or, now and then, a random arm",
}

# The arms that can be scored, their estimates and bonuses, and what gives the named parts of some of them.
_Scores = tuple[list[str], Floats, Floats, Callable[[list[int]], list[dict[str, float]]]]


def explain(settings: Settings, impression: str) -> dict[str, Any]:
    """The document of `banditstream explain`. Raises `InputError` if there is no such decision."""
    with connected(settings) as link:
        waiter = patient(link)
        decision = _find(settings, waiter, impression)
        settings = settings.of(decision.placement or "")
        return explanation(settings, follow(settings, waiter), decision)


def explanation(settings: Settings, journal: Journal, decision: Decision) -> dict[str, Any]:
    knowledge, shown = journal.knowledge, list(map(str, decision.arms))
    listed = candidate_ids(decision.candidates) or sorted(knowledge.pool.ids)
    offered = list(dict.fromkeys([*shown, *map(str, listed)]))
    wide = isinstance(knowledge.cells, WideCells)
    ids, estimates, bonuses, effects_of = (
        _wide_scores(journal, decision) if wide else _exact_scores(settings, journal, decision, offered)
    )
    best = np.argsort(-(estimates + bonuses * (decision.bucket == "learn")), kind="stable").tolist()
    rows = [
        row
        for rank, row in enumerate(best)
        if decision.candidates or rank < _FROM_THE_POOL or ids[row] in shown
    ]
    effects, place = effects_of(rows), set(ids)
    scored = {
        ids[row]: {
            "estimate": estimates[row].item(),
            "bonus": bonuses[row].item(),
            "features": [{"name": name, "effect": parts[name]} for name in islice(parts, _FEATURES)],
        }
        for row, parts in zip(rows, effects, strict=True)
    }
    retired: dict[str, dict[str, Any]] = {
        each: {"estimate": None, "bonus": None, "features": []} for each in offered if each not in place
    }
    learned = knowledge.cells.standing.learned
    told = (
        "id",
        "user",
        "ts",
        "placement",
        "pin",
        "bucket",
        "arms",
        "propensities",
        "context",
        "would_choose",
        "stale",
    )
    return {name: getattr(decision, name) for name in told} | {
        "reason": _reason(decision, settings.model.policy),
        "unit": "log-odds" if wide else "reward",
        "model": {
            "decided_with": decision.model,
            "explained_with": learned,
            "later": learned != decision.model,
        },
        "pool_changed": not decision.candidates and decision.pool != knowledge.pool.number,
        "candidates_total": len(offered),
        "average_estimate": estimates.mean().item() if ids else None,
        "candidates": [
            {"id": each, "slot": shown.index(each) + 1 if each in shown else None} | figures
            for each, figures in (scored | retired).items()
        ],
    }


def _exact_scores(settings: Settings, journal: Journal, decision: Decision, offered: list[str]) -> _Scores:
    spec, totals, (context, arm) = model_spec(settings), journal.knowledge.totals(), _quiet_encoders(settings)
    contexts, causes = context.encode([decision.context])
    for cause in causes.values():
        raise InputError(f"the decision does not fit these settings: {cause}")
    place = {arm: at for at, arm in enumerate(totals.arms[: totals.live])}
    ids = [each for each in offered if each in place]
    arms, estimates, bonuses = [place[each] for each in ids], np.zeros(0), np.zeros(0)
    if arms and spec.policy in LINEAR_POLICIES:
        influence = Influence(spec, totals, context, arm)
        theta, estimates, bonuses = influence.scores(contexts[0], arms)
        return ids, estimates, bonuses, partial(influence.effects, contexts[0], arms, theta)
    if arms and isinstance(model := journal.model(), LinUCB):
        means, widths = model.score(contexts)
        estimates, bonuses = means[0, arms], model.alpha * widths[0, arms]
    return ids, estimates, bonuses, lambda rows: [{}] * len(rows)


def _wide_scores(journal: Journal, decision: Decision) -> _Scores:
    ablation, alpha = _ablation(journal, [decision])
    effects = list(ablation.effects())

    def effects_of(rows: list[int]) -> list[dict[str, float]]:
        parts = ([(each.name, each.by_offer[row].item()) for each in effects] for row in rows)
        return [
            dict(sorted((part for part in own if part[1]), key=lambda part: -abs(part[1]))) for own in parts
        ]

    return ablation.ids, ablation.estimates, alpha * ablation.widths, effects_of


def _ablation(journal: Journal, decisions: Sequence[Decision]) -> tuple[Ablation, float]:
    """With the α in use."""
    cells, described = journal.knowledge.cells, journal.knowledge.pool.descriptions
    assert isinstance(cells, WideCells) and described
    return Ablation(cells.weights, described, decisions), exploration(cells.spec, cells.weights)


def wide_report(journal: Journal, decisions: Sequence[Decision]) -> dict[str, Any]:
    """How far each field typically moves an arm's log-odds against the others': the largest first."""
    ablation = _ablation(journal, decisions)[0]
    effects = ablation.effects() if ablation.ids else ()
    found = [(float(np.sqrt(np.mean(each.by_offer**2))), each.name, each.of) for each in effects]
    features = [
        {"name": name, "of": side, "effect": size}
        for size, name, side in sorted(found, reverse=True)
        if size > _ROUNDING
    ]
    idle = [repr(name) for size, name, _ in found if size <= _ROUNDING and name not in IN_NO_FIELD]
    note = (
        f"These fields arrive but move no estimate: {some(idle)}. Their labels may never recur, they may "
        "be alike for all candidates, or [features] may leave them out."
    )
    return {"features": features, "unit": "log-odds", "unused": [note] if idle and features else []}


def _reason(decision: Decision, policy: str) -> str:
    if decision.bucket == "deploy" and decision.policy:
        return f"drawn by the served policy {decision.policy}, and not by the model below"
    if decision.bucket == "learn":
        for ending, reason in _RANDOMISED.items():
            if policy.endswith(ending):
                return reason
    return _REASONS[decision.bucket or "shadow"]


def _find(settings: Settings, waiter: Waiter, impression: str) -> Decision:
    """The latest decision with this id. Its one partition is read from the end, in growing steps."""
    layout = find_layout(settings.kafka, waiter, waiter.link.partition_counts())
    home = layout.homes(json_column([impression])).item()
    kept, step, needle = (
        waiter.ranges("decisions", [home])[home],
        _FIRST_STEP,
        msgspec.json.encode(impression),
    )
    end = kept[-1]
    while end > kept[0]:
        start = max(kept[0], end - step)
        found: Decision | None = None
        for records in waiter.scan("decisions", {home: start}, {home: end}):
            for each in _decoded([value for value in records.values if value and needle in value], Decision):
                found = each if str(each.id) == impression else found
        if found:
            return found
        end, step = start, min(4 * step, _LONGEST_STEP)
    raise InputError(
        f"{settings.kafka.topic('decisions')} has no decision for {impression!r}: the impression may be "
        f"undecided, older than the topic's retention, or in {settings.kafka.topic('dead_letters')}"
    )


def feature_report(settings: Settings, link: Link, journal: Journal) -> dict[str, Any]:
    """`features`, the most important first, and sentences on what arrives but goes `unused`."""
    features, unused, counts = [], [], link.partition_counts()

    def latest(role: Role, kind: Any, limit: int = _SAMPLE) -> Iterator[Any]:
        return _decoded(latest_records(link, role, counts[role], limit).values, kind)

    for limit in (_SAMPLE, 10 * _SAMPLE):  # a quiet placement's decisions lie further back
        own = (
            each
            for each in latest("decisions", Decision, limit)
            if (each.placement or "") == settings.placement
        )
        if len(decisions := list(islice(own, 2 * _SAMPLE))) >= _SAMPLE // 10:
            break
    if isinstance(journal.knowledge.cells, WideCells):
        return wide_report(journal, decisions)
    spec, (context, arm) = model_spec(settings), _quiet_encoders(settings)
    if spec.policy in LINEAR_POLICIES:
        features = Influence(spec, journal.knowledge.totals(), context, arm).importance()
    else:
        unused.append(f"The policy {spec.policy} uses no features.")
    contexts = [each.context for each in decisions]
    pool = "" if journal.knowledge.borrows else settings.placement
    described = [
        each.features for each in latest("arms", Arm) if not each.retired and (each.placement or "") == pool
    ]
    for encoder, values, what in ((context, contexts, "contexts"), (arm, described, "arm records")):
        if isinstance(encoder, Named) and values:
            encoder.encode(values)
            for note, count in encoder.drops.notes(encoder.picker.absent).items():
                unused.append(f"In the latest {len(values):,} {what}, {note}: {count:,}.")
    if isinstance(arm, Ignored) and any(described):
        names = sorted({repr(name) for each in described if isinstance(each, dict) for name in each})
        listed = f" ({some(names)})" if names else ""
        unused.append(f"Arms have features{listed}, but there is no [features.arm] or model.arm_dim.")
    return {"features": features, "unit": "reward", "unused": unused}


def show(settings: Settings) -> dict[str, Any]:
    """The document of `model show`."""
    with connected(settings) as link:
        journal = check_placement(follow(settings, patient(link)))
        others = {"placement": settings.placement, "placements": sorted(filter(None, journal.models.each))}
        return describe(journal) | others | feature_report(settings, link, journal)


def for_dashboard(settings: Settings) -> dict[str, Any]:
    """The feature report, unless solving the model would take more memory than a sidecar should."""
    with connected(settings) as link:
        journal = follow(settings, patient(link))
        cells = journal.knowledge.cells
        if isinstance(cells, Cells) and cells.rows.nbytes > _DASHBOARD_BYTES:
            return {"features": [], "unused": ["The model is too large for this page: run `model show`."]}
        return feature_report(settings, link, journal)


def _quiet_encoders(settings: Settings) -> tuple[Encoder, Encoder]:
    both = encoders(settings)
    for encoder in both:
        if isinstance(encoder, Named):
            encoder.drops.quiet = True
    return both


def _decoded(values: Sequence[bytes | None], kind: Any) -> Iterator[Any]:
    """Records that are not of this kind are `doctor`'s concern."""
    for value in filter(None, values):
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            yield msgspec.json.decode(value, type=kind)
