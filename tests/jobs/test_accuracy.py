"""The map is right, however the work is divided."""

import functools
import itertools
import os
import subprocess
from pathlib import Path

import gridData
import numpy as np
import pytest

from support.harness import public_file, require
from support.reference import KT_PER_E, Map, random_atoms, read_pqr, write_pqr

# From the data's own notes: atoms, net charge, a point and the potential there.
PUBLISHED = {
    "achbp": (16090, -49.67, "0,-2,-9", -353.7566),
    "1afs_chain": (10524, 2, "-59,-19,-48", 24.21263),
    "1d30": (796, -20, "7,8,6", -308.6825),
    "fpocket_snippet": (5, 0, "0,0,0", 0),
    "1k1i_shifted": (3220, 6, "-25,-127,-128", 77.28063),
    "ligand_obabel": (87, 0, "-6,-12,0", -1.128919),
}
MOLECULES = [*PUBLISHED, "far"]
RANKS = [1, 2, 3, 5]
SCHEDULES = ["dynamic", "static", "learned"]
PARTITIONS = ["both", "input", "output"]
DEVICES = ["cpu", "opencl:0", "cpu,opencl:0"]


def divisions():
    """Every combination with HETRUN_TEST_FULL=1, else a share with every pair of settings."""
    axes = [MOLECULES, RANKS, SCHEDULES, PARTITIONS, DEVICES]
    every = list(itertools.product(*axes))
    if os.environ.get("HETRUN_TEST_FULL"):
        return every
    missing = {pair for case in every for pair in itertools.combinations(case, 2)}
    chosen = []
    while missing:
        chosen.append(max(every, key=lambda c: len(missing & {*itertools.combinations(c, 2)})))
        missing -= {*itertools.combinations(chosen[-1], 2)}
    return chosen


FAR_ATOMS = random_atoms(700, centre=(1000, -1000, 1000))


@functools.cache
def exact_map(name):
    return Map.around(FAR_ATOMS if name == "far" else read_pqr(public_file(f"pqr/{name}.pqr")))


@pytest.mark.parametrize("name,ranks,schedule,partition,devices", divisions())
def test_every_division_gives_the_sum(run, request, name, ranks, schedule, partition, devices):
    if "opencl" in devices:
        request.getfixturevalue("opencl")
    exact = exact_map(name)
    far = name == "far"
    path = write_pqr(run.folder / "far.pqr", FAR_ATOMS) if far else public_file(f"pqr/{name}.pqr")
    division = ["--schedule", schedule, "--partition", partition, "--devices", devices]
    run("coulomb", path, "-o", "map.npy", *exact.options, *division, ranks=ranks)
    exact.check(np.load(run.folder / "map.npy"))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_values(run_once, name):
    atoms, charge, point, potential = PUBLISHED[name]
    grid = ["--origin", point, "--counts", "1,1,1"]
    job = run_once("coulomb", public_file(f"pqr/{name}.pqr"), "-o", "map.npy", *grid)
    assert job.stdout == f"atoms: {atoms}\nnet_charge: {float(charge)}\n"
    assert ("all charges" in job.stderr) == (name == "fpocket_snippet")
    assert np.load(run_once.folder / "map.npy").item() == pytest.approx(potential, abs=5e-3)


@pytest.mark.parametrize("partition", PARTITIONS)
@pytest.mark.parametrize("cpu_schedule", ["static", "dynamic", "guided"])
def test_every_division_between_threads(run_once, molecule, partition, cpu_schedule):
    exact = Map.around(read_pqr(molecule))
    division = ["--devices", "cpu:3", "--cpu-schedule", cpu_schedule, "--partition", partition]
    run_once("coulomb", molecule, "-o", "map.npy", *exact.options, *division, "--chunk", "333")
    exact.check(np.load(run_once.folder / "map.npy"))


@pytest.mark.quick
def test_a_fine_grid_far_from_a_few_like_charges(run_once):
    """Here most rows share their estimates, and no error cancels."""
    atoms = np.abs(random_atoms(3))
    exact = Map(atoms, (20, -60, -40), 0.25, (4, 500, 300))
    run_once("coulomb", write_pqr(run_once.folder / "a.pqr", atoms), "-o", "a.npy", *exact.options)
    exact.check(np.load(run_once.folder / "a.npy"))


