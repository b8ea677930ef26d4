"""Finds the deployment's layout, and has the workers agree on its partitioner."""

from banditstream.engine.routing.layout import Layout
from banditstream.errors import ClusterError
from banditstream.following.replica import LARGE
from banditstream.formats import relay, version1
from banditstream.formats.records import Outgoing
from banditstream.formats.relay import Bookmark, Checkpoint, Vote, read_mark
from banditstream.kafka.ports import Assignment
from banditstream.kafka.waiting import Waiter
from banditstream.settings.sections import Kafka, Role


def find_layout(kafka: Kafka, waiter: Waiter, counts: dict[Role, int]) -> Layout:
    """A new deployment has a shard for each partition that both the relay and the decisions have."""
    layout = _bookmarked(waiter, counts["relay"]) or _first_written(waiter)
    if layout is None:
        old = [checkpoint.partitions for checkpoint in old_checkpoints(waiter).values()]
        layout = Layout(max(old, default=min(counts["relay"], counts["decisions"])))
    for role in ("relay", "decisions"):
        if counts[role] < layout.shards:
            raise ClusterError(
                f"{kafka.topic(role)} has {counts[role]} partitions, and the deployment has {layout.shards} "
                "shards: give it at least as many"
            )
    return layout


def agree(waiter: Waiter, vote: Layout, under: Assignment) -> Layout:
    """The layout that was proposed first, which may be this one. No transaction may be open."""
    layout = _bookmarked(waiter, vote.shards)
    if not (layout and layout.partitioner):
        waiter.link.commit([Outgoing("relay", [None], [relay.encode(Vote(*vote))], [0])], [], under)
        layout = _first_written(waiter)
    assert layout is not None
    return layout


def old_checkpoints(waiter: Waiter) -> dict[int, version1.Checkpoint]:
    """Those of version 1, which stand in the model topic before any record of a later version."""
    stored, kept = version1.Stored(checkpoints_only=True), waiter.ranges("model", [0])[0]
    for records in waiter.scan("model", {0: kept[0]}, {0: kept[-1]}, LARGE):
        for row, value in enumerate(records.values):
            if not version1.is_version1(key := records.key(row) or b""):
                return stored.checkpoints
            stored.read(key, value)
    return stored.checkpoints


def _bookmarked(waiter: Waiter, shards: int) -> Layout | None:
    commits = waiter.link.committed("relay", range(shards), stable=False) or {}
    bookmarks = filter(None, (read_mark(commit.metadata, Bookmark) for commit in commits.values()))
    layouts = [Layout(bookmark.shards, bookmark.partitioner) for bookmark in bookmarks]
    return max(layouts, key=lambda layout: layout.partitioner is not None, default=None)


def _first_written(waiter: Waiter) -> Layout | None:
    layout, kept = None, waiter.ranges("relay", [0])[0]
    for records in waiter.scan("relay", {0: kept[0]}, {0: kept[-1]}):
        for message in relay.decode(records):
            if isinstance(message, Vote | Checkpoint):
                stated = message if isinstance(message, Vote) else message.bookmark
                layout = Layout(stated.shards, stated.partitioner)
                if layout.partitioner:
                    return layout
    return layout
