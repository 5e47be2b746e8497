"""OpenPBS and Torque, which CI cannot install: their scripts, variables and answers, by a stand-in.

The node files and variables of OpenPBS are those that a real server gave. The rest follows manuals.
"""

import json
import os

import pytest

from support.harness import ROOT
from support.scheduler import StandIn, directives, write_program

FIXED = ["--nodes", "3", "--ncpus", "16", "--ngpus", "2", "--mem", "8gb", "--walltime", "90:00"]
JOB = ["--", "ep", "--class", "S"]


@pytest.fixture
def pbs(run_once):
    return StandIn(run_once)


def write(pbs, *arguments, code=0):
    return pbs.run("pbs", *arguments, env=pbs.outside, code=code)


def test_open_pbs_gets_the_masters_rank_in_the_first_chunk(pbs):
    pbs.answer("pbs_version = 23.06.06\n")
    chunk = "ncpus=16:ngpus=2:mpiprocs={}:mem=8gb"
    assert directives(write(pbs, *FIXED, *JOB).stdout) == [
        "-N hetrun-ep",
        "-j oe",
        "-S /bin/bash",
        f"-l select=1:{chunk.format(4)}+2:{chunk.format(3)}",
        "-l place=scatter",
        "-l walltime=01:30:00",
        "-W tolerate_node_failures=all",
    ]


def test_only_a_server_that_knows_it_is_told_to_tolerate_a_lost_node(pbs):
    own = "-W umask=22,tolerate_node_failures=none"
    assert write(pbs, *FIXED, f"--directive={own}", *JOB).stdout.count("tolerate") == 1
    pbs.answer("pbs_version = 18.1.4\n")
    assert "tolerate" not in write(pbs, *FIXED, *JOB).stdout
    assert "-W tolerate_node_failures=all" in directives((ROOT / "pbs/cpu-gpu.pbs").read_text())


def test_a_comment_after_a_directive_is_left_out(pbs):
    """OpenPBS refuses the script for one."""
    script = write(pbs, *FIXED, "--directive=-N 'a #1' -m ae # mail me", *JOB).stdout
    assert directives(script)[-1] == "-N 'a #1' -m ae"


def test_the_users_own_chunks_are_not_scattered(pbs):
    found = directives(write(pbs, *FIXED, "--directive=-l select=64:ncpus=1", *JOB).stdout)
    resources = [line for line in found if line.startswith("-l")]
    assert resources == ["-l walltime=01:30:00", "-l select=64:ncpus=1"]


def test_torque_is_recognised_and_gets_its_own_words(pbs):
    pbs.answer("Version: 6.1.2\nCommit: 661e092\n")
    script = write(pbs, *FIXED, *JOB, "--devices", "gpu").stdout
    resources = ["-l nodes=3:ppn=16:gpus=2", "-l mem=24gb", "-l walltime=01:30:00"]
    assert directives(script)[3:] == resources and "--ranks-per-node 2 " in script


def test_options_go_over_the_users_file_and_that_over_the_sites(pbs, run_once):
    (run_once.folder / "site.toml").write_text(
        'queue = "a"\naccount = "a"\nncpus = 7\ndirectives = ["-l place=excl"]\nmodules = ["gcc"]\n'
    )
    (run_once.folder.parent / "hetrun").mkdir()
    (run_once.folder.parent / "hetrun/pbs.toml").write_text('queue = "b"\r\naccount = "b"\r\n')
    pbs.outside["HETRUN_PBS_CONFIG"] = "site.toml"
    own = ["--account", "c", "--module", "mpi", "--nodes", "1", "--mem", "1gb", "--walltime", "60"]
    script = write(pbs, *own, *JOB).stdout
    found = directives(script)
    assert {"-q b", "-A c", "-l select=1:ncpus=7:mpiprocs=2:mem=1gb"} <= set(found)
    assert [line for line in found if "place" in line] == ["-l place=excl"]
    assert "module load gcc || exit\nmodule load mpi || exit\n" in script


