"""Jobs through a real qsub. The scheduler is Slurm with its PBS front end, not PBS."""

import json
import re
import shutil

import numpy as np
import pytest

from support.harness import ROOT, wait_for
from support.reference import write_pqr
from support.scheduler import write_program

# Its terms take time but no CPU, and their sum depends on their order.
NAPPING = """int usleep(unsigned);
real term(const real *item, long j) {
    if (item[2] > 0 && j == 0) usleep(item[2]);
    return item[1] * cos(item[0] * (j + 1));
}"""
SMALL = ["--ncpus", "1", "--mem", "2gb"]


def napping_job(folder, seconds):
    """The arguments of a job that takes one thread so long, and its sums by NumPy."""
    rows = np.random.default_rng(7).uniform(-1, 1, (500_000, 3))
    rows[:, 2] = 0
    # Each block has naps. One without would seem so fast that a chunk outgrew the walltime.
    rows[::250, 2] = seconds * 1e6 / 2000
    np.save(folder / "rows.npy", rows)
    (folder / "nap.c").write_text(NAPPING)
    job = ["kernel", "nap.c", "--input", "rows.npy", "--outputs", "3", "--bound", "5e5"]
    return [*job, "--reproducible"], np.cos(np.outer([1, 2, 3], rows[:, 0])) @ rows[:, 1]


def test_a_job_of_three_walltimes_finishes_on_its_own(login, run_once):
    """Each job stops within 9 s, so two jobs on two nodes cannot do 36 s of work."""
    job, expected = napping_job(login.folder, 36.5)
    run_once(*job, "-o", "whole.npy", "--devices", "cpu:32", "--partition", "input")
    (login.folder / "site.toml").write_text(
        'account = "geo 7"\nqueue = "long"\nmodules = ["mpi/4 $(touch ran)"]\n'
        'directives = ["-p 5"]\n'
    )
    # Open MPI otherwise waits two seconds at the end of each job.
    login.env["OMPI_MCA_odls_base_sigkill_timeout"] = "0"
    write_program(login.bin / "module", 'echo "module: $2"')
    resources = ["--config", "site.toml", "--nodes", "2", *SMALL, "--walltime", "12"]
    login.submit(*resources, "--", *job, "-o", "chain.npy", "--report", "report.json")
    logs = login.drain()

    assert len(logs) >= 3, logs
    assert (login.folder / "chain.npy").read_bytes() == (login.folder / "whole.npy").read_bytes()
    assert np.load(login.folder / "chain.npy") == pytest.approx(expected, abs=1e-6)
    for count, (number, log) in enumerate(logs.items(), 1):
        is_last, shown = count == len(logs), login.job(number)
        assert (f"resubmitted as {number + 1} ({count} of 10" in log) != is_last, logs
        assert "module: mpi/4 $(touch ran)\n" in log
        for field in ["Account=geo 7 ", "Partition=long ", "Nice=5 ", "NumNodes=2 "]:
            assert field in shown
        assert f"ExitCode={0 if is_last else 75}:0" in shown
    report = run_once.json("report.json")
    assert report["resumed_share"] > 0.3
    assert [(d["host"], d["threads"]) for d in report["devices"]] == [("node1", 1), ("node2", 1)]
    assert not [*login.folder.glob("*hetrun-checkpoint*"), *login.folder.glob(".hetrun*")]
    assert not (login.folder / "ran").exists()


def test_qdel_ends_the_chain_and_keeps_the_work(login, run_once):
    job, _ = napping_job(login.folder, 100)
    job += ["-o", "out.npy", "--checkpoint", "saved", "--events", "events.jsonl"]
    number = login.submit("--nodes", "1", *SMALL, "--walltime", "10:00", "--", *job)
    wait_for(lambda: any(event["done"] > 0 for event in run_once.events("progress")))
    login("qdel", number)
    logs = login.drain()
    assert list(logs) == [number] and logs[number].count("stopped by SIGTERM") == 1, logs
    assert "warning" not in logs[number]
    status = run_once.json("saved/status.json")
    assert (status["state"], status["stopped_by"]) == ("stopped", "signal") and status["saved"] > 0


@pytest.mark.parametrize(
    "prefix,queue,submit", [("#PBS", "-q", "qsub"), ("#SBATCH", "-p", "sbatch")]
)
def test_the_chain_keeps_the_command_lines_account_and_its_log(login, prefix, queue, submit):
    (login.folder / "job").write_text(
        f"#!/bin/bash\n{prefix} -A old {queue} workq\n{prefix} -o job.log\n"
        'exec hetrun launch --resubmit "$0" --max-resubmits 1 --program -- sh -c "exit 75"\n'
    )
    login.env["OMPI_MCA_odls_base_sigkill_timeout"] = "0"
    login(submit, "-A", "new", queue, "long", "job")
    # Slurm's qsub names the logs itself.
    log = "".join(login.drain().values()) or (login.folder / "job.log").read_text()
    assert "--max-resubmits is 1" in log and "resubmitted as" in log, log
    shown = login.job(re.search(r"resubmitted as (\d+)", log)[1])
    assert "Account=new " in shown and "Partition=long " in shown


