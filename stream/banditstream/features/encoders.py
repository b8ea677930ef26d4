"""Encoders turn a batch of `context` or arm `features` values into the model's matrix."""

import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
import structlog

from banditstream import frames
from banditstream.arrays import Bytes, Floats, Hashes
from banditstream.errors import InputError, SettingsError
from banditstream.features.drops import UNLISTED, Drops
from banditstream.features.picker import Picker
from banditstream.features.schema import Category, Field, entries, parse_schema
from banditstream.features.survey import MAX_COLUMNS
from banditstream.features.values import dotted, kind_of
from banditstream.kernel_cache import kernel
from banditstream.model import ModelSpec
from banditstream.model.statistics import unusable
from banditstream.settings import Settings

Value = list[float] | dict[str, Any] | None

_PACK = msgspec.msgpack.Encoder().encode
_FLOAT_MARK = 0xCB
_FIELD_OF = {"context": "context", "arm": "features", "candidate": "features"}


class Encoder(Protocol):
    dim: int
    plain: bool  # the JSON value is itself the vector
    fingerprint: str  # changes when the meaning of the vector does
    dropped: Counter[str]  # running totals of what a schema left out, by the kinds in `drops`

    def encode(self, values: Sequence[Value]) -> tuple[Floats, dict[int, str]]:
        """(n, dim), and for each bad row, left as zeros, a cause that starts with the field's name."""


class Ignored:
    """For arms in a disjoint model: whatever features they carry play no part."""

    dim, plain, fingerprint = 0, False, "none"

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()

    def encode(self, values: Sequence[Value]) -> tuple[Floats, dict[int, str]]:
        return np.zeros((len(values), 0)), {}


class Vectors:
    """Lists of `dim` numbers. `side` is "context" or "arm", and `origin` the setting that gave `dim`."""

    plain = True

    def __init__(self, dim: int, side: str = "context", origin: str | None = None) -> None:
        self.dim, self.fingerprint = dim, f"vector:{dim}"
        self._side, self._origin = side, origin or f"model.{side}_dim is"
        self.dropped: Counter[str] = Counter()
        self._row_head = np.frombuffer(_list_head(dim), np.uint8)

    def encode(self, values: Sequence[Value]) -> tuple[Floats, dict[int, str]]:
        matrix, causes = self._all_floats(values), {}
        if matrix is None:
            causes = {row: cause for row, value in enumerate(values) if (cause := self._fault(value))}
            zeros = [0.0] * self.dim
            matrix = np.array([zeros if row in causes else v for row, v in enumerate(values)], np.float64)
        return _checked(matrix, causes, _FIELD_OF[self._side])

    def _all_floats(self, values: Sequence[Value]) -> Floats | None:
        # MessagePack gives floats a fixed width, and msgspec walks lists far faster than NumPy does.
        try:
            packed = np.frombuffer(_PACK(values), np.uint8)[len(_list_head(len(values))) :]
        except OverflowError, RecursionError:
            return None
        bits = np.empty((len(values), self.dim), np.uint64)
        return bits.view(np.float64) if _unpack_floats(packed, self._row_head, bits) else None

    def _fault(self, value: Value) -> str | None:
        if value is None:
            return f" is missing, but {self._origin} {self.dim}"
        if isinstance(value, dict):
            return f" is an object, but the settings have no [features.{self._side}] to describe it"
        if not isinstance(value, list):
            return f" is {kind_of(value)}, not a list of {self.dim} numbers"
        if len(value) != self.dim:
            return f" has {len(value)} numbers, but {self._origin} {self.dim}"
        for at, item in enumerate(value):
            if not isinstance(item, float | int):
                return f"[{at}] is {kind_of(item)}, not a number"
            if isinstance(item, int) and item.bit_length() > 1000:
                return f"[{at}] is too large to be a number"
        return None


class Named:
    """Objects under a schema. Column 0 is the constant, and the fields follow in order of name.

    `encode` also takes a pandas or Polars frame. It counts what it drops, so give each thread its own.
    """

    plain = False

    def __init__(self, table: Mapping[str, Any], side: str = "context") -> None:
        self.fields: dict[str, Field] = parse_schema(table, f"features.{side}")
        self.dim = 1 + sum(field.width for field in self.fields.values())
        if self.dim > MAX_COLUMNS:
            raise SettingsError(f"[features.{side}] makes {self.dim} columns, and the limit is {MAX_COLUMNS}")
        self.paths = {dotted(path): path for path, _ in entries(table)}
        nested = sorted(path for path in self.paths.values() if len(path) > 1)
        described = msgspec.json.encode([self.fields, nested] if nested else self.fields)
        self.fingerprint = "named:" + hashlib.sha256(described).hexdigest()[:16]
        self.drops = Drops(f"features.{side}")
        self.dropped = self.drops.totals
        self.picker = Picker(self.paths, self.drops, patience=10 if side == "arm" else 100)
        self._side = side
        self.names = ["", *(name for name, field in self.fields.items() for _ in range(field.width))]

    def encode(self, values: Sequence[Value]) -> tuple[Floats, dict[int, str]]:
        values = frames.records(values) if frames.is_frame(values) else values
        objects: Sequence[Any] = values
        causes = {}
        if set(map(type, values)) != {dict}:
            causes = {
                row: f" is {kind_of(value)}, but [features.{self._side}] describes an object"
                for row, value in enumerate(values)
                if value is not None and not isinstance(value, dict)
            }
            objects = [value if isinstance(value, dict) else {} for value in values]
        matrix, start = np.zeros((len(values), self.dim)), 1
        matrix[:, 0] = 1
        columns = self.picker.columns(objects)
        for name, field in self.fields.items():
            out = matrix[:, start : start + field.width]
            for row, cause in self._fill(name, field, columns[name], out).items():
                causes.setdefault(row, f".{name} {cause}")
            start += field.width
        return _checked(matrix, causes, _FIELD_OF[self._side], self.names)

    def _fill(self, name: str, field: Field, column: list[Any], out: Floats) -> dict[int, str]:
        if not isinstance(field, Category):
            return field.fill(column, out)
        unlisted: Counter[str] = Counter()
        causes = field.fill(column, out, unlisted)
        if unlisted:
            self.drops.add(UNLISTED, name, unlisted.total(), unlisted)
        return causes


