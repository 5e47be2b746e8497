"""What the benchmarks share: the job, timing, and the table of results."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
HETRUN = str(ROOT / "target" / "release" / "hetrun")
WORK = ROOT / "target" / "bench"
ORIGIN = (-2, -3, -20)
SPACING = 0.5

Command = Sequence[str]


@dataclass
class Bench:
    """The settings of one run, and what it has found."""

    molecule: Path
    repeats: int
    release: str
    missed: list[str] = field(default_factory=list)

    def coulomb(self, *options: str, points: int = 192, molecule: Path | None = None) -> list[str]:
        grid = [f"--origin={','.join(map(str, ORIGIN))}", f"--spacing={SPACING}"]
        grid.append(f"--counts={points},{points},{points}")
        output = ["-o", "hetrun.npy", "--report", "report.json"]
        # The file may be one of `copies`, which would pass for the frames of a trajectory.
        source = [str(molecule), "--join"] if molecule else [str(self.molecule)]
        return [HETRUN, "coulomb", *source, *output, *grid, *options]

    def copies(self, count: int) -> Path:
        """A file with the molecule's atoms so many times over."""
        path = WORK / f"copies-{count}.pqr"
        path.write_text(self.molecule.read_text() * count)
        return path

    def show(self, name: str, value: str) -> None:
        print(f"  {name:58} {value}", flush=True)

    def check(self, name: str, value: float, least: float = 0, most: float | None = None) -> None:
        is_met = least <= value and (most is None or value <= most)
        target = f"at least {least:g}" if most is None else f"at most {most:g}"
        self.show(name, f"{value:<8.3f} {'met' if is_met else 'MISSED'}: {target}")
        if not is_met:
            self.missed.append(name)


def mpirun(ranks: int) -> list[str]:
    """The plain launcher. Only where the ranks outnumber the cores is Open MPI told so."""
    is_crowded = ranks > len(os.sched_getaffinity(0))
    setting = ["env", "OMPI_MCA_rmaps_base_oversubscribe=1"] if is_crowded else []
    return [*setting, "mpirun", "-np", str(ranks)]


def start(command: Command) -> subprocess.Popen[bytes]:
    (WORK / "events.jsonl").unlink(missing_ok=True)
    with (WORK / "log.txt").open("w") as log:
        return subprocess.Popen(command, cwd=WORK, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def finish(job: subprocess.Popen[bytes]) -> None:
    if job.wait() != 0:
        raise SystemExit(f"{job.args!r} failed:\n{(WORK / 'log.txt').read_text()}")


def timed(command: Command) -> float:
    started = time.perf_counter()
    finish(start(command))
    return time.perf_counter() - started


def interleave(trials: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Each trial's median. They take turns, so that a busy spell hits all alike."""
    rounds = [{name: trial() for name, trial in trials.items()} for _ in range(repeats)]
    return {name: statistics.median(one[name] for one in rounds) for name in trials}


def report() -> Any:
    return json.loads((WORK / "report.json").read_text())


def events(name: str) -> list[Any]:
    path = WORK / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == name]


def await_events(name: str, count: int, job: subprocess.Popen[bytes]) -> list[Any]:
    while len(found := events(name)) < count:
        if job.poll() is not None:
            finish(job)
            raise SystemExit(f"the job ended before {count} {name} events")
        time.sleep(0.002)
    return found
