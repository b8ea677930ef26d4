"""The peers' own Python: `vowpal-wabbit-next` has no build past 3.12, and Quix Streams pins an older client.

It is made from `python3.12`, or from $PEER_PYTHON. What runs there can import nothing of banditstream.
"""

import gc
import os
import pickle
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from tests.broker import CACHE

ROOT = Path(__file__).parents[1]
PACKAGES = (
    "vowpal-wabbit-next",
    "quixstreams",
    "orjson",
    "msgspec",
    "numpy",
    "uvicorn",
    "uvloop",
    "httptools",
)


def python():
    home = CACHE / "peers"
    if not (home / "ready").exists():
        subprocess.run(
            [os.environ.get("PEER_PYTHON", "python3.12"), "-m", "venv", "--clear", home], check=True
        )
        subprocess.run([home / "bin" / "python", "-m", "pip", "install", "-q", *PACKAGES], check=True)
        (home / "ready").touch()
    return home / "bin" / "python"


class Remote:
    """What `name` ("module:function") returns for these arguments there. Call it, or call its methods.

    `clock` counts the CPU time of those calls alone, so the pipe costs the peer nothing.
    """

    def __init__(self, name, *arguments):
        self._cpu_s = 0.0
        self._process = subprocess.Popen(
            [python(), "-m", "benchmarks.peers"], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._ask(name, *arguments)

    def __call__(self, *arguments):
        return self._ask("__call__", *arguments)

    def __getattr__(self, method):
        return partial(self._ask, method)

    def clock(self):
        return self._cpu_s

    def __del__(self):
        self._process.communicate()

    def _ask(self, method, *arguments):
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        answer, cpu_s = pickle.load(self._process.stdout)
        self._cpu_s += cpu_s
        return answer


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a peer prints must not reach the pipe
    gc.set_threshold(200_000)  # as for every other side
    name, arguments = pickle.load(sys.stdin.buffer)
    peer, reply = resolve_name(name)(*arguments), (None, 0.0)
    while True:
        pickle.dump(reply, answers)
        answers.flush()
        if not sys.stdin.buffer.peek(1):
            return
        method, arguments = pickle.load(sys.stdin.buffer)
        began = time.process_time()
        reply = getattr(peer, method)(*arguments), time.process_time() - began


if __name__ == "__main__":
    _serve()
