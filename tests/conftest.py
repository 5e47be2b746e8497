import functools
import json
import subprocess

import pytest
from harness import BUILDS, Runner, require
from reference import random_atoms, write_pqr


def runner(mpi, tmp_path):
    (tmp_path / "work").mkdir()
    run = Runner(mpi, tmp_path / "work")
    yield run
    for job in run.jobs:
        job.end()


@pytest.fixture(params=BUILDS, ids=lambda mpi: mpi.name)
def run(request, tmp_path):
    """Runs the test under each MPI."""
    yield from runner(request.param, tmp_path)


@pytest.fixture
def run_once(tmp_path):
    """For a test in which the MPI makes no difference."""
    yield from runner(BUILDS[0], tmp_path)


@pytest.fixture(scope="session")
def opencl():
    """The first OpenCL device. Without a GPU this is PoCL, on the CPU."""
    listing = subprocess.check_output([BUILDS[0].folder / "hetrun", "devices", "--json"])
    found = json.loads(listing)
    names = [device["device"] for device in found["devices"] + found["nodes"][0]["unused"]]
    require("opencl:0" in names, "an OpenCL driver")
    return "opencl:0"


@pytest.fixture
def molecule(tmp_path):
    """A file of 1,500 random atoms."""
    return write_pqr(tmp_path / "molecule.pqr", random_atoms(1500))


@pytest.fixture(scope="session")
def protein(tmp_path_factory):
    """Makes the arguments of a reproducible job, and runs it once undisturbed for its bytes."""
    folder = tmp_path_factory.mktemp("protein")

    @functools.cache
    def job(atoms):
        path = write_pqr(folder / f"{atoms}.pqr", random_atoms(atoms))
        arguments = ["coulomb", path, "-o", "map.npy", "--reproducible"]
        arguments += ["--origin=-20,-20,-20", "--counts=80,80,80"]
        subprocess.run([BUILDS[0].folder / "hetrun", *arguments, "--quiet"], cwd=folder, check=True)
        return [*arguments, "--events", "events.jsonl"], (folder / "map.npy").read_bytes()

    return job
