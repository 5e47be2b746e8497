"""pip installs hetrun into new environments outside the checkout, and the tutorial runs in them."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.harness import BUILDS, OPEN_MPI_5, ROOT, require
from support.install import copy_checkout, shell
from support.manual import run_page

# Open MPI 5 would look for a fabric for a second at each start.
PLAIN = {"OMPI_MCA_btl": "^ofi", "PYTHONPATH": None, "VIRTUAL_ENV": None, "LD_LIBRARY_PATH": None}
SYSTEM_PATH = "/usr/bin:/bin"

# Checks each kind of worker, and prints the folder of each MPI and hwloc library in the process.
CHECK = """
import re, sys
for name in sys.argv[1:]:
    __import__(name)
import hetrun, numpy as np
x, y = np.arange(50.0)[:, None], np.arange(4.0)[:, None]
product = hetrun.Kernel("real term(const real *x, const real *y) { return x[0] * y[0]; }")
assert product(x, y).tolist() == [0, 1225, 2450, 3675]
fit = hetrun.kmeans(np.array([[0.0], [2], [100], [102]]), 2)
assert sorted(fit.centres[:, 0]) == [1, 101]
assert hetrun.map(lambda n: n * n, [2, 3]) == [4, 9]
loaded = re.findall(r"(/.*)/lib(?:mpi|hwloc)[.]so", open("/proc/self/maps").read())
sys.stdout.write("".join(f"{folder}\\n" for folder in set(loaded)))
"""
ON_THE_GPU = """
import hetrun, numpy as np
with hetrun.Runtime(devices="gpu"):
    product = hetrun.Kernel("real term(const real *x, const real *y) { return x[0] * y[0]; }")
    assert product(np.arange(50.0)[:, None], np.array([[2.0]])).tolist() == [2450]
"""


def new_environment(path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    return path


def pip_install(venv, *words, **env):
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    command = [*pip, "install", "--disable-pip-version-check", "--no-compile", *words]
    return subprocess.run(
        command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def install(*arguments, **env):
    done = pip_install(*arguments, **env)
    assert done.returncode == 0, done.stdout


def mpi_folders(run, venv, *imports, mpirun=()):
    command = [*mpirun, venv / "bin/python", "-c", CHECK, *imports]
    return set(run.spawn(command, PLAIN | {"PATH": SYSTEM_PATH}).finish().stdout.splitlines())


def launches(run, venv):
    """With no environment activated, as in a PBS job."""
    words = ["launch", "-n", "3", "--", "kmeans", "rows.csv", "-k2", "-o", "centres.csv"]
    (run.folder / "rows.csv").write_text("x\n0\n2\n100\n102\n")
    run.spawn([venv / "bin/hetrun", *words], PLAIN | {"PATH": SYSTEM_PATH}).finish()
    return sorted(map(float, (run.folder / "centres.csv").read_text().split()[-2:])) == [1, 101]


def follow_the_tutorial(run, path):
    folder = run.folder.parent / "tutorial"
    folder.mkdir()
    page = ROOT / "docs/tutorial.md"
    assert "mpirun -np 3 python" in page.read_text()
    run_page(page, folder, PLAIN | {"PATH": path})


def without_system_mpi(action):
    """Calls `action` in a thread for which the system's MPI and hwloc are empty files."""

    def hide_and_act():
        new_mount_namespace = 0x20000
        require(ctypes.CDLL(None).unshare(new_mount_namespace) == 0, "the right to mount")
        script = r"""mount --make-rprivate /
            for file in /usr/lib*/{,*/}lib{mpi,hwloc,open-,pmix}*.so* /usr/bin/{mpi,orte,hydra}*; do
                if [ -f "$file" ]; then mount --bind /dev/null "$file"; fi
            done
            ! mpirun --version"""
        shell(script, "/", PATH=SYSTEM_PATH)
        action()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(hide_and_act).result()


