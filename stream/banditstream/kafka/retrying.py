"""Repeats a call to Kafka whose failure may pass."""

import time
from collections.abc import Callable

from confluent_kafka import KafkaError, KafkaException


def retrying[T](call: Callable[[], T], passing: Callable[[KafkaError], bool], for_s: float) -> T:
    deadline, pause_s = time.monotonic() + for_s, 0.01
    while True:
        try:
            return call()
        except KafkaException as error:
            if not passing(error.args[0]) or time.monotonic() > deadline:
                raise
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.1)
