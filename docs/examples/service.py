"""A web service that asks banditstream what to show, and reports clicks. docs/service.md explains it."""

import argparse
import json
import threading
import time
import uuid
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from confluent_kafka import Consumer, Producer, TopicPartition

FALLBACK = ["bestseller"]


class Recommender:
    """One for each process. Any thread may call it."""

    def __init__(self, broker: str, prefix: str, timeout_s: float) -> None:
        self._prefix, self._timeout_s = prefix, timeout_s
        self._waiting: dict[bytes, Future[list[str]]] = {}
        self._producer = Producer({"bootstrap.servers": broker, "enable.idempotence": True, "linger.ms": 0})
        # No subscription and no commits: every process reads every decision, from now on.
        self._consumer = Consumer(
            {
                "bootstrap.servers": broker,
                "group.id": f"{prefix}web",
                "enable.auto.commit": False,
                "isolation.level": "read_committed",
                "fetch.wait.max.ms": 10,
            }
        )
        topic = f"{prefix}decisions"
        numbers = self._consumer.list_topics(topic, timeout=10).topics[topic].partitions
        if not numbers:
            raise SystemExit(f"{topic} does not exist: run `banditstream topics create`")
        partitions = [TopicPartition(topic, number) for number in numbers]
        for partition in partitions:
            partition.offset = self._consumer.get_watermark_offsets(partition, timeout=10)[1]
        self._consumer.assign(partitions)
        threading.Thread(target=self._listen, daemon=True).start()

    def recommend(self, user: str, context: object) -> dict[str, object]:
        """What to show. The id is None for the fallback, whose clicks must not be reported."""
        visit = uuid.uuid4().hex
        answer = self._waiting[visit.encode()] = Future()
        try:
            self._send("impressions", visit, user=user, context=context)
            return {"id": visit, "arms": answer.result(self._timeout_s)}
        except TimeoutError:
            # Otherwise a decision that nobody saw would be learned as one that nobody liked.
            self._send("clicks", visit, shown=False)
            return {"id": None, "arms": FALLBACK}
        finally:
            del self._waiting[visit.encode()]

    def click(self, visit: str, arm: str) -> None:
        self._send("clicks", visit, arm=arm)

    def close(self) -> None:
        self._producer.flush(10)

    def _send(self, topic: str, visit: str, **fields: object) -> None:
        event = {"id": visit, "ts": time.time_ns() // 1_000_000, **fields}
        self._producer.produce(self._prefix + topic, json.dumps(event), key=visit)
        self._producer.poll(0)

    def _listen(self) -> None:
        while True:
            message = self._consumer.poll(1)
            if message and not message.error() and (answer := self._waiting.get(message.key())):
                answer.set_result(json.loads(message.value())["arms"])


class Handler(BaseHTTPRequestHandler):
    recommender: Recommender

    def do_POST(self) -> None:
        try:
            size = int(self.headers["Content-Length"])
            if not 0 < size < 65_536:
                raise ValueError
            request, answer = json.loads(self.rfile.read(size)), {}
            if self.path == "/recommend":
                answer = self.recommender.recommend(request["user"], request["context"])
            elif self.path != "/click":
                return self.send_error(404)
            elif request["id"] is not None:
                self.recommender.click(str(request["id"]), request["arm"])
        except KeyError, TypeError, ValueError, RecursionError:
            return self.send_error(400, "send JSON with user and context, or with id and arm")
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="127.0.0.1:9092")
    parser.add_argument("--prefix", default="", help="kafka.topic_prefix")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--timeout", type=float, default=0.25, help="seconds to wait for a decision")
    options = parser.parse_args()
    Handler.recommender = Recommender(options.broker, options.prefix, options.timeout)
    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        try:
            server.serve_forever()
        finally:
            Handler.recommender.close()


if __name__ == "__main__":
    main()
