"""Two one-thread devices, one of them slowed from outside to a quarter of its speed."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from common import Bench, await_events, finish, interleave, mpirun, report, start

PERIOD_S = 0.04
SPEED = 0.25
# From the reports of the dynamic runs.
EFFICIENCIES: list[float] = []


def throttle(pid: int, is_running: Callable[[], bool]) -> None:
    """Stops the process for three quarters of every period, for as long as it exists."""
    # This runs on a thread of its own. It must be on time, and must not tax the other device.
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with contextlib.suppress(ProcessLookupError):
        handle = os.pidfd_open(pid)
        started = time.perf_counter()
        periods = 0
        while is_running():
            periods += 1
            for what, phase in [(signal.SIGSTOP, 1 - SPEED), (signal.SIGCONT, 0.0)]:
                time.sleep(max(0, started + (periods - phase) * PERIOD_S - time.perf_counter()))
                signal.pidfd_send_signal(handle, what)


def rate(bench: Bench, copies: int, is_slowed: bool, *options: str) -> float:
    """Pairs a second on so many copies of the molecule, from the first grant to the result."""
    common = ["--devices", "cpu:1,cpu:1", "--events", "events.jsonl"]
    command = bench.coulomb(*common, *options, points=128, molecule=bench.copies(copies))
    job = start(mpirun(3) + command)
    workers = await_events("worker_started", 2, job)
    if is_slowed:
        pid = next(worker["pid"] for worker in workers if worker["rank"] == 2)
        thread = threading.Thread(target=throttle, args=(pid, lambda: job.poll() is None))
        thread.start()
        thread.join()
    finish(job)
    if options == ("--schedule", "dynamic"):
        EFFICIENCIES.append(report()["efficiency"])
    return float(report()["items"] * report()["outputs"] / report()["compute_s"])


def run(bench: Bench) -> None:
    # A weight of zero leaves the other device alone. The copies give all runs about one length.
    trials = {
        "the fast device alone": partial(rate, bench, 8, False, "--weights", "1,0"),
        "dynamic": partial(rate, bench, 10, True, "--schedule", "dynamic"),
        "the slowed device alone": partial(rate, bench, 2, True, "--weights", "0,1"),
        "learned": partial(rate, bench, 10, True, "--schedule", "learned"),
        "static": partial(rate, bench, 2, True, "--schedule", "static"),
    }
    rates = interleave(trials, bench.repeats // 2 + 1)
    for name, pairs_per_s in rates.items():
        bench.show(name, f"{pairs_per_s / 1e9:.1f}e9 pairs/s")
    alone = rates["the fast device alone"] + rates["the slowed device alone"]
    bench.check("dynamic, over the sum of the rates alone", rates["dynamic"] / alone, 0.97)
    bench.show(
        "dynamic, over the sum of their rates in the same run", f"{median(EFFICIENCIES):.3f}"
    )
    for schedule in ["learned", "static"]:
        bench.show(f"{schedule}, likewise", f"{rates[schedule] / alone:.3f}")
