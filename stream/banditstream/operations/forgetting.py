"""Asks the learner to take outcomes out of the live model, and waits until it has."""

import time
from datetime import UTC, datetime
from typing import NamedTuple

from banditstream.engine.learning.knowledge import Knowledge
from banditstream.engine.routing.clocks import SKEW_MS
from banditstream.errors import InputError
from banditstream.following.replica import Replica
from banditstream.formats import lessons, relay
from banditstream.formats.ledger import Erasure, user_digest
from banditstream.formats.lessons import Forget, user_keys
from banditstream.formats.records import Outgoing
from banditstream.formats.text import json_column
from banditstream.kafka.groups import describe_group
from banditstream.kafka.ports import Assignment
from banditstream.operations.live import check_placement, connected, patient
from banditstream.settings import Settings
from banditstream.worker.agreement import find_layout

_UNATTENDED_S = 30.0  # for a worker that is being restarted


class Forgotten(NamedTuple):
    in_force: bool  # or else it is stored, and no worker runs
    kept_until: int | None  # outcomes of impressions up to this time were learned too long ago, and stay

    def sentences(self) -> list[str]:
        done = "Those outcomes are out of the live model."
        waiting = "No worker is running. The request is stored, and the next one to start carries it out."
        kept = [f"{_too_old(self.kept_until)}, so any of this user's stay."] if self.kept_until else []
        return [done if self.in_force else waiting, *kept]


def forget(settings: Settings, since_ms: int | None, until_ms: int | None, user: str | None) -> Forgotten:
    """Out of the settings' placement or, if they name none, out of all. A whole user leaves the ledger too.

    Raises `InputError`, with nothing changed, if the range begins before what can be taken out.
    """
    now_ms = time.time_ns() // 1_000_000
    key = int(user_keys(json_column([user]))[0]) if user else None
    # A user's impressions so far include those that a fast clock has dated ahead.
    rule = Forget(since_ms or 0, until_ms or now_ms + (SKEW_MS if user else 0), key)
    if rule.since_ms >= rule.until_ms:
        raise InputError("--since is in the future: give --until as well")
    with connected(settings) as link:
        waiter = patient(link)
        replica, first = Replica(settings, waiter), waiter.offsets("lessons", [0], end=False)[0]
        check_placement(journal := replica.journal)
        concerned = [journal.knowledge] if settings.placement else journal.models.each.values()
        kept_until = max(_kept_until(knowledge, first) for knowledge in concerned)
        if since_ms and since_ms <= kept_until:
            raise InputError(
                f"{_too_old(kept_until)}. Nothing was changed: give a later --since, or start a new model "
                "(see docs/operations.md)"
            )
        request = [lessons.outgoing([rule], settings.placement)]
        if user and settings.rewards.events and not (since_ms or settings.placement):
            shards = range(find_layout(settings.kafka, waiter, link.partition_counts()).shards)
            erasure = relay.encode(Erasure(user_digest(user), rule.until_ms))
            request.append(Outgoing("relay", [None] * len(shards), [erasure] * len(shards), list(shards)))
        link.commit(request, [], Assignment(0, ()))
        end, attended_s = waiter.offsets("lessons", [0], end=True)[0], time.monotonic()
        patience_s = _UNATTENDED_S if describe_group(settings.kafka).members else 0
        while journal.models.main.lessons_next < end:
            replica.poll(1.0)
            if describe_group(settings.kafka).members:
                attended_s = time.monotonic()
            elif time.monotonic() > attended_s + patience_s:
                break
        in_force = journal.models.main.lessons_next >= end
        time.sleep(in_force * min(2 * settings.worker.checkpoint_s, 1.0))  # for every worker to solve it
    return Forgotten(in_force, None if since_ms else kept_until or None)


def _kept_until(knowledge: Knowledge, first_lesson: int) -> int:
    reach = [kept.latest_ts for kept in knowledge.kept if kept.lessons_next >= first_lesson]
    return reach[0] if reach else knowledge.cells.standing.latest_ts


def _too_old(ts_ms: int) -> str:
    when = datetime.fromtimestamp(ts_ms / 1000, UTC).isoformat(timespec="milliseconds")
    return f"Outcomes of impressions up to {when} cannot be taken out, since their lessons are not kept"
