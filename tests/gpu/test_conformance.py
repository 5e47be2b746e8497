"""Every kind of device passes one suite."""

import re

import pytest


def conform(run, *arguments, **options):
    return run("conform", *arguments, program="hetrun-gpu-check", **options)


def test_the_cpu(run_once):
    assert conform(run_once, "cpu").stdout.count("passes") == 12


def test_opencl(run_once, opencl):
    assert conform(run_once, opencl).stdout.count("passes") == 12


def test_the_stand_in_where_no_wait_spins(run_once, stand_in):
    job = conform(run_once, "cuda:0", env={**stand_in, "STAND_IN_LOG": "log"})
    log = (run_once.folder / "log").read_text()
    assert job.stdout.count("passes") == 12 and "cuEventSynchronize" in log and " spin " not in log


def test_a_real_gpu(run_once):
    if "cuda" not in re.findall(r'"kind": "(\w+)"', run_once("devices", "--json").stdout):
        pytest.skip("there is no real GPU; scripts/gpu-check.sh runs the checks that need one")
    assert conform(run_once, "cuda:0").stdout.count("passes") == 12


@pytest.mark.parametrize(
    "fault,kind", [("oom:0:1:", "OutOfMemory"), ("sticky:0:1:", "DeviceFault")]
)
def test_a_lack_of_memory_is_told_from_a_lost_context(run_once, stand_in, fault, kind):
    job = conform(run_once, "cuda:0", "shapes", env={**stand_in, "STAND_IN_FAULT": fault}, code=1)
    assert job.stderr.rstrip().endswith(f"({kind})")
