"""What each column of a schema means, so that a model outlives the adding or dropping of a field."""

import hashlib
from functools import lru_cache

import msgspec
import numpy as np

from banditstream.errors import SettingsError
from banditstream.features.encoders import Encoder, Named
from banditstream.features.schema import Category
from banditstream.formats.journal import NEW_MODEL
from banditstream.formats.lessons import Columns
from banditstream.model.columns import Recast

_KEY = np.dtype([("field", "<u4"), ("part", "<u4")])


def columns_of(context: Encoder, arm: Encoder) -> Columns | None:
    """None unless a schema describes the contexts."""
    return (_keys(context), _keys(arm)) if isinstance(context, Named) else None


def _keys(encoder: Encoder) -> bytes:
    meanings: list[tuple[object, object]] = [("", (encoder.fingerprint, at)) for at in range(encoder.dim)]
    if isinstance(encoder, Named):
        meanings = [("", "constant")]
        for name, field in encoder.fields.items():
            parts = (
                field.values if isinstance(field, Category) else [(field, at) for at in range(field.width)]
            )
            meanings += [(encoder.paths[name], part) for part in parts]
    encoded = (msgspec.json.encode(each) for meaning in meanings for each in meaning)
    return b"".join(hashlib.blake2b(each, digest_size=4).digest() for each in encoded)


def is_recastable(old: Columns, new: Columns) -> bool:
    """Whether every field that both have keeps some of its columns, as a category does with more labels."""
    for before, after in zip(old, new, strict=True):
        fields, kept = np.frombuffer(after, _KEY)["field"], np.array(_places(before, after)) >= 0
        if np.setdiff1d(np.intersect1d(fields, np.frombuffer(before, _KEY)["field"]), fields[kept]).size:
            return False
    return True


@lru_cache(64)
def recast_between(old: Columns | None, new: Columns | None) -> Recast | None:
    """None if they are the same. Raises `SettingsError` if what was learned cannot be carried over."""
    if old == new:
        return None
    if not (old and new and is_recastable(old, new)):
        raise SettingsError(f"some outcomes were encoded with other [features] settings. {NEW_MODEL}")
    context, arm = (np.array(_places(*pair), np.int64) for pair in zip(old, new, strict=True))
    return Recast(len(old[0]) // _KEY.itemsize, len(old[1]) // _KEY.itemsize, context, arm)


def _places(old: bytes, new: bytes) -> list[int]:
    known = {key: at for at, key in enumerate(np.frombuffer(old, "<u8").tolist())}
    return [known.get(key, -1) for key in np.frombuffer(new, "<u8").tolist()]
