"""The whole `coulomb` command beside hand-tuned C and plain loops."""

import json
import os
import re
import statistics
import subprocess
from functools import partial

import numpy as np
from common import ORIGIN, ROOT, SPACING, WORK, Bench, interleave, mpirun, report, timed

POINTS = 192
SAMPLED_POINTS = 1500


def build(name: str, *flags: str) -> str:
    source, program = ROOT / "bench" / "peers" / f"{name}.c", str(WORK / name)
    compiler = [os.environ.get("MPICC", "mpicc"), "-O3", "-march=native", "-fopenmp", *flags]
    subprocess.run([*compiler, str(source), "-o", program, "-lm"], check=True)
    return program


def worst_error(bench: Bench, name: str) -> float:
    """Against an f64 sum at random points, over the sum of |q|/r."""
    records = [line for line in bench.molecule.read_text().splitlines() if line[:4] == "ATOM"]
    atoms = np.array([re.findall(r"-?\d+\.\d+", line)[-5:-1] for line in records], dtype=float)
    values, worst = np.load(WORK / name), 0.0
    for index in np.random.default_rng(0).integers(POINTS, size=(SAMPLED_POINTS, 3)):
        r = np.linalg.norm(atoms[:, :3] - (index * SPACING + ORIGIN), axis=1)
        terms = 560.459322 * atoms[:, 3] / r
        if r.min() >= 0.5:
            worst = max(worst, abs(values[tuple(index)] - terms.sum()) / np.abs(terms).sum())
    return worst


def run(bench: Bench) -> None:
    grid = [*map(str, ORIGIN), str(SPACING), str(POINTS)]
    tuned = [build("tuned"), str(bench.molecule), "tuned.npy", *grid]
    plain = [build("plain", "-ffast-math"), str(bench.molecule), "plain.npy", *grid]
    hetrun = bench.coulomb("--devices", "cpu")
    for name, command in [("hetrun", hetrun), ("tuned", tuned)]:
        timed(command)
        error = worst_error(bench, f"{name}.npy")
        bench.check(f"{name}: worst error over Σ|q|/r, in millionths", error * 1e6, most=10)

    compute_s: dict[str, list[float]] = {"hetrun": [], "tuned C": []}

    def hetrun_alone() -> float:
        wall_s = timed(hetrun)
        compute_s["hetrun"].append(report()["compute_s"])
        return wall_s

    def tuned_alone() -> float:
        wall_s = timed(tuned)
        compute_s["tuned C"].append(json.loads((WORK / "log.txt").read_text())["compute_s"])
        return wall_s

    wall_s = interleave(
        {
            "hetrun, alone": hetrun_alone,
            "tuned C, alone": tuned_alone,
            "hetrun, -np 2": partial(timed, mpirun(2) + hetrun),
            "tuned C, -np 2": partial(timed, mpirun(2) + tuned),
            "hetrun, --reproducible": partial(timed, [*hetrun, "--reproducible"]),
            "hetrun, to .dx": partial(timed, [w.replace(".npy", ".dx") for w in hetrun]),
        },
        bench.repeats,
    )
    wall_s |= {"plain C, alone": timed(plain), "plain C, -np 2": timed(mpirun(2) + plain)}
    for name, seconds in wall_s.items():
        bench.show(name, f"{seconds:.3f} s")
    for how in ["alone", "-np 2"]:
        for peer, most in [("tuned C", 1.0), ("plain C", 0.2)]:
            ratio = wall_s[f"hetrun, {how}"] / wall_s[f"{peer}, {how}"]
            bench.check(f"time over that of {peer}, {how}", ratio, most=most)
    ratio = wall_s["hetrun, --reproducible"] / wall_s["hetrun, alone"]
    bench.check("time with --reproducible over that without", ratio, most=2)

    limit = json.loads(subprocess.check_output([build("limit")]))
    cycles_per_s = limit["hertz"] * limit["threads"]
    pairs = report()["items"] * report()["outputs"]
    bench.show("clock", f"{limit['hertz'] / 1e9:.2f} GHz, {limit['threads']} threads")
    for name, times in compute_s.items():
        rate = pairs / statistics.median(times)
        bench.show(
            f"{name}, computing", f"{rate / 1e9:.1f}e9 pairs/s, {rate / cycles_per_s:.2f} a cycle"
        )
    most = limit["multiplications_per_s"] / 3 / cycles_per_s
    bench.show("the core's limit at three multiplications a pair", f"{most:.2f} a cycle")
