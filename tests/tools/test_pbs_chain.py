"""What a real OpenPBS does to a running job and to its chain, played by the stand-in."""

import json
import shlex
import signal
import time

import pytest

from support.harness import public_file, wait_for
from support.scheduler import StandIn, directives, write_program

ENDLESS = "--items 100000 --item-ms 5"


@pytest.fixture
def pbs(run_once):
    return StandIn(run_once)


def program_chain(pbs, resources="walltime=600", more="", program="exit 75"):
    """A script whose job asks for the next at once.

    One that a short walltime stops has a successor only if it was quick enough to save some work.
    """
    launch = f'{pbs.run.program()} launch -n 1 --resubmit "$0" --checkpoint saved'
    return pbs.script(f"{launch} --program -- sh -c {shlex.quote(program)}", resources, more)


def signal_all(job, number):
    """As PBS does, but the workers first, which is the worst order."""
    for pid in sorted(job.pids(), reverse=True):
        job.signal(pid, number)


def test_the_grant_counts_and_not_the_script(pbs, run_once):
    """A real server's answer after `qsub -l select=1:ncpus=1:mem=2gb`, with 90 s of walltime."""
    pbs.answer(public_file("pbs/qstat-xf-command-line-select.txt").read_text())
    job = "--items 1000 --item-ms 5 --outputs 10000000"
    pbs.start(pbs.chain(job, "select=1:ncpus=1:mem=40mb,walltime=00:00:02")).finish()


def test_a_walltime_a_little_longer_than_the_scripts_counts(pbs):
    pbs.grant("ncpus=1", walltime="00:00:59")
    pbs.start(pbs.chain("--items 400 --item-ms 5", "walltime=2")).finish()


def test_the_chain_keeps_the_options_of_qsub(pbs):
    given = "-A new one -q short -V -h -l select=1:mem=2gb,filesystems=home -W depend=afterok:3"
    pbs.grant("ncpus=1", more=f"Account_Name = new one\nSubmit_arguments = {given} -m ae job.pbs")
    script = program_chain(pbs, "select=1:mem=1gb,walltime=600", more="#PBS -A old -j oe -qworkq\n")
    pbs.start(script, env={"PBS_O_QUEUE": "short"}).finish(75)
    assert sorted(directives(pbs.submitted.read_text())) == [
        '-A "new one"',
        "-V",
        '-W group_list="a b"',
        "-j oe",
        "-l select=1:mem=2gb,filesystems=home",
        "-l walltime=600",
        "-m ae",
        "-q short",
    ]


def test_the_words_of_a_variable_are_no_options_of_the_next_job(pbs):
    """After `qsub -v ARGS="big.pqr -o big.dx -k 8" -m ae job.pbs`."""
    given = "ARGS=big.pqr -o big.dx -k 8"
    shown = f"Variable_List = PBS_O_HOST=pbs1,{given}\nSubmit_arguments = -v {given} -m ae job.pbs"
    pbs.grant("ncpus=1", more=shown)
    pbs.start(program_chain(pbs, more="#PBS -o job.log\n")).finish(75)
    found = directives(pbs.submitted.read_text())
    assert set(found[2:]) == {"-o job.log.1", f'-v "{given}"', "-m ae"}


def test_a_routed_job_goes_to_the_same_queue_and_each_job_has_its_own_log(pbs, run_once):
    pbs.answer(public_file("pbs/qstat-xf-routed-quoted-account.txt").read_text())
    (run_once.folder / "errors").mkdir()
    script = program_chain(pbs, more="#PBS -A old -q workq\n#PBS -o job.log -e errors\n")
    for count in [1, 2]:
        pbs.start(script, env={"PBS_O_QUEUE": "route"}).finish(75)
        script = pbs.submitted.read_text()
        account = r'-A "geo "\""17"\"" a,b"'
        assert set(directives(script)[2:]) == {f"-o job.log.{count} -e errors", account, "-q route"}


def test_a_full_queue_has_a_remedy_that_finishes_the_chain(pbs, run_once):
    """Under max_queued the running job counts. With block=true, qsub waits for its job."""
    pbs.grant("ncpus=1")
    variables = " ".join(f"{name}={pbs.inside[name]}" for name in pbs.inside if "PBS" in name)
    write_program(
        pbs.bin / "qsub",
        f'[ "$1 $2" = "-W block=true" ] && exec env {variables} bash "$3"\n'
        """echo "qsub: would exceed queue generic's per-user limit" >&2; exit 38""",
    )
    three_jobs = 'echo >>jobs; [ "$(wc -l <jobs)" = 3 ] || exit 75'
    message = pbs.start(program_chain(pbs, program=three_jobs)).finish(75).error()
    assert "would exceed" in message and "routing queue" in message
    rest = run_once.spawn(["bash", "-c", message.splitlines()[-1]], pbs.outside)
    rest.process.wait(120)
    assert (run_once.folder / "jobs").read_text() == "\n" * 3, rest.stderr
    assert run_once.json("saved/status.json")["state"] == "done"


