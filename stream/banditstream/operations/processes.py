"""Real `banditstream` processes, seen through their logs and their metrics."""

import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
from prometheus_client.parser import text_string_to_metric_families

from banditstream.errors import ClusterError


class Process:
    def __init__(self, command: str, process: subprocess.Popen[bytes], log: Path) -> None:
        self._command, self._process, self._log = command, process, log

    @property
    def url(self) -> str:
        return str(self.logged("starting")["url"])

    def check(self) -> None:
        if self._process.poll() is not None:
            raise ClusterError(f"`{self._command}` stopped: {self._log.read_text()[-1000:].strip()}")

    def logged(self, event: str) -> Any:
        while True:
            for line in self._log.read_bytes().split(b"\n")[:-1]:
                if f'"event": "{self._command} {event}"'.encode() in line:
                    return orjson.loads(line)
            self.check()
            time.sleep(0.1)

    def metrics(self) -> dict[str, float]:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        prefix = f"banditstream_{self._command}_"
        return {s.name.removeprefix(prefix): s.value for f in families for s in f.samples}


@contextmanager
def running(command: str, config: Path | None, environ: dict[str, str]) -> Iterator[Process]:
    """`worker` or `serve`, once it is ready."""
    words = [sys.executable, "-m", "banditstream", command, *(["--config", str(config)] if config else [])]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(words, env=environ, stdin=subprocess.DEVNULL, stderr=log)
        try:
            seen = Process(command, process, Path(log.name))
            seen.logged("ready")
            yield seen
        finally:
            process.terminate()
            process.wait()
