"""The engine's steps under `[rewards]`: clicks to deeds, and what the shards make of them to records."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec
import numpy as np

from banditstream.arrays import Floats
from banditstream.engine.deciders import Deciders
from banditstream.engine.deciding.decider import Decider
from banditstream.engine.decisions import HIDDEN, Decisions
from banditstream.engine.joining.attribution import Attribution, Revision
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.errors import InputError
from banditstream.formats import relay
from banditstream.formats.corrections import Correction
from banditstream.formats.decisions import Decision
from banditstream.formats.events import Click
from banditstream.formats.ledger import Deed, deed_of, shopper_home, shopper_key, user_digest
from banditstream.formats.records import Outgoing
from banditstream.formats.worths import UNNAMED, is_reward, is_unknown, worth_in
from banditstream.settings.rewards import Rewards

ByShard = Mapping[int, Attribution]
_decode = msgspec.json.Decoder(Decision).decode


def shopper(click: Click) -> bytes:
    """The key of an event that names only a user and an arm."""
    return shopper_key(user_digest(str(click.user)), click.arm)


def route(rewards: Rewards, clicks: Arrivals[Click], shards: int, counts: Counter[str]) -> None:
    """Take out the events that earn nothing. Those without an id go to the shard of their user and arm."""
    _worths(rewards, clicks, counts)
    for row, click in zip(clicks.rows.tolist(), clicks.events, strict=True):
        if click.id is None:
            clicks.homes[row] = shopper_home(shopper(click), shards)


def deeds(rewards: Rewards, clicks: Arrivals[Click], counts: Counter[str]) -> list[Deed | None]:
    """One for each click that is left. The settings may have changed since they were routed."""
    if not rewards.events:
        return [None] * len(clicks.events)
    worths = _worths(rewards, clicks, counts)
    return [
        None if worth is None else deed_of(click.event or UNNAMED, click.event_id, ts, worth)
        for click, ts, worth in zip(clicks.events, clicks.ts.tolist(), worths, strict=True)
    ]


def _worths(rewards: Rewards, clicks: Arrivals[Click], counts: Counter[str]) -> list[float | None]:
    """Takes out unknown events, and those that lack their amounts."""
    if any(unknown := [is_unknown(rewards, click) for click in clicks.events]):
        counts["clicks_unknown_event"] += sum(unknown)
        clicks.keep(np.flatnonzero(np.logical_not(unknown)))
    found, causes, values = [], {}, clicks.records.values
    for at, (click, row) in enumerate(zip(clicks.events, clicks.rows.tolist(), strict=True)):
        try:
            found.append(worth_in(rewards, click, values[row] or b"") if is_reward(click) else None)
        except InputError as error:
            causes[at] = str(error)
    if causes:
        clicks.reject(causes)
    return found


def final_ms(rewards: Rewards, attributions: ByShard) -> int | None:
    """For `Progress`."""
    return min((each.final_ms for each in attributions.values()), default=0) if rewards.events else None


def outcomes(deciders: Deciders, mixed: Decisions) -> list[bytes]:
    """The records of these closed windows, in their order."""
    found: dict[int, bytes] = {}
    for decider, table, rows in deciders.tables(mixed):
        found.update(zip(rows.tolist(), decider.codec.outcomes(table), strict=True))
    return [found[row] for row in range(mixed.size)]


def revised(deciders: Deciders, revisions: Sequence[Revision]) -> Iterator[tuple[Decider, Decisions, Floats]]:
    """For each placement: its windows with their new rewards, and each slot's reward before."""
    by_placement = defaultdict(list)
    for each in revisions:
        outcome = _decode(each.outcome)
        by_placement[outcome.placement or ""].append((outcome, each))
    for placement, pairs in by_placement.items():
        decider = deciders.get(placement)
        # A context that no longer fits was decided under other features, for another model.
        _, misfits = decider.encoder.encode([outcome.context for outcome, _ in pairs])
        if pairs := [pair for row, pair in enumerate(pairs) if row not in misfits]:
            table = decider.codec.table([outcome for outcome, _ in pairs])
            table.rewards[:] = [reward for _, each in pairs for reward in each.after]
            yield decider, table, np.array([reward for _, each in pairs for reward in each.before])


def corrections(revisions: Sequence[Revision]) -> Outgoing:
    def written(rewards: list[float]) -> tuple[float, ...]:
        return tuple(0.0 if each == HIDDEN else each for each in rewards)

    records = [
        Correction(msgspec.Raw(each.outcome), each.number, written(each.before), written(each.after))
        for each in revisions
    ]
    values = list(map(msgspec.json.encode, records))
    return Outgoing("outcomes", [each.id for each in revisions], values, [each.shard for each in revisions])


def store(rewards: Rewards, attributions: ByShard, joined_ms: int, counts: Counter[str]) -> list[Outgoing]:
    """Each shard's notes for the relay, and the changes of its ledger."""
    outgoing = []
    for shard, attribution in attributions.items():
        if not (rewards.events or attribution.serial):
            continue
        attribution.age(joined_ms, 1e6 * rewards.max_memory_mb / len(attributions), counts)
        notes, attribution.notes = attribution.notes, []
        if notes:
            values = [relay.encode(note) for _, note in notes]
            outgoing.append(Outgoing("relay", [None] * len(notes), values, [home for home, _ in notes]))
        if changes := attribution.changes():
            outgoing.append(Outgoing("ledger", [*changes], [*changes.values()], [shard] * len(changes)))
    return outgoing
