"""Ranks that see different GPUs. The GPUs are the stand-in for CUDA's driver, or a fake OpenCL."""

import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest

from support.harness import BUILDS, ROOT, require, wait_for
from support.reference import random_atoms, write_pqr
from support.scheduler import write_program

RANK = "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-${SLURM_PROCID:-0}}}"
SHOW = ["--", "sh", "-c", 'echo "$RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE $CUDA_VISIBLE_DEVICES"']


def wrapper(run, script):
    """A site's script, which knows the `$rank` and then starts the program."""
    write_program(run.folder / "wrap", f'set -e; rank={RANK}\n{script}\nexec "$@"')
    return run.folder / "wrap"


def wrapped(run, ranks, script, *words, program="hetrun", env=None, code=0):
    command = [*run.mpi.launcher(ranks), wrapper(run, script), run.program(program), *words]
    return run.spawn(command, env).finish(code)


def by_rank(name, *values):
    quoted = " ".join(f"'{value}'" for value in values)
    return f"values=({quoted}); export {name}=${{values[rank]}}"


def cards(devices):
    """The rank and the physical number of each GPU, in a report or a listing."""
    return [(d["rank"], int(d["name"].split("#")[1])) for d in devices if d["kind"] != "cpu"]


def listed(job):
    return cards(json.loads(job.stdout)["devices"])


def callers(run, call):
    """The physical GPU of each such call in the stand-in's log."""
    lines = map(str.split, (run.folder / "log").read_text().splitlines())
    return [int(words[1]) for words in lines if words[2] == call]


@pytest.fixture
def four(stand_in):
    return {**stand_in, "STAND_IN_GPUS": "4", "STAND_IN_LOG": "log"}


@pytest.fixture
def coulomb(tmp_path):
    """A job that gives each of four GPUs a part, and a check of its map against the CPU's."""
    words = ["coulomb", write_pqr(tmp_path / "in.pqr", random_atoms(99)), "-o", "map.npy"]
    words += ["--origin=-20,-20,-20", "--counts=16,16,64", "--reproducible", "--quiet"]
    hetrun = BUILDS[0].folder / "hetrun"
    subprocess.run([hetrun, *words, "--devices", "cpu"], cwd=tmp_path, check=True)
    words += ["--devices", "gpu", "--schedule", "static", "--partition", "output"]
    found, expected = tmp_path / "work" / "map.npy", (tmp_path / "map.npy").read_bytes()
    return [*words, "--report", "report.json"], lambda: found.read_bytes() == expected


