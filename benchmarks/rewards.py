"""What `[rewards]` costs the engine, without Kafka: CPU for each event, and memory for each clicked slot."""

import argparse
import gc
import time
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from banditstream.engine.routing.clocks import Horizon
from banditstream.engine.standalone import Standalone
from banditstream.formats.records import unkeyed
from banditstream.settings import parse_settings
from benchmarks.harness import Row

EVENTS = {"click": 1, "cart": 3, "purchase": "revenue"}
BATCH, WINDOW_MS = 1000, 600_000


class Shop:
    """Simulated traffic with ids as long as UUIDs. For the wide model, a request has 30 scored candidates."""

    def __init__(self, wide: bool, rewards: bool) -> None:
        tree: dict[str, Any] = {"model": {} if wide else {"context_dim": 6}}
        if rewards:
            tree["rewards"] = {"events": EVENTS, "attribution_s": 90 * 86_400, "max_memory_mb": 1e6}
        self.alone, self._wide = Standalone(parse_settings(tree)), wide
        self._random, self._sent, self._now_ms = np.random.default_rng(0), 0, 1_700_000_000_000
        if not wide:
            self.alone.read_arms(unkeyed("arms", [b'{"id":"p%d"}' % n for n in range(20)]))

    def show(self) -> list[dict[str, Any]]:
        """Decide a batch. Returns what an event may say of each impression."""
        visits = [self._visit(number) for number in range(self._sent, self._sent + BATCH)]
        self._sent += BATCH
        found = self.alone.visits(unkeyed("impressions", list(map(orjson.dumps, visits))), self._now_ms)
        decisions = map(orjson.loads, self.alone.engine.decide(found, self._now_ms)[0].values)  # type: ignore[arg-type]
        self.tick()
        return [{"id": each["id"], "user": each["user"], "arm": each["arms"][0]} for each in decisions]

    def _visit(self, number: int) -> dict[str, Any]:
        visit = {"id": f"{number:036}", "user": f"user-{number:07}", "ts": self._now_ms}
        if not self._wide:
            return visit | {"context": [1.0, *self._random.random(5).round(6).tolist()]}
        pairs = zip(
            self._random.choice(5000, 30, False), self._random.random(30).round(3).tolist(), strict=True
        )
        candidates = [{"id": f"p{arm}", "features": {"score": score}} for arm, score in pairs]
        return visit | {"context": {"device": "phone", "hour": number % 24}, "candidates": candidates}

    def events(self, shown: list[dict[str, Any]], *names: str, **fields: Any) -> Callable[[], None]:
        """What takes in an event for each of these, which has their values of `names`."""
        events = [{name: each[name] for name in names} | fields | {"ts": self._now_ms} for each in shown]
        records = unkeyed("clicks", list(map(orjson.dumps, events)))

        def take() -> None:
            self.alone.read_clicks(records, self._now_ms)
            self.tick()

        return take

    def tick(self, after_ms: int = 0) -> None:
        self._now_ms += after_ms
        horizon = Horizon(self._now_ms)
        deque(self.alone.tick(horizon, horizon, BATCH), maxlen=0)

    def close(self) -> None:
        self.tick(WINDOW_MS + 10_000)


def _microseconds(*steps: Callable[[], None]) -> float:
    began = time.process_time()
    for step in steps:
        step()
    return (time.process_time() - began) / BATCH * 1e6


def costs(wide: bool, rounds: int) -> list[Row]:
    """Every impression is clicked. A figure includes the relay's encoding, the ledger's, and the learner."""
    shops = {"with [rewards]": Shop(wide, True), "without": Shop(wide, False)}
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds + 1):
        for name, shop in shops.items():
            shop.show()
            samples["closing a window with no click"][name].append(_microseconds(shop.close))
            click = shop.events(shown := shop.show(), "id")
            samples["a click, and closing its window"][name].append(_microseconds(click, shop.close))
            if name != "without":
                cart = shop.events(shown, "id", event="cart")
                samples["a late event by id, with its correction"][name].append(_microseconds(cart))
                order = shop.events(shown, "user", "arm", event="purchase", revenue=2.5)
                samples["a late event by user, with its correction"][name].append(_microseconds(order))
    return [
        Row(f"{'wide' if wide else 'exact'} model: {work}", {name: each[1:] for name, each in sides.items()})
        for work, sides in samples.items()
    ]


def _resident_bytes() -> int:
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) * 1024


def memory(shop: Shop, slots: int) -> str:
    """The growth of the process (Linux), with a user of its own for each click."""
    ledger, marks = shop.alone.engine.joiner.joins[0].attribution.ledger, []
    for batches in (3, max(slots // BATCH, 1)):
        for _ in range(batches):
            shop.events(shop.show(), "id")()
            shop.close()
        marks.append((_resident_bytes(), ledger.nbytes))
    resident, counted = np.diff(marks, axis=0)[0] / (batches * BATCH)
    return f"{resident:,.0f} bytes each at {batches * BATCH:,}; the limit counts {counted:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="0 skips the timing")
    parser.add_argument("--slots", type=int, default=1_000_000, help="a tenth as many for the wide model")
    options = parser.parse_args()
    if options.slots:
        # Both stay alive, so that the second cannot grow into memory that the first has freed.
        exact, wide = Shop(False, True), Shop(True, True)
        print(f"wide model: clicked slots take {memory(wide, options.slots // 10)}", flush=True)
        print(f"exact model: clicked slots take {memory(exact, options.slots)}", flush=True)
    if options.rounds:
        for row in (*costs(False, options.rounds), *costs(True, options.rounds)):
            print(f"{row.work} [CPU µs]: {'; '.join(f'{side} {row.cell(side)}' for side in row.samples)}")


if __name__ == "__main__":
    main()
