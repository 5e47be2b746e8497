"""The master's cost for a message, real jobs of up to 32 ranks, and simulated ones far larger."""

import os
import statistics
import struct
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from common import ROOT, WORK, Bench, await_events, events, finish, mpirun, report, start
from overhead import cpu_s, peak_bytes

APP = str(ROOT / "target" / "release" / "hetrun-test-app")
ITEM_S = 0.002
LENGTH_S = 5
# The measured cost is rough, and a network would add to it.
MESSAGE_MIN_S = 20e-6
RANKS = [2, 4, 8, 16, 32]


@dataclass
class Run:
    """A real job. The rates are the master's, in mid-job."""

    compute_s: float
    messages_per_s: float
    cpu_part: float
    # The master's own memory at a fifth of the job and at four fifths.
    early_kib: int
    late_kib: int


def simulate(*words: object) -> dict[str, float]:
    command = [str(ROOT / "target" / "release" / "hetrun-sim"), *map(str, words)]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {name: float(value) for name, value in (line.split(": ") for line in lines)}


def private_kib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])


def run_real(ranks: int, devices: int, items: int, item_s: float) -> Run:
    """The items sleep, so that all ranks fit on a few cores. The app checks its own sum."""
    counts = WORK / "counts"
    counts.write_bytes(bytes(16))
    app = [APP, f"--items={items}", f"--item-ms={1e3 * item_s}", "--events=events.jsonl"]
    app += ["--report=report.json", "--devices=" + ",".join(["cpu:1"] * devices)]
    counted = ["env", f"LD_PRELOAD={WORK / 'count.so'}", f"HETRUN_COUNTS={counts}", *app]
    job = start([*mpirun(ranks)[:-1], "1", *counted, ":", "-np", str(ranks - 1), *app])
    master = await_events("rank_started", 1, job)[0]["pid"]

    def sample(done: float) -> tuple[float, int, float, int]:
        while job.poll() is None and not any(e["done"] >= done for e in events("progress")):
            time.sleep(0.1)
        messages = sum(struct.unpack("2Q", counts.read_bytes()))
        return time.perf_counter(), messages, cpu_s(master), private_kib(master)

    early, late = sample(0.2), sample(0.8)
    finish(job)
    messages, busy_s = ((late[i] - early[i]) / (late[0] - early[0]) for i in [1, 2])
    return Run(report()["compute_s"], messages, busy_s, early[3], late[3])


def measure_message_s(bench: Bench) -> float:
    """The slope of the master's CPU time over its messages. Each job is then simulated with it."""
    runs = {}
    for ranks in RANKS:
        devices = ranks - 1
        runs[ranks, devices] = run_real(ranks, devices, int(devices * LENGTH_S / ITEM_S), ITEM_S)
    fit = statistics.linear_regression(
        [run.messages_per_s for run in runs.values()], [run.cpu_part for run in runs.values()]
    )
    cost = f"{1e6 * fit.slope:.1f} µs, and {100 * fit.intercept:.2f}% of a core with none"
    bench.show("the master's time for a message", cost)
    for (ranks, devices), run in runs.items():
        model = simulate("equal", fit.slope, devices, devices * LENGTH_S / ITEM_S, ITEM_S)
        bench.show(
            f"{ranks} ranks, {devices} devices; real and simulated",
            f"{run.compute_s:.2f} and {model['time_s']:.2f} s, {run.messages_per_s:.0f} and "
            f"{model['messages'] / model['time_s']:.0f} messages/s; {100 * run.cpu_part:.2f}% CPU",
        )
    return fit.slope


def run_on_machine(bench: Bench) -> float:
    compiler = [os.environ.get("MPICC", "mpicc"), "-O2", "-shared", "-fPIC"]
    subprocess.run([*compiler, ROOT / "bench/peers/count.c", "-o", WORK / "count.so"], check=True)
    message_s = measure_message_s(bench)

    runs = {items: run_real(32, 31, items, 31 * 6 / items) for items in [10**5, 10**10]}
    for items, run in runs.items():
        memory = f"{run.early_kib} KiB, then {run.late_kib} KiB"
        bench.show(f"the master's memory at 32 ranks and {items:.0e} items", memory)
    growth = runs[10**10].late_kib / runs[10**5].late_kib
    bench.check("the larger job's over the smaller's", growth, most=1.05)

    outputs = 1 << 25
    job = [APP, "--items=64", "--devices=cpu:1,cpu:1,cpu:1", "--partition=output"]
    small, large = (peak_bytes([*mpirun(4), *job, f"--outputs={n}"]) for n in [1, outputs])
    bench.check(
        "memory of a reduce of 256 MiB, over that", (large - small) / 8 / outputs, most=1.25
    )
    return message_s


def run(bench: Bench) -> None:
    message_s = max(run_on_machine(bench), MESSAGE_MIN_S)
    for name, failures, least in [("", [], 0.97), (", a failure every 10 s", [10], 0.95)]:
        job = simulate("large", message_s, 10_000, 600, *failures)
        bench.check(f"simulated efficiency of 10,000 devices{name}", job["efficiency"], least)
        rate = job["messages"] / job["time_s"]
        load = f"{rate:.0f} a second, {100 * rate * message_s:.0f}% of its time"
        bench.show("the master's messages", f"{load}; {job['failures']:.0f} failures")
