"""Items that differ in cost, beside the ideal time. They sleep, so any number of threads fit."""

import json
import shutil
import statistics
from collections.abc import Sequence

import library
import numpy as np
from common import HETRUN, WORK, Bench, report, start, timed

NAP = """int usleep(unsigned);
real nap(real microseconds, real value) {
    if (microseconds > 0) usleep((unsigned)microseconds);
    return value;
}
"""
# A kernel's source, and the options that give it the rows of `sleep.npy`.
Form = tuple[str, list[str]]
TERM: Form = (
    "real term(const real *item, long j) { return nap(item[0], item[1]); }",
    ["--input=sleep.npy", "--outputs=1"],
)
SCATTER: Form = (
    "void scatter(const real *item, Sums sums) { add(sums, 0, nap(item[0], item[1])); }",
    ["--input=sleep.npy", "--outputs=1000000"],
)
TARGETS: Form = (
    "real term(const real *item, const real *target) { return nap(target[0], target[1]); }",
    ["--input=one.npy", "--targets=sleep.npy"],
)
FOUR_DEVICES = "--devices=cpu:1,cpu:1,cpu:1,cpu:1"


def command(lengths_s: Sequence[float], *options: str, form: Form = TERM) -> list[str]:
    (WORK / "sleep.c").write_text(NAP + form[0])
    np.save(WORK / "one.npy", np.ones((1, 1)))
    np.save(WORK / "sleep.npy", np.c_[np.multiply(lengths_s, 1e6), np.ones(len(lengths_s))])
    job = ["kernel", "sleep.c", *form[1], "-o", "hetrun.npy"]
    return [HETRUN, *job, "--report=report.json", *options]


def check_time(bench: Bench, name: str, times_s: Sequence[float], ideal_s: float) -> None:
    most_s = round(1.1 * ideal_s + 0.1, 2)
    bench.check(f"{name}: seconds, ideal {ideal_s:.3g}", statistics.median(times_s), most=most_s)


def run_job(bench: Bench, name: str, words: Sequence[str], ideal_s: float, repeats: int) -> None:
    """The time is the report's, from the start of rank 0 until the output was written."""
    reports = []
    for _ in range(repeats):
        timed(words)
        reports.append(report())
        if np.load(WORK / "hetrun.npy").sum() != len(np.load(WORK / "sleep.npy")):
            raise SystemExit(f"{name}: the sum is wrong")
    check_time(bench, name, [one["wall_s"] for one in reports], ideal_s)
    devices = [device for one in reports for device in one["devices"]]
    discarded = sum(it["discarded_s"] for it in devices) / sum(it["busy_s"] for it in devices)
    bench.check("  the part of the work that was discarded", discarded, most=0.02)


def run(bench: Bench) -> None:
    # This compiles the term.
    timed(command([0] * 2000))
    for first in [0, 1000, 2000]:
        lengths_s = [0] * first + [0.05] * 200 + [0] * (2000 - first)
        name = f"200 of 50 ms after {first} of 2,000 free"
        run_job(bench, name, command(lengths_s, FOUR_DEVICES), 2.5, bench.repeats)
    for name, form in [("a scatter with a million outputs", SCATTER), ("targets", TARGETS)]:
        timed(command([0] * 2200, form=form))
        words = command([0] * 1000 + [0.05] * 200 + [0] * 1000, FOUR_DEVICES, form=form)
        run_job(bench, f"the same amid the free ones, as {name}", words, 2.5, bench.repeats)
    words = command([0.05] * 160, "--devices=cpu:8")
    run_job(bench, "160 of 50 ms on 8 threads", words, 1, bench.repeats)
    program = library.link("naps")
    for first in [0, 27, 56]:
        runs = [library.figures(program, 4, str(first))[0] for _ in range(bench.repeats)]
        check_time(bench, f"the library, 8 of 1 s after {first} of 56 of 1 ms", runs, 2.014)


def run_long(bench: Bench) -> None:
    """One run of each, which takes three minutes."""
    shutil.rmtree(WORK / "saved", ignore_errors=True)
    stopping = ["--devices=cpu:2", "--checkpoint=saved", "--walltime=10"]
    start(command([0.1] * 1000, *stopping)).wait()
    saved = json.loads((WORK / "saved" / "status.json").read_text())["saved"]
    bench.check("1,000 of 100 ms: the part saved in a walltime of 10 s", saved, least=0.13)
    words = command([0.15] * 1024, "--devices=cpu:2", "--reproducible", "--bound=1024")
    run_job(bench, "1,024 of 150 ms, reproducible", words, 76.8, 1)
    words = command([0.002] * 1999 + [70], "--devices=cpu:2")
    run_job(bench, "one of 70 s after 1,999 of 2 ms", words, 72, 1)
