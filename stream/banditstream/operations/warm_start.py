"""Give a new deployment the statistics of an exported model, or of a log."""

import time
from contextlib import closing
from pathlib import Path

import numpy as np
import structlog
from msgspec.structs import replace

from banditstream.arrays import Floats, Ints
from banditstream.engine import stored
from banditstream.engine.pipeline import Engine
from banditstream.engine.stored import CellRecord, Shape
from banditstream.errors import ClusterError, InputError
from banditstream.features.encoders import check_features, encoders
from banditstream.formats.events import event_time
from banditstream.formats.records import Outgoing
from banditstream.kafka.transactions import Transactions
from banditstream.model import ModelSpec, Totals, statistics
from banditstream.model.archive import Archive
from banditstream.model.storage import read_model
from banditstream.offline.logs import Batch, Log
from banditstream.operations.live import connected, follow
from banditstream.settings import Settings

_KEEP_MS = 86_400_000  # an imported arm has this long to be published before it is folded away
_NO_PARTITION = -1
_TIMES_NEEDED = (
    "With model.half_life_s, each row fades by its age; to count a table as new, --ignore its time column"
)


class WarmStart:
    """Gathers statistics that fit these settings, faded to the present, and writes them."""

    def __init__(self, settings: Settings) -> None:
        engine = Engine(settings, 1)
        self._settings = settings
        self._shape: Shape = engine.shape
        self._spec: ModelSpec = engine.ledger.spec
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
        return totals._replace(archive=totals.archive * weight)

    def from_log(self, log: Log) -> Totals:
        """One pass. A disjoint model has no use for the log's arm features."""
        arm_dim = self._spec.arm_dim
        self._check_dimensions(log.name, log.context_dim, log.arm_dim if arm_dim else 0)
        rows = np.zeros((0, statistics.row_width(log.context_dim)))
        places: dict[int, int] = {}  # from slot << 32 | arm
        for batch in log:
            for row, cause in statistics.unusable(batch.rewards[:, None]).items():
                raise InputError(f"{batch.where(row)}: the reward {cause.removeprefix('[0] ')}")
            codes, which = np.unique(batch.slots << 32 | batch.arms, return_inverse=True)
            index = np.array([places.setdefault(code, len(places)) for code in codes.tolist()])
            if len(places) > len(rows):
                rows = np.pad(rows, ((0, 2 * len(places) - len(rows)), (0, 0)))
            weights = self._faded(batch)
            statistics.add_outcomes(rows, index[which], batch.contexts, batch.rewards, weights)
        if self._spec.half_life_s and batch.times is None:
            structlog.get_logger().warning("the log has no times, so all of it counts as new", log=log.name)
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
        records = self._records(totals, used)
        # Imports share one transactional id, so a later one fences an earlier one before it looks.
        kafka = replace(self._settings.kafka, instance_id="model-import")
        with connected(kafka) as link, closing(Transactions(kafka)) as transactions:
            transactions.connect()
            engine = follow(self._settings, link).engine
            if engine.ledger.size or len(engine.ledger.archive) or engine.sharing.learned:
                raise ClusterError(
                    f"{kafka.topic('model')} already holds a model, and an import could count its outcomes "
                    "twice. Nothing was written. Import into a new deployment (see docs/operations.md)"
                )
            transactions.commit([records], [], None)
        arms = {totals.arms[arm] for arm in totals.row_arm[used].tolist()}
        return {
            "arms": len(arms),
            "in_pool": len(arms.intersection(engine.pool.lineup.ids)),
            "outcomes": float(totals.rows[:, statistics.COUNT].sum()),
        }

    def _records(self, totals: Totals, rows: Ints) -> Outgoing:
        """Sealed cells of no partition, whose seal is the time until which they are not folded."""
        # The time in a header moves the workers' event time on, which only fading needs.
        header = stored.header(self._shape, 0, self._now_ms if self._spec.half_life_s else 0)
        entries = dict(stored.archive_entries(header, totals.archive))
        for row in rows.tolist():
            arm = totals.row_arm[row]
            key = stored.cell_key(
                _NO_PARTITION, int(totals.row_slot[row]), self._now_ms + _KEEP_MS, totals.arms[arm]
            )
            record = CellRecord(0, totals.features[arm], totals.rows[row])
            entries[key] = header + stored.cell_body(record)
        return Outgoing("model", list(entries), list(entries.values()), [0] * len(entries))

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

    def _faded(self, batch: Batch) -> Floats:
        """Each row's weight. Raises `InputError` for a time that is needed and unusable."""
        if not self._spec.half_life_s or (batch.times is None and not batch.time_fault):
            return np.ones(len(batch))
        if batch.times is None:
            raise InputError(f"{batch.time_fault}. {_TIMES_NEEDED}")
        for row in (int(batch.times.argmin()), int(batch.times.argmax())):
            try:
                event_time(batch.times.item(row), self._now_ms)
            except InputError as error:
                raise InputError(f"{batch.where(row)}: the time {error}. {_TIMES_NEEDED}") from None
        return self._weights(batch.times)

    def _weights(self, times_ms: Ints) -> Floats:
        ages_s = np.maximum(self._now_ms - times_ms, 0) / 1000
        weights: Floats = np.exp2(-ages_s / (self._spec.half_life_s or np.inf))
        return weights
