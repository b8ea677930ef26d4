"""Give a new deployment the statistics of an exported model, or of a log."""

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import structlog
from msgspec.structs import replace

from banditstream.arrays import Floats, Ints
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.journal import Journal
from banditstream.engine.learning.knowledge import Knowledge
from banditstream.engine.learning.models import shape_of
from banditstream.engine.learning.wide import WideCells
from banditstream.errors import ClusterError, InputError
from banditstream.features.catalogue import merged
from banditstream.features.choice import Fields, chosen_spec, is_wide
from banditstream.features.encoders import check_features, encoders, model_spec
from banditstream.features.sparse import Values, encode_arms, encode_contexts, hash_arms, hash_users
from banditstream.formats import lessons
from banditstream.formats.events import event_time
from banditstream.formats.journal import Statistics
from banditstream.formats.lessons import Lesson
from banditstream.formats.packing import pack_floats
from banditstream.formats.records import STOCK_BYTES, Outgoing
from banditstream.kafka.ports import Assignment
from banditstream.model import Totals, statistics
from banditstream.model.archive import Archive
from banditstream.model.storage import read_model
from banditstream.model.wide.kernels import Work
from banditstream.model.wide.rows import Showings, Sparse
from banditstream.model.wide.spec import WideSpec
from banditstream.model.wide.storage import read_wide_model
from banditstream.model.wide.weights import Weights
from banditstream.offline.logs import Batch, Log
from banditstream.offline.logs.batch import Original
from banditstream.operations.live import connected, follow, patient
from banditstream.settings import Settings

_KEEP_MS = 86_400_000  # an imported arm has this long to be published before it is folded away
_TIMES_NEEDED = (
    "With model.half_life_s, each row fades by its age; to count a table as new, --ignore its time column"
)


def import_model(settings: Settings, path: Path) -> dict[str, float]:
    """One transaction. Returns what was written."""
    if is_wide(settings):
        return _write_wide(settings, read_wide_model(path).weights)
    warm = WarmStart(settings)
    return warm.write(warm.from_model(path))


def import_log(settings: Settings, log: Log) -> dict[str, float]:
    if is_wide(settings):
        return _write_wide(settings, learn_wide(settings, log))
    warm = WarmStart(settings)
    return warm.write(warm.from_log(log.without_propensities()))


def learn_wide(settings: Settings, log: Log) -> Weights:
    """What a learner would know after these rows, in this order."""
    spec, fields, now_ms = chosen_spec(settings), Fields(settings), time.time_ns() // 1_000_000
    assert isinstance(spec, WideSpec)
    weights, work = Weights(spec), Work.new()
    for batch in _usable(log.without_propensities().with_originals(), spec.half_life_s):
        times = _times(batch, spec.half_life_s, now_ms)
        weights.learn(_showings(batch, fields), batch.rewards, times, work)
    return weights


def _showings(batch: Batch, fields: Fields) -> Showings:
    def encoded(encode: Callable[[Values], tuple[Sparse, dict[int, str]]], values: Iterable[Any]) -> Sparse:
        rows, causes = encode(Values.of(list(map(msgspec.json.encode, values))))
        for row, cause in sorted(causes.items())[:1]:
            raise InputError(f"{batch.where(row)}: {cause}")
        return rows

    rows: Iterable[Original] | None = batch.originals
    if rows is None:
        rows = map(Original, batch.contexts.tolist(), batch.arm_features[batch.arms].tolist(), strict=True)
    contexts, records, own, places, users = zip(*rows, strict=True)
    return Showings(
        hash_users(users),
        fields.of_contexts(encoded(encode_contexts, contexts)),
        hash_arms([batch.arm_ids[arm] for arm in batch.arms.tolist()]),
        np.array(places, np.int64),
        fields.of_arms(merged(encoded(encode_arms, own), encoded(encode_arms, records))),
        batch.slots,
    )


