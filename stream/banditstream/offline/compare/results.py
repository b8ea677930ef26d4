"""What a comparison found, and the one conclusion that it supports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from banditstream.arrays import Floats
from banditstream.offline.estimators.screening import Screening
from banditstream.offline.logs import ArmTally
from banditstream.offline.pages.template import Rewards, span
from banditstream.offline.policies.names import FORMS

PERCENTS = (100, 30, 20, 10, 5, 1)
BUCKETS = ("deploy", "learn")
BASELINE = FORMS["context-free"][0]
REFERENCES = ("random", "omniscient")  # they learn nothing, and are no candidates


@dataclass(frozen=True)
class Cell:
    """One bucket of one run. The interval is that of `ctr`, over the random policy's CTR.

    Where rewards are not clicks, each CTR is a mean reward.
    """

    stage: str  # "tuning" or "evaluation"
    policy: str
    parameter: float | None
    data_pct: int
    bucket: str
    ctr: float | None
    relative_ctr: float | None
    low: float | None
    high: float | None
    lift_pct: float | None  # over the baseline with the same data and bucket, as in Table 1
    effective_rows: float
    flag: str | None
    lift_low_pct: float | None = None  # the lift's paired 95% interval
    lift_high_pct: float | None = None  # None beside a low end: it has no upper end
    beats_random: bool = False  # clearly, allowing for the number of comparisons
    leads: bool = False  # it beats the baseline as clearly, too

    @property
    def interval_text(self) -> str:
        return "" if self.low is None or self.high is None else span(self.low, self.high, ".2f")

    @property
    def lift_text(self) -> tuple[str, ...]:
        """The lift and its interval, or nothing where the log sets it no bound at all."""
        value, low, high = self.lift_pct, self.lift_low_pct, self.lift_high_pct
        if value is None or low is None or (high is None and low <= -100):
            return ()
        style = "+z.1%" if high is not None and high - low < 5 else "+z,.0%"
        return f"{value / 100:{style}}", span(low / 100, None if high is None else high / 100, style)


class Standing(NamedTuple):
    """In the deployment bucket, with all the data."""

    highest: str  # the learning policy with the highest estimate
    rivals: Sequence[str]  # the others that it does not clearly lead


@dataclass(frozen=True)
class Comparison:
    whole: Rewards
    tuning: Rewards
    cells: list[Cell]
    standing: Standing
    arms: Mapping[str, ArmTally]  # each policy's learning bucket, with all the data
    memberships: Floats | None  # some users' largest membership, where contexts are memberships
    notes: list[str]
    facts: Mapping[str, Sequence[str]]  # the input, and what was dropped from it
    screening: Screening
    seed: int

    def select(self, **wanted: object) -> list[Cell]:
        return [cell for cell in self.cells if all(getattr(cell, key) == wanted[key] for key in wanted)]

    @property
    def evaluation(self) -> Rewards:
        return self.whole.without(self.tuning)

    @property
    def tuning_rows(self) -> int:
        return self.tuning.rows

    @property
    def evaluation_rows(self) -> int:
        return self.evaluation.rows

    @property
    def policies(self) -> list[str]:
        return list(dict.fromkeys(cell.policy for cell in self.select(stage="evaluation")))

    @property
    def winner(self) -> str | None:
        """The policy that clearly leads random and every other learning policy, if one does."""
        (top,) = self._deployed(policy=self.standing.highest)
        return top.policy if top.beats_random and not self.standing.rivals else None

    @property
    def conclusion(self) -> str:
        """It calls a policy better only where a strict paired interval says so."""
        return f"{self._finding()} This rests on {self.evaluation}."

    def _finding(self) -> str:
        leaders = self._deployed(leads=True)
        found = leaders or self._deployed(beats_random=True)
        if not found:
            return "No winner: with all the data, no policy's best guess clearly beats a random choice."
        top = max(found, key=lambda cell: cell.ctr or 0.0)
        measure, plain = self.evaluation.measure, f"{BASELINE}, which ignores the context"
        figures = f"{top.relative_ctr:.2f} times the {measure} of a random choice ({top.interval_text})"
        if top.lift_text:
            figures += " and a lift of {} ({})".format(*top.lift_text)
        if self.winner:
            over = f" over {plain}" * bool(top.lift_text)
            return f"{self.winner} is clearly the best, with {figures}{over}."
        count = {0: "Learning helps, but no policy clearly beats", 1: "One policy clearly beats"}
        others = self.standing.rivals if top.policy == self.standing.highest else [self.standing.highest]
        rivals = ", ".join(others) if len(others) <= 4 else f"{len(others)} other policies"
        return (
            f"No single winner. {count.get(len(leaders), f'{len(leaders)} policies clearly beat')} {plain}. "
            f"{top.policy} has {figures}, but no clear lead over {rivals}."
        )

    def _deployed(self, **wanted: object) -> list[Cell]:
        return self.select(stage="evaluation", data_pct=100, bucket="deploy", **wanted)
