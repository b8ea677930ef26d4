"""One side of a benchmark on real Kafka: its own topics, its processes and its load."""

import argparse
import gc
import math
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import psutil

from banditstream.operations.load import loading
from banditstream.operations.traffic import Simulated
from banditstream.simulate import Site
from banditstream.simulate.fitting import site_events
from benchmarks import peers
from benchmarks.harness import show
from tests.deployment import Deployment

NO_SCHEMA = {"context_dim": None, "arm_dim": None}
JOIN = {"window_s": 0.5, "grace_s": 0.0, "max_decision_delay_s": math.inf}


def cpu_s(process):
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


def main(description, rows, parts):
    """The command line of a benchmark whose `rows` take `quick`, the parts to run and a broker's address."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument(
        "--broker", help="the address that `python tests/broker.py` printed; else it starts one"
    )
    arguments = parser.parse_args()
    gc.set_threshold(200_000)  # as the command line does, and for every side
    show(rows(arguments.quick, arguments.parts or parts, arguments.broker))


class Side(ExitStack):
    """`peer` names a function of `stream_peers`; without one, real workers run. `sections` are settings."""

    def __init__(
        self,
        address,
        peer=None,
        *,
        workers=1,
        partitions=12,
        arms=20,
        slots=1,
        events=None,
        traffic=Simulated,
        **sections,
    ):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.deployment = self.enter_context(
            Deployment(address, folder, partitions, **{"join": JOIN, **sections})
        )
        settings = self.deployment.settings
        self.events = events or site_events(settings, Site(live=arms, slots=slots, lifetime=math.inf), seed=1)
        self.load = self.enter_context(loading(settings.kafka, traffic(self.events), self._check))
        if peer:
            python = sys.executable if peer == "bare" else peers.python()
            command = [python, "-m", "benchmarks.stream_peers", peer, address]
            self.processes = [
                subprocess.Popen(
                    [*command, settings.kafka.topic_prefix], cwd=peers.ROOT, stderr=subprocess.DEVNULL
                )
            ]
            self.callback(self.processes[0].wait)
            self.callback(self.processes[0].kill)
        else:
            self.processes = [self.deployment.start("worker") for _ in range(workers)]
            for process in self.processes:
                process.wait_for("worker ready", timeout_s=600)

    def cost_us(self, events):
        return Together([self]).cost_us(events)

    def _check(self):
        for process in self.processes:
            assert process.poll() is None, getattr(process, "log", "a peer has died")


class Together(list):
    """Sides that divide a backlog and work at the same time."""

    def cost_us(self, events):
        """CPU µs an event, over all threads and processes, from a backlog's release to its last commit."""
        processes = [process for side in self for process in side.processes]
        for side in self:
            side.load.stage(events // len(self))
        before = sum(map(cpu_s, processes))
        for side in self:
            side.load.release()
        for side in self:
            side.load.wait(outcomes=True)
        return (sum(map(cpu_s, processes)) - before) / events * 1e6
