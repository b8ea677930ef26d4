"""Skip a test that needs something this machine lacks. In CI, a missing one is a failure."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def _lacking(reason):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"{reason}, and CI must have it", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def program(name, purpose):
    """The path of a program on PATH."""
    return shutil.which(name) or _lacking(f"{name} is not installed (needed {purpose})")


def module(name, extra):
    """An optional package, imported."""
    if importlib.util.find_spec(name) is None:
        _lacking(f"{name} is not installed (it comes with the `{extra}` extra)")
    return importlib.import_module(name)


def data(relative):
    """A public data set under `DATA`. These are never part of the project, so CI may skip too."""
    if not (DATA / relative).exists():
        pytest.skip(f"the public data set {relative} is not in {DATA}")
    return DATA / relative
