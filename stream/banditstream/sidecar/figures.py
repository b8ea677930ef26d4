"""From sums to the `buckets` and the `verdict` of a report."""

from itertools import product
from typing import Any

import numpy as np

from banditstream.arrays import Floats
from banditstream.formats.decisions import BUCKETS, CONTROL, DEPLOY, HOLDOUT, LEARN, SHADOW
from banditstream.sidecar.interval import MIN_CLICKING_GROUPS, Ratio, counts, ratio
from banditstream.sidecar.visits import KNOWN, PAIRS, REWARD, REWARDED, SHOWINGS, SHOWN, WOULD_CHOOSE, Split

_BASES = {"holdout": "random choice", "control": "the site's own ranking"}
_CLEARLY_DUE = 100  # rewards, of which under a fifth came
_UNKNOWN = dict.fromkeys(Ratio._fields)
_Buckets = dict[str, dict[str, Any]]


def alarm(name: str, message: str) -> dict[str, str]:
    return {"name": name, "message": message}


def paired(sums: Floats, bucket: int, base: int, unit: str) -> Ratio:
    """From sums of shape (..., groups, sides, 2)."""
    side = 2 * PAIRS.index((bucket, base))
    return ratio(sums[..., side, :], sums[..., side + 1, :], unit)


def compare(totals: Floats, sums: Floats, split: Split | None, unit: str) -> dict[str, Any]:
    """From totals (buckets, 5) and capped sums (groups, sides, 2). `split` is the one now in force."""
    buckets = {}
    for code in (HOLDOUT, CONTROL, LEARN, DEPLOY, SHADOW):
        total = totals[code]
        if total[SHOWN] or code in (HOLDOUT, LEARN):
            figures = buckets[BUCKETS[code]] = counts(total[SHOWN], total[REWARD])
            figures["showings"] = round(total[SHOWINGS])
            figures["rewarded_share"] = float(total[REWARDED] / total[KNOWN]) if total[KNOWN] else None
            if code == SHADOW:
                figures |= _UNKNOWN | {"estimated_gain": _estimated_gain(sums, unit)}
            elif code != HOLDOUT:
                figures |= paired(sums, code, HOLDOUT, unit).fields()
            if code in (LEARN, DEPLOY):
                figures["vs_control"] = paired(sums, code, CONTROL, unit).fields()
    return {"buckets": buckets, "verdict": _starved(totals, sums, unit) or _verdict(buckets, split, unit)}


def _estimated_gain(sums: Floats, unit: str) -> dict[str, Any] | None:
    """None if the other system's propensities are missing, or do not cover what the model would choose."""
    model, shown = sums[:, WOULD_CHOOSE], sums[:, WOULD_CHOOSE + 1]
    # The weights average 1 if the other system might have shown each of the model's choices.
    short = shown[:, SHOWN] - model[:, SHOWN]
    if not shown.any() or short.sum() > 0.02 * shown[:, SHOWN].sum() + 4 * short.std() * np.sqrt(len(short)):
        return None
    return ratio(model, shown, unit).fields()


def _starved(totals: Floats, sums: Floats, unit: str) -> dict[str, Any] | None:
    """The verdict on a bucket that has too few rewards for a ratio, although it should have had plenty."""
    for bucket, base in product((LEARN, DEPLOY), (CONTROL, HOLDOUT)):
        side = 2 * PAIRS.index((bucket, base))
        ours, theirs, earned = sums[:, side], sums[:, side + 1], totals[base, REWARD]
        rewarded = np.count_nonzero(ours[:, REWARD]), np.count_nonzero(theirs[:, REWARD])
        if rewarded[0] < MIN_CLICKING_GROUPS <= rewarded[1] and ours.any() and earned > 0:
            # By the median group, so that a few busy users who never click are owed nothing.
            visits = totals[bucket, SHOWN] * np.median(ours[:, SHOWN]) / ours[:, SHOWN].mean()
            due = visits * theirs[:, REWARD].sum() / theirs[:, SHOWN].sum()
            usual = 1 if unit == "clicks" else earned / max(totals[base, REWARDED], rewarded[1])
            if due >= max(_CLEARLY_DUE * usual, 5 * totals[bucket, REWARD]):
                text = (
                    f"The {BUCKETS[bucket]} bucket gets almost no {unit}: {totals[bucket, REWARD]:,.6g}, "
                    f"where {_BASES[BUCKETS[base]]} would get about {due:,.0f}."
                )
                return {"state": "loss", "text": text, "bucket": BUCKETS[bucket], "against": BUCKETS[base]}
    return None


