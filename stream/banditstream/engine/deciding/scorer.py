"""What a decider asks of a model."""

from typing import Any, NamedTuple, Protocol

from banditstream.arrays import Floats, Ints
from banditstream.engine.deciding.visits import Visits
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.formats.events import Impression
from banditstream.formats.text import Text
from banditstream.inference import NetworkPolicy
from banditstream.model import spec


class Offer(NamedTuple):
    """A model that is ready to decide, and the outcomes behind it.

    An exact one is a `Solved`, with the `stamps` of the lineup that it was solved for. A wide one is the
    `Weights` themselves, which go on changing in place: a copy for each change would cost their whole size.
    """

    solved: Any
    stamps: Ints
    learned: int


class Chosen(NamedTuple):
    """Visit i shows the slots from `starts[i]` to `starts[i + 1]`, and a slot the arm `ids[which[slot]]`."""

    starts: Ints
    ids: list[str]
    which: Ints
    propensities: Floats


class Scorer(Protocol):
    kind: type[Impression]  # what impressions are decoded as

    def visits(self, batch: Arrivals[Impression]) -> Visits:
        """Rejects from the batch those that the model cannot take."""

    def weigh(self, crowd: float) -> None:
        """Until the next offer holds it, each decision narrows its arms' widths as this many would."""

    def use(self, offer: Offer) -> None:
        """Come up to this offer and to the present pool."""

    def choose(self, visits: Any, asked: spec.Visits, users: Text, policy: NetworkPolicy | None) -> Chosen:
        """`visits` are its own. A visit gets no more slots than it has candidates."""

    def notes(self, visits: Any, shown: Chosen) -> Text:
        """Each decision's context and candidates and what else a relearn needs, as in `notes_column`."""
