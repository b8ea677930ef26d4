"""The worker's peers, each run as a process: `python -m benchmarks.stream_peers NAME ADDRESS PREFIX`.

All are exactly-once and write one decision an impression. None reads clicks, joins or writes outcomes.
This module also runs in Quix Streams' own environment, so it imports nothing of banditstream.
"""

import gc
import random
import sys

import orjson

FETCH = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
PRODUCE = {"retry.backoff.ms": 2, "queue.buffering.max.messages": 1_000_000}


def bare(address, prefix):
    """Consume, parse, serialise and produce, with one transaction a batch."""
    from confluent_kafka import Consumer, Producer

    group, topic = f"{prefix}banditstream", f"{prefix}decisions"
    reading = {"group.id": group, "enable.auto.commit": False, "auto.offset.reset": "earliest", **FETCH}
    consumer = Consumer({"bootstrap.servers": address, **reading})
    producer = Producer(
        {"bootstrap.servers": address, "transactional.id": group, "linger.ms": 500, **PRODUCE}
    )
    producer.init_transactions()
    consumer.subscribe([f"{prefix}impressions"])
    produce, loads, dumps = producer.produce, orjson.loads, orjson.dumps
    while True:
        if (first := consumer.poll(0.1)) is None:
            continue
        producer.begin_transaction()
        for message in [first, *consumer.consume(9999, 0)]:
            event = loads(message.value())
            produce(topic, dumps(event), event["id"])
        positions = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())
        producer.commit_transaction()


def quix(address, prefix, decide=None):
    from quixstreams import Application

    app = Application(
        broker_address=address,
        consumer_group=f"{prefix}banditstream",
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_interval=0.25,
        consumer_extra_config=FETCH,
        producer_extra_config=PRODUCE,
        loglevel="ERROR",
    )
    stream = app.dataframe(app.topic(f"{prefix}impressions"))
    (stream.apply(decide) if decide else stream).to_topic(app.topic(f"{prefix}decisions"))
    app.run()


def quix_vowpal(address, prefix):
    """Vowpal Wabbit chooses among 20 arms and learns at once, from a reward that needs no join."""
    from benchmarks.vowpal import Vowpal

    rng, learner = random.Random(0), Vowpal()
    arms = [learner.arm(number, [rng.random() for _ in range(6)]) for number in range(20)]

    def decide(event):
        shown = learner.choose(event["context"], arms)
        learner.learn(shown, float(rng.random() < 0.04))
        return {**event, "arms": [shown.position], "propensities": [shown.probability]}

    quix(address, prefix, decide)


def quix_vowpal_shop(address, prefix):
    """The same among a request's scored candidates, with the products that the arms topic holds at first."""
    from confluent_kafka import Consumer

    from benchmarks.vowpal import VowpalLines

    reading = {"group.id": f"{prefix}arms", "auto.offset.reset": "earliest"}
    consumer, products = Consumer({"bootstrap.servers": address, **reading}), {}
    consumer.subscribe([f"{prefix}arms"])
    while (messages := consumer.consume(10_000, 1)) or not products:
        products |= {arm["id"]: arm["features"] for arm in (orjson.loads(each.value()) for each in messages)}
    consumer.close()
    rng, learner = random.Random(0), VowpalLines(products)

    def decide(event):
        shown = learner.choose_lines(learner.lines(event))
        learner.learn(shown, float(rng.random() < 0.04))
        arm = event["candidates"][shown.position]["id"]
        return {**event, "arms": [arm], "propensities": [shown.probability]}

    quix(address, prefix, decide)


if __name__ == "__main__":
    gc.set_threshold(200_000)  # as in the worker
    peers = {peer.__name__: peer for peer in (bare, quix, quix_vowpal, quix_vowpal_shop)}
    peers[sys.argv[1]](*sys.argv[2:])