def _verdict(buckets: _Buckets, split: Split | None, unit: str) -> dict[str, Any]:
    def verdict(
        state: str, text: str, bucket: str | None = None, against: str | None = None
    ) -> dict[str, Any]:
        return {"state": state, "text": text, "bucket": bucket, "against": against}

    seen = [name for name, figures in buckets.items() if figures["impressions"]]
    if not seen:
        return verdict("empty", "No outcomes have been counted yet.")
    if seen == ["shadow"]:
        return verdict("no_holdout", _shadow_text(buckets["shadow"]["estimated_gain"], unit), "shadow")
    ours = sorted(
        buckets.keys() & {"learn", "deploy"},
        key=lambda name: (-buckets[name]["impressions"], name != "learn"),
    )
    lead = "control" if "control" in seen else "holdout"
    known = [
        (name, base, result)
        for base in ("control", "holdout")
        for name in ours
        if (result := buckets[name]["vs_control"] if base == "control" else buckets[name])["low"] is not None
    ]
    leading = [each for each in known if each[1] == lead]
    losses = [each for each in known if each[2]["high"] < 1]
    if clear := losses or [each for each in leading if each[2]["low"] > 1]:
        name, base, result = min(clear, key=lambda each: each[2]["relative_ctr"])
        text = f"The {name} bucket gets {_difference(result, unit)} {_BASES[base]} {_interval(result)}."
        return verdict("loss" if losses else "lift", text, name, base)
    if leading:
        name, base, result = leading[0]
        text = f"No clear difference yet between the {name} bucket and {_BASES[base]} {_interval(result)}."
        return verdict("undecided", text, name, base)
    if lead == "holdout" and split and not split[HOLDOUT]:
        return verdict("no_holdout", "There is no holdout to compare with, so there is no relative CTR.")
    text = (
        "The mean reward is negative, so a ratio would have no meaning."
        if min(buckets[ours[0]]["clicks"], buckets[lead]["clicks"]) < 0
        else f"Too little data to say: the {lead} and the {ours[0]} bucket each need {unit} "
        f"from {MIN_CLICKING_GROUPS} or more users."
    )
    return verdict("too_little_data", text, ours[0], lead)


def _shadow_text(gain: dict[str, Any] | None, unit: str) -> str:
    if gain is None:
        return (
            "All traffic is in shadow mode: an estimate of the gain needs propensities, "
            "from a system that sometimes shows every arm."
        )
    if gain["low"] is None:
        return "All traffic is in shadow mode: there is too little data yet to estimate the gain."
    difference = _difference(gain, unit)
    return f"In shadow mode, the model would get an estimated {difference} what was shown {_interval(gain)}."


def _difference(result: dict[str, Any], unit: str) -> str:
    value = result["relative_ctr"]
    if value >= 2:
        return f"{value:.1f} times the {unit} of"
    word = "more" if value >= 1 else "fewer" if unit == "clicks" else "less"
    return f"{abs(value - 1):.{0 if abs(value - 1) >= 0.02 else 1}%} {word} {unit} than"


def _interval(result: dict[str, Any]) -> str:
    return f"(95% interval {result['low']:.2f}× to {result['high']:.2f}×)"
