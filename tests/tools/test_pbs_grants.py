"""A job uses all that it was granted, and says why if that is little of its nodes.

The batch system is the stand-in for PBS, the GPUs are the stand-in for the CUDA driver, and a node
of 128 cores is hwloc's description of one.
"""

import json
import os

import pytest

from support.harness import public_file, require
from support.scheduler import StandIn

LARGE = {"HWLOC_SYNTHETIC": "pack:2 core:64 pu:1"}
ONE_CORE = {"NCPUS": "1", "OMP_NUM_THREADS": "1"}
HOST = os.uname().nodename


@pytest.fixture
def pbs(run_once):
    pbs = StandIn(run_once)
    pbs.node_file.write_text(f"{HOST}\n")
    return pbs


def listing(pbs, devices="auto", env=None):
    env = {**pbs.inside, **LARGE, **ONE_CORE, **(env or {})}
    return json.loads(pbs.run("devices", "--json", "--devices", devices, env=env).stdout)


def threads(found):
    return sum(device["threads"] for device in found["devices"] if device["kind"] == "cpu")


def remarks(found):
    return found["warnings"] + found["notes"]


@pytest.mark.parametrize(
    "resources",
    [
        {"select": "1"},
        {"select": "1:ncpus=1", "ncpus": "1", "place": "pack"},
        {"select": "1:ncpus=1:mpiprocs=1", "nodes": "1"},
    ],
)
def test_the_default_of_one_core_is_said_and_gives_way_to_a_thread_count(pbs, resources):
    pbs.grant("ncpus=1", **resources)
    found = listing(pbs, "cpu")
    (warning,) = found["warnings"]
    assert threads(found) == 1 and "using 1 of the 128 cores" in warning
    assert "select=N:ncpus=128" in warning and "--devices cpu:128" in warning
    found = listing(pbs, "cpu:100")
    assert (threads(found), found["nodes"][0]["threads"], remarks(found)) == (100, 100, [])


def test_cores_that_were_asked_for_are_a_cap(pbs):
    pbs.grant("ncpus=4", select="1:ncpus=4", place="free")
    found = listing(pbs, "cpu")
    assert (threads(found), found["warnings"]) == (4, []) and "raise ncpus" in found["notes"][0]
    assert threads(listing(pbs, "cpu:100")) == 4 and remarks(listing(pbs, "cpu:2")) == []


@pytest.mark.parametrize(
    "place,node",
    [
        ("scatter:excl", ""),
        ("exclhost", ""),
        ("scatter", "state = job-exclusive\n     jobs = 7.pbs1/0"),
        ("scatter", "state = <various>\n     sharing = force_exclhost"),
    ],
)
def test_an_exclusive_grant_gives_the_whole_node(pbs, stand_in, place, node):
    pbs.grant("ncpus=1:ngpus=1", select="1:ncpus=1:ngpus=1", place=place)
    pbs.answer(f"{HOST}\n     Mom = {HOST}\n     {node}\n\n", "pbsnodes")
    found = listing(pbs, env={**stand_in, "STAND_IN_GPUS": "2"})
    # A core feeds each GPU.
    assert (threads(found), len(found["devices"]), remarks(found)) == (126, 3, [])
    assert pbs.calls("pbsnodes") == ([HOST] if node else [])


def test_an_exclusive_part_of_a_host_is_not_the_whole(pbs):
    pbs.answer(
        f"    exec_host = {HOST}/0*8\n    exec_vnode = ({HOST}[1]:ncpus=8)\n"
        "    Resource_List.place = excl\n    Resource_List.select = 1:ncpus=8\n"
    )
    assert [threads(listing(pbs, devices)) for devices in ["cpu", "cpu:64"]] == [8, 64]


def test_only_the_hosts_that_are_exclusive_are_taken_whole(pbs):
    """Another job has a vnode of the first."""
    pbs.grant("ncpus=1", ["n1", "n2"], select="2")
    host = "{}\n     state = job-exclusive\n     jobs = {}\n\n".format
    pbs.answer(host("n1", "70.pbs1/0, 7.pbs1/1") + host("n2", "7.pbs1/0"), "pbsnodes")
    found = json.loads(pbs.on_hosts(["n1", "n2"], "devices", "--json", env=ONE_CORE).stdout)
    assert [node["thread_limit"] for node in found["nodes"]] == ["PBS's default for ncpus", None]


def test_without_qstat_the_variables_are_only_a_guess(pbs):
    found = listing(pbs, "cpu", {"NCPUS": "4"})
    assert threads(found) == 4 and "qstat did not tell" in found["warnings"][0]
    assert threads(listing(pbs, "cpu:100", {"NCPUS": "4"})) == 100


def test_a_library_call_gets_the_cores_and_not_ompthreads(pbs):
    def call():
        env = {**pbs.inside, **LARGE, "NCPUS": "4", "OMP_NUM_THREADS": "4"}
        job = pbs.run("threads", "devices=cpu", program="hetrun-test-library", env=env)
        return json.loads(job.stdout)

    pbs.node_file.write_text(f"{HOST}\n" * 32)
    pbs.grant("ncpus=128", select="1:ncpus=128:mpiprocs=32:ompthreads=4")
    assert call() == {"threads": 128, "warnings": []}
    pbs.grant("ncpus=32", select="1:ncpus=32:mpiprocs=32:ompthreads=4")
    assert "using 32 of the 128 cores" in call()["warnings"][0]


