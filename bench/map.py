"""`hetrun map` beside GNU parallel and xargs, on empty and on unequal tasks."""

import csv
import os
import random
import shutil
import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from common import HETRUN, WORK, Bench, finish, interleave, mpirun, report, start, timed

CORES = len(os.sched_getaffinity(0))
EMPTY_TASKS = 10_000
# The tasks sleep, so their slots need no cores.
SLOTS = 8


def write_tasks(cells: Sequence[object]) -> None:
    """The table, and the same without a header for the peers."""
    lines = "".join(f"{cell}\n" for cell in cells)
    (WORK / "tasks.csv").write_text("x\n" + lines)
    (WORK / "tasks.txt").write_text(lines)


def hetrun(program: str, *options: str) -> list[str]:
    return [HETRUN, "map", "tasks.csv", "-o", "results.csv", *options, "--", program, "{x}"]


def check_results(rows: int) -> None:
    with (WORK / "results.csv").open() as file:
        if sum(row["status"] == "0" for row in csv.DictReader(file)) != rows:
            raise SystemExit("a row of hetrun map has no result")


def afresh(command: Sequence[str]) -> float:
    shutil.rmtree(WORK / "map-saved", ignore_errors=True)
    return timed(command)


def run_empty(bench: Bench) -> None:
    write_tasks(range(EMPTY_TASKS))
    true, cpu = shutil.which("true") or "true", ["--devices", "cpu"]
    commands = {
        "alone": hetrun(true, *cpu),
        "with --checkpoint": hetrun(true, *cpu, "--checkpoint", "map-saved"),
        f"mpirun -np {CORES + 1}": [*mpirun(CORES + 1), *hetrun(true, *cpu)],
        "xargs": ["xargs", "-a", "tasks.txt", "-n1", f"-P{CORES}", true],
        "GNU parallel": ["parallel", "-a", "tasks.txt", f"-j{CORES}", true],
    }
    trials = {name: partial(afresh, command) for name, command in commands.items()}
    times = interleave(trials, bench.repeats)
    check_results(EMPTY_TASKS)
    for name, time_s in times.items():
        bench.show(f"{EMPTY_TASKS} empty tasks, {name}", f"{time_s:.2f} s")
    for name in list(commands)[:3]:
        bench.check(
            f"speed over GNU parallel, {name}", times["GNU parallel"] / times[name], least=5
        )


def unequal_shapes() -> dict[str, list[float]]:
    draw = random.Random(1)
    return {
        "1,000 of 10 to 300 ms": [draw.uniform(0.01, 0.3) for _ in range(1000)],
        "600 with a heavy tail, longest first": sorted(
            (min(0.07 * draw.paretovariate(1.2), 10) for _ in range(600)), reverse=True
        ),
        "200 empty, then 160 of 1 s": [0.0] * 200 + [1.0] * 160,
    }


def run_unequal(bench: Bench, shape: str, naps: Sequence[float]) -> None:
    write_tasks([f"{nap:.4f}" for nap in naps])
    ideal_s = max(sum(naps) / SLOTS, *naps)
    peer_s = timed(["xargs", "-a", "tasks.txt", "-n1", f"-P{SLOTS}", "sleep"])
    bench.show(shape, f"ideal {ideal_s:.2f} s; xargs takes {peer_s / ideal_s:.3f} of it")
    devices = ["--devices", ",".join(["cpu:2"] * (SLOTS // 2))]
    command = hetrun("sleep", *devices, "--report", "report.json")
    for name, launcher in [("alone", []), ("four ranks", mpirun(SLOTS // 2 + 1))]:
        repeats = range(min(bench.repeats, 3))
        runs = [(timed([*launcher, *command]), report()["compute_s"]) for _ in repeats]
        check_results(len(naps))
        whole_s, tasks_s = map(statistics.median, zip(*runs, strict=True))
        bench.check(f"  time over the ideal, {name}", tasks_s / ideal_s, most=1.03)
        bench.show("    with start-up and exit", f"{whole_s / ideal_s:.3f}")


def run(bench: Bench) -> None:
    run_empty(bench)
    for shape, naps in unequal_shapes().items():
        run_unequal(bench, shape, naps)


def peak_mb(command: Sequence[str]) -> float:
    """The most resident memory of a job that is one process, but for its runners and tasks."""
    job, peak_kb = start(command), 0
    while job.poll() is None:
        lines = Path(f"/proc/{job.pid}/status").read_text().splitlines()
        peak_kb = max([peak_kb, *(int(line.split()[1]) for line in lines if "VmHWM" in line)])
        time.sleep(0.02)
    finish(job)
    return peak_kb * 1024 / 1e6


def run_million(bench: Bench) -> None:
    write_tasks([f"{row:0200}" for row in range(1_000_000)])
    shutil.rmtree(WORK / "map-saved", ignore_errors=True)
    command = hetrun("echo", "--devices", "cpu", "--checkpoint", "map-saved")
    for name in ["a million rows and outputs of 200 bytes", "the same, all from the checkpoint"]:
        started = time.perf_counter()
        bench.check(f"MB for {name}", peak_mb(command), most=200)
        bench.show("  time", f"{time.perf_counter() - started:.1f} s")
        check_results(1_000_000)
