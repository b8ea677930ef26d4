"""What a click record is worth under `[rewards]`."""

from typing import Any

import msgspec
from msgspec.structs import replace

from banditstream.errors import InputError
from banditstream.formats.events import Click, PlainClick, Reward, decode
from banditstream.settings.rewards import Rewards

UNNAMED = "click"  # the event of a record that names none
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_amount = msgspec.json.Decoder(Reward | None, strict=False).decode  # trackers send "19.90" too


def click_kind(rewards: Rewards) -> type[Click]:
    return Click if rewards.events else PlainClick


def read_click(rewards: Rewards, value: bytes) -> Click:
    """A click that can be written again without losing its worth. Raises `InputError`."""
    click = decode(click_kind(rewards), value)
    if is_reward(click) and isinstance(rule := _rule(rewards, click), str):
        return replace(click, amount=_amount(rule, click, value))
    return click


def is_reward(click: Click) -> bool:
    """Or else it says what was shown."""
    return not (click.activate or click.shown is False or click.chosen_again is not None or click.outage)


def is_unknown(rewards: Rewards, click: Click) -> bool:
    """Whether it is an event that [rewards] does not name."""
    return is_reward(click) and _rule(rewards, click) is None


def worth_in(rewards: Rewards, click: Click, value: bytes) -> float:
    """Of a known event, which was decoded from `value`. Raises `InputError`."""
    if not isinstance(rule := _rule(rewards, click), str):
        return float(rule or 0)
    amount = _amount(rule, click, value)
    return -abs(amount) if rule.startswith("-") else amount


def _rule(rewards: Rewards, click: Click) -> float | str | None:
    if not rewards.events:
        return None
    if not click.event and click.reward is not None:
        return click.reward
    event = click.event or UNNAMED
    return rewards.events.get(event, 0.0 if event == UNNAMED else None)


def _amount(rule: str, click: Click, value: bytes) -> float:
    name = rule.lstrip("-")
    try:
        amount: Any = _decode_amount(_decode_fields(value).get(name, b"null"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{name}: {error}") from None
    if (amount := click.amount if amount is None else amount) is None:
        raise InputError(f"a {click.event or UNNAMED} event needs its amount in `{name}`, as [rewards] says")
    return float(amount)
