"""Compile the kernels into the folder given, for the CPU family that entrypoint.sh picks, and name that."""

import os
import subprocess
import sys

family = "x86-64-v3"
if f"{family} (supported" not in subprocess.getoutput("ld.so --help"):
    family = "generic"
os.environ.update(NUMBA_CACHE_DIR=sys.argv[1], NUMBA_CPU_NAME=family, NUMBA_CPU_FEATURES="")


def compile_kernels() -> None:
    # numba reads its settings when it is imported.
    from banditstream.engine.deciding.single import Single
    from banditstream.engine.standalone import Standalone
    from banditstream.formats.records import unkeyed
    from banditstream.settings import parse_settings
    from banditstream.sidecar.tally import Tally
    from banditstream.worker.warm_up import warm_up

    warm_up(parse_settings({"model": {"context_dim": 2, "arm_dim": 2}}))
    warm_up(parse_settings({}))
    tally = Tally()
    tally.add([b'{"id":"e","user":"u","ts":1700000000000,"bucket":"learn","arms":["a"],"rewards":[1.0]}'])
    tally.report()
    for tree in ({"model": {"context_dim": 2, "arm_dim": 2}}, {}):  # what `serve` runs on one request
        alone = Standalone(parse_settings(tree))
        alone.visits(unkeyed("", []), 0)
        Single(alone.decider).warm_up()


compile_kernels()
print(family)
