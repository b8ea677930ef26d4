"""The model file: a NumPy archive of statistics with a JSON header. It holds no pickle."""

import dataclasses
import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.files import open_arrays, write_atomically
from banditstream.model.archive import Archive
from banditstream.model.past import Past
from banditstream.model.spec import ModelSpec, Totals
from banditstream.model.statistics import row_width

EXACT, WIDE = "banditstream-model", "banditstream-wide-model"
_OTHERS = {
    EXACT: "it holds an exact model, which `LinUCB.load` reads",
    WIDE: "it holds a wide model, which `WideBandit.load` reads",
}
_VERSION = 1
_ARRAYS = ("features", "rows", "archive")


class _Version(msgspec.Struct):
    format: str
    version: Annotated[int, msgspec.Meta(ge=1)]


class _Header(_Version):
    spec: dict[str, Any]
    live: Annotated[int, msgspec.Meta(ge=0)]
    ids: list[str | int]
    draws: Annotated[float, msgspec.Meta(ge=0, le=2.0**53)]
    now_s: float | None
    features: int | None = None
    context_names: list[str] | None = None
    arm_names: list[str] | None = None
    moved: list[str] = []  # the arms that have a past: a row of `pasts` each, with the offset first
    absent: list[Annotated[float, msgspec.Meta(ge=0, le=1e300)]] | None = None
    diagonal: bool = False


def write_archive(path: Path, kind: str, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Replace the file atomically."""
    text = np.frombuffer(json.dumps({"format": kind, "version": _VERSION} | header).encode(), np.uint8)
    content = io.BytesIO()
    np.savez(content, header=text, **arrays)
    write_atomically(path, content.getvalue())


def read_header(stored: Mapping[str, Any], kind: str) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(stored["header"].tobytes())
    claim = msgspec.convert(header, _Version)
    if claim.format != kind:
        raise InputError(_OTHERS.get(claim.format, f"its format is {claim.format!r}"))
    if claim.version > _VERSION:
        raise InputError(
            f"it is a version {claim.version} model, and this banditstream reads up to "
            f"version {_VERSION}; upgrade it"
        )
    return header


def write_model(path: Path, spec: ModelSpec, totals: Totals, extras: dict[str, Any]) -> None:
    """`totals` has one row an arm, and `extras` the rest of the header."""
    header = {"spec": dataclasses.asdict(spec), "live": totals.live, "moved": list(totals.past)} | extras
    header["absent"] = None if totals.absent is None else totals.absent.tolist()
    pasts = np.array([np.r_[past.offset, past.rows[0]] for past in totals.past.values()])
    write_archive(path, EXACT, header, {name: getattr(totals, name) for name in _ARRAYS} | {"pasts": pasts})


def read_model(path: Path) -> tuple[ModelSpec, Totals, dict[str, Any]]:
    """The spec, the totals and the whole header. Raises `InputError` for any other kind of file."""
    with open_arrays(path, "model") as stored:
        header = read_header(stored, EXACT)
        checked = msgspec.convert(header, _Header)
        spec = ModelSpec(**checked.spec)
        features, rows, archive = (
            stored[name].astype(np.float64, "C", "equiv", copy=False) for name in _ARRAYS
        )
        totals = Totals.by_arm(list(map(str, checked.ids)), features, checked.live, rows, archive)
        _check(spec, totals, checked)
        if checked.absent:
            totals = totals._replace(absent=np.reshape(checked.absent, spec.context_dim))
        if checked.moved:
            totals = totals._replace(past=_pasts(totals, checked.moved, stored["pasts"].astype(np.float64)))
    return spec, totals, header


def _pasts(totals: Totals, moved: list[str], pasts: Floats) -> dict[str, Past]:
    width = totals.features.shape[1]
    fits = pasts.shape == (len(moved), width + totals.rows.shape[1]) and set(moved) <= set(totals.arms)
    if not (fits and np.isfinite(pasts).all()):
        raise InputError("what its arms earned under earlier features does not fit its statistics")
    return {arm: Past(own[:width], own[None, width:]) for arm, own in zip(moved, pasts, strict=True)}


def _check(spec: ModelSpec, totals: Totals, header: _Header) -> None:
    count = len(set(totals.arms))
    shapes = ((count, spec.arm_dim), (len(totals.arms), row_width(spec.context_dim)), 1)
    if (totals.features.shape, totals.rows.shape, totals.archive.ndim) != shapes or totals.live > count:
        raise InputError("its arms, settings and statistics do not fit together")
    Archive(spec, totals.archive)  # refuses one of another shape
    for names, width in ((header.context_names, spec.context_dim), (header.arm_names, spec.arm_dim)):
        if names is not None and not len(names) == len(set(names)) == width:
            raise InputError("its features' names do not fit its settings")
    if header.diagonal and not spec.adapts:
        raise InputError("it is diagonal, and yet has a ridge")
    arrays = (getattr(totals, name) for name in _ARRAYS)
    if not (math.isfinite(header.now_s or 0) and all(np.isfinite(array).all() for array in arrays)):
        raise InputError("it holds numbers that are not finite")
