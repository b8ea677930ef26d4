"""Replay many policies over one part of a log, on several cores. Each process reads the log once."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from banditstream.offline.compare.leads import Paired
from banditstream.offline.policies import Background, make_policy
from banditstream.offline.replay import Replay, ReplayResult, walk

OnRows = Callable[[int], object]


class Trial(NamedTuple):
    policy: str
    parameter: float | None = None  # ε or α
    percent: int = 100  # of the data, to learn from

    @property
    def parameter_name(self) -> str:
        return "epsilon" if "epsilon" in self.policy else "alpha"

    @property
    def text(self) -> str:
        return (
            self.policy if self.parameter is None else f"{self.policy}:{self.parameter_name}={self.parameter}"
        )


class Part(NamedTuple):
    background: Background
    start: int
    stop: int
    seed: int
    strict_confidence: float | None = None  # of the intervals that compare runs, if they will be compared


class Run(NamedTuple):
    result: ReplayResult
    paired: dict[str, Paired | None]  # by bucket


def run_trials(trials: Sequence[Trial], part: Part, jobs: int | None, on_rows: OnRows) -> dict[Trial, Run]:
    """The results do not depend on `jobs`, which is all cores by default."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    jobs = min(jobs or cores, len(trials))
    if jobs == 1:
        return _run(trials, part, on_rows)
    context = multiprocessing.get_context("spawn")
    rows, cancelled = context.RawArray("q", jobs), context.Event()
    with ProcessPoolExecutor(jobs, context, _start_process, (rows, cancelled)) as pool:
        futures = [
            pool.submit(_run, trials[job::jobs], part, partial(_report_rows, job)) for job in range(jobs)
        ]
        try:
            pending = set(futures)
            while pending:
                done, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                on_rows(sum(rows) // jobs)
        finally:
            cancelled.set()
    results = {trial: result for future in futures for trial, result in future.result().items()}
    return {trial: results[trial] for trial in trials}


def _run(trials: Sequence[Trial], part: Part, on_rows: OnRows) -> dict[Trial, Run]:
    background, start, stop, seed, strict = part
    with threadpool_limits(1):
        replays = [
            Replay(make_policy(trial.text, background, seed, start), trial.percent / 100, seed)
            for trial in trials
        ]
        walk(replays, background.log.between(start, stop), on_rows)
    return {
        trial: Run(
            each.result(trial.policy),
            {bucket: Paired.of(evidence, strict) for bucket, evidence in each.evidence.items() if strict},
        )
        for trial, each in zip(trials, replays, strict=True)
    }


_shared: list[Any] = []  # in a child: each job's count of rows done, and the event that cancels it


def _start_process(*shared: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent cancels, without a traceback from each child
    _shared[:] = shared


def _report_rows(job: int, count: int) -> None:
    rows, cancelled = _shared
    parent = multiprocessing.parent_process()
    if parent and not parent.is_alive():
        os._exit(1)
    if cancelled.is_set():
        raise InterruptedError
    rows[job] = count
