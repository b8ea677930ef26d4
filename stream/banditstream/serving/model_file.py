"""An engine's model as a file for `LinUCB.load`, which also says what its columns mean."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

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


def check_features(path: Path, header: Mapping[str, Any], context: Encoder, arm: Encoder, fix: str) -> None:
    """Raises `InputError`, ending in `fix`, if the model was learned with other encoders.

    A file from `LinUCB.save` knows only vectors, so it passes.
    """
    if "features" in header:
        if header["features"] != checksum(context, arm):
            raise InputError(
                f"{path} was learned with other [features] settings, so its columns mean something else: "
                + fix
            )
    elif meaning(context) or (arm.dim and meaning(arm)):
        structlog.get_logger().warning(
            "the model names no [features] settings, so the meaning of its columns cannot be checked",
            path=str(path),
        )
