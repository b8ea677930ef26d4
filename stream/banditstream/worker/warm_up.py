"""Compiles the kernels before joining the group, where a first batch that slow would look like a crash."""

import time

import numpy as np
import orjson
from msgspec.structs import replace

from banditstream.engine.routing.clocks import Horizon
from banditstream.engine.routing.layout import Layout
from banditstream.engine.standalone import Standalone
from banditstream.features.choice import chosen_encoders, is_wide
from banditstream.formats.records import unkeyed
from banditstream.formats.text import json_column
from banditstream.settings.sections import Settings


def warm_up(settings: Settings) -> None:
    """Run a small throwaway engine through a few windows, for each kind of model in use."""
    placed = [settings.of(name) for name in ("", *settings.placements)]
    for each in {(is_wide(each), each.model.policy): each for each in placed}.values():
        _run(each)


def _run(settings: Settings) -> None:
    for encoder in chosen_encoders(settings):
        encoder.encode([None])
    Layout(2).vote(json_column(["e"]), np.zeros(1, np.int64))
    model = settings.model if is_wide(settings) else replace(settings.model, context_dim=2, arm_dim=2)
    alone = Standalone(
        Settings(model=model, buckets=settings.buckets, join=settings.join, rewards=settings.rewards)
    )
    alone.read_arms(unkeyed("", [orjson.dumps({"id": n, "features": [n / 3, 1.0]}) for n in range(3)]))
    now_ms = int(time.time() * 1000)
    ended = Horizon(2 * now_ms)
    for size, extra in ((800, {}), (1, {}), (20, {"slots": 2, "candidates": [0, 1]}), (1, {})):
        values = [orjson.dumps({"id": n, "ts": now_ms, "context": [1.0, 1.0], **extra}) for n in range(size)]
        alone.engine.decide(alone.visits(unkeyed("", values), now_ms), now_ms)
        alone.read_clicks(unkeyed("", values[:1]), now_ms)
        list(alone.tick(ended, ended, size))
