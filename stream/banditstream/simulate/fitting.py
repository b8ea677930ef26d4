"""Shape simulated events to a deployment's settings: its dimensions, or its named features."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from banditstream import tables
from banditstream.arrays import Floats, Ints
from banditstream.errors import SettingsError
from banditstream.features.encoders import Encoder, Named, Projected, encoders
from banditstream.features.schema import Boolean, Category, Field, Number
from banditstream.settings import Settings, parse_settings
from banditstream.simulate.events import Events
from banditstream.simulate.labelled import LabelledSource, LabelledTable
from banditstream.simulate.source import NAMED
from banditstream.simulate.world import CLUSTERS, Site, World

_MISSING_SHARE = 0.03
_SHOP = {
    "context": {
        "device": ["desktop", "phone", "tablet"],
        "source": ["ad", "direct", "mail", "search"],
        "returning": "boolean",
        "basket_value": {"type": "number", "center": 60, "scale": 25},
    },
    "arm": {
        "department": ["books", "garden", "kitchen", "sports", "toys"],
        "price": {"type": "number", "center": 40, "scale": 15},
    },
}
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}


def site_events(settings: Settings, site: Site, seed: int) -> Events:
    """Where the settings describe no features, the simulated site has vectors, or a shop's fields."""
    if not (_describe_context(settings) or site.candidates):
        return Events(World(site, seed), placement=settings.placement)
    context, arm = encoders(settings if _describe_context(settings) else parse_settings({"features": _SHOP}))
    world = World(replace(site, context_dim=_list_length(context), arm_dim=_list_length(arm)), seed)

    def objects(fields: Mapping[str, Field], mixes: Floats, numbers: Ints) -> list[dict[str, Any]]:
        return _objects(fields, mixes, world.uniform(NAMED, numbers, len(fields)))

    return Events(
        world,
        objects(context.fields, world.user_mixes, np.arange(site.users))
        if isinstance(context, Named)
        else None,
        (lambda arms: objects(arm.fields, world.article_mixes(arms), -1 - arms))
        if isinstance(arm, Named)
        else None,
        settings.placement,
    )


def table_events(settings: Settings, table: LabelledTable, slots: int, seed: int) -> Events:
    """A labelled table: objects under a schema, or else vectors, with a constant first if there is room."""
    context, arm = encoders(settings) if _describe_context(settings) else (None, None)
    objects = None
    if isinstance(context, Named):
        objects, vectors = _table_objects(context.fields, table), np.zeros((len(table.labels), 0))
    else:
        vectors = table.matrix()
        width = vectors.shape[1]
        length = _list_length(context) if context else width + 1
        if length not in (width, width + 1):
            raise SettingsError(
                f"the table has {width} features and the settings expect {length}: "
                f"set model.context_dim = {width + 1}, which leaves room for a constant"
            )
        vectors = np.column_stack([np.ones((len(vectors), length - width)), vectors])
    source = LabelledSource(table, vectors, arm_dim=_list_length(arm) if arm else 0, slots=slots, seed=seed)
    return Events(
        source,
        objects,
        (lambda arms: [{}] * len(arms)) if isinstance(arm, Named) else None,
        settings.placement,
    )


def _describe_context(settings: Settings) -> bool:
    return bool(settings.model.context_dim or settings.features.context or settings.features.file)


def _list_length(encoder: Encoder) -> int:
    if isinstance(encoder, Named):
        return 1 + CLUSTERS  # events carry objects, and the vectors go only into logs of numbers
    return encoder.raw.dim if isinstance(encoder, Projected) else encoder.dim


def _objects(fields: Mapping[str, Field], mixes: Floats, gaps: Floats) -> list[dict[str, Any]]:
    """Each field is another view of the hidden mix, so that together they tell the clusters apart."""
    columns = []
    for at, (name, field) in enumerate(fields.items()):
        view = np.random.default_rng(zlib.crc32(name.encode())).permutation(np.linspace(-2, 2, CLUSTERS))
        values = _values(name, field, mixes @ view)
        optional = not isinstance(field, Number) or field.missing != "refuse"
        for row in np.flatnonzero(optional & (gaps[:, at] < _MISSING_SHARE)).tolist():
            values[row] = None
        columns.append(values)
    return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]


def _values(name: str, field: Field, signal: Floats) -> list[Any]:
    if isinstance(field, Number):
        numbers = field.center + field.scale * signal
        if field.log:
            numbers = np.sign(numbers) * np.expm1(np.minimum(np.abs(numbers), 700))
        return [float(f"{number:.10g}") for number in numbers]
    if isinstance(field, Boolean):
        return [bool(level > 0) for level in signal]
    labels = field.values if isinstance(field, Category) else [f"{name}-{n}" for n in range(field.width)]
    return [labels[int(rank * len(labels))] for rank in ndtr(signal / 1.3)]


def _table_objects(fields: Mapping[str, Field], table: LabelledTable) -> list[dict[str, Any]]:
    by_key = {tables.key(name): cells for name, cells in table.columns.items()}
    columns: list[Any] = []
    for name, field in fields.items():
        if (cells := by_key.get(tables.key(name))) is None:
            raise SettingsError(f"features.context.{name} is not among the table's feature columns")
        columns.append(
            [_TRUTH.get(str(c).lower(), c) for c in cells] if isinstance(field, Boolean) else cells
        )
    return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
