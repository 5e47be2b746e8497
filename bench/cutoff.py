"""A periodic pair count by `hetrun kernel --cutoff`, beside SciPy's cKDTree and Corrfunc."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from common import HETRUN, ROOT, WORK, Bench, interleave, timed

POINTS = 1_000_000
NEIGHBOURS = 500
CUTOFF = 5.0
BINS = 20
EDGES = np.linspace(0, CUTOFF, BINS + 1)
THREADS = len(os.sched_getaffinity(0))
# The fastest of 16, 32, 64 and 128.
LEAF_POINTS = 32


def make_box(count: int) -> tuple[np.ndarray, float]:
    """Uniform points in no order, and the period that gives each its neighbours."""
    period = float(np.cbrt(count / NEIGHBOURS * 4 / 3 * np.pi) * CUTOFF)
    return np.random.default_rng(count).random((count, 3)) * period, period


def command(name: str, points: np.ndarray, period: float) -> list[str]:
    np.save(WORK / f"{name}.npy", points)
    words = [HETRUN, "kernel", str(ROOT / "examples" / "kernels" / "pair_count.c")]
    words += [f"--input={name}.npy", f"--targets={name}.npy", f"--periodic={period!r}"]
    words += [f"--cutoff={CUTOFF}", f"--outputs={BINS}", f"--set=BIN_WIDTH={CUTOFF / BINS}"]
    return [*words, "--devices=cpu", "-o", f"{name}-counts.npy"]


def tree_counts(points: np.ndarray, period: float) -> np.ndarray:
    """`count_neighbors` has one thread, so each core counts for a slab of the points."""
    from scipy.spatial import cKDTree

    build = partial(cKDTree, leafsize=LEAF_POINTS, boxsize=period, balanced_tree=False)
    tree, slabs = build(points), (points[:, 0] / period * THREADS).astype(int)

    def count(slab: int) -> np.ndarray:
        part = build(points[slabs == slab])
        return np.asarray(part.count_neighbors(tree, EDGES[1:], cumulative=False))

    with ThreadPoolExecutor(THREADS) as pool:
        return np.asarray(np.sum(list(pool.map(count, range(THREADS))), axis=0))


def corrfunc_counts(columns: np.ndarray, period: float) -> np.ndarray:
    """As an autocorrelation, which visits each pair once and counts it twice."""
    from Corrfunc.theory import DD

    return np.asarray(DD(1, THREADS, EDGES, *columns, periodic=True, boxsize=period)["npairs"])


def run(bench: Bench) -> None:
    points, period = make_box(POINTS)
    own, large = command("box", points, period), command("large-box", *make_box(10 * POINTS))
    peers = {
        "cKDTree": partial(tree_counts, points, period),
        "Corrfunc": partial(corrfunc_counts, points.T.copy(), period),
    }
    counts: dict[str, np.ndarray] = {}

    def peer_s(name: str) -> float:
        started = time.perf_counter()
        counts[name] = peers[name]()
        return time.perf_counter() - started

    # These calls compile, and import the peers.
    timed(own)
    few, small_period = make_box(20 * NEIGHBOURS)
    tree_counts(few, small_period)
    corrfunc_counts(few.T.copy(), small_period)
    trials: dict[str, Callable[[], float]] = {"hetrun": partial(timed, own)}
    trials |= {name: partial(peer_s, name) for name in peers}
    trials["hetrun, ten times the points"] = partial(timed, large)
    wall_s = interleave(trials, bench.repeats)
    for name, seconds in wall_s.items():
        bench.show(name, f"{seconds:.3f} s")
    own_counts = np.load(WORK / "box-counts.npy")
    bench.show("neighbours of a point", f"{own_counts.sum() / POINTS:.1f}")
    # The peers pair each point with itself too.
    own_counts[0] += POINTS
    for name, found in counts.items():
        differing = float(np.abs(own_counts - found).sum())
        bench.check(f"pairs that {name} counts otherwise", differing, most=0)
    # The large count has no peer. Uniform points have these pairs, to about 2e-5.
    expected = NEIGHBOURS * (10 * POINTS - 1)
    off = abs(np.load(WORK / "large-box-counts.npy").sum() / expected - 1)
    bench.check("ten times the points: pairs off their mean, in 1,000", 1e3 * off, most=0.2)
    bench.check("speed over that of cKDTree", wall_s["cKDTree"] / wall_s["hetrun"], 3)
    bench.check("time over that of Corrfunc", wall_s["hetrun"] / wall_s["Corrfunc"], most=2)
    growth = wall_s["hetrun, ten times the points"] / wall_s["hetrun"]
    bench.check("time for ten times the points, over that", growth, most=12)
    (WORK / "large-box.npy").unlink()
