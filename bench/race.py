"""hetrun beside other runtimes, on the same cores and the same work. See peers.md."""

import json
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import board
import numpy as np
from board import Job
from common import Bench, timed
from contenders import (
    BOARD,
    CORES,
    CPUS,
    FOLDER,
    HETRUN_MPI,
    HETRUNS,
    PEERS,
    Contender,
    Settings,
    Times,
    build,
    under_mpi,
    with_environment,
)
from overhead import peak_bytes

JOB_S = 2.0
SIZES_JOB_S = 0.5
SIZES_US = [10_000, 1000, 100, 10, 1]
# Smaller tasks are not tried once a contender's efficiency is below this.
HOPELESS = 0.25
SWEPT = FOLDER / "settings.json"


def irregular(seed: int) -> Job:
    return Job(CPUS, board.heavy_tailed(CORES * JOB_S, seed))


def among_cheap(cheap: int, cheap_s: float, costly: int, seed: int) -> Job:
    """A run of `costly` items that fill the job. It comes last for seed 1."""
    first = round(cheap * (1 - 0.618 * (seed - 1) % 1))
    run_s = np.full(costly, CORES * JOB_S / costly)
    return Job(CPUS, np.insert(np.full(cheap, cheap_s), first, run_s))


def cliff(seed: int) -> Job:
    return among_cheap(2000, 0.0, 40 * CORES, seed)


def few_long(seed: int) -> Job:
    return among_cheap(56, 1e-3, 2 * CORES, seed)


def costly(seed: int) -> Job:
    return Job(CPUS, board.even(0.05, CORES * JOB_S))


def one_long(seed: int) -> Job:
    return Job(CPUS, np.insert(np.full(2000, 1e-3), 100 * seed % 1000, JOB_S))


def mishap_s(seed: int) -> float:
    """The middle of the job for seed 0. Other seeds are spread from 30% to 70% of it."""
    return JOB_S * (0.3 + 0.4 * ((0.5 + 0.618 * seed) % 1))


def slowed(seed: int) -> Job:
    return Job(CPUS, board.even(1e-3, CORES * JOB_S), slow_after_s=mishap_s(seed))


def killed(seed: int) -> Job:
    return Job(CPUS, board.even(1e-3, CORES * JOB_S), kill_after_s=mishap_s(seed))


def sized(contender: Contender, item_us: int) -> Job:
    return Job(CPUS, board.even(item_us / 1e6, CORES * SIZES_JOB_S)[: contender.tasks_max])


def best(contender: Contender, kind: str, job: Job, choices: list[Settings]) -> Settings:
    """The fastest of `choices`, from a sweep whose times are kept. A run can only be disturbed
    into taking longer, so the two leaders run again and the best time counts."""
    if len(choices) == 1:
        return choices[0]
    swept = json.loads(SWEPT.read_text()) if SWEPT.exists() else {}
    times_s: dict[str, float] = swept.setdefault(f"{contender.name}, {kind}, {CORES} cores", {})
    names = [json.dumps(settings) for settings in choices]

    def measure(name: str) -> None:
        span_s = contender.run(job, json.loads(name)).span_s
        times_s[name] = min(span_s, times_s.get(name, math.inf))
        SWEPT.write_text(json.dumps(swept, indent=1))

    if untried := [name for name in names if name not in times_s]:
        for name in untried:
            measure(name)
        for name in sorted(names, key=times_s.__getitem__)[: 2 * (len(names) > 2)]:
            measure(name)
    return choices[names.index(min(names, key=times_s.__getitem__))]


def best_batched(contender: Contender, jobs: Callable[[int], Job]) -> Settings:
    # What ends with the kill runs again undisturbed, so it keeps its settings for an uneven job.
    jobs = irregular if jobs is killed and not contender.survives_a_kill else jobs
    # With few items, or some that are very long, a batch could only do harm.
    if jobs in (cliff, costly, few_long, one_long) and contender in PEERS:
        plain = contender.unbatched[0]
        return {**plain, "ahead": 1, "nap_us": 500} if "ahead" in plain else plain
    return best(contender, jobs.__name__, jobs(0), contender.batched)


def best_unbatched(contender: Contender, item_us: int) -> Settings:
    return best(contender, f"{item_us} us", sized(contender, item_us), contender.unbatched)


def spread(values: Sequence[float], digits: int = 3) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def describe(contender: Contender, settings: Settings) -> str:
    return f"{contender.name}: {' '.join(f'{name}={value}' for name, value in settings.items())}"


def sweep(jobs: Callable[[int], Job], bench: Bench) -> None:
    build()
    for peer in PEERS:
        bench.show(describe(peer, best_batched(peer, jobs)), "is its best")


def race(bench: Bench, jobs: Callable[[int], Job], most: float) -> dict[str, list[float]]:
    """Checks that hetrun takes at `most` so many times as long as its closest rival.
    Returns each contender's spans over the ideal times."""
    build()
    entries = [(one, best_batched(one, jobs)) for one in HETRUNS + PEERS]
    times: dict[str, list[Times]] = {one.name: [] for one, _ in entries}
    # Each repeat is another job, and begins with another contender.
    seeds = range(1, bench.repeats + 1)
    for seed in seeds:
        for one, settings in entries[seed % len(entries) :] + entries[: seed % len(entries)]:
            times[one.name].append(one.run(jobs(seed), settings))
    ideals_s = np.array([jobs(seed).ideal_s() for seed in seeds])
    spans = {name: list([t.span_s for t in runs] / ideals_s) for name, runs in times.items()}
    wholes = {name: list([t.whole_s for t in runs] / ideals_s) for name, runs in times.items()}
    bench.show(f"over the ideal time, of {spread(list(ideals_s), 2)} s", "span; whole command")
    for one, settings in entries:
        is_rerun = jobs is killed and not one.survives_a_kill
        figures = f"{spread(spans[one.name])}; {spread(wholes[one.name])}"
        bench.show(describe(one, settings), figures + ", run again from scratch" * is_rerun)
    for ours in HETRUNS:
        for measure, all_times in [("span", spans), ("whole command", wholes)]:
            ratios = {
                peer.name: float(np.median(np.divide(all_times[ours.name], all_times[peer.name])))
                for peer in PEERS
            }
            rival = max(ratios, key=ratios.__getitem__)
            bench.check(f"{ours.name}, over {rival}: {measure}", ratios[rival], most=most)
    return spans


