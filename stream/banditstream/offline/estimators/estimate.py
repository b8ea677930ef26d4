"""One estimate, with what is needed to judge it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Status = Literal["ok", "weak", "unsupported"]
_SUSPECTS = "check the propensities, and that each feature was known before the decision"


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's mean reward a row, and its 95% interval. What the log cannot tell is None."""

    policy: str
    estimator: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    mean_weight: float | None = None  # S: near 1 when the log covers the policy
    effective_rows: float = 0.0  # (Σw)² / Σw²
    rows: int = 0
    logged: float | None = None  # the logging policy's mean reward on the same rows
    gain: float | None = None  # value − logged
    gain_low: float | None = None
    gain_high: float | None = None
    status: Status = "ok"
    flag: str | None = None  # why the status is not "ok"
    slots: Mapping[str, Estimate] = field(default_factory=dict)  # for slates, by slot number from "1"
    features: tuple[str, ...] | None = None  # the context's fields, if the evaluation read any
    left_out: Mapping[str, str] = field(default_factory=dict)  # those recorded after the decision, and why

    def doubted(self, doubt: str) -> Estimate:
        """The same, with one more reason not to trust it."""
        flag = doubt if self.flag is None else f"{self.flag}; {doubt}"
        return replace(self, status="unsupported" if self.value is None else "weak", flag=flag)

    @property
    def verdict(self) -> str:
        """How the policy compares with the logging policy, in one sentence."""
        if self.value is None or self.logged is None or self.gain_low is None or self.gain_high is None:
            return f"Cannot be compared with the logging policy: {self.flag}."
        finding = "No clear difference from"
        if self.gain_low > 0 or self.gain_high < 0:
            finding = "Better than" if self.gain_low > 0 else "Worse than"
        caution = "" if self.flag is None else f" Weak evidence: {self.flag}."
        return (
            f"{finding} the logging policy: {self.value:.4g} against {self.logged:.4g}, "
            f"a gain of {self.gain_text}.{caution}"
        )

    @property
    def gain_text(self) -> str:
        """The gain and its interval, as a share of the logged reward where that is positive."""
        if self.gain is None or self.logged is None or self.gain_low is None or self.gain_high is None:
            return ""
        unit, style = (self.logged, "+.1%") if self.logged > 0 else (1.0, "+.3g")
        return (
            f"{self.gain / unit:{style}} ({self.gain_low / unit:{style}} to {self.gain_high / unit:{style}})"
        )


def cross_checked(estimates: Sequence[Estimate]) -> list[Estimate]:
    """One policy's estimates, each doubted if it is further from another than their intervals allow."""

    def reach(estimate: Estimate, up: bool) -> float:
        # dm's interval is stretched to hold dr's, which must not excuse its value.
        end = estimate.value if estimate.estimator == "dm" else estimate.high if up else estimate.low
        return (end or 0.0) - (estimate.value or 0.0)

    def contradicts(one: Estimate, other: Estimate) -> bool:
        if one.value is None or other.value is None or other.estimator == "dm":  # dm is no witness
            return False
        gap = other.value - one.value
        allowed = math.hypot(reach(one, gap > 0), reach(other, gap < 0))
        return abs(gap) > max(allowed, 1e-9 * abs(one.value))

    checked = []
    for one in estimates:
        if others := [other.estimator for other in estimates if contradicts(one, other)]:
            suspects = "its reward model is off" if one.estimator == "dm" else _SUSPECTS
            one = one.doubted(f"it contradicts {' and '.join(others)}: {suspects}")
        checked.append(one)
    return checked