def test_the_script_runs_by_a_relative_path_from_another_folder(pbs, run_once):
    resources = ["--nodes", "1", "--ncpus", "1", "--mem", "1gb", "--walltime", "10:00"]
    script = write(pbs, *resources, "--", "ep", "--class", "S", "--report", "report.json").stdout
    (run_once.folder / "job.pbs").write_text(script)
    run_once.spawn(["env", "-C", "..", "bash", "work/job.pbs"], pbs.outside).finish()
    assert run_once.json("report.json")["state"] == "done"


def test_the_plan_fills_in_what_is_left_out(pbs, run_once, molecule):
    history = ["--history", run_once.folder / "history"]
    job = ["coulomb", molecule, "--spacing", "1", "-o", "map.npy", *history]
    run_once(*job)
    plan = json.loads(run_once("plan", "--json", "--ncpus", "2", "--", *job).stdout)["proposal"]
    written = write(pbs, "--ncpus", "2", "--", *job)
    megabytes, minutes = plan["memory_bytes"] >> 20, plan["walltime_s"] // 60
    assert f"-l select=1:ncpus=2:mpiprocs=2:mem={megabytes}mb" in directives(written.stdout)
    assert f"-l walltime=00:{minutes:02}:00" in directives(written.stdout)
    assert "by the plan" in written.stderr
    job[3] = "0.1"
    assert "far outside" in write(pbs, "--ncpus", "2", "--", *job).stderr


@pytest.mark.quick
def test_a_job_without_a_history_is_probed_and_only_its_script_is_printed(pbs, run_once, molecule):
    written = write(pbs, "--", "coulomb", molecule, "--spacing=5", "-o", "map.npy")
    assert "probing" in written.stderr and "by the plan" in written.stderr
    assert written.stdout.startswith("#!/bin/bash\n") and ":mem=" in written.stdout
    assert not list(run_once.folder.iterdir())


def test_a_job_that_cannot_be_planned_is_printed_but_not_submitted(pbs):
    job = ["--", "coulomb", "absent.pqr"]
    written = write(pbs, *job)
    assert "cannot be planned" in written.stderr and "by default" in written.stderr
    assert "-l walltime=01:00:00" in directives(written.stdout)
    assert "absent.pqr" in write(pbs, "--submit", *job, code=2).stderr
    assert not pbs.submitted.exists()


def test_the_job_adds_to_the_history_that_planned_it(pbs, run_once, molecule):
    env = {**pbs.outside, "HETRUN_HISTORY": "my past"}
    script = run_once("pbs", *FIXED, "--", "coulomb", molecule, "--spacing=5", env=env).stdout
    pbs.start(script).finish()
    assert len(list((run_once.folder / "my past").iterdir())) == 1


def test_a_job_that_finds_qsub_by_its_submitters_path_hands_that_on(pbs):
    env = {**pbs.inside, "PATH": "/nowhere", "PBS_O_PATH": str(pbs.bin)}
    pbs.run("pbs", "--submit", *FIXED, *JOB, env=env)
    assert (pbs.bin / "qsub.path").read_text() == f"/nowhere:{pbs.bin}\n"


