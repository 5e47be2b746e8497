"""The unmodified binary's CUDA path, on the stand-in for the driver. None of this runs on a GPU."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.harness import BUILDS, wait_for

GRID = ["--origin=-20,-20,-20", "--counts=12,12,40", "--spacing=2"]


@pytest.fixture
def coulomb(tmp_path, molecule):
    """The arguments of a small reproducible job, and a check of its map against the CPU's."""
    arguments = ["coulomb", molecule, *GRID, "-o", "map.npy", "--reproducible"]
    hetrun = BUILDS[0].folder / "hetrun"
    subprocess.run([hetrun, *arguments, "--devices", "cpu", "--quiet"], cwd=tmp_path, check=True)
    path, expected = tmp_path / "work" / "map.npy", (tmp_path / "map.npy").read_bytes()
    return [*arguments, "--report", "report.json"], lambda: path.read_bytes() == expected


def log_of(run):
    return [line.split() for line in (run.folder / "log").read_text().splitlines()]


def test_each_wait_is_needed(run_once, stand_in, coulomb):
    arguments, is_right = coulomb
    arguments += ["--devices", "cuda:0", "--max-restarts", "0"]
    env = {**stand_in, "STAND_IN_LOG": "log"}
    run_once(*arguments, env=env)
    waits = {words[-1]: words[2] for words in log_of(run_once) if words[-1].startswith("site=")}
    # The host waits for the parameters, a launch and the sums, and a kernel waits for its items.
    assert is_right() and len(waits) >= 4
    assert set(waits.values()) == {"cuEventSynchronize", "cuStreamWaitEvent"}
    for site in range(len(waits)):
        job = run_once.start(*arguments, env={**env, "STAND_IN_SKIP_WAIT": str(site)})
        assert job.process.wait(60) != 0 or not is_right(), f"wait {site} is not needed"


def test_the_next_upload_is_queued_while_a_kernel_is(run_once, stand_in, coulomb):
    run_once(*coulomb[0], "--devices", "cuda:0", env={**stand_in, "STAND_IN_LOG": "log"})
    names = ["cuMemcpyHtoDAsync", "cuLaunchKernel", "cuEventSynchronize"]
    calls = [words[2:4] for words in log_of(run_once) if words[2] in names]
    # One launch is waited for while the next is queued, and the upload after that comes at once.
    overlap = ["cuLaunchKernel", "cuEventSynchronize", "cuMemcpyHtoDAsync", "cuLaunchKernel"]
    found = [calls[at : at + 4] for at in range(len(calls))]
    assert any([it[0] for it in four] == overlap and four[2][1] != four[3][1] for four in found)


@pytest.mark.quick
def test_a_sticky_error_on_one_of_two_gpus_costs_one_restart(run, stand_in, coulomb):
    (run.folder / "token").touch()
    (run.folder / "locks").mkdir()
    env = {"STAND_IN_GPUS": "2", "STAND_IN_FAULT": "sticky:1:2:token", "STAND_IN_LOG": "log"}
    env |= {**stand_in, "STAND_IN_EXCLUSIVE": "locks"}
    job = run(*coulomb[0], "--weights", "1,2,2", "--events", "events.jsonl", ranks=4, env=env)
    found = [(d["rank"], d["kind"], d["restarts"]) for d in run.json("report.json")["devices"]]
    assert found == [(1, "cpu", 0), (2, "cuda", 0), (3, "cuda", 1)] and coulomb[1]()
    assert job.stderr.count("CUDA_ERROR_ILLEGAL_ADDRESS") == 1
    holders = {int(words[0]) for words in log_of(run) if "CtxRetain" in words[2]}
    workers = {e["pid"] for e in run.events("worker_started") if e["kind"] == "cuda"}
    # The job may end before the new worker has opened its GPU.
    assert len(holders) >= 2 and holders <= workers


@pytest.mark.parametrize("allocation", [1, 2, 3])
def test_an_allocation_that_fails_once_is_survived(run_once, stand_in, coulomb, allocation):
    (run_once.folder / "token").touch()
    env = {**stand_in, "STAND_IN_FAULT": f"oom:0:{allocation}:token"}
    run_once(*coulomb[0], "--devices", "cuda:0", env=env)
    assert coulomb[1]() and not (run_once.folder / "token").exists()


