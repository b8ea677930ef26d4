"""Makes a worker process fail at a chosen point. Python runs this file when its folder is on PYTHONPATH.

TRIP=SIGNAL:TOPIC:STEP sends the worker that signal at one step of its first transaction that writes to
that topic. TRIP=restore makes its first read of open windows go on until it is given up.
"""

import os
import signal
import sys
import time
from contextlib import suppress

from confluent_kafka import KafkaException

from banditstream.kafka import clients
from banditstream.kafka.reader import KafkaReader

TRIP = os.environ["TRIP"]


def _announce():
    print('{"event": "tripped"}', file=sys.stderr, flush=True)


class _Tripwire:
    name, topic, step = [*TRIP.split(":"), "", ""][:3]

    def __init__(self, producer):
        self._producer, self._armed = producer, False

    def __getattr__(self, name):
        return getattr(self._producer, name)

    def __len__(self):
        return len(self._producer)

    def _at(self, step):
        if self._armed and step == _Tripwire.step:
            _Tripwire.step = None
            if step != "committing":
                self._producer.flush(10)
            _announce()
            os.kill(os.getpid(), signal.Signals[self.name])

    def produce(self, topic, *arguments):
        self._producer.produce(topic, *arguments)
        self._armed |= topic.endswith(self.topic)
        self._at("first record")

    def send_offsets_to_transaction(self, *arguments):
        self._at("all records")
        self._producer.send_offsets_to_transaction(*arguments)
        self._at("offsets")

    def commit_transaction(self, wait_s):
        if self._armed and self.step == "committing":
            self._producer.flush(10)
            with suppress(KafkaException):
                self._producer.commit_transaction(0.001)
            self._at("committing")
        self._producer.commit_transaction(wait_s)
        self._at("committed")


def _stall_first_restore():
    seek, read, seeks = KafkaReader.seek, KafkaReader.read, []

    def counted_seek(reader, starts):
        if starts and reader._topic.endswith("decisions"):
            seeks.append(reader)
            _announce()
        seek(reader, starts)

    def stalled_read(reader, limit, wait_s):
        if seeks != [reader]:
            return read(reader, limit, wait_s)
        time.sleep(wait_s)
        return reader._nothing

    KafkaReader.seek, KafkaReader.read = counted_seek, stalled_read


if TRIP == "restore":
    _stall_first_restore()
else:
    _producer = clients.producer
    clients.producer = lambda *arguments: _Tripwire(_producer(*arguments))
