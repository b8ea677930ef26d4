"""Read settings from a TOML file and from BANDITSTREAM_* variables."""

import difflib
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from banditstream.errors import SettingsError
from banditstream.settings.sections import Placement, Settings

_PREFIX = "BANDITSTREAM_"
_CLIENT_PREFIX = "KAFKA_CLIENT_"
_FORM = ("context_dim", "arm_dim", "ridge", "shared_ridge")  # of a model: they go with its features


def load_settings(path: Path | str | None = None, environ: Mapping[str, str] = os.environ) -> Settings:
    """The file's settings, with the environment's on top. Raises `SettingsError`."""
    tree: dict[str, Any] = {}
    if path is not None:
        try:
            tree = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise SettingsError(f"{path} is not valid UTF-8 TOML: {error}") from None
        _check_keys(tree, Settings, "")
    for keys, value in _overrides(environ):
        table = tree
        for key in keys[:-1]:
            table = table.setdefault(key, {})
        table[keys[-1]] = value
    return parse_settings(tree)


def parse_settings(tree: Mapping[str, Any]) -> Settings:
    """Check nested tables, shaped like the TOML file, and fill in the defaults."""
    _check_keys(tree, Settings, "")
    kafka = tree.get("kafka", {})
    tree = {**tree, "kafka": {**kafka, "client": dict(_flatten(kafka.get("client", {}), ""))}}
    _converted({**tree, "placements": {}}, Settings, "")
    placements = {name: _placement(tree, name, own) for name, own in tree.get("placements", {}).items()}
    return _converted({**tree, "placements": placements}, Settings, "")


def _converted[S: msgspec.Struct](tree: Mapping[str, Any], kind: type[S], prefix: str) -> S:
    try:
        return msgspec.convert(tree, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, where = str(error).partition(" - at `$.")
        raise SettingsError(f"setting {prefix}{where.rstrip('`')}: {cause}") from None


def _placement(tree: Mapping[str, Any], name: str, own: Any) -> Placement:
    """A placement inherits key by key, except a served policy, and features once it states its own."""
    prefix = f"placements.{name}."
    if not isinstance(own, Mapping):
        raise SettingsError(f"setting {prefix[:-1]} must be a table: write [{prefix[:-1]}]")
    _check_keys(own, Placement, prefix)
    model, features = tree.get("model", {}), tree.get("features", {})
    if "features" in own or own.get("model", {}).keys() & _FORM[:2]:
        model, features = {key: model[key] for key in model if key not in _FORM}, own.get("features", {})
    whole = {
        "model": {**model, **own.get("model", {})},
        "features": features,
        "buckets": {**tree.get("buckets", {}), "deploy_policy": "", **own.get("buckets", {})},
    }
    placement = _converted({**own, **whole}, Placement, prefix)
    return Placement(retired=True) if placement.retired else placement


def _flatten(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """TOML reads an unquoted `sasl.username` as nested tables; librdkafka wants the dotted name."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value).lower() if isinstance(value, bool) else str(value)


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _leaves(section: type[msgspec.Struct]) -> Iterator[tuple[str, ...]]:
    for field in msgspec.structs.fields(section):
        if _is_section(field.type):
            yield from ((field.name, *rest) for rest in _leaves(field.type))
        else:
            yield (field.name,)


def _nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]


def _check_keys(table: Mapping[str, Any], section: type[msgspec.Struct], prefix: str) -> None:
    fields = {field.name: field for field in msgspec.structs.fields(section)}
    for key, value in table.items():
        if key not in fields:
            elsewhere = [".".join(path) for path in _leaves(Settings) if path[-1] == key]
            guess = elsewhere[0] if elsewhere else prefix + _nearest(key.lower(), fields)
            raise SettingsError(f"unknown setting {prefix}{key}; did you mean {guess}?")
        if fields[key].default_factory is not msgspec.NODEFAULT and not isinstance(value, Mapping):
            raise SettingsError(f"setting {prefix}{key} must be a table: write [{prefix}{key}]")
        if _is_section(fields[key].type):
            _check_keys(value, fields[key].type, f"{prefix}{key}.")


def _overrides(environ: Mapping[str, str]) -> Iterator[tuple[tuple[str, ...], str]]:
    paths = {"_".join(path).upper(): path for path in _leaves(Settings)}
    for variable, value in environ.items():
        if not variable.startswith(_PREFIX):
            continue
        name = variable.removeprefix(_PREFIX).replace("__", "_").upper()
        if name.startswith(_CLIENT_PREFIX):
            yield ("kafka", "client", name.removeprefix(_CLIENT_PREFIX).lower().replace("_", ".")), value
        elif name in paths:
            yield paths[name], value
        else:
            raise SettingsError(f"unknown setting {variable}; did you mean {_PREFIX}{_nearest(name, paths)}?")