def _usable(log: Log, half_life_s: float | None) -> Iterator[Batch]:
    for batch in log:
        for row, cause in statistics.unusable(batch.rewards[:, None]).items():
            raise InputError(f"{batch.where(row)}: the reward {cause.removeprefix('[0] ')}")
        yield batch
    if half_life_s and batch.times is None:
        structlog.get_logger().warning("the log has no times, so all of it counts as new", log=log.name)


def _times(batch: Batch, half_life_s: float | None, now_ms: int) -> Ints:
    """Each row's, and no later than now. Raises `InputError` for one that is needed and unusable."""
    if batch.times is None:
        if half_life_s and batch.time_fault:
            raise InputError(f"{batch.time_fault}. {_TIMES_NEEDED}")
        return np.full(len(batch), now_ms)
    for row in (int(batch.times.argmin()), int(batch.times.argmax())) if half_life_s else ():
        try:
            event_time(batch.times.item(row), now_ms)
        except InputError as error:
            raise InputError(f"{batch.where(row)}: the time {error}. {_TIMES_NEEDED}") from None
    return np.minimum(batch.times, now_ms)


def _write_wide(settings: Settings, weights: Weights) -> dict[str, float]:
    if not weights.outcomes:
        raise InputError("there is nothing to import: the model has learned no outcomes")
    journal = Journal(settings)
    cells = journal.knowledge.cells
    assert isinstance(cells, WideCells)
    cells.weights = weights

    def records(position: int) -> Iterator[Outgoing]:
        return _seeding(journal, cells.whole(), time.time_ns() // 1_000_000, position)

    _commit(settings, records)
    return {"outcomes": weights.outcomes}


def _seeding(
    journal: Journal, whole: Statistics, now_ms: int, position: int, first: Iterable[Lesson] = ()
) -> Iterator[Outgoing]:
    placement = journal.placement
    blob, entries = journal.write_blob(f"import{placement and '/'}{placement}", now_ms, whole, position)
    yield from (Outgoing("model", [key], [value], [0]) for key, value in entries)
    yield from (lessons.outgoing([lesson], placement) for lesson in (*first, lessons.Seed(blob)))


def _commit(settings: Settings, records: Callable[[int], Iterator[Outgoing]]) -> Knowledge:
    """`records` gets the model topic's end. Raises `ClusterError` if the deployment has a model already."""
    # Imports share one transactional id, so a later one fences an earlier one before it looks.
    kafka = replace(settings.kafka, instance_id="model-import")
    kafka = replace(kafka, client={"transaction.timeout.ms": "300000", **kafka.client})
    with connected(replace(settings, kafka=kafka)) as link:
        link.settle()
        waiter = patient(link)
        knowledge = follow(settings, waiter).knowledge
        if not knowledge.cells.empty or knowledge.cells.standing.learned:
            raise ClusterError(
                f"{kafka.topic('model')} already holds a model, and an import could count its outcomes "
                "twice. Nothing was written. Import into a new deployment (see docs/operations.md)"
            )
        position = waiter.offsets("model", [0], end=True)[0]
        link.commit(records(position), [], Assignment(0, ()))
    return knowledge


class WarmStart:
    """Gathers statistics that fit these settings, faded to the present, and writes them."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._journal = settings, Journal(settings)
        self._shape, self._spec = shape_of(settings), model_spec(settings)
        self._now_ms = time.time_ns() // 1_000_000

    def from_model(self, path: Path) -> Totals:
        spec, totals, header = read_model(path)
        self._check_dimensions(str(path), spec.context_dim, spec.arm_dim)
        fix = "import a recording's outcomes instead, which are encoded afresh"
        check_features(str(path), header.get("features"), *encoders(self._settings), fix)
        Archive(spec, totals.archive)  # refuses one that would stop every worker
        as_of_ms = self._now_ms if header["now_s"] is None else round(header["now_s"] * 1000)
        (weight,) = self._weights(np.array([as_of_ms]))
        statistics.clear_open(totals.rows, np.arange(len(totals.rows)))
        statistics.decay(totals.rows, np.full(len(totals.rows), weight))
        past = {arm: own.faded(weight) for arm, own in totals.past.items()}
        return totals._replace(archive=totals.archive * weight, past=past)

    def from_log(self, log: Log) -> Totals:
        """One pass. A disjoint model has no use for the log's arm features."""
        arm_dim = self._spec.arm_dim
        self._check_dimensions(log.name, log.context_dim, log.arm_dim if arm_dim else 0)
        rows = np.zeros((0, statistics.row_width(log.context_dim)))
        places: dict[int, int] = {}  # from slot << 32 | arm
        for batch in _usable(log, self._spec.half_life_s):
            codes, which = np.unique(batch.slots << 32 | batch.arms, return_inverse=True)
            index = np.array([places.setdefault(code, len(places)) for code in codes.tolist()])
            if len(places) > len(rows):
                rows = np.pad(rows, ((0, 2 * len(places) - len(rows)), (0, 0)))
            weights = self._weights(_times(batch, self._spec.half_life_s, self._now_ms))
            statistics.add_outcomes(rows, index[which], batch.contexts, batch.rewards, weights)
        codes, features = np.array(list(places)), batch.arm_features[:, :arm_dim]
        return Totals(
            list(batch.arm_ids), features, 0, rows[: len(codes)], codes & 0xFFFFFFFF, codes >> 32, np.zeros(0)
        )

    def write(self, totals: Totals) -> dict[str, float]:
        """One transaction. Raises `ClusterError` if the deployment has statistics already.

        Returns how many arms and outcomes were written, and how many of those arms are in the pool.
        """
        used = np.flatnonzero(totals.rows[:, statistics.COUNT] > 0)
        if not len(used) and not totals.archive.any():
            raise InputError("there is nothing to import: no outcomes, or only ones that have faded away")
        knowledge = _commit(self._settings, lambda position: self._records(totals, used, position))
        arms = {totals.arms[arm] for arm in totals.row_arm[used].tolist()}
        return {
            "arms": len(arms),
            "in_pool": len(arms.intersection(knowledge.pool.ids)),
            "outcomes": float(totals.rows[:, statistics.COUNT].sum()),
        }

    def _records(self, totals: Totals, rows: Ints, position: int) -> Iterator[Outgoing]:
        columns = self._journal.knowledge.columns
        cells, arms = Cells(self._spec, columns), np.unique(totals.row_arm[rows])
        places = zip(totals.row_arm[rows].tolist(), totals.row_slot[rows].tolist(), strict=True)
        # This time moves the workers' event time on, which only fading needs.
        as_of_ms = self._now_ms if self._spec.half_life_s else 0
        cells.add(
            [(totals.arms[arm], slot) for arm, slot in places], totals.rows[rows], totals.archive, as_of_ms
        )
        cells.past = dict(totals.past)
        step = STOCK_BYTES // (8 * self._spec.arm_dim + 1100)
        awaited = [
            lessons.Awaited(
                [totals.arms[arm] for arm in some],
                pack_floats(totals.features[some]),
                self._now_ms + _KEEP_MS,
                columns=columns,
            )
            for some in np.split(arms, range(step, len(arms), step))
        ]
        return _seeding(self._journal, cells.whole(), self._now_ms, position, awaited)

    def _check_dimensions(self, source: str, context_dim: int, arm_dim: int) -> None:
        if (context_dim, arm_dim) != self._shape[:2]:
            raise InputError(
                f"{source} has {context_dim} context and {arm_dim} arm features, but the settings give "
                f"{self._shape.context_dim} and {self._shape.arm_dim}"
                + (
                    ". A log's arm features come from arms.jsonl beside it, or from --arms-table"
                    if self._shape.arm_dim and not arm_dim
                    else ""
                )
            )

    def _weights(self, times_ms: Ints) -> Floats:
        ages_s = np.maximum(self._now_ms - times_ms, 0) / 1000
        weights: Floats = np.exp2(-ages_s / (self._spec.half_life_s or np.inf))
        return weights