@pytest.mark.quick
def test_units_and_the_default_grid(run_once):
    write_pqr(run_once.folder / "ion.pqr", [(1, 2, 3, 1)])
    run_once("coulomb", "ion.pqr", "--dielectric", "2", "--temperature", "596.3")
    grid = gridData.Grid(str(run_once.folder / "ion.dx"))
    assert (grid.grid.shape, list(grid.origin)) == ((41, 41, 41), [-9, -8, -7])
    assert grid.grid[22, 20, 20] == pytest.approx(KT_PER_E / 4, rel=2e-6)
    assert np.isfinite(grid.grid[20, 20, 20])


def test_the_faces_match_a_map_from_apbs(run_once):
    pqr, theirs = public_file("dx/methanol.pqr"), gridData.Grid(str(public_file("dx/methanol.dx")))
    exact = Map(read_pqr(pqr), (-3.9, -5.8, -7.7), 0.5, (17, 25, 33))
    run_once("coulomb", pqr, "-o", "map.dx", *exact.options)
    error = np.abs(gridData.Grid(str(run_once.folder / "map.dx")).grid - theirs.grid) / exact.size
    error[1:-1, 1:-1, 1:-1] = 0
    assert error.max() < 3e-6


@pytest.fixture
def odd_map(run_once):
    """Its points are no multiple of three, and its spacing needs seven digits."""
    atoms = random_atoms(40, centre=(1000, 0, 0))
    origin, spacing = np.array([1017.1234567, -3, 2]), np.array([0.3515625, 0.3515625, 1 / 3])
    exact = Map(atoms, origin, spacing, (37, 41, 43))
    run_once("coulomb", write_pqr(run_once.folder / "map.pqr", atoms), *exact.options)
    return run_once.folder / "map.dx", exact, origin, spacing


def test_griddataformats_reads_the_dx(odd_map):
    path, exact, origin, spacing = odd_map
    grid = gridData.Grid(str(path))
    assert grid.origin == pytest.approx(origin, abs=1e-11)
    assert grid.delta == pytest.approx(spacing, abs=1e-12)
    exact.check(grid.grid)


def test_apbs_reads_the_dx(odd_map):
    path, exact, origin, spacing = odd_map
    tool = Path("/usr/lib/apbs/tools/bin/multivalue")
    require(tool.exists(), "APBS")
    indices = [(1, 2, 3), (35, 39, 41), (20, 1, 40)]
    np.savetxt(path.parent / "in.csv", indices * spacing + origin, "%.9f", ",")
    subprocess.run([tool, "in.csv", path.name, "out.csv"], cwd=path.parent, check=True)
    values = np.loadtxt(path.parent / "out.csv", delimiter=",")[:, 3]
    for index, value in zip(indices, values, strict=True):
        assert abs(value - exact.exact[index]) <= 1e-5 * exact.size[index]


def test_reproducible_gives_the_same_bytes_everywhere(run, opencl, molecule):
    exact = Map.around(read_pqr(molecule), (11, 45, 50))
    flags = Path("/proc/cpuinfo").read_text().split()
    sets = [name for name, flag in [("avx2", "avx2"), ("avx512", "avx512f")] if flag in flags]
    cases = [
        (None, "--devices cpu:1", ""),
        (2, "--devices cpu:3 --partition input --cpu-schedule static", ""),
        (3, "--schedule learned --partition output", ""),
        (5, "--weights 1,2,3,4 --devices cpu:1,cpu:1,cpu:1,cpu:1 --chunk 100", ""),
        (2, f"--devices {opencl}", ""),
        (3, f"--devices cpu,{opencl} --schedule static", ""),
        (3, f"--devices {opencl},cpu --schedule static --partition output", ""),
        *[(None, "", name) for name in ["portable", *sets]],
    ]
    maps = set()
    for ranks, options, simd in cases:
        arguments = [molecule, "-o", "map.npy", "--reproducible", *exact.options, *options.split()]
        run("coulomb", *arguments, ranks=ranks, env={"HETRUN_SIMD": simd})
        maps.add((run.folder / "map.npy").read_bytes())
        assert len(maps) == 1, (ranks, options, simd)
    exact.check(np.load(run.folder / "map.npy"))


def test_an_output_above_two_gibibytes(run):
    free = run("devices", "--json").stdout.split('"free_memory_bytes": ')[1].split(",")[0]
    require(int(free) > 3e9, "3 GB of free memory")
    outputs = 2**28 + 3
    job = run.triangle("--items", "2", "--outputs", outputs, "--partition", "output", ranks=3)
    assert f"checked: {outputs}" in job.stdout
