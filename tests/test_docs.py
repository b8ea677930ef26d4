"""The manual must match the product: its links, its command lines and its tutorial."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import click
import pytest
from markdown_it import MarkdownIt

from banditstream.cli import main
from banditstream.worker.metrics import Status
from tests import needs
from tests.deployment import Deployment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    found = tokens(page)
    titles = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def command_lines(page):
    """The arguments of each `banditstream` command in a code span or a shell block."""
    for token in tokens(page):
        if token.type == "code_inline" or (
            token.type == "fence" and token.info in ("", "sh", "bash", "console")
        ):
            text = token.content.replace("\\\n", " ")
            for line in re.findall(r"(?:^|[/;&|]|&& |\$ |until |run )banditstream (.*)", text, re.M):
                yield shlex.split(re.split(r" [|&>]| 2>|;", line)[0], comments=True)


def parse(command, words, parent=None):
    """Raises for an unknown command or option, or a value outside a choice. Opens no file."""
    context = click.Context(command, parent, **command.context_settings)
    values, rest, _ = command.make_parser(context).parse_args(list(words))
    for parameter in command.params:
        if isinstance(parameter.type, click.Choice) and isinstance(value := values.get(parameter.name), str):
            parameter.type.convert(value, parameter, context)
    if rest and not isinstance(command, click.Group):
        raise click.UsageError(f"extra arguments: {rest}")
    if rest:
        _, chosen, rest = command.resolve_command(context, rest)
        parse(chosen, rest, context)


@each_page
def test_relative_links_resolve(page):
    links = [urlsplit(token.attrGet("href") or token.attrGet("src") or "") for token in tokens(page)]
    broken = []
    for link in links:
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            if not target.exists() or (link.fragment and unquote(link.fragment) not in anchors(target)):
                broken.append(link.geturl())
    assert not broken


@each_page
def test_command_lines_parse(page):
    for words in command_lines(page):
        try:
            parse(main, words)
        except click.UsageError as error:
            pytest.fail(f"banditstream {shlex.join(words)}: {error}")


@pytest.mark.parametrize(
    "line", ["wroker", "model shwo", "worker --loss", "worker x", "evaluate x --format csv"]
)
def test_a_wrong_command_line_would_be_noticed(tmp_path, line):
    (tmp_path / "page.md").write_text(f"```sh\ncd x && banditstream {line} > out\n```")
    (words,) = command_lines(tmp_path / "page.md")
    with pytest.raises(click.UsageError):
        parse(main, words)


def test_every_worker_metric_is_explained():
    page = (ROOT / "docs/operations.md").read_text()
    names = [
        metric.name.removeprefix("banditstream_worker_")
        for metric in Status(lambda: 0.0, SimpleNamespace(counts=Counter())).collect()
    ]
    assert names and not [name for name in names if f"`{name}`" not in page]


def follow(page, kafka, folder, names):
    """Run a page's shell blocks with these other names, on free ports. Returns what they printed."""
    needs.program("curl", "by the manual")
    script = "".join(token.content for token in tokens(ROOT / "docs" / page) if token.info == "sh")
    (folder / "docs").symlink_to(ROOT / "docs")
    (folder / "banditstream").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m banditstream "$@"\n')
    (folder / "banditstream").chmod(0o755)
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        free = (str(probe.getsockname()[1]) for probe in probes)
        ports = dict(zip(("9464", "8080", "8000"), free, strict=True))
    env = {key: value for key, value in os.environ.items() if not key.startswith("BANDITSTREAM_")}
    env |= {"PATH": f"{folder}:{env['PATH']}", "BANDITSTREAM_WORKER_PORT": ports["9464"]}
    names = {"127.0.0.1:9092": kafka, **names}
    assert all(text in script for text in names)
    names |= ports
    script = re.sub("|".join(map(re.escape, names)), lambda found: names[found[0]], script)
    with (folder / "log").open("w") as log:
        shell = subprocess.Popen(
            ["bash", "-exc", script], cwd=folder, env=env, stdout=log, stderr=log, process_group=0
        )
    with suppress(subprocess.TimeoutExpired):
        shell.wait(600)
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
    output = (folder / "log").read_text()
    assert shell.wait() == 0, output[-5000:]
    return output


def test_the_tutorial_leads_to_a_measured_lift(kafka, tmp_path):
    with Deployment(kafka, tmp_path, None) as ours:
        output = follow("tutorial.md", kafka, tmp_path, {"tutorial.": ours.settings.kafka.topic_prefix})
    assert '{"id":"mine","arms":["a' in output and "mine was in the" in output
    report = json.loads((tmp_path / "tutorial/report.json").read_text())
    assert report["buckets"]["learn"]["vs_control"]["low"] > 1


@pytest.mark.long
def test_shadow_mode_leads_to_an_estimate_and_a_warm_start(kafka, tmp_path):
    with Deployment(kafka, tmp_path, None) as shadow, Deployment(kafka, tmp_path, None) as live:
        sides = {"shadow": shadow, "live": live}
        names = {
            f"PREFIX={name}.": f"PREFIX={each.settings.kafka.topic_prefix}" for name, each in sides.items()
        }
        output = follow("shadow.md", kafka, tmp_path, names)
    assert "shadow, on 20,000 rows" in output
    assert "department = [" in output and "Imported 20,000 outcomes of 8 arms" in output