def run_irregular(bench: Bench) -> None:
    race(bench, irregular, most=1.02)


def run_shape(jobs: Callable[[int], Job], bench: Bench) -> None:
    race(bench, jobs, most=1.03)


def run_slow(bench: Bench) -> None:
    spans = race(bench, slowed, most=1)
    for ours in HETRUNS:
        bench.check(f"{ours.name}, over the ideal", statistics.median(spans[ours.name]), most=1.03)


def run_kill(bench: Bench) -> None:
    race(bench, killed, most=1)


def half_efficient_at(efficiencies: dict[int, float]) -> str:
    """Task Bench's METG(50%). Between two sizes, waste over work is a power of the size."""
    for (large, above), (small, below) in pairwise(efficiencies.items()):
        if above >= 0.5 > below:
            little, much = (math.log(1 / efficiency - 1) for efficiency in (above, below))
            return f"{large * (small / large) ** (little / (little - much)):,.1f} µs"
    return f"under {SIZES_US[-1]} µs" if min(efficiencies.values()) >= 0.5 else "not reached"


def run_sizes(bench: Bench) -> None:
    build()
    found: dict[str, dict[int, list[float]]] = {one.name: {} for one in HETRUNS + PEERS}
    for _ in range(bench.repeats):
        for item_us in SIZES_US:
            for one in HETRUNS + PEERS:
                if max(found[one.name].get(10 * item_us, [item_us == SIZES_US[0]])) >= HOPELESS:
                    job = sized(one, item_us)
                    span_s = one.run(job, best_unbatched(one, item_us)).span_s
                    found[one.name].setdefault(item_us, []).append(job.ideal_s() / span_s)
    for one in HETRUNS + PEERS:
        for item_us, values in found[one.name].items():
            name = describe(one, best_unbatched(one, item_us))
            bench.show(name, f"{item_us:>6} µs  {spread(values)}")
        medians = {size: statistics.median(values) for size, values in found[one.name].items()}
        bench.show(one.name, f"half efficient at {half_efficient_at(medians)}")
    for ours in HETRUNS:
        bench.check(
            f"{ours.name}: efficiency at 10 µs", statistics.median(found[ours.name][10]), 0.9
        )


def run_start(bench: Bench) -> None:
    build()
    trivial = Job(CPUS, np.zeros(CORES))
    empty = with_environment(under_mpi(CORES + 1, FOLDER / "empty"))
    times_ms: dict[str, list[float]] = defaultdict(list)
    # As for a user, hetrun reads its history and adds to it.
    with tempfile.TemporaryDirectory(dir=FOLDER) as history:
        prefix = ["env", f"HETRUN_HISTORY={history}"]
        for _ in range(bench.repeats):
            # Whatever follows Dask starts slowly.
            timed(empty)
            times_ms["an empty MPI program"].append(1e3 * timed([*prefix, *empty]))
            for one in HETRUNS + PEERS:
                command = one.prepare(trivial, one.batched[0])
                times_ms[one.name].append(1e3 * timed([*prefix, *command]))
                trivial.span_s(BOARD, one.name)
    for name, values in times_ms.items():
        bench.show(f"{name}: a trivial job", f"{spread(values, 0)} ms")
    extra_ms = np.subtract(times_ms[HETRUN_MPI.name], times_ms["an empty MPI program"])
    bench.check("milliseconds over the empty program", float(np.median(extra_ms)), -math.inf, 50)


def run_memory(bench: Bench) -> None:
    build()
    job = Job(CPUS, board.heavy_tailed(CORES * SIZES_JOB_S, 0))
    peaks_mb: dict[str, list[float]] = {one.name: [] for one in HETRUNS + PEERS}
    for _ in range(bench.repeats):
        for one in HETRUNS + PEERS:
            command = one.prepare(job, best_batched(one, irregular))
            peaks_mb[one.name].append(peak_bytes(command) / 1e6)
            job.span_s(BOARD, one.name)
    for name, values in peaks_mb.items():
        bench.show(f"{name}: all processes at their peak", f"{spread(values, 0)} MB")


PARTS: dict[str, Callable[[Bench], None]] = {
    "peers-sizes": run_sizes,
    "peers-irregular-sweep": partial(sweep, irregular),
    "peers-irregular": run_irregular,
    "peers-cliff": partial(run_shape, cliff),
    "peers-costly": partial(run_shape, costly),
    "peers-few-long": partial(run_shape, few_long),
    "peers-one-long": partial(run_shape, one_long),
    "peers-slow-sweep": partial(sweep, slowed),
    "peers-slow": run_slow,
    "peers-kill-sweep": partial(sweep, killed),
    "peers-kill": run_kill,
    "peers-start": run_start,
    "peers-memory": run_memory,
}
