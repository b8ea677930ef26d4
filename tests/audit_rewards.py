"""The audit's own reading of docs/rewards.md: what each slot must have earned in the end."""

from collections import defaultdict


def _worth(events, click):
    """None for an event that the settings do not name."""
    if "event" not in click and "reward" in click:
        return click["reward"]
    rule = {"click": 0, **events}.get(click.get("event", "click"))
    if not isinstance(rule, str):
        return rule
    amount = float(click.get(rule.lstrip("-"), click.get("amount")))
    return -abs(amount) if rule[0] == "-" else amount


def slot_of(click, decision):
    arms = decision["arms"]
    arm = click.get("arm", arms[0] if len(arms) == 1 else None)
    if "slot" in click and "arm" not in click and "slot_ids" in decision:
        arm = dict(zip(decision["slot_ids"], arms, strict=False)).get(click["slot"])
    return arms.index(arm) if arm in arms else None


def final_rewards(settings, decisions, clicks):
    """By (id, slot). `decisions` has each id's first, with its `partition`. No id may be used again."""
    events, window_ms = settings.rewards.events, 1000 * settings.join.window_s
    rewards = [
        each
        for each in clicks
        if "shown" not in each and "activate" not in each and _worth(events, each) is not None
    ]
    earned, clicked = defaultdict(list), {}
    for click in (each for each in rewards if each.get("id") in decisions):
        if (slot := slot_of(click, decision := decisions[click["id"]])) is not None:
            earned[place := (click["id"], slot)].append(click)
            if click["ts"] <= decision["ts"] + window_ms:
                clicked[place] = min(click["ts"], clicked.get(place, click["ts"]))
    history, first = defaultdict(list), {}
    for (name, slot), ts in clicked.items():
        decision = decisions[name]
        order = ts, decision["partition"], decision["seq"]
        history[decision["user"], decision["arms"][slot]].append((*order, name, slot))
    for click in sorted((each for each in rewards if "id" not in each), key=lambda each: each["ts"]):
        shopper = str(click["user"]), click["arm"]
        if "event_id" in click:  # a repeat is the same event, and an order's events stay together
            click = click | {
                "ts": first.setdefault((shopper, click["event_id"], click["event"]), click["ts"])
            }
        ts = (
            first.setdefault((shopper, click["event_id"]), click["ts"])
            if "event_id" in click
            else click["ts"]
        )
        if earlier := [each for each in history[shopper] if each[0] <= ts]:
            earned[max(earlier)[-2:]].append(click)
    totals = {}
    for place, ts in clicked.items():
        limit_ms = max(decisions[place[0]]["ts"] + window_ms, ts + 1000 * settings.rewards.attribution_s)
        repeats = defaultdict(list)
        for click in (each for each in earned[place] if each["ts"] <= limit_ms):
            repeats[click.get("event", "click"), click.get("event_id")].append(_worth(events, click))
        totals[place] = sum(max(worths, key=abs) for worths in repeats.values())
    return totals