def test_only_one_rank_of_a_library_call_asks_the_server(pbs):
    pbs.grant("ncpus=1", select="1")
    env = {**pbs.inside, **ONE_CORE}
    program = [pbs.run.program("hetrun-test-library"), "threads", "devices=cpu:4"]
    job = pbs.run.spawn(["mpirun", "-np", "2", *program], env).finish()
    assert [json.loads(line)["threads"] for line in job.stdout.splitlines()] == [2, 2]
    assert pbs.calls("qstat") == ["-f 7.pbs1"]


@pytest.mark.parametrize("given,expected", [("8", ["3", "5"]), ("2", ["2", "2"])])
def test_exec_replaces_the_thread_count_of_pbs_but_not_the_users(pbs, given, expected):
    pbs.grant("ncpus=8", select="1:ncpus=8")
    env = {**pbs.inside, "NCPUS": "8", "OMP_NUM_THREADS": given}
    job = pbs.run("exec", "--devices", "cpu:3,cpu:5", "--", "printenv", "OMP_NUM_THREADS", env=env)
    assert sorted(job.stdout.split()) == expected


def test_a_real_servers_grant_of_gpus_that_cannot_be_used_is_said(pbs, stand_in):
    pbs.answer(public_file("pbs/qstat-f-two-nodes.txt").read_text())

    def warnings(gpus, *options):
        env = {**stand_in, "STAND_IN_GPUS": gpus}
        job = pbs.on_hosts(["pbs1", "pbs2"], "devices", "--json", *options, env=env)
        return json.loads(job.stdout)["warnings"]

    first, second = warnings("0")
    assert first.startswith("using 0 of the 2 GPUs granted on pbs1: cuda: the driver found no")
    assert second.startswith("using 0 of the 1 GPU granted on pbs2")
    assert [text.split(":")[0] for text in warnings("1")] == [
        "using 1 of the 2 GPUs granted on pbs1"
    ]
    assert warnings("0", "--devices", "cpu") == []


def test_a_job_of_many_nodes_says_each_thing_once(pbs, stand_in):
    hosts = ["n1", "n2", "n11"]
    pbs.grant("ncpus=1:ngpus=1", hosts, select="3:ngpus=1")
    env = {**stand_in, **ONE_CORE, "STAND_IN_GPUS": "4"}
    job = pbs.on_hosts(hosts, "exec", "--", "true", env=env)
    gpus, cores = job.stderr.splitlines()
    assert "cuda:1, cuda:2, cuda:3 on n1" in gpus and "raise ngpus" in gpus
    assert "cores of n1: the job names no ncpus" in cores
    assert job.stderr.count("(likewise on 2 more nodes)") == 2


def test_granted_nodes_without_a_rank_are_said(pbs):
    pbs.node_file.write_text(f"{HOST}\nn2\nn3\nn4\n")
    assert "using 1 of the job's 4 nodes" in pbs.run.triangle(env=pbs.inside).stderr


def test_a_binding_is_said_unless_the_user_has_named_the_threads(run_once):
    cpus = os.sched_getaffinity(0)
    require(len(cpus) > 1, "a second core")
    bound = ["taskset", "-c", min(cpus)]
    assert "by taskset or its launcher" in run_once.triangle(prefix=bound).stderr
    for options in [["--devices", "cpu:1"], ["--quiet"]]:
        assert "cores" not in run_once.triangle(*options, prefix=bound).stderr


def test_hidden_gpus_are_said(run_once, stand_in):
    """The job gets a PCI bus of its own, with four cards."""
    require(run_once.spawn(["unshare", "-m", "true"]).process.wait() == 0, "the right to mount")
    for card in range(4):
        (run_once.folder / f"bus/{card}").mkdir(parents=True)
        (run_once.folder / f"bus/{card}/vendor").write_text("0x10de\n")
        (run_once.folder / f"bus/{card}/class").write_text("0x030200\n")
    mount = 'mount --bind bus /sys/bus/pci/devices && exec "$@"'
    prefix = ["unshare", "-m", "sh", "-c", mount, "sh"]

    def notes(devices, **env):
        job = run_once("devices", "--json", "--devices", devices, prefix=prefix, env=stand_in | env)
        return "".join(remarks(json.loads(job.stdout)))

    hidden = notes("gpu", STAND_IN_GPUS="4", CUDA_VISIBLE_DEVICES="2")
    assert "using 1 of the 4 GPUs" in hidden and "CUDA_VISIBLE_DEVICES hides the others" in hidden
    assert "the driver shows no others" in notes("gpu", STAND_IN_GPUS="2")
    assert notes("gpu", STAND_IN_GPUS="4") == notes("cuda:0", STAND_IN_GPUS="1") == ""
