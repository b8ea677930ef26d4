"""Compiles the kernels before joining the group, where a first batch that slow would look like a crash."""

import time

import orjson
from msgspec.structs import replace

from banditstream.engine.pipeline import Engine, Offsets
from banditstream.engine.stored import Bookmark
from banditstream.features.encoders import encoders
from banditstream.formats.records import unkeyed
from banditstream.settings.sections import Features, Settings


def warm_up(settings: Settings) -> None:
    """Run a throwaway engine of the same shape through a few windows."""
    context, arm = encoders(settings)
    context.encode([None])
    model = replace(settings.model, context_dim=context.dim, arm_dim=arm.dim)
    engine = Engine(replace(settings, model=model, features=Features()), 1)
    engine.adopt(0, Bookmark())
    engine.pool.read(unkeyed("", [orjson.dumps({"id": n, "features": [n / 3] * arm.dim}) for n in range(3)]))
    now_ms = int(time.time() * 1000)
    for size, extra in ((800, {}), (1, {}), (20, {"slots": 2, "candidates": [0, 1]})):
        events = [{"id": n, "ts": now_ms, "context": [1.0] * context.dim, **extra} for n in range(size)]
        values = list(map(orjson.dumps, events))
        engine.solve()
        engine.decide(unkeyed("", values), now_ms, lambda: None)
        engine.join_clicks(unkeyed("", values[:1]), now_ms)
        engine.joins[0].abandoned = True
        list(engine.close(size))
        engine.checkpoint({0: Offsets(0, 1, 0)}, now_ms)
