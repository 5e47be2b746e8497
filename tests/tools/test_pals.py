"""`launch`, `pbs` and plain jobs under the stand-in for Cray's PALS, in the stand-in for PBS."""

import json
import os
import signal
import sys

import pytest

from support.harness import BUILDS, ROOT, require, wait_for
from support.scheduler import StandIn, write_program

CPUS = sorted(os.sched_getaffinity(0))
EP = ["ep", "--class", "S", "--report", "report.json", "--events", "events.jsonl"]


class Cray(StandIn):
    """A PBS job on n1 and n2, whose `mpirun` and `mpiexec` are both PALS, as on such machines."""

    def __init__(self, run):
        require(os.geteuid() == 0 and len(CPUS) > 1, "root, with two cores,")
        super().__init__(run)
        for name in ["mpirun", "mpiexec"]:
            write_program(
                self.bin / name, f'exec {sys.executable} -S {ROOT}/tests/support/pals.py "$@"'
            )
        self.spool = self.bin / "spool"
        self.inside |= {"FAKE_PALS_MPIRUN": run.mpi.mpirun, "FAKE_PALS_SPOOL": str(self.spool)}
        self.inside["NCPUS"] = str(len(CPUS))
        self.answer("")
        self.node_file.write_text("n1\nn2\n")

    def __call__(self, *command, env=None):
        return self.run.spawn(command, {**self.inside, **(env or {})})

    def launch(self, *arguments, env=None):
        return self(self.run.program(), "launch", "--mpirun", "mpiexec", *arguments, env=env)

    def placement(self):
        """The host of each rank of the job, and the CPUs that were in use on each host."""
        plans = [json.loads(path.read_text()) for path in self.spool.glob("*/plan.json")]
        [plan] = [plan for plan in plans if "ep" in plan["command"]]
        assert plan["command"][0] == str(self.run.program().resolve())
        cpus = {}
        for device in self.run.json("report.json")["devices"]:
            cpus[device["host"]] = cpus.get(device["host"], 0) + device["threads"]
        return plan["hosts"], cpus


@pytest.fixture
def cray(run):
    return Cray(run)


def test_the_script_of_pbs_runs_on_all_cores_of_both_nodes(run, cray):
    sizes = ["--nodes", "2", "--ncpus", "2", "--mem", "1gb", "--walltime", "10:00"]
    script = run("pbs", "--dialect", "openpbs", *sizes, "--", *EP, env=cray.outside).stdout
    (cray.bin / "job").write_text(script)
    cray.node_file.write_text("n1\nn1\nn2\n")
    cray("bash", cray.bin / "job").finish()
    assert cray.placement() == (["n1", "n2"], {"n1": len(CPUS), "n2": len(CPUS)})


@pytest.mark.parametrize(
    "nodes,options,ranks",
    [
        ("n1:3\nn2:2\nn3:4", [], "n1 n1 n2 n2 n3 n3"),
        ("n1:3", [], "n1 n1 n1"),
        ("n1\nn2", ["-n", "3"], "n1 n1 n2"),
    ],
)
def test_no_host_is_left_out_or_gets_more_than_its_share(cray, nodes, options, ranks):
    lines = [line.partition(":") for line in nodes.split()]
    cray.node_file.write_text("".join(f"{name}\n" * int(n or 1) for name, _, n in lines))
    # The site's defaults, which are meant for a rank on each core.
    site = {"PALS_PPN": "128", "PALS_NRANKS": "256", "PALS_CPU_BIND": "depth"}
    cray.launch(*options, "--", *EP, env=site).finish()
    assert cray.placement() == (ranks.split(), dict.fromkeys(ranks.split(), len(CPUS)))


@pytest.mark.parametrize(
    "options,env",
    [
        ([f"--mpirun-arg=--cpu-bind=list:{CPUS[-1]}"], {}),
        ([], {"PALS_CPU_BIND": f"list:{CPUS[-1]}"}),
    ],
)
def test_the_users_list_of_cpus_is_kept(cray, options, env):
    cray.launch(*options, "--", *EP, env=env).finish()
    assert cray.placement()[1] == {"n1": 1, "n2": 1}


def test_a_killed_rank_changes_no_byte(run, cray, protein):
    arguments, expected = protein(40_000)
    job = cray.launch("--", *arguments)
    job.signal(wait_for(lambda: run.events("rank_started")[1:])[0]["pid"], signal.SIGKILL)
    job.finish()
    assert run.events("job_lost") and (run.folder / "map.npy").read_bytes() == expected


def test_one_rank_on_each_node_makes_one_job(run, cray):
    found = json.loads(
        cray("mpiexec", "-n", "2", run.program(), "devices", "--json").finish().stdout
    )
    assert [node["host"] for node in found["nodes"]] == ["n1", "n2"]
    assert cray("mpiexec", "-n", "2", run.program(), "--help").finish().stdout.count("Usage:") == 1


@pytest.mark.parametrize("each", ["1", "2"])
def test_a_build_for_another_mpi_is_refused(run, cray, each):
    others = [mpi for mpi in BUILDS if mpi.name != run.mpi.name]
    require(others, "a second MPI")
    job = cray("mpiexec", "-n", "2", "--ppn", each, others[0].folder / "hetrun", *EP[:3])
    assert "PALS has started" in job.finish(2).error() and job.stdout.count("class S") <= 1