@pytest.fixture
def confine(tmp_path):
    """Lines for a wrapper that do as Slurm's ConstrainDevices: the rank may open only the file of
    card `$card`, which it then knows as 0. Without version 1 of cgroups, it has no other file."""
    require(subprocess.run(["unshare", "-m", "true"]).returncode == 0, "the right to mount")
    group = Path("/sys/fs/cgroup/devices", f"hetrun-test-{uuid.uuid4().hex}")
    has_cgroups = os.access(group.parent / "cgroup.procs", os.W_OK)
    groups = [Path(f"{group}-{card}") for card in range(4) if has_cgroups]
    for card, folder in enumerate(groups):
        folder.mkdir()
        for other in {0, 1, 2, 3} - {card}:
            (folder / "devices.deny").write_text(f"c 60:{other} rw")
    (tmp_path / "dev").mkdir()
    # Major number 60 is kept for local use, so no driver is behind these files.
    yield f"""[ "$IS_APART" ] || IS_APART=1 exec unshare -m "$0" "$@"
        cd {tmp_path}; mount -t tmpfs tmpfs dev; cp -a /dev/{{null,zero,random,urandom}} dev
        mkdir dev/shm; mount --rbind /dev/shm dev/shm
        for n in {"0 1 2 3" if groups else "$card"}; do mknod dev/nvidia$n c 60 $n; done
        mount --rbind dev /dev; cd "$OLDPWD"
        {f"echo $$ >{group}-$card/cgroup.procs" if groups else ""}
        export CUDA_VISIBLE_DEVICES=0 STAND_IN_DEVICE_FILES=/dev/nvidia"""
    for folder in groups:
        wait_for(lambda folder=folder: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def test_four_ranks_that_each_know_another_card_as_0_use_all(run, four, confine, coulomb):
    wrapped(run, 4, f"card=$((3 - rank)); {confine}", *coulomb[0], env=four)
    assert cards(run.json("report.json")["devices"]) == [(0, 3), (1, 2), (2, 1), (3, 0)]
    assert set(callers(run, "cuLaunchKernel")) == {0, 1, 2, 3} and coulomb[1]()


def test_the_same_under_srun(run, srun, four, confine, coulomb):
    script = wrapper(run, f"card=$rank; {confine}")
    srun("-N1", "-n4", script, "hetrun", *coulomb[0], env=four)
    assert cards(run.json("report.json")["devices"]) == [(n, n) for n in range(4)]
    assert set(callers(run, "cuLaunchKernel")) == {0, 1, 2, 3} and coulomb[1]()


def test_a_library_call_uses_the_card_of_each_rank(run_once, four, confine):
    script, words = f"card=$rank; {confine}", ["on-gpus", "devices=gpu", "schedule=static"]
    wrapped(run_once, 4, script, *words, program="hetrun-test-library", env=four)
    assert set(callers(run_once, "cuLaunchKernel")) == {0, 1, 2, 3}


def test_ranks_with_one_view_start_the_driver_once(run_once, four, confine):
    job = wrapped(run_once, 6, f"card=$((rank % 2)); {confine}", "devices", "--json", env=four)
    assert sorted(callers(run_once, "cuInit")) == [0, 1]
    # The master runs no card that another rank sees.
    assert [(rank % 2, card) for rank, card in listed(job)] == [(0, 0), (1, 1)]
    assert 0 not in dict(listed(job))


def uuids(run, env):
    devices = json.loads(run("devices", "--json", "--devices", "gpu", env=env).stdout)["devices"]
    return [device["uuid"] for device in devices]


def test_lists_of_uuids_that_overlap(run_once, four, coulomb):
    a, b, c, d = uuids(run_once, four)
    script = by_rank("CUDA_VISIBLE_DEVICES", f"{a},{b}", f"{c},{b},{d}", "2", "")
    wrapped(run_once, 4, script, *coulomb[0], env=four)
    assert cards(run_once.json("report.json")["devices"]) == [(0, 0), (1, 1), (2, 2), (1, 3)]
    assert set(callers(run_once, "cuLaunchKernel")) == {0, 1, 2, 3} and coulomb[1]()


def test_exec_makes_local_rank_the_number_of_each_programs_card(run_once, four, confine):
    words = ["exec", "--devices", "gpu", *SHOW]
    job = wrapped(run_once, 3, f"card=$rank; {confine}", *words, env=four)
    assert sorted(job.stdout.splitlines()) == ["0 0/1 0", "1 0/1 0", "2 0/1 0"]
    # Here only the variable hides the other cards, so the programs can be shown all.
    job = wrapped(run_once, 3, by_rank("CUDA_VISIBLE_DEVICES", 3, 1, 0), *words, env=four)
    assert sorted(job.stdout.splitlines()) == [f"{n} {n}/3 3,1,0" for n in range(3)]


@pytest.fixture
def mig(run_once, stand_in_with):
    """Four instances of one card, all listed as OpenPBS lists them, under a driver before 570."""
    env = {**stand_in_with(12), "STAND_IN_GPUS": "4", "STAND_IN_MIG": "1", "STAND_IN_LOG": "log"}
    names = ",".join(uuids(run_once, env)).replace("GPU", "MIG")
    return {**env, "CUDA_VISIBLE_DEVICES": names, "STAND_IN_DRIVER_VERSION": "12040"}


def test_all_mig_instances_are_used_where_a_process_sees_one(run_once, mig, coulomb):
    run_once(*coulomb[0], env=mig, ranks=2)
    assert set(callers(run_once, "cuLaunchKernel")) == {0, 1, 2, 3} and coulomb[1]()
    lines = run_once("exec", "--devices", "gpu", *SHOW, env=mig).stdout.splitlines()
    names = mig["CUDA_VISIBLE_DEVICES"].split(",")
    assert sorted(lines) == [f"{n} 0/1 {name}" for n, name in enumerate(names)]


def test_a_library_call_says_that_it_sees_one_mig_instance(run_once, mig):
    job = run_once("on-gpus", "devices=gpu", program="hetrun-test-library", env=mig)
    assert "only one of the MIG instances" in job.stdout and "start a rank for each" in job.stdout


@pytest.fixture(scope="session")
def fake_opencl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fake-opencl")
    source, library = ROOT / "tests/support/programs/fake_opencl.c", folder / "fake.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    # The second is the sign of a GPU without which `auto` and `gpu` load no OpenCL.
    env = {"OPENCL_DYLIB_PATH": str(library), "OCL_ICD_VENDORS": str(folder)}
    return lambda kind: {**env, "FAKE_OPENCL": kind, "CUDA_VISIBLE_DEVICES": None}


def test_the_tiles_of_an_intel_card_are_devices_of_their_own(run_once, fake_opencl):
    job = run_once("devices", "--json", env=fake_opencl("intel"))
    assert listed(job) == [(0, 0), (0, 1), (0, 2), (0, 3)]


@pytest.mark.parametrize(
    "kind,name",
    [
        ("intel", "ZE_AFFINITY_MASK"),
        ("rocm", "ROCR_VISIBLE_DEVICES"),
        ("rocm", "GPU_DEVICE_ORDINAL"),
        ("rocm", "HIP_VISIBLE_DEVICES"),
    ],
)
def test_a_mask_that_varies_by_rank(run_once, fake_opencl, coulomb, kind, name):
    script, env = by_rank(name, "3", "0,2,1", "2"), fake_opencl(kind)
    job = wrapped(run_once, 3, script, "devices", "--json", "--devices", "gpu", env=env)
    assert sorted(listed(job)) == [(0, 3), (1, 0), (1, 1), (2, 2)]
    # The fake opens no card, but notes which was asked for.
    wrapped(run_once, 3, script, *coulomb[0], "--max-restarts", "0", env=env, code=1)
    assert sorted((run_once.folder / "opened").read_text().split()) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    "lists,expected",
    [
        ({"HIP": "3,1"}, [1, 3]),
        ({"HIP": ""}, []),
        ({"HIP": "0,-1,2"}, [0]),
        ({"HIP": "2", "CUDA": "0"}, [2]),
        ({"CUDA": "1"}, [1]),
        ({"ROCR": "2,3", "HIP": "1"}, [3]),
        ({"ROCR": "2,3", "HIP": "2,3"}, [2, 3]),
        ({"ORDINAL": "1,2", "HIP": "0,1"}, [1]),
        ({"ORDINAL": "2", "CUDA": "2"}, [2]),
        # As Slurm sets them.
        ({"ROCR": "1,2", "ORDINAL": "1,2", "CUDA": "1,2"}, [1, 2]),
    ],
    ids=str,
)
def test_rocms_opencl_takes_no_card_that_hip_would_not(run_once, fake_opencl, lists, expected):
    names = {"ORDINAL": "GPU_DEVICE_ORDINAL"}
    env = {names.get(key, f"{key}_VISIBLE_DEVICES"): value for key, value in lists.items()}
    job = run_once("devices", "--json", env=fake_opencl("rocm") | env)
    assert [card for _, card in listed(job)] == expected


def test_a_uuid_that_opencl_cannot_match_is_explained(run_once, fake_opencl):
    env = {**fake_opencl("rocm"), "HIP_VISIBLE_DEVICES": "GPU-4b2c1a9f8d3e6f70"}
    message = run_once("devices", "--devices", "gpu", env=env, code=2).error()
    assert "list UUIDs in ROCR_VISIBLE_DEVICES" in message
