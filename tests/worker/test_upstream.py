"""Producers that write in overlapping transactions, as Flink does, so that no reader ever reaches the end."""

import itertools
import time

import orjson

from banditstream.kafka import clients
from tests.worker.live import Site, metrics


def test_windows_close_while_some_transaction_of_clicks_is_always_open(kafka, tmp_path):
    with Site(kafka, tmp_path, partitions=1) as site:
        worker, numbers = site.ready_worker(), itertools.count()
        fixed = {"transaction.timeout.ms": 120_000}
        writers = [
            clients.producer(site.settings.kafka, {"transactional.id": site.topic("clicks") + name, **fixed})
            for name in "ab"
        ]

        def begin(writer):
            click = {"id": f"unseen-{next(numbers)}", "ts": int(1000 * time.time())}
            writer.begin_transaction()
            writer.produce(site.topic("clicks"), orjson.dumps(click), click["id"])
            assert writer.flush(60) == 0

        def hand_over():
            begin(writers[1])
            writers[0].commit_transaction(60)
            writers.reverse()
            assert site.ends("clicks", committed=True) != site.ends("clicks")
            return metrics(worker)["outcomes"] == 200

        for writer in writers:
            writer.init_transactions(60)
        begin(writers[0])
        site.visit(200)
        site.wait(hand_over, "every outcome")
        writers[0].commit_transaction(60)
        assert site.check()["rewarded"]