def test_the_wheel_needs_no_rust_and_no_mpi(run_once, stand_in_with, tmp_path):
    run, build = run_once, tmp_path / "build"
    build.mkdir()
    repository = copy_checkout(build, build / "repository/target/wheel")
    wheel = shell('scripts/wheel.sh "$OUT"', repository, OUT=str(tmp_path)).strip()
    assert re.fullmatch(r"hetrun-[\d.]+-cp310-abi3-manylinux_2_28_\w+\.whl", Path(wheel).name)
    shutil.rmtree(build)
    venv = new_environment(tmp_path / "venv")
    mpirun = [venv / "bin/mpirun", "--oversubscribe", "-np", "3"]
    own = {f"{venv}/lib", f"{venv}/lib/openmpi"}

    def use_it():
        install(venv, "--only-binary", ":all:", f"{wheel}[scipy]", "mpi4py", PATH=SYSTEM_PATH)
        follow_the_tutorial(run, f"{venv}/bin:{SYSTEM_PATH}")

    without_system_mpi(use_it)

    # Where the system has an MPI too, nothing takes that one.
    assert mpi_folders(run, venv, "hetrun", "mpi4py.MPI", mpirun=mpirun) == own
    assert mpi_folders(run, venv, "mpi4py.MPI", mpirun=mpirun) == own
    assert launches(run, venv)
    assert "libmpi" not in shell("ldd lib/*/site-packages/hetrun/hetrun-worker", venv)
    for other in (mpi for mpi in BUILDS if mpi.name == "mpich"):
        job = run.spawn([*other.launcher(2), venv / "bin/hetrun", "ep", "--class=S"], PLAIN)
        assert str(mpirun[0]) in job.finish(2).error()

    # No variable leads to this NVRTC. The stand-in for the driver is no GPU.
    install(venv, f"{wheel}[cuda12]")
    env = PLAIN | stand_in_with() | {"PATH": SYSTEM_PATH, "HETRUN_COMPILER_LOG": "1"}
    command = [venv / "bin/hetrun", "kmeans", "rows.csv", "-k2", "-o", "gpu.csv", "--devices=gpu"]
    for words in [command, [venv / "bin/python", "-c", ON_THE_GPU]]:
        assert "NVRTC 12." in run.spawn(words, env).finish().stderr


def test_a_git_url_and_a_checkout_use_the_sites_mpi(run_once, tmp_path):
    """Like a module's MPI, this one lies outside the loader's path."""
    require(OPEN_MPI_5.mpirun, "Open MPI 5")
    run, site, build = run_once, Path(OPEN_MPI_5.mpirun).resolve().parents[1], tmp_path / "build"
    (build / "tmp").mkdir(parents=True)
    repository = copy_checkout(build, build / "target")
    env = {"MPICC": f"{site}/bin/mpicc", "CARGO_TARGET_DIR": f"{build}/target"}
    venv = new_environment(tmp_path / "venv")
    sites = {f"{site}/lib", f"{site}/lib/openmpi"}

    # pip clones into TMPDIR, where the settings of the quick build apply.
    install(venv, f"git+file://{repository}", "scipy", **env, TMPDIR=f"{build}/tmp")
    assert not (venv / "bin/mpirun").exists()
    follow_the_tutorial(run, f"{venv}/bin:{site}/bin:{SYSTEM_PATH}")
    assert mpi_folders(run, venv) == sites

    install(venv, "--editable", repository, **env)
    (repository / "runtime/python/hetrun/edited.py").touch()
    assert mpi_folders(run, venv, "hetrun.edited") == sites

    install(venv, repository, **env)
    shutil.rmtree(build)
    assert mpi_folders(run, venv) == sites
    assert [*venv.glob("lib/*/site-packages/hetrun/py.typed")]


@pytest.mark.parametrize(
    "tool,remedy", [("mpicc", "module load openmpi"), ("cargo", "install hetrun's wheel")]
)
def test_a_missing_tool_is_named_before_anything_is_built(tmp_path, tool, remedy):
    (tmp_path / tool).symlink_to(shutil.which("false"))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MPICC": "mpicc"}
    places = {"CARGO_HOME": str(tmp_path), "CARGO_TARGET_DIR": f"{tmp_path}/target"}
    done = pip_install(new_environment(tmp_path / "venv"), ROOT, **env, **places)
    assert done.returncode != 0 and remedy in done.stdout
    assert not (tmp_path / "target/release").exists()


def test_the_module_and_the_programs_share_their_compiled_crates():
    """maturin builds the module alone. A crate that got other features would be compiled twice."""

    def crates(packages):
        line = (
            f"cargo tree --locked -e normal,build --prefix none --format '{{p}} {{f}}' {packages}"
        )
        return set(shell(line, ROOT).replace(" (*)", "").splitlines())

    workspace = crates("--workspace")
    assert crates("-p hetrun-python") - workspace == set()
    assert crates("-p hetrun-cli -p hetrun-capi") - workspace == set()
