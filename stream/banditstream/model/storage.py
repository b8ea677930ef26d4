"""The model file: a NumPy archive of statistics with a JSON header. It holds no pickle."""

import dataclasses
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from banditstream.errors import InputError
from banditstream.files import write_atomically
from banditstream.model.spec import ModelSpec, Totals
from banditstream.model.statistics import row_width

_FORMAT, _VERSION = "banditstream-model", 1
_ARRAYS = ("features", "rows", "archive")


def write_model(path: Path, spec: ModelSpec, totals: Totals, extras: dict[str, Any]) -> None:
    """Replace the file atomically. `totals` has one row an arm, and `extras` must hold the ids."""
    header = {"format": _FORMAT, "version": _VERSION, "spec": dataclasses.asdict(spec), "live": totals.live}
    text = np.frombuffer(json.dumps(header | extras).encode(), np.uint8)
    content = io.BytesIO()
    np.savez(content, header=text, **{name: getattr(totals, name) for name in _ARRAYS})
    write_atomically(path, content.getvalue())


def read_model(path: Path) -> tuple[ModelSpec, Totals, dict[str, Any]]:
    """The spec, the totals and the whole header. Raises `InputError` for any other kind of file."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            header = json.loads(stored["header"].tobytes())
            if header["format"] != _FORMAT:
                raise ValueError("another format")
            if header["version"] > _VERSION:
                raise InputError(
                    f"{path} is a version {header['version']} model, and this banditstream reads up to "
                    f"version {_VERSION}; upgrade it"
                )
            features, rows, archive = (np.ascontiguousarray(stored[name], np.float64) for name in _ARRAYS)
        spec, names = ModelSpec(**header["spec"]), [str(arm) for arm in header["ids"]]
        count = len(set(names))
        shapes = ((count, spec.arm_dim), (len(names), row_width(spec.context_dim)), 1)
        if (features.shape, rows.shape, archive.ndim) != shapes or not 0 <= header["live"] <= count:
            raise ValueError("its parts do not fit together")
        if not all(np.isfinite(array).all() for array in (features, rows, archive)):
            raise ValueError("it holds numbers that are not finite")
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a banditstream model file, or is damaged ({error})") from None
    totals = Totals.by_arm(names, features, header["live"], rows, archive)
    return spec, totals, header
