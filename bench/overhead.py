"""What coordination costs in CPU time, and how time and memory grow with the job."""

import contextlib
import os
import time
from functools import partial
from pathlib import Path

from common import (
    WORK,
    Bench,
    Command,
    await_events,
    events,
    finish,
    interleave,
    mpirun,
    start,
    timed,
)


def cpu_s(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def coordination(bench: Bench, ranks: int, molecule: Path) -> float:
    """The CPU time of all ranks, as a part of one core, over two seconds in mid-job."""
    job = start(mpirun(ranks) + bench.coulomb("--events", "events.jsonl", molecule=molecule))
    await_events("progress", 3, job)
    pids = [event["pid"] for event in events("rank_started")]
    started, before = time.perf_counter(), sum(map(cpu_s, pids))
    time.sleep(2)
    part = (sum(map(cpu_s, pids)) - before) / (time.perf_counter() - started)
    finish(job)
    return part


def family(pid: int) -> list[int]:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    children = [int(word) for task in tasks for word in (task / "children").read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def held_bytes(pids: list[int]) -> int:
    """Each page once. Shared-memory files count in full, mapped or not."""
    private_kib, files = 0, {}
    for pid in pids:
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith(("Pss_Anon:", "Pss_File:")):
                private_kib += int(line.split()[1])
        for link in Path(f"/proc/{pid}/fd").iterdir():
            if os.readlink(link).startswith("/memfd:"):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return private_kib * 1024 + sum(files.values())


def peak_bytes(command: Command) -> int:
    """The whole job, with the launcher."""
    job, peak = start(command), 0
    while job.poll() is None:
        with contextlib.suppress(OSError):
            peak = max(peak, held_bytes(family(job.pid)))
        time.sleep(0.005)
    finish(job)
    return peak


def run(bench: Bench) -> None:
    tenfold = bench.copies(10)
    for ranks in [2, 3]:
        part = coordination(bench, ranks, tenfold)
        bench.check(f"master and agents at -np {ranks}, % of one core", 100 * part, most=2)

    one, ten = (mpirun(2) + bench.coulomb(points=160, molecule=m) for m in [None, tenfold])
    wall_s = interleave({"one": partial(timed, one), "ten": partial(timed, ten)}, 3)
    bench.check("time for ten times the atoms", wall_s["ten"] / wall_s["one"], most=10.5)
    added_mb = (tenfold.stat().st_size - bench.molecule.stat().st_size) / 1e6
    growth_mb = (peak_bytes(ten) - peak_bytes(one)) / 1e6
    bench.check(
        "more memory for them in MB, beside their text", growth_mb, -1e9, round(added_mb, 1)
    )

    few = WORK / "few.pqr"
    few.write_text("".join(bench.molecule.read_text().splitlines(keepends=True)[:1000]))
    for partition in ["auto", "both"]:
        command = bench.coulomb("--partition", partition, points=400, molecule=few)
        per_point = peak_bytes(mpirun(2) + command) / 400**3
        bench.check(
            f"bytes a point at -np 2, all included, partition {partition}", per_point, most=24
        )
