"""The wide model's file: a NumPy archive of its weights and arms, with a JSON header. It holds no pickle."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Hashes
from banditstream.errors import InputError
from banditstream.files import open_arrays
from banditstream.model.storage import WIDE, read_header, write_archive
from banditstream.model.wide.kernels.layout import OPEN, OPEN_PLACES
from banditstream.model.wide.rows import MAX_VALUES, Sparse
from banditstream.model.wide.spec import WideSpec
from banditstream.model.wide.weights import Change, Weights

_TYPES = {"entries": "u4", "values": "f8", "places": "u4", "weights": "u4"}
_ARM_TYPES = {"arm_starts": "i8", "arm_keys": "u8", "arm_values": "f8", "retired": "u8"}


class Stored(NamedTuple):
    spec: WideSpec
    weights: Weights
    arms: list[str]
    features: Sparse
    retired: Hashes
    draws: int = 0


def write_wide_model(path: Path, stored: Stored) -> None:
    whole = stored.weights.whole()
    closed = (whole.entries < OPEN) | (whole.entries >= OPEN + OPEN_PLACES)
    arrays = (
        whole.entries[closed],
        whole.values[closed],
        whole.places,
        whole.weights,
        *stored.features,
        stored.retired,
    )
    header = {
        "spec": dataclasses.asdict(stored.spec),
        "buckets": whole.buckets,
        "ids": stored.arms,
        "draws": stored.draws,
    }
    write_archive(path, WIDE, header, dict(zip(_TYPES | _ARM_TYPES, arrays, strict=True)))


def read_wide_model(path: Path) -> Stored:
    """Raises `InputError` for any other kind of file."""
    with open_arrays(path, "model") as arrays:
        header = read_header(arrays, WIDE)
        change = Change(int(header["buckets"]), *(arrays[name].astype(kind) for name, kind in _TYPES.items()))
        starts, keys, values, retired = (arrays[name].astype(kind) for name, kind in _ARM_TYPES.items())
        spec, arms, lengths = WideSpec(**header["spec"]), [str(arm) for arm in header["ids"]], np.diff(starts)
        weights = Weights(spec)
        fitting = (
            change.buckets <= weights.rule.most_buckets
            and (len(lengths), starts[0], starts[-1], len(values)) == (len(arms), 0, len(keys), len(keys))
            and ((lengths >= 0) & (lengths <= MAX_VALUES)).all()
        )
        if not fitting:
            raise InputError("its parts do not fit together")
        if not all(
            np.isfinite(part).all() for part in (values, change.values, change.weights[:, 1:].view("f4"))
        ):
            raise InputError("it holds numbers that are not finite")
        weights.apply(change)
        return Stored(spec, weights, arms, Sparse(starts, keys, values), retired, int(header["draws"]))