@pytest.mark.parametrize(
    "arguments,cause",
    [
        (["--", "coulomb", "/dev/stdin"], "has no standard input"),
        (["--queue", "a\n#PBS -h", *JOB], "expected one line"),
        (["--directive", "-m e\ntouch ran", *JOB], "expected one line"),
        (["--directive", "-N 'open", *JOB], "a quote is left open"),
        (["--directive", "-l mem=4gb", *FIXED, *JOB], "give --mem"),
        (["--directive", "-J 1-2", *FIXED, *JOB], "once for each task"),
        (["--directive", "-VJ 1-2", *FIXED, *JOB], "once for each task"),
        (["--directive", "-t1-2", *FIXED, *JOB], "once for each task"),
        (["--directive", "#SBATCH --array=1-2", *FIXED, *JOB], "once for each task"),
        (["--nodes", "0", *JOB], "from 1 to 4096"),
        (["--mem", "4", *JOB], "such as 4gb"),
        (["--ngpus", "0", *JOB, "--devices", "gpu"], "needs 1 GPU"),
        (["--config", "absent.toml", *JOB], "cannot read absent.toml"),
        (["--config", "typo.toml", *JOB], "typo.toml, line 2: unknown field `acount`"),
        (["--", "coulomb", "absent.pqr"], "absent.pqr"),
        (["--", "devices"], "pbs takes an app, exec or map"),
    ],
)
def test_bad_input_submits_nothing(pbs, arguments, cause):
    (pbs.run.folder / "typo.toml").write_text('queue = "a"\nacount = "b"\n')
    assert cause in write(pbs, "--submit", *arguments, code=2).error()
    assert not pbs.submitted.exists() and os.listdir(pbs.run.folder) == ["typo.toml"]


def test_the_table_of_a_map_is_checked_before_the_job_waits_in_the_queue(pbs):
    job = [*FIXED, "--", "map", "tasks.csv", "-o", "out.csv", "--", "from-a-module"]
    table = pbs.run.folder / "tasks.csv"
    for text, cause in [("name\na\n", "{size}"), ("size,host\n1,a\n", "--column-prefix")]:
        table.write_text(text)
        assert cause in write(pbs, "--submit", *job, "{size}", code=2).error()
        assert cause in write(pbs, *job, "{size}").stderr and not pbs.submitted.exists()
    table.write_text("size\n1\n")
    assert write(pbs, *job, "{size}").stderr == write(pbs, *job[:-1], "{size}").stderr == ""
    table.unlink()
    assert "tasks.csv is not a file" in write(pbs, "--submit", *job, "{size}").stderr
    assert pbs.submitted.exists()


def survey(pbs, env):
    """The threads and GPUs that hetrun takes on two hosts, n1 and n2."""
    found = json.loads(pbs.on_hosts(["n1", "n2"], "devices", "--json", env=env).stdout)
    gpus = [(d["host"], d["name"][-2:]) for d in found["devices"] if d["kind"] == "cuda"]
    return [node["threads"] for node in found["nodes"]], gpus


def test_each_node_keeps_to_its_chunks_under_open_pbs(pbs, stand_in):
    """NCPUS holds the cores of the first chunk only."""
    pbs.node_file.write_text("n1.site\nn2.site\n")
    pbs.answer(
        "Job Id: 7.pbs1\n    exec_host = n1/0+n2/0*2\n"
        "    exec_vnode = (n1:ncpus=1)+(n2:ncp\n\tus=2:ngpus=1)\n"
    )
    found = survey(pbs, {**stand_in, "STAND_IN_GPUS": "2", "NCPUS": "1"})
    assert found == ([1, 2], [("n2", "#0")])


def test_each_node_keeps_to_its_lines_under_torque(pbs, stand_in):
    pbs.node_file.write_bytes(b"n1\r\nn2\r\nN2.site\r\n")
    (pbs.bin / "gpus").write_text("n2-gpu1\nn2-gpu3\n")
    torque = {"PBS_NUM_PPN": "1", "PBS_GPUFILE": str(pbs.bin / "gpus")}
    found = survey(pbs, {**stand_in, "STAND_IN_GPUS": "4", **torque})
    assert found == ([1, 2], [("n2", "#1"), ("n2", "#3")])


def test_a_node_file_with_one_line_a_host_still_gives_all_cores(pbs):
    pbs.node_file.write_text("n1\nn2\n")
    assert survey(pbs, {"PBS_NUM_PPN": "2"}) == ([2, 2], [])


def test_launch_takes_short_and_full_names_for_one_host(pbs, run_once, molecule):
    pbs.node_file.write_bytes(b"localhost\r\nlocalhost.localdomain\r\n\r\nLOCALHOST\r\n")
    job = ["coulomb", molecule, "--spacing", "3", "-o", "map.npy", "--events", "events.jsonl"]
    run_once("launch", "--", *job, env=pbs.inside)
    assert [event["hosts"] for event in run_once.events("job_launched")] == [["localhost"]]
    assert len(run_once.events("rank_started")) == 3


