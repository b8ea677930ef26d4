"""What a schema leaves out of the objects that it encodes: counted by kind, and named once each."""

from collections import Counter
from collections.abc import Iterable

import structlog

UNLISTED, UNNAMED, ABSENT, MISFIT = "unlisted_label", "unnamed_field", "absent_field", "misfit_value"

_MESSAGES = {
    UNLISTED: "the schema does not list this label, so it plays no part",
    UNNAMED: "the schema does not name this field, so it plays no part",
    ABSENT: "the schema names this field, but no event has had it so far",
    MISFIT: "a value does not suit this field of the schema, so it counts as missing",
}
_MAX_FIELDS = 32  # of each kind
_MAX_LABELS = 3  # of each field
_MAX_TEXT = 80
_IN_A_NOTE = 8


class Drops:
    """`totals` counts values by kind. Memory and the log's volume are bounded, whatever the data.

    With `quiet`, nothing is logged, and the owner shows `notes` instead.
    """

    def __init__(self, section: str) -> None:
        self.totals: Counter[str] = Counter()
        self.quiet = False
        self._section = section
        self._labels: dict[str, dict[str, list[str]]] = {kind: {} for kind in _MESSAGES}  # by kind and field

    def clear(self) -> None:
        self.totals.clear()
        for fields in self._labels.values():
            fields.clear()

    def add(self, kind: str, field: str, count: int, labels: Iterable[str] = ()) -> None:
        self.totals[kind] += count
        fields, field = self._labels[kind], field[:_MAX_TEXT]
        if field not in fields:
            if len(fields) == _MAX_FIELDS:
                return
            fields[field] = []
            if kind != UNLISTED:
                self._log(kind, field=field)
        for text in labels:
            if len(fields[field]) == _MAX_LABELS:
                break
            if (text := text[:_MAX_TEXT]) not in fields[field]:
                fields[field].append(text)
                self._log(kind, field=field, label=text)

    def notes(self, absent: Iterable[str], origin: str = "") -> dict[str, int]:
        """Sentences with their counts. `absent` are the fields that have not occurred, and `origin` names
        a schema that is not the settings' own."""
        origin, absent = origin or f"[{self._section}]", list(map(repr, absent))
        labels = [f"{name} = {text!r}" for name, texts in self._labels[UNLISTED].items() for text in texts]
        fields, misfits = (list(map(repr, self._labels[kind])) for kind in (UNNAMED, MISFIT))
        notes = {
            f"labels left out, as {origin} does not list them ({some(labels)})": self.totals[UNLISTED],
            f"values left out, as {origin} does not name their field ({some(fields)})": self.totals[UNNAMED],
            f"values taken as missing, as they do not suit {origin} ({some(misfits)})": self.totals[MISFIT],
            f"fields of {origin} that never occur ({some(absent)})": len(absent),
        }
        return {note: count for note, count in notes.items() if count}

    def _log(self, kind: str, **details: str) -> None:
        if not self.quiet:
            structlog.get_logger().warning(_MESSAGES[kind], schema=self._section, **details)


def some(names: list[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:_IN_A_NOTE]) + " and more" * (len(names) > _IN_A_NOTE)
