"""A cached kernel is compiled again when anything that it was built from changes, and only then."""

import importlib
import subprocess
import sys

import banditstream
from banditstream import kernel_cache

FILES = {
    "inner": "STEP = 1\nfrom collections import namedtuple\nPair = namedtuple('Pair', 'a b')\n",
    "middle": "from banditstream.inner import STEP, Pair\nfrom banditstream.model.compiling import inline\n"
    "@inline\ndef grown(x):\n    return Pair(x + STEP, 0).a\n",
    "outer": "from banditstream.middle import grown\nfrom banditstream.model.compiling import entry\n"
    "@entry\ndef kernel(x):\n    return grown(x)\n",
}


def test_a_cached_kernel_follows_what_it_imports(tmp_path, monkeypatch):
    monkeypatch.setattr(banditstream, "__path__", [*banditstream.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = dict(FILES)

    def run(name="inner", old="", new=""):
        files[name] = files[name].replace(old, new)
        for module, text in files.items():
            (tmp_path / f"{module}.py").write_text(text)
        importlib.invalidate_caches()
        kernel_cache.stamp.cache_clear()
        kernel = importlib.import_module("banditstream.outer").kernel
        answer = kernel(10), bool(kernel.stats.cache_hits)
        for module in files:
            del sys.modules[f"banditstream.{module}"], vars(banditstream)[module]
        return answer

    assert run() == (11, False)
    assert run("inner", "STEP = 1", "STEP = 1  # no kernel reads a comment") == (11, True)
    assert run("inner", "STEP = 1", "STEP = 2") == (12, False)
    assert run("middle", "x + STEP", "x - STEP") == (8, False)
    assert run("inner", "'a b'", "'b a'") == (0, False)


def test_a_cached_kernel_loads_without_the_compiler():
    program = (
        "import sys; from banditstream.formats.text import json_column; json_column(['a', 'b']);"
        "print('numba.np.linalg' in sys.modules)"
    )
    _, second = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(2))
    assert second.split() == [b"False"]
