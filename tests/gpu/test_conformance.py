"""Every kind of device passes one suite."""

import re

import pytest

CASES = 20


def conform(run, *arguments, **options):
    return run("conform", *arguments, program="hetrun-gpu-check", **options)


@pytest.mark.quick
def test_the_cpu(run_once):
    assert conform(run_once, "cpu").stdout.count("passes") == CASES


def test_opencl(run_once, opencl):
    assert conform(run_once, opencl).stdout.count("passes") == CASES


def test_the_stand_in_where_no_wait_spins(run_once, stand_in):
    job = conform(run_once, "cuda:0", env={**stand_in, "STAND_IN_LOG": "log"})
    log = (run_once.folder / "log").read_text()
    assert job.stdout.count("passes") == CASES
    assert "cuEventSynchronize" in log and " spin " not in log


def test_a_real_gpu(run_once):
    if "cuda" not in re.findall(r'"kind": "(\w+)"', run_once("devices", "--json").stdout):
        pytest.skip("there is no real GPU; scripts/gpu-check.sh runs the checks that need one")
    assert conform(run_once, "cuda:0").stdout.count("passes") == CASES


@pytest.mark.parametrize(
    "case,fault,kind",
    [
        ("shapes", "sticky:0:1:", "DeviceFault"),
        ("model", "oom:0:1:", "OutOfMemory"),
        ("model", "sticky:0:1:", "DeviceFault"),
        # The suite's own device pins twice. The third fails in a pass, and the model rewords it.
        ("model", "pin:0:3:", "OutOfMemory"),
    ],
)
def test_a_lack_of_memory_is_told_from_a_lost_context(run_once, stand_in, case, fault, kind):
    job = conform(run_once, "cuda:0", case, env={**stand_in, "STAND_IN_FAULT": fault}, code=1)
    assert job.stderr.rstrip().endswith(f"({kind})")
    assert fault != "pin:0:3:" or "the input was not taken" in job.stderr


def test_kernels_that_take_turns_are_loaded_and_given_memory_once(run_once, stand_in):
    conform(run_once, "cuda:0", "repeats", env={**stand_in, "STAND_IN_LOG": "log"})
    calls = [line.split()[2] for line in (run_once.folder / "log").read_text().splitlines()]
    ends = [index for index, call in enumerate(calls) if call == "cuMemcpyDtoHAsync"]
    # From the second of the four turns on.
    later = calls[ends[len(ends) // 4 - 1] : ends[-1]]
    assert calls.count("cuModuleLoadData") == 3
    assert not {"cuMemAlloc", "cuMemHostAlloc", "cuModuleLoadData"} & set(later)


def test_copies_are_joined_before_they_cross_the_bus(run_once, stand_in):
    conform(run_once, "cuda:0", "copies", env={**stand_in, "STAND_IN_LOG": "log"})
    log = (run_once.folder / "log").read_text()
    assert re.findall(r"cuMemcpyDtoHAsync .*bytes=(\d+)", log) == [str(700 * 8)] * 4


def test_opencl_compiles_kernels_that_take_turns_once(run_once, opencl):
    job = conform(run_once, opencl, "repeats", env={"HETRUN_COMPILER_LOG": "1"})
    assert job.stderr.count("OpenCL:\n") == 3
