"""A job takes all that it owns, and nothing else."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.harness import BUILDS, every_launcher, require, wait_for

CPUS = sorted(os.sched_getaffinity(0))


def devices(run, *arguments, **options):
    return json.loads(run("devices", "--json", "--devices", *arguments, **options).stdout)


@pytest.fixture
def all_threads():
    """Fewer than the CPUs where a quota or a scheduler says so."""
    listing = subprocess.check_output([BUILDS[0].folder / "hetrun", "devices", "--json"])
    node = json.loads(listing)["nodes"][0]
    assert sorted(node["cpus"]) == CPUS
    require(node["threads"] > 1, "a second core")
    return node["threads"]


@every_launcher
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_pool_gets_all_cores_despite_the_binding(run, all_threads, ranks):
    command = [*run.mpi.launcher(ranks, "--bind-to", "core"), run.program("hetrun-test-app")]
    run.spawn([*command, "--items", "9999", "--item-ms", "9", "--events", "events.jsonl"])
    pid = wait_for(lambda: run.events("worker_started"))[0]["pid"]

    def pool():
        tasks = Path(f"/proc/{pid}/task").iterdir()
        return [int(t.name) for t in tasks if (t / "comm").read_text().startswith("hetrun-cpu")]

    wait_for(lambda: len(pool()) == all_threads)
    wait_for(lambda: sorted(set().union(*map(os.sched_getaffinity, pool()))) == CPUS)


@every_launcher
@pytest.mark.parametrize("ranks", [None, 1, 2])
def test_the_job_stays_inside_the_launchers_mask(run, all_threads, ranks):
    found = devices(run, "cpu", ranks=ranks, prefix=["taskset", "-c", CPUS[-1]])["devices"]
    assert [(device["threads"], device["cpus"]) for device in found] == [(1, CPUS[-1:])]


@pytest.mark.parametrize("env", [{"SLURM_CPUS_ON_NODE": "1"}, {"PBS_JOBID": "7", "NCPUS": "1"}])
def test_the_job_stays_inside_its_allocation(run_once, all_threads, env):
    found = devices(run_once, "cpu", ranks=3, env=env)["devices"]
    assert [device["threads"] for device in found] == [1]


@every_launcher
def test_extra_ranks_split_the_cores(run, all_threads):
    found = devices(run, "cpu", ranks=3)
    assert [device["rank"] for device in found["devices"]] == [1, 2]
    assert sorted(cpu for device in found["devices"] for cpu in device["cpus"]) == CPUS
    assert found["best_np"] == 2


def test_one_rank_runs_several_devices(run, opencl):
    found = devices(run, f"cpu:1,cpu:1,{opencl}", ranks=2)
    kinds = [(device["rank"], device["kind"]) for device in found["devices"]]
    assert (kinds, found["best_np"]) == ([(1, "cpu"), (1, "cpu"), (1, "opencl")], 4)


def test_auto_passes_over_opencl_on_the_cpu_and_says_why(run_once, opencl):
    text = run_once("devices", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "is not used: it runs on the CPU" in text
    assert "  cuda: " in text and "mpirun -np 2" in text


def test_chunks_of_one_item_keep_all_threads_busy(run_once):
    options = ["--items", "80", "--item-ms", "50", "--chunk", "1", "--call-items-max", "1"]
    run_once.triangle(*options, "--devices", "cpu:8", "--report", "report.json")
    [device] = run_once.json("report.json")["devices"]
    # The items sleep, and one after another they could not take less than this.
    assert device["chunks"] == 80 and device["busy_s"] < 80 * 0.05