class Projected:
    """Raw vectors, reduced by the features that `banditstream features fit` learned."""

    plain = False

    def __init__(self, raw: Vectors, transform: Callable[[Floats], Floats], dim: int, digest: str) -> None:
        self.raw, self._transform, self.dim, self.fingerprint = raw, transform, dim, f"conjoint:{digest}"
        self.dropped: Counter[str] = Counter()

    def encode(self, values: Sequence[Value]) -> tuple[Floats, dict[int, str]]:
        raw, causes = self.raw.encode(values)
        matrix = np.ascontiguousarray(self._transform(raw))
        matrix[list(causes)] = 0
        return matrix, causes


def encoders(settings: Settings) -> tuple[Encoder, Encoder]:
    """The encoders of contexts and of arm features. Raises `SettingsError`."""
    model, features = settings.model, settings.features
    context: Encoder
    arm: Encoder
    if features.file:
        if features.context or features.arm:
            raise SettingsError("set features.file or a feature schema, not both")
        context, arm = _conjoint(Path(features.file))
        arm = Ignored() if model.arm_dim == 0 else arm
    elif features.context or model.context_dim:
        context = Named(features.context) if features.context else Vectors(model.context_dim or 0)
        if features.arm:
            arm = Named(features.arm, "arm")
        else:
            arm = Vectors(model.arm_dim, "arm") if model.arm_dim else Ignored()
    else:
        raise SettingsError(
            "the settings do not describe the context: set model.context_dim to the length of its list, "
            "or name its fields in [features.context]"
        )
    for side, encoder, stated in (("context", context, model.context_dim), ("arm", arm, model.arm_dim)):
        if stated not in (None, encoder.dim):
            origin = "features.file" if features.file else f"[features.{side}]"
            raise SettingsError(
                f"model.{side}_dim is {stated}, but {origin} makes {encoder.dim} columns: "
                f"remove model.{side}_dim"
            )
    return context, arm


def stated_encoders(settings: Settings | None) -> tuple[Encoder | None, Encoder | None]:
    """The encoders of contexts and of arm features, if the settings describe any."""
    if settings and (settings.features.file or settings.features.context or settings.model.context_dim):
        return encoders(settings)
    return None, None


def meaning(encoder: Encoder | None) -> str:
    """What a trained policy remembers of its encoder: nothing, if the vectors came as they were."""
    return "" if encoder is None or encoder.plain else encoder.fingerprint


def checksum(context: Encoder, arm: Encoder) -> int:
    """What a LinUCB model remembers of its encoders, in the model topic and in model files."""
    return zlib.crc32(f"{context.fingerprint} {arm.fingerprint}".encode())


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


def model_spec(settings: Settings) -> ModelSpec:
    """The model that these settings describe, with its dimensions worked out."""
    context, arm = encoders(settings)
    model = msgspec.structs.replace(settings.model, context_dim=context.dim, arm_dim=arm.dim)
    fields = msgspec.structs.asdict(model)
    del fields["max_memory_mb"], fields["max_placements"]
    return ModelSpec(**fields)


def _conjoint(path: Path) -> tuple[Encoder, Encoder]:
    from banditstream.features.conjoint import load_conjoint

    fitted = load_conjoint(path)
    context, arm = (
        Projected(Vectors(half.raw_dim, side, "features.file takes"), half.transform, half.dim, fitted.digest)
        for side, half in (("context", fitted.users), ("arm", fitted.articles))
    )
    return context, arm


def _checked(
    matrix: Floats, causes: dict[int, str], field: str, names: Sequence[str] = ()
) -> tuple[Floats, dict[int, str]]:
    for row, cause in unusable(matrix).items():
        causes.setdefault(
            row, re.sub(r"\[(\d+)]", lambda m: f".{names[int(m[1])]}", cause) if names else cause
        )
    if causes:
        matrix[list(causes)] = 0
    return matrix, {row: field + cause for row, cause in causes.items()}


def _list_head(length: int) -> bytes:
    """How MessagePack starts a list."""
    if length < 16:
        return bytes([0x90 + length])
    return b"\xdc" + length.to_bytes(2) if length < 1 << 16 else b"\xdd" + length.to_bytes(4)


@kernel()
def _unpack_floats(packed: Bytes, row_head: Bytes, bits: Hashes) -> bool:
    """Fill `bits`, if `packed` is exactly that many MessagePack lists of that many floats."""
    rows, dim = bits.shape
    stride = len(row_head) + 9 * dim
    if len(packed) != rows * stride:
        return False
    wrong = False
    for row in range(rows):
        for at in range(len(row_head)):
            wrong |= packed[row * stride + at] != row_head[at]
        for column in range(dim):
            start = np.uint64(row * stride + len(row_head) + 9 * column)
            wrong |= packed[start] != _FLOAT_MARK
            word = np.uint64(0)
            for at in range(1, 9):
                word = (word << np.uint64(8)) | np.uint64(packed[start + np.uint64(at)])
            bits[row, column] = word
    return not wrong
