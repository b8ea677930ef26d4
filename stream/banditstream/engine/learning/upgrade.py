"""Takes over the model that version 1 stored."""

from itertools import groupby
from operator import attrgetter

import numpy as np

from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.knowledge import Knowledge, Left
from banditstream.formats.version1 import IMPORTED, Stored


def from_version1(stored: Stored, knowledge: Knowledge) -> None:
    """Fill new knowledge. Its open windows are left out, since their shards report them again.

    An arm whose statistics were still growing is listed, in case the arms topic has lost it. That topic is
    then read from its start.
    """
    cells, width = knowledge.cells, knowledge.cells.spec.arm_dim
    assert isinstance(cells, Cells)  # version 1 had no other model
    cells.advance(stored.clock_ms)
    cells.add([], cells.rows, stored.archive, stored.archive_clock_ms)
    by_time = attrgetter("clock_ms")
    for clock_ms, group in groupby(sorted(stored.cells.values(), key=by_time), by_time):
        alike = list(group)
        rows = np.array([cell.numbers[width:] for cell in alike])
        cells.add([(cell.arm, cell.slot) for cell in alike], rows, np.zeros(0), clock_ms)
    growing = {cell.arm for cell in stored.cells.values() if not cell.seal and cell.features_version >= 0}
    until = {cell.arm: cell.seal for cell in stored.cells.values() if cell.partition == IMPORTED}
    for cell in sorted(stored.cells.values(), key=attrgetter("features_version")):
        if cell.arm in growing:
            knowledge.pool.put(cell.arm, cell.numbers[:width], None)
        else:
            knowledge.leave(cell.arm, Left(cell.numbers[:width].copy(), until_ms=until.get(cell.arm, 0)))
    cells.newcomers.clear()
    cells.standing.learned = sum(checkpoint.learned for checkpoint in stored.checkpoints.values())
    cells.standing.latest_ts = stored.clock_ms if cells.standing.learned else 0
    if 0 in stored.checkpoints:
        knowledge.arms_reported = stored.checkpoints[0].arms_reported
