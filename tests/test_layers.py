"""Imports point one way, in the order of the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "stream" / "banditstream"
ROWS = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
ORDER = re.findall(r"`(\w+)`", " ".join(ROWS))


def imported(source):
    """The packages of this project that some code imports, wherever in it."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("banditstream.")} & set(ORDER)


def test_the_page_lists_every_package():
    assert sorted(ORDER) == sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))


def test_no_package_imports_one_below_it():
    wrong = []
    for path in SOURCE.rglob("*.py"):
        package = path.relative_to(SOURCE).parts[0]
        if not package.startswith("__"):  # the public names, and the entry point
            allowed = ORDER[: ORDER.index(package) + 1] if package in ORDER else []
            wrong += [
                f"{path.relative_to(SOURCE)}: {name}" for name in imported(path.read_text()) - set(allowed)
            ]
    assert not wrong


def test_only_the_adapter_and_the_load_generators_import_the_kafka_client():
    users = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        if "confluent_kafka" in path.read_text()
    }
    assert {name for name in users if not name.startswith("kafka/")} == {
        "simulate/traffic.py",
        "operations/load.py",
    }


def test_an_import_inside_a_function_is_seen():
    assert imported("def f():\n    from banditstream import worker\n    import banditstream.kafka.link") == {
        "worker",
        "kafka",
    }
