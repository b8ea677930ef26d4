"""An engine's model as a file for `LinUCB.load`, which also says what its columns mean."""

from pathlib import Path

import structlog

from banditstream.engine.pipeline import Engine
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder, checksum, meaning
from banditstream.model.storage import write_model


def save_model(engine: Engine, path: Path) -> None:
    model = engine.model()
    totals = model.totals()
    now_s = engine.ledger.clock_ms / 1000 or None
    extras = {"ids": totals.arms, "draws": 0, "now_s": now_s, "features": engine.shape.features}
    write_model(path, model.spec, totals, extras)


def check_features(name: str, encoding: int | None, context: Encoder, arm: Encoder, fix: str) -> None:
    """Raises `InputError`, ending in `fix`, if a model's `encoding` is not that of these encoders.

    A model that was made in the library has none, so it passes.
    """
    if encoding is None:
        if meaning(context) or (arm.dim and meaning(arm)):
            structlog.get_logger().warning(
                "the model names no [features] settings, so the meaning of its columns cannot be checked",
                model=name,
            )
    elif encoding != checksum(context, arm):
        raise InputError(
            f"{name} was learned with other [features] settings, so its columns mean something else: {fix}"
        )
