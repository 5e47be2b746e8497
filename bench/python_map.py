"""`hetrun.map` beside `mpi4py.futures` on empty tasks, and beside the ideal on unequal ones."""

import json
import random
import subprocess
import sys
from collections.abc import Sequence
from functools import partial

from common import ROOT, WORK, Bench, Command, interleave, mpirun
from map import CORES, SLOTS, unequal_shapes
from python_sums import package_environment

SCRIPT = str(ROOT / "bench" / "peers" / "python_tasks.py")
EMPTY_TASKS = 20_000
LAUNCHERS = {"alone": [], f"mpirun -np {CORES}": mpirun(CORES)}


def hetrun(launcher: Command, devices: str, kind: str) -> Command:
    return [*launcher, sys.executable, SCRIPT, "hetrun", devices, kind]


def futures(backoff_us: int, yields: int, chunksize: int) -> Command:
    """Its master has a rank of its own, so that each core has a worker."""
    launcher = ["env", f"OMPI_MCA_mpi_yield_when_idle={yields}", *mpirun(CORES + 1)]
    words = ["futures", str(backoff_us), str(chunksize)]
    return [*launcher, sys.executable, "-m", "mpi4py.futures", SCRIPT, *words]


def compare(commands: dict[str, Command], tasks: Sequence[float], repeats: int) -> dict[str, float]:
    """Each command's seconds for `tasks`, and under "start" those of the first one's first call."""
    (WORK / "tasks.json").write_text(json.dumps(tasks))
    env, first_calls = package_environment(), []

    def measure(command: Command) -> float:
        printed = subprocess.check_output([*command, "tasks.json"], env=env, cwd=WORK)
        first_s, second_s = json.loads(printed)
        first_calls.append(first_s)
        return float(second_s)

    times = interleave({name: partial(measure, it) for name, it in commands.items()}, repeats)
    return times | {"start": first_calls[0]}


def run_empty(bench: Bench) -> None:
    own = {f"hetrun.map, {name}": hetrun(it, "cpu", "empty") for name, it in LAUNCHERS.items()}
    peers = {
        f"mpi4py.futures, backoff {backoff_us} us": futures(backoff_us, yields, 1)
        for backoff_us, yields in [(0, 1), (100, 0), (1000, 0)]
    }
    chunked = {"mpi4py.futures, chunksize=1000": futures(100, 1, 1000)}
    times = compare(own | peers | chunked, [0.0] * EMPTY_TASKS, bench.repeats)
    bench.show("first call, which starts the workers", f"{times.pop('start'):.2f} s")
    for name, time_s in times.items():
        bench.show(f"an empty task, {name}", f"{1e6 * time_s / EMPTY_TASKS:.1f} us")
    best_s = min(times[name] for name in peers)
    for name in own:
        bench.check(f"throughput over the best peer, {name}", best_s / times[name], least=10)


def run_unequal(
    bench: Bench, shape: str, tasks: Sequence[float], slots: int, commands: dict[str, Command]
) -> None:
    ideal_s = max(sum(tasks) / slots, *tasks)
    times = compare(commands, tasks, min(bench.repeats, 3))
    bench.show(shape, f"ideal {ideal_s:.2f} s; starting the workers takes {times['start']:.2f} s")
    for name in commands:
        bench.check(f"  time over the ideal, {name}", times[name] / ideal_s, most=1.03)


def run(bench: Bench) -> None:
    run_empty(bench)
    devices = ",".join(["cpu:2"] * (SLOTS // 2))
    launchers = {"alone": [], "four ranks": mpirun(SLOTS // 2)}
    sleepers = {name: hetrun(it, devices, "sleep") for name, it in launchers.items()}
    for shape, naps in unequal_shapes().items():
        run_unequal(bench, shape, naps, SLOTS, sleepers)
    draw = random.Random(1)
    lengths = [draw.uniform(0.001, 0.1) for _ in range(200 * CORES)]
    spinners = {name: hetrun(it, "cpu", "spin") for name, it in LAUNCHERS.items()}
    run_unequal(bench, f"{len(lengths)} that compute for 1 to 100 ms", lengths, CORES, spinners)