def test_a_job_over_its_memory_stops_and_the_next_has_enough(pbs, run_once):
    """No cgroup holds the job to its 200 MiB."""
    pbs.grant("ncpus=1:mem=204800kb", select="1:ncpus=1:mem=200mb")
    script = pbs.chain("--items 800 --item-ms 5 --hold-mib 300", "select=1:mem=200mb,walltime=600")
    assert "stopped by the memory limit" in pbs.start(script).finish(75).stderr
    following = pbs.submitted.read_text()
    megabytes = int(directives(following)[0].split("mem=")[1].split("mb")[0])
    assert 300 < megabytes < 600
    pbs.grant(f"ncpus=1:mem={megabytes << 10}kb", select=f"1:ncpus=1:mem={megabytes}mb")
    assert "memory" not in pbs.start(following).finish().stderr


def test_a_job_over_its_memory_that_cannot_stop_is_told_once(run_once):
    options = ["--items", "600", "--item-ms", "5", "--hold-mib", "300", "--devices", "cpu:1"]
    job = run_once.triangle(*options, "--memory-limit", "200mb", "--events", "events.jsonl")
    actions = [event["action"] for event in run_once.events("memory_low")]
    assert actions.count("none") == 1 and "the job needs about" in job.stderr


def start(pbs, how, job, walltime):
    pbs.grant("ncpus=1", walltime=walltime)
    if how == "chain":
        return pbs.start(pbs.chain(job))
    pbs.node_file.touch()
    options = ["--devices=cpu:1", "--checkpoint=saved", "--events=events.jsonl"]
    return pbs.run.start_triangle(*job.split(), *options, env=pbs.inside)


@pytest.mark.parametrize("how", ["alone", "chain"])
def test_a_walltime_that_qalter_has_raised_is_followed(pbs, run_once, how):
    """The job would have stopped after 10 s."""
    job = start(pbs, how, "--items 2200 --item-ms 5", "00:00:13")
    run_once.await_progress(1e-9, job)
    pbs.grant("ncpus=1", walltime="01:00:00")
    job.finish()
    assert len(pbs.calls("qstat")) <= 4


def test_a_walltime_that_qalter_has_cut_is_followed_and_a_slow_server_holds_up_nothing(
    pbs, run_once
):
    job = start(pbs, "alone", ENDLESS, "00:00:09")
    run_once.await_progress(1e-9, job)
    pbs.grant("ncpus=1", walltime="01:00:00")
    wait_for(lambda: len(pbs.calls("qstat")) >= 2)
    slow = 'touch "$0.busy"; until [ -e "$0.free" ]; do sleep 0.05; done; cat "$0.txt"'
    write_program(pbs.bin / "slow", slow)
    (pbs.bin / "slow").replace(pbs.bin / "qstat")
    # After a suspension the job asks at once.
    signal_all(job, signal.SIGSTOP)
    time.sleep(2)
    signal_all(job, signal.SIGCONT)
    wait_for((pbs.bin / "qstat.busy").exists)
    seen = len(run_once.events("progress"))
    wait_for(lambda: len(run_once.events("progress")) > seen)
    pbs.grant("ncpus=1", walltime="00:00:05")
    (pbs.bin / "qstat.free").touch()
    assert "stopped by the walltime" in job.finish(75, timeout=60).stderr


def test_suspended_time_is_not_time_used(pbs, run_once):
    """The job would have stopped after 12 s."""
    job = start(pbs, "chain", "--items 300 --item-ms 5", "00:00:15")
    run_once.await_progress(1e-9, job)
    signal_all(job, signal.SIGSTOP)
    time.sleep(12)
    signal_all(job, signal.SIGCONT)
    assert "warning" not in job.finish().stderr


@pytest.mark.parametrize("command", ["app", "exec"])
def test_qdel_gives_one_plain_line_and_ends_the_chain(pbs, run_once, command):
    script = pbs.chain(f"{ENDLESS} --quiet", "walltime=600")
    if command == "exec":
        script = script.replace("hetrun-test-app", "hetrun").replace(ENDLESS, "exec")
        script = script.replace("--quiet", "--quiet -- sleep 100")
    job = pbs.start(script)
    wait_for(lambda: run_once.events("worker_started"))
    if command == "app":
        run_once.await_progress(1e-9, job)
    signal_all(job, signal.SIGTERM)
    (line,) = [line for line in job.finish(75).stderr.splitlines() if line.startswith("hetrun")]
    assert line.startswith("hetrun: stopped by SIGTERM") and not pbs.submitted.exists()
    assert command == "exec" or not run_once.events("worker_failed")


def test_a_worker_that_alone_is_told_to_end_is_replaced(run_once):
    options = ["--devices=cpu:1", "--checkpoint=saved", "--events=events.jsonl"]
    job = run_once.start_triangle(*ENDLESS.split(), *options)
    run_once.await_progress(1e-9, job)
    job.signal(run_once.events("worker_started")[0]["pid"], signal.SIGTERM)
    wait_for(lambda: len(run_once.events("worker_started")) == 2)
    assert "SIGTERM" in json.dumps(run_once.events("worker_failed"))
