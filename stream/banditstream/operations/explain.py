"""Why an impression got its arms, and which features the live model uses."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from banditstream.engine.learning.journal import Journal
from banditstream.errors import InputError
from banditstream.features.drops import some
from banditstream.features.encoders import Encoder, Ignored, Named, encoders, model_spec
from banditstream.formats.decisions import Decision
from banditstream.formats.events import Arm
from banditstream.formats.text import json_column
from banditstream.kafka.ports import Link
from banditstream.kafka.waiting import Waiter
from banditstream.model.spec import LINEAR_POLICIES
from banditstream.operations.doctor import latest_records
from banditstream.operations.influence import Influence
from banditstream.operations.live import connected, describe, follow, patient
from banditstream.settings import Settings
from banditstream.settings.sections import Role
from banditstream.worker.agreement import find_layout

_FROM_THE_POOL = 100  # candidates listed, besides those shown, when the impression named none
_FEATURES = 5
_SAMPLE = 2000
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


def explain(settings: Settings, impression: str) -> dict[str, Any]:
    """The document of `banditstream explain`. Raises `InputError` if there is no such decision."""
    with connected(settings.kafka) as link:
        waiter = patient(link)
        decision = _find(settings, waiter, impression)
        return explanation(settings, follow(settings, waiter), decision)


def explanation(settings: Settings, journal: Journal, decision: Decision) -> dict[str, Any]:
    knowledge, spec = journal.knowledge, model_spec(settings)
    totals, (context, arm) = knowledge.totals(), _quiet_encoders(settings)
    contexts, causes = context.encode([decision.context])
    for cause in causes.values():
        raise InputError(f"the decision does not fit these settings: {cause}")
    shown, place = (
        list(map(str, decision.arms)),
        {arm: at for at, arm in enumerate(totals.arms[: totals.live])},
    )
    offered = list(dict.fromkeys([*shown, *map(str, decision.candidates or place)]))
    ids = [each for each in offered if each in place]
    arms, x, influence = [place[each] for each in ids], contexts[0], None
    theta = estimates = bonuses = np.zeros(0)
    if arms and spec.policy in LINEAR_POLICIES:
        influence = Influence(spec, totals, context, arm)
        theta, estimates, bonuses = influence.scores(x, arms)
    elif arms:
        model = journal.model()
        means, widths = model.score(contexts)
        estimates, bonuses = means[0, arms], model.alpha * widths[0, arms]

    best = np.argsort(-(estimates + bonuses * (decision.bucket == "learn")), kind="stable").tolist()
    rows = [
        row
        for rank, row in enumerate(best)
        if decision.candidates or rank < _FROM_THE_POOL or ids[row] in shown
    ]
    effects = influence.effects(x, arms, theta, rows) if influence else [{}] * len(rows)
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
    told = ("id", "user", "ts", "bucket", "arms", "propensities", "context", "would_choose", "stale")
    return {name: getattr(decision, name) for name in told} | {
        "reason": _reason(decision, spec.policy),
        "model": {
            "decided_with": decision.model,
            "explained_with": learned,
            "later": learned != decision.model,
        },
        "pool_changed": not decision.candidates and decision.pool != knowledge.pool.number,
        "candidates_total": len(offered),
        "average_estimate": estimates.mean().item() if arms else None,
        "candidates": [
            {"id": each, "slot": shown.index(each) + 1 if each in shown else None} | figures
            for each, figures in (scored | retired).items()
        ],
    }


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
    spec, (context, arm) = model_spec(settings), _quiet_encoders(settings)
    features, unused, counts = [], [], link.partition_counts()
    if spec.policy in LINEAR_POLICIES:
        features = Influence(spec, journal.knowledge.totals(), context, arm).importance()
    else:
        unused.append(f"The policy {spec.policy} uses no features.")

    def latest(role: Role, kind: Any) -> Iterator[Any]:
        return _decoded(latest_records(link, role, counts[role], _SAMPLE).values, kind)

    contexts = [each.context for each in latest("decisions", Decision)]
    described = [each.features for each in latest("arms", Arm) if not each.retired]
    for encoder, values, what in ((context, contexts, "contexts"), (arm, described, "arm records")):
        if isinstance(encoder, Named) and values:
            encoder.encode(values)
            for note, count in encoder.drops.notes(encoder.picker.absent).items():
                unused.append(f"In the latest {len(values):,} {what}, {note}: {count:,}.")
    if isinstance(arm, Ignored) and any(described):
        names = sorted({repr(name) for each in described if isinstance(each, dict) for name in each})
        listed = f" ({some(names)})" if names else ""
        unused.append(f"Arms have features{listed}, but there is no [features.arm] or model.arm_dim.")
    return {"features": features, "unused": unused}


def show(settings: Settings) -> dict[str, Any]:
    """The document of `model show`."""
    with connected(settings.kafka) as link:
        journal = follow(settings, patient(link))
        return describe(journal) | feature_report(settings, link, journal)


def for_dashboard(settings: Settings) -> dict[str, Any]:
    """The feature report, unless solving the model would take more memory than a sidecar should."""
    with connected(settings.kafka) as link:
        journal = follow(settings, patient(link))
        if journal.knowledge.cells.rows.nbytes > _DASHBOARD_BYTES:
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
