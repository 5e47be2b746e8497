import functools
import json
import os
import signal
import subprocess

import pytest

from support.gpt2 import Tiny
from support.harness import BUILDS, ROOT, Runner, require
from support.install import compilers, shell
from support.network import Network
from support.reference import random_atoms, write_pqr
from support.scheduler import Login, Scheduler

# Jobs would inherit a signal that is ignored here, as under `nohup` or in the background.
for number in [signal.SIGINT, signal.SIGHUP]:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def runner(mpi, tmp_path):
    require(mpi.mpirun, f"the launcher of {mpi}")
    (tmp_path / "work").mkdir()
    run = Runner(mpi, tmp_path / "work")
    yield run
    for job in run.jobs:
        job.end()


@pytest.fixture(params=BUILDS, ids=str)
def run(request, tmp_path):
    """Runs the test under each MPI, or under those of its mark `every_launcher` or `under`."""
    yield from runner(request.param, tmp_path)


@pytest.fixture
def run_once(tmp_path):
    """For a test in which the MPI makes no difference."""
    yield from runner(BUILDS[0], tmp_path)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Installs one MPI's build, and then moves it, as unpacking an archive elsewhere would."""

    @functools.cache
    def install(mpi):
        folder = tmp_path_factory.mktemp("installed")
        line = '"$ROOT/scripts/install.sh" --prefix first --built "$BUILT"; mv first prefix'
        shell(line, folder, ROOT=str(ROOT), BUILT=str(mpi.folder), **compilers(mpi))
        return folder / "prefix"

    return install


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


@pytest.fixture(scope="session", autouse=True)
def users_folders(tmp_path_factory):
    """Keeps compiled kernels out of the user's own cache, and runs out of their history."""
    os.environ["HETRUN_HISTORY"] = ""
    os.environ["HETRUN_CACHE"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def mpi_session_folder(tmp_path_factory, monkeypatch):
    """A killed Open MPI 5 leaves a folder behind, which fails the next to get its process ID."""
    folder = str(tmp_path_factory.mktemp("mpi"))
    for name in ["OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"]:
        monkeypatch.setenv(name, folder)


@pytest.fixture(scope="session")
def stand_in_with(tmp_path_factory):
    """Makes the environment in which `cuda:0` is the stand-in, with those versions of NVRTC."""
    folder = tmp_path_factory.mktemp("stand-in")
    for name in ["libcuda.so", "libcuda.so.1"]:
        (folder / name).symlink_to(BUILDS[0].folder / "libcuda_stand_in.so")

    def environment(*majors):
        nvrtcs = [os.environ.get(f"HETRUN_TEST_NVRTC_{major}") for major in majors]
        require(all(nvrtcs), "NVRTC")
        paths = [str(folder), *nvrtcs, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        unset = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH"])
        return {"LD_LIBRARY_PATH": ":".join(paths), **unset}

    return environment


@pytest.fixture
def stand_in(stand_in_with):
    """The environment in which `cuda:0` is the stand-in for the CUDA driver, which is no GPU."""
    return stand_in_with(13)


@pytest.fixture(params=["cpu", "opencl", "stand-in"])
def device(request):
    """The options and the environment for one kind of device."""
    if request.param == "stand-in":
        return {"devices": "cuda:0", "env": request.getfixturevalue("stand_in")}
    return {"devices": "cpu" if request.param == "cpu" else request.getfixturevalue("opencl")}


@pytest.fixture
def with_cublas(stand_in, tmp_path):
    """The same, where it also stands in for cuBLAS."""
    (tmp_path / "libcublas.so.13").symlink_to(BUILDS[0].folder / "libcuda_stand_in.so")
    return {**stand_in, "LD_LIBRARY_PATH": f"{tmp_path}:{stand_in['LD_LIBRARY_PATH']}"}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def stop_at(tmp_path_factory):
    """Makes the environment in which one rank freezes at or after one of its MPI calls."""
    library = tmp_path_factory.mktemp("stop-at") / "stop_at.so"
    source = ROOT / "tests/support/programs/stop_at.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl", "-lrt"], check=True)

    def environment(run, rank, function, count=1, delay_s=0):
        token = run.folder.parent / "not-yet-stopped"
        token.touch()
        place = f"{rank} {function} {count} {round(delay_s * 1e6)} {token}"
        return {"LD_PRELOAD": str(library), "STOP_AT": place}

    return environment


@pytest.fixture
def network(run):
    network = Network(run)
    try:
        network.build()
        yield network
    finally:
        for host in range(5):
            subprocess.run(["sh", "-c", 'ip netns del "$0" 2>&-', f"{network.prefix}{host}"])


@pytest.fixture(scope="module")
def scheduler():
    scheduler = Scheduler()
    yield scheduler
    scheduler.close()


def log_in(scheduler, run):
    login = Login(scheduler, run)
    yield login
    login("scancel", "--user", "root")


@pytest.fixture
def login(scheduler, run_once):
    yield from log_in(scheduler, run_once)


@pytest.fixture
def login_each(scheduler, run):
    """Under each MPI."""
    yield from log_in(scheduler, run)


@pytest.fixture
def srun(login_each, run):
    """Runs Slurm's own srun with the --mpi for each MPI. Its tasks find `hetrun` on the PATH."""

    def start(*words, env=None, code=0):
        settings = [f"{name}={value}" for name, value in (env or {}).items() if value is not None]
        pmi = "pmix" if run.mpi.name == "openmpi" else "pmi2"
        return login_each("env", *settings, "srun", f"--mpi={pmi}", *words, code=code)

    return start