@pytest.mark.parametrize("partition", ["auto", "both"])
def test_an_output_larger_than_the_memory_is_tiled(run_once, stand_in, molecule, partition):
    words = ["coulomb", molecule, "--counts=40,40,40", "--origin=0,0,0", "--reproducible"]
    (run_once.folder / "few.pqr").write_text("".join(molecule.read_text().splitlines(True)[:20]))
    words[1] = "few.pqr"
    run_once(*words, "-o", "cpu.npy", "--devices", "cpu")
    env = {**stand_in, "STAND_IN_MEMORY": str(40**3 * 8 // 3)}
    run_once(*words, "-o", "gpu.npy", "--devices", "gpu", "--partition", partition, env=env)
    assert (run_once.folder / "gpu.npy").read_bytes() == (run_once.folder / "cpu.npy").read_bytes()


def test_launch_shapes_follow_the_devices_limits(run_once, stand_in, coulomb):
    env = {**stand_in, "STAND_IN_THREADS_MAX": "96", "STAND_IN_LOG": "log"}
    assert "1 to 96" in run_once(*coulomb[0], "--devices", "gpu", env=env, code=2).error()
    (run_once.folder / "k.c").write_text("real term(const real *x, long j) { return x[0] * j; }")
    np.save(run_once.folder / "in.npy", np.arange(5000))
    words = ["kernel", "k.c", "--input", "in.npy", "--outputs", "3", "-o", "out.npy"]
    run_once(*words, "--devices", "gpu", env=env)
    assert np.load(run_once.folder / "out.npy").tolist() == [0, 12497500, 24995000]
    assert {words[-1] for words in log_of(run_once) if "Launch" in words[2]} == {"block=96,1,1"}


def test_a_gpu_that_admits_one_process_is_waited_for(run_once, stand_in, coulomb):
    (run_once.folder / "locks").mkdir()
    env = {**stand_in, "STAND_IN_EXCLUSIVE": "locks"}
    words = [*coulomb[0], "--devices", "gpu", "--events", "events.jsonl"]
    holder = run_once.start(*[w.replace("12,12", "400,400") for w in map(str, words)], env=env)
    wait_for(lambda: run_once.events("worker_computing"))
    waiter = run_once.start(*words, env={**env, "STAND_IN_LOG": "log"})
    wait_for(lambda: len(run_once.events("worker_started")) == 2)
    with pytest.raises(AssertionError, match="timed out"):
        wait_for(lambda: len(run_once.events("worker_computing")) == 2, 0.7)
    holder.signal(holder.process.pid, signal.SIGKILL)
    waiter.finish()
    assert coulomb[1]() and run_once.json("report.json")["metrics"]["restarts"] == 0


@pytest.mark.parametrize(
    "majors,settings,cause,remedy",
    [
        (None, {"CUDA_VISIBLE_DEVICES": "0"}, "libcuda.so.1", "install NVIDIA's driver"),
        ([], {}, "NVRTC", "load the CUDA module"),
        ([13], {"STAND_IN_DRIVER_VERSION": "12040"}, "older than NVRTC 13", "load a CUDA 12"),
        ([12], {"STAND_IN_DRIVER_VERSION": "11080"}, "older than NVRTC 12", "update it"),
        ([13], {"STAND_IN_CAPABILITY": "70"}, "sm_70", "load an older CUDA"),
    ],
)
def test_what_is_missing(run_once, stand_in_with, coulomb, majors, settings, cause, remedy):
    env = settings if majors is None else {**stand_in_with(*majors), **settings}
    if '"kind": "cuda"' in run_once("devices", "--json", env=env).stdout:
        pytest.skip("this machine has a real CUDA of its own, which would be found")
    text = run_once(*coulomb[0], env=env, ranks=2).stderr
    assert coulomb[1]() and text.count("warning:") == 1 and cause in text and remedy in text
    message = run_once(*coulomb[0], "--devices", "gpu", env=env, code=2).error()
    assert cause in message and remedy in message


def test_the_nvrtc_that_suits_the_driver_is_chosen(run_once, stand_in_with, coulomb):
    env = {**stand_in_with(13, 12), "STAND_IN_DRIVER_VERSION": "12020", "HETRUN_COMPILER_LOG": "1"}
    assert "NVRTC 12." in run_once(*coulomb[0], "--devices", "gpu", env=env).stderr
    assert coulomb[1]()


def test_nvrtc_11_is_passed_over_or_named(run_once, stand_in_with, coulomb):
    """The toolkit has it under its bare name too, and on the library path it comes first."""
    env, words = stand_in_with(11), [*coulomb[0], "--devices", "gpu"]
    old, good = (Path(os.environ[f"HETRUN_TEST_NVRTC_{major}"]) for major in [11, 12])
    (run_once.folder / "libnvrtc.so").symlink_to(old / "libnvrtc.so.11.2")
    (run_once.folder / "lib64").symlink_to(good)
    env["LD_LIBRARY_PATH"] += f":{run_once.folder}"
    run_once(*words, env={**env, "CUDA_HOME": str(run_once.folder), "HETRUN_CACHE": ""})
    assert coulomb[1]()
    message = run_once(*words, env=env, code=2).error()
    assert "NVRTC 11.8 is too old" in message and "pip install nvidia-cuda-nvrtc-cu12" in message


def pip_installs_nvrtc(stand_in_with, major, site):
    stand_in_with(major)
    package = Path(os.environ[f"HETRUN_TEST_NVRTC_{major}"]).parent
    (site / "nvidia").mkdir(parents=True)
    (site / "nvidia" / package.name).symlink_to(package)


@pytest.mark.parametrize("mode,is_found", [(0o755, True), (0o1777, False)])
def test_nvrtc_in_hetruns_own_prefix_is_found_unless_anybody_may_write_there(
    run_once, stand_in_with, coulomb, mode, is_found
):
    prefix = run_once.folder / "venv"
    pip_installs_nvrtc(stand_in_with, 12, prefix / "lib/python3.12/site-packages")
    (prefix / "bin").mkdir()
    program = shutil.copy(run_once.program(), prefix / "bin")
    prefix.chmod(mode)
    job = run_once.spawn([program, *coulomb[0], "--devices", "gpu"], stand_in_with())
    if is_found:
        assert job.finish() and coulomb[1]()
    else:
        assert "NVRTC" in job.finish(2).error()


@pytest.mark.parametrize("major,way", [(12, "PATH"), (13, "VIRTUAL_ENV"), (13, "PYTHONPATH")])
def test_pips_nvrtc_is_found(run_once, stand_in_with, coulomb, major, way):
    prefix = run_once.folder / "venv"
    site = prefix / "lib" / "python3.12" / "site-packages"
    pip_installs_nvrtc(stand_in_with, major, site)
    value = {
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "VIRTUAL_ENV": prefix,
        "PYTHONPATH": site,
    }
    env = {**stand_in_with(), way: str(value[way]), "HETRUN_COMPILER_LOG": "1"}
    assert f"NVRTC {major}." in run_once(*coulomb[0], "--devices", "gpu", env=env).stderr
    assert coulomb[1]()


@pytest.mark.parametrize("driver", ["11080", "13000"])
def test_exec_needs_no_nvrtc(run_once, stand_in_with, driver):
    env = {**stand_in_with(), "STAND_IN_GPUS": "2", "STAND_IN_DRIVER_VERSION": driver}
    job = run_once("exec", "--devices", "gpu", "--", "printenv", "HETRUN_DEVICE", env=env)
    assert sorted(job.stdout.split()) == ["cuda:0", "cuda:1"] and job.stderr == ""


def test_an_app_without_a_gpu_kernel_leaves_the_gpus_out(run_once, stand_in):
    job = run_once.triangle("--item-ms", "0.5", env={**stand_in, "STAND_IN_GPUS": "2"})
    assert job.stderr.count("warning:") == 1 and "no GPU kernel" in job.stderr


def test_two_hosts_use_the_gpus_that_each_was_granted(run, network, stand_in, coulomb):
    env = {**stand_in, "STAND_IN_GPUS": "4", "CUDA_VISIBLE_DEVICES": "1"}
    copied = ["-x", "CUDA_VISIBLE_DEVICES"] if run.mpi.name == "openmpi" else []
    (run.folder / "h2.sh").write_text("export CUDA_VISIBLE_DEVICES=2,3\n")
    network.start([1, 2], *coulomb[0], "--devices", "gpu", mpirun=copied, env=env).finish()
    found = [(d["host"], d["name"][-2:]) for d in run.json("report.json")["devices"]]
    assert found == [("h1", "#1"), ("h2", "#2"), ("h2", "#3")] and coulomb[1]()

    # Now nothing on the second host tells its grant.
    (run.folder / "h2.sh").write_text("unset CUDA_VISIBLE_DEVICES\n")
    job = network.start([1, 2], "devices", "--json", mpirun=copied, env={**env, "PBS_JOBID": "7"})
    assert "which GPUs h2 was granted" in json.loads(job.finish().stdout)["warnings"][0]
    env["CUDA_VISIBLE_DEVICES"] = uuid_of(run, network, env)
    job = network.start([1, 2], *coulomb[0], "--devices", "gpu", mpirun=copied, env=env)
    message = job.finish(None).error()
    assert "h2 has no usable GPU" in message and "copied CUDA_VISIBLE_DEVICES from h1" in message


def uuid_of(run, network, env):
    listing = network.start([1], "devices", "--json", env=env).finish().stdout
    return json.loads(listing)["devices"][1]["uuid"]