def test_the_default_walltime_is_what_qstat_says_is_left(pbs, run_once):
    pbs.answer("    resources_used.walltime = 00:59:58\n    Resource_List.walltime = 01:00:00\n")
    job = run_once.triangle("--item-ms", "20", "--checkpoint", "saved", env=pbs.inside, code=75)
    # A job that is slow to start is stopped before it has a status.json.
    assert "stopped by the walltime" in job.stderr


def test_a_stop_for_memory_asks_for_more_and_the_chain_is_bounded(pbs, run_once):
    pbs.answer("    Account_Name = geo\n")
    job = "--items 100000 --item-ms 5 --master-mib-per-s 120"
    script = pbs.chain(job, "select=2:mpiprocs=1:mem=150mb,walltime=01:00:00", most=1)
    first = pbs.start(script, env={"PBS_O_QUEUE": "route"}).finish(75)
    assert "resubmitted as 8.pbs1 (1 of 1 at most)" in first.stderr
    # Both chunks are on this host.
    assert {event["limit_bytes"] for event in run_once.events("memory_low")} == {300 << 20}
    megabytes = -(-run_once.json("saved/status.json")["needs_memory_bytes"] >> 21)
    assert megabytes >= 225
    following = pbs.submitted.read_text()
    assert directives(following) == [
        f"-l select=2:mpiprocs=1:mem={megabytes}mb,walltime=01:00:00",
        '-W group_list="a b"',
        "-A geo",
        "-q route",
    ]
    assert following.endswith(script[script.index("\ncd ") :])
    assert (pbs.bin / "qsub.folder").read_text() == f"{run_once.folder}\n"

    # The second job is near its end as it starts.
    pbs.answer("    Walltime.Remaining = 1\n")
    second = pbs.start(following).finish(75)
    assert "not resubmitted: --max-resubmits is 1" in second.stderr and not pbs.submitted.exists()


def test_a_job_that_saves_nothing_ends_the_chain(pbs):
    job = pbs.start(pbs.chain("--items 1 --item-ms 100000", "walltime=2")).finish(75)
    assert "ask for more walltime" in job.stderr and not pbs.submitted.exists()


def test_a_job_that_has_to_repeat_lost_work_goes_on(pbs, run_once):
    job = "--items 100000 --item-ms 5"
    first = run_once.start_triangle(*job.split(), "--checkpoint=saved", "--events=events.jsonl")
    run_once.await_progress(1e-9, first)
    first.process.terminate()
    first.finish(75)
    status = run_once.json("saved/status.json") | {"saved": 0.9}
    (run_once.folder / "saved/status.json").write_text(json.dumps(status))
    assert "resubmitted as 8.pbs1" in pbs.start(pbs.chain(job)).finish(75).stderr


@pytest.mark.quick
def test_the_stop_file_ends_the_chain(pbs, run_once):
    job = pbs.start(pbs.chain("--items 100000 --item-ms 5", "walltime=600"))
    run_once.await_progress(1e-9, job)
    (run_once.folder / "saved/stop").touch()
    assert "not resubmitted: it was stopped by the stop file" in job.finish(75).stderr
    assert not pbs.submitted.exists()


def test_a_refused_resubmission_keeps_the_checkpoint_and_the_script(pbs, run_once):
    write_program(pbs.bin / "qsub", "echo 'qsub: Bad UID for job execution' >&2; exit 177")
    job = pbs.start(pbs.chain("--items 1200 --item-ms 5 --report report.json")).finish(75)
    assert "qsub: Bad UID for job execution" in job.error() and "saved/next.pbs" in job.error()
    kept = run_once.folder / "saved/next.pbs"
    pbs.start(kept.read_text().replace("--item-ms 5", "")).finish()
    assert run_once.json("report.json")["resumed_share"] > 0 and not kept.exists()