def test_users_text_reaches_the_job_unchanged_and_never_runs(login):
    login.folder /= "it's a $(touch ran) `touch ran`\n#PBS -h"
    login.folder.mkdir()
    words = ["a b", "", "it's", '"$(touch ran)"', "`touch ran`", "\n#PBS -h\n", "*", "\\", "é", ":"]
    words += ["--mca", "a", "b", "; touch ran"]
    account = "a 'b' \"$(touch ran)\" #c\\d"
    program = ["sh", "-c", 'printf "%s\\0" "$@" >words', "sh", *words]
    resources = ["--nodes", "1", *SMALL, "--walltime", "10:00", "--account", account]
    number = login.submit(*resources, "--", "exec", "--", *program)
    logs = login.drain()
    assert (login.folder / "words").read_text().split("\0")[:-1] == words, logs
    assert f"Account={account.lower()} " in login.job(number)
    assert not list(login.folder.parent.rglob("ran"))


def test_a_failed_qsub_shows_its_own_message(login, molecule):
    resources = ["--nodes", "1", *SMALL, "--walltime", "60", "--queue", "nowhere"]
    done = login("hetrun", "pbs", "--submit", *resources, "--", "coulomb", molecule, code=1)
    assert "invalid partition specified: nowhere" in done.stderr and not done.stdout
    assert not list(login.folder.iterdir())


def test_srun_starts_the_ranks_and_each_keeps_to_its_cores(login_each, run, molecule):
    job = ["coulomb", molecule, "--spacing", "2", "--reproducible", "-o"]
    run(*job, "alone.npy")
    srun = ["srun", "--mpi", "pmix" if run.mpi.name == "openmpi" else "pmi2", "-N2", "-n2"]
    login_each(*srun, "hetrun", *job, "srun.npy", "--report", "report.json")
    assert (run.folder / "srun.npy").read_bytes() == (run.folder / "alone.npy").read_bytes()
    devices = run.json("report.json")["devices"]
    assert [(d["host"], d["threads"]) for d in devices] == [("node1", 1), ("node2", 1)]


def test_launch_finds_the_nodes_of_an_allocation(login_each, run, molecule):
    job = ["coulomb", molecule, "--spacing", "2", "-o", "map.npy", "--report", "report.json"]
    login_each("salloc", "-N2", "-n2", "hetrun", "launch", "--", *job)
    devices = run.json("report.json")["devices"]
    found = [(d["rank"], d["host"], d["threads"]) for d in devices]
    assert found == [(1, "node1", 1), (2, "node2", 1)]


# The devices that each script must use, by node. The GPUs are the stand-in for the CUDA driver.
BOTH = {"node1": ["cpu", "cuda", "cuda"], "node2": ["cpu", "cuda", "cuda"]}
SCRIPTS = {
    "cpu.pbs": {"node1": ["cpu"]},
    "gpu.pbs": {"node1": ["cuda", "cuda"]},
    "cpu-gpu.pbs": BOTH,
    "cpu-gpu-torque.pbs": BOTH,
    "resubmit.pbs": {"node1": ["cpu"]},
}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "pbs").iterdir()))
def test_each_script_runs_as_it_is(login, run_once, stand_in, name):
    write_pqr(login.folder / "protein.pqr", [(0, 0, 0, 1)])
    shutil.copy(ROOT / "pbs" / name, login.folder)
    write_program(login.bin / "own", f'exec {run_once.program()} --report report.json "$@"')
    (login.bin / "own").replace(login.bin / "hetrun")
    login.env |= {"LD_LIBRARY_PATH": stand_in["LD_LIBRARY_PATH"], "STAND_IN_GPUS": "2"}
    if name == "cpu-gpu.pbs":
        # Slurm refuses a select with a plus. OpenPBS would write this node file for it.
        (login.folder / "nodes").write_text("node1\n" * 4 + "node2\n" * 3)
        login.env |= {"PBS_NODEFILE": str(login.folder / "nodes")}
        resources = ["-N2", "--ntasks-per-node=16", "--gpus-per-node=2"]
        login("sbatch", "--ignore-pbs", *resources, "-o", "job.o%A", name)
    else:
        login("qsub", name)
    (log,) = login.drain().values()
    assert (login.folder / "report.json").exists(), log
    found = {}
    for device in json.loads((login.folder / "report.json").read_text())["devices"]:
        found.setdefault(device["host"], []).append(device["kind"])
    assert {host: sorted(kinds) for host, kinds in found.items()} == SCRIPTS[name], log
    # One charge gives 560.459 at 1 Å, and the corner of the grid is 10 Å away on each axis.
    corner = re.search(r"data follows\s+(\S+)", (login.folder / "protein.dx").read_text())[1]
    assert float(corner) == pytest.approx(560.459 / 300**0.5, rel=1e-5)
