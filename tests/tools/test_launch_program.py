"""Users' own programs under `launch --program` and `pbs --program`.

The hosts here are network namespaces on one machine, and the scheduler is Slurm with its PBS front
end, or a stand-in for PBS.
"""

import contextlib
import json
import os
import re
import signal
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from support import python
from support.harness import every_launcher, wait_for
from support.scheduler import StandIn, directives, write_program

QUICK = ["--devices=cpu:1", "--events=events.jsonl", "--checkpoint-interval=0.1"]
# Its terms take time but no CPU: item[1] microseconds each, and more while a file `hold` exists.
PRELUDE = """
import os, sys, time
import numpy as np
import hetrun

nap = hetrun.Kernel('''int usleep(unsigned), access(const char *, int);
real term(const real *item, long j) {
    if (j == 0) usleep(item[1] + (access("hold", 0) == 0 ? 20000 : 0));
    return cos(item[0] * (j + 1));
}''')

def cosines(x, seconds):
    return nap((x, np.full(len(x), 1e6 * seconds / len(x))), outputs=3)

def finish(result):
    if hetrun.rank() == 0:
        np.save("result.npy", result)
"""
ONE_SUM = "finish(cosines(np.linspace(0, 1, 3000), float(sys.argv[1])))"
# Each sum is fed from the last, and a run may be told to pause before some sum. Only rank 0 says
# that it has paused: a slower rank could say so again after the test has removed the file.
MANY_SUMS = """
x = np.linspace(0, 1, 200)
for step in range(int(sys.argv[1])):
    if os.path.exists(f"pause-{step}"):
        if hetrun.rank() == 0:
            open(f"at-{step}", "w").close()
        while os.path.exists(f"pause-{step}"):
            time.sleep(0.01)
    x = x + cosines(x, float(sys.argv[2]))[0] / 2000
finish(x)
"""
needs_path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def one_sum():
    return np.cos(np.outer([1, 2, 3], np.linspace(0, 1, 3000))).sum(axis=1)


def many_sums(steps):
    x = np.linspace(0, 1, 200)
    for _ in range(steps):
        x = x + np.cos(x).sum() / 2000
    return x


def assert_result(folder, expected):
    assert np.load(folder / "result.npy") == pytest.approx(expected, rel=1e-11)


def script(run, body, *arguments):
    """Writes script.py, and returns the last words of a launch that runs it."""
    (run.folder / "script.py").write_text(PRELUDE + textwrap.dedent(body))
    return ["--program", "--", "python", "script.py", *arguments]


def variables(run):
    return {**python.environment(run.mpi), **needs_path, "OPENBLAS_NUM_THREADS": "1"}


def launch(run, *words):
    return run.launch(*words, env=variables(run))


def shell(line, *arguments):
    return ["--program", "--", "sh", "-c", line, *arguments]


def programs(job):
    """The ID of each rank's program, which is the child of its monitor."""
    found = {}
    for pid in job.pids():
        # A helper process, such as a launcher's, may end meanwhile.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:2] == [b"script.py"]:
                text = Path(f"/proc/{pid}/environ").read_bytes()
                found[int(re.search(rb"(?:OMPI_COMM_WORLD|PMI)_RANK=(\d+)", text)[1])] = pid
    return found


def await_save(run, starts=1):
    """Waits until the program's start with that number has saved some of a sum."""

    def has_saved():
        names = [event["event"] for event in run.events()]
        launched = [at for at, name in enumerate(names) if name == "job_launched"]
        return len(launched) >= starts and "checkpoint_saved" in names[launched[starts - 1] :]

    wait_for(has_saved)


def resumed(run):
    return [event["resumed_share"] for event in run.events("generation_started")]


def names(run):
    return sorted(path.name for path in run.folder.iterdir())


@every_launcher
def test_one_long_sum_survives_a_lost_rank_and_a_lost_master(run):
    (run.folder / "hold").touch()
    job = launch(run, "-n3", *QUICK, *script(run, ONE_SUM, 0.5))
    for starts, rank in [(1, 2), (2, 0)]:
        await_save(run, starts)
        job.signal(programs(job)[rank], signal.SIGKILL)
    await_save(run, 3)
    (run.folder / "hold").unlink()
    job.finish()
    assert_result(run.folder, one_sum())
    for lost, rank in zip(run.events("job_lost"), [2, 0], strict=True):
        assert f"SIGKILL on rank {rank}" in lost["cause"]
    assert 0 == resumed(run)[0] < resumed(run)[1] < resumed(run)[2]
    assert names(run) == ["events.jsonl", "result.npy", "script.py"]


def test_one_long_sum_takes_three_walltimes_through_a_real_qsub(login, run_once):
    """Each job stops within 12 s, so two jobs on two nodes cannot do 49 s of work."""
    login.env |= {**python.environment(run_once.mpi), "OMPI_MCA_odls_base_sigkill_timeout": "0"}
    words = script(run_once, ONE_SUM, 49)
    words[2] = sys.executable
    resources = ["--nodes=2", "--ncpus=1", "--mem=2gb", "--walltime=15", "--events=events.jsonl"]
    login.submit(*resources, *words)
    logs = login.drain(240)
    assert len(logs) >= 3, logs
    assert_result(login.folder, one_sum())
    for count, (number, log) in enumerate(logs.items(), 1):
        is_last = count == len(logs)
        assert (f"resubmitted as {number + 1} " in log) != is_last, logs
        assert f"ExitCode={0 if is_last else 75}:0" in login.job(number)
    assert resumed(run_once) == sorted(set(resumed(run_once)))
    assert {event["host"] for event in run_once.events("worker_started")} == {"node1", "node2"}
    assert not list(login.folder.glob("*hetrun-checkpoint*"))


@every_launcher
def test_finished_sums_are_not_computed_again(run):
    """After the loss each sum is so slow that computing it would start a generation."""
    (run.folder / "pause-29").touch()
    words = script(run, MANY_SUMS, 30, 0)
    job = launch(run, "-n2", *QUICK, "--max-restarts=0", *words)
    wait_for((run.folder / "at-29").exists)
    job.signal(programs(job)[1], signal.SIGKILL)
    assert "out of restarts" in job.finish(1).stderr
    (run.folder / "hold").touch()
    (run.folder / "at-29").unlink()
    generations = resumed(run)
    job = launch(run, "-n3", *QUICK, "--max-restarts=0", *words)
    wait_for((run.folder / "at-29").exists)
    assert resumed(run) == generations
    for name in ["hold", "pause-29", "at-29"]:
        (run.folder / name).unlink()
    job.finish()
    assert_result(run.folder, many_sums(30))
    assert names(run) == ["events.jsonl", "result.npy", "script.py"]


def test_a_changed_program_gets_no_stale_result(run_once):
    body = "print(cosines(np.arange(5.0) * {}, 0)[0]); sys.exit(3)"
    for factor in [1, 2, 1]:
        job = launch(run_once, *script(run_once, body.format(factor))).finish(3)
        assert float(job.stdout) == pytest.approx(np.cos(np.arange(5) * factor).sum())


def chain(run, words, walltime):
    return StandIn(run).follow_chain(words, walltime, variables(run))


def test_many_sums_get_on_from_walltime_to_walltime(run_once):
    """The job has neither the PATH nor the PYTHONPATH with which it was submitted."""
    logs = chain(run_once, script(run_once, MANY_SUMS, 24, 0.52), 15)
    assert len(logs) >= 2 and "warning" not in "".join(logs), logs
    assert_result(run_once.folder, many_sums(24))


def test_a_chain_ends_if_the_programs_own_code_takes_the_walltime(run_once):
    words = script(run_once, "cosines(np.ones(9), 0); time.sleep(600)")
    logs = chain(run_once, words, walltime=5)
    assert len(logs) <= 2 and "not resubmitted: it has saved no new work" in logs[-1], logs


@pytest.mark.parametrize(
    "x,options,warning",
    [
        (
            "np.full(9, step)",
            ["--results-limit=9k"],
            "could not be kept take longer than a walltime",
        ),
        ("np.random.random(9)", [], "it starts over in each job"),
    ],
    ids=["over-the-limit", "no-seed"],
)
def test_a_second_run_that_gets_no_further_is_told_why(run_once, x, options, warning):
    """The walltime is the program's own here, and is over as soon as it begins."""
    body = f"""
        for step in range(5):
            cosines({x}, 0)
        with hetrun.Runtime(walltime=1e-6):
            cosines(np.ones(9), 0)
    """
    words = [*options, *script(run_once, body)]
    assert warning not in launch(run_once, *words).finish(75).stderr
    assert warning in launch(run_once, *words).finish(75).stderr


def test_a_map_that_was_stopped_continues_and_leaves_nothing_behind(run_once):
    body = """
        def square(x):
            open(f"ran-{x}", "a").write("x")
            while x == 5 and os.path.exists("hold"):
                time.sleep(0.01)
            return x * x
        print(sum(hetrun.map(square, range(3))) + sum(hetrun.map(square, range(3, 9))))
    """
    (run_once.folder / "hold").touch()
    words = ["--devices=cpu:1", *script(run_once, body)]
    job = launch(run_once, *words)
    ran = run_once.folder / "ran-5"
    wait_for(lambda: ran.exists() and ran.read_text())
    job.process.send_signal(signal.SIGTERM)
    job.finish(75)
    (run_once.folder / "hold").unlink()
    assert launch(run_once, *words).finish().stdout == "204\n"
    assert [(run_once.folder / f"ran-{x}").read_text() for x in [0, 2, 5, 8]] == [
        "x",
        "x",
        "xx",
        "x",
    ]
    assert not list(run_once.folder.glob("hetrun-checkpoint*"))


def test_a_sum_that_is_made_twice_gets_both_its_results_back(run_once):
    """The term stands for a sum whose last bits differ from call to call."""
    body = """
        noise = hetrun.Kernel('''long random(void);
        real term(const real *item, long j) { return random(); }''')
        print([noise(np.ones(1), outputs=1)[0] for _ in range(3)])
        sys.exit(3)
    """
    words = ["--devices=cpu:1", "--events=events.jsonl", *script(run_once, body)]
    first = launch(run_once, *words).finish(3).stdout
    computed = len(run_once.events("sum_finished"))
    assert len(set(first[1:-2].split(", "))) == 3
    assert launch(run_once, *words).finish(3).stdout == first
    assert len(run_once.events("sum_finished")) == computed


def test_a_lost_rank_and_a_failure_under_srun(login):
    (login.folder / "rank").write_text(
        "[ $SLURM_PROCID = 0 ] && exec sleep 600\n"
        "[ -e killed ] && exit 3\ntouch killed; kill -9 $$\n"
    )
    words = ["launch", "--mpirun=srun", "--program", "--", "sh", "rank"]
    log = login("salloc", "-N2", "hetrun", *words, code=3).stderr
    assert "SIGKILL on rank 1 (node2); restart 1 of 3" in log and "restart 2" not in log


def test_a_program_with_files_of_its_own_is_resubmitted_on_75(run_once):
    line = 'echo >>count; test "$(wc -l <count)" = 3 || exit 75'
    logs = chain(run_once, shell(line), walltime=600)
    assert ["resubmitted as" in log for log in logs] == [True, True, False]
    assert names(run_once) == ["count"]


@every_launcher
@pytest.mark.parametrize(
    "line,code,cause",
    [
        ("exit 0", 0, None),
        ("test $RANK = 1 && exit 3; exec sleep 600", 3, "exited with 3 on rank 1"),
        ("ulimit -c 0; kill -SEGV $$", 139, "ended by SIGSEGV"),
    ],
)
def test_a_program_that_ends_by_itself_is_not_started_again(run, line, code, cause):
    line = f"RANK=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}; {line}"
    job = run.launch("-n2", "--events=events.jsonl", *shell(line)).finish(code)
    assert len(run.events("job_launched")) == 1 and names(run) == ["events.jsonl"]
    assert cause in job.error() if cause else job.stderr == ""


def test_an_exception_on_one_rank_is_no_loss(run):
    body = "x = np.ones(9); cosines(x, 0); 1 / (1 - hetrun.rank()); cosines(x, 0)"
    job = launch(run, "-n2", *QUICK, *script(run, body)).finish(1)
    assert "ZeroDivisionError" in job.stderr and len(run.events("job_launched")) == 1


@every_launcher
def test_a_rank_may_still_write_after_another_has_exited_with_75(run):
    line = 'test "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" = 1 || { sleep 2; touch restart; }; exit 75'
    job = run.launch("-n2", "--checkpoint=saved", *shell(line)).finish(75)
    assert (run.folder / "restart").exists() and "stopped by the program" in job.stderr
    assert run.json("saved/status.json")["stopped_by"] == "program"


@pytest.mark.parametrize("how", ["SIGTERM", "SIGUSR1", "the stop file"])
def test_a_stopped_program_saves_and_the_same_command_continues(run_once, how):
    """The program takes the stop for the end of its work, and exits with 0."""
    body = f"try:\n    {ONE_SUM}\nexcept hetrun.Stopped:\n    pass"
    words = ["-n2", *QUICK[:2], "--checkpoint=saved", *script(run_once, body, 0.5)]
    (run_once.folder / "hold").touch()
    job = launch(run_once, *words)
    run_once.await_progress(0.003, job)
    if how.startswith("SIG"):
        job.process.send_signal(getattr(signal, how))
    else:
        (run_once.folder / "saved/stop").touch()
    assert f"stopped by {how}; the same command continues" in job.finish(75).stderr
    (run_once.folder / "hold").unlink()
    launch(run_once, *words).finish()
    assert resumed(run_once)[1] > 0
    assert_result(run_once.folder, one_sum())
    assert run_once.json("saved/status.json")["state"] == "done"
    assert not [*run_once.folder.glob("saved/sum*"), *run_once.folder.glob("saved/hetrun*")]


@every_launcher
def test_a_program_that_makes_no_call_gets_the_signal_and_time_for_it(run):
    line = 'trap "sleep 1; touch restart; exit 0" TERM; touch ready; while :; do sleep 0.1; done'
    job = run.launch(*shell(line))
    wait_for((run.folder / "ready").exists)
    job.process.send_signal(signal.SIGTERM)
    job.finish(75)
    assert (run.folder / "restart").exists()


def test_a_long_stretch_outside_hetrun_is_no_silence_but_a_frozen_rank_is(run_once):
    (run_once.folder / "pause-1").touch()
    options = ["-n2", *QUICK, "--heartbeat-timeout=2"]
    job = launch(run_once, *options, *script(run_once, MANY_SUMS, 2, 0))
    wait_for((run_once.folder / "at-1").exists)
    job.signal(programs(job)[1], signal.SIGSTOP)
    wait_for(lambda: run_once.events("job_lost"))
    (run_once.folder / "pause-1").unlink()
    job.finish()
    (lost,) = run_once.events("job_lost")
    assert re.fullmatch(r"rank 1 \(.*\) has been silent for 3 s", lost["cause"])
    assert_result(run_once.folder, many_sums(2))


@every_launcher
def test_a_host_is_killed_one_is_added_and_one_is_cut_off(run, network, monkeypatch):
    """The other hosts get the launch's variables only from hetrun, as over ssh."""
    for name, value in variables(run).items():
        monkeypatch.setenv(name, value)
    for host in [2, 3, 4]:
        (run.folder / f"h{host}.sh").write_text("unset PYTHONPATH; PATH=/usr/sbin:/usr/bin:/bin\n")
    (run.folder / "hold").touch()
    network.list_hosts(1, 2, 3)
    job = network.launch("--max-restarts=2", *QUICK[1:], *script(run, ONE_SUM, 0.5))
    await_save(run)
    network.kill(3, job)
    await_save(run, 2)
    network.list_hosts(1, 2, 3, 4)
    await_save(run, 3)
    network.cut_off(2)
    await_save(run, 4)
    (run.folder / "hold").unlink()
    assert job.process.wait(120) == 0, job.stderr
    hosts = [[int(name[-1]) for name in start["hosts"]] for start in run.events("job_launched")]
    assert hosts == [[1, 2, 3], [1, 2], [1, 2, 4], [1, 4]]
    assert resumed(run) == sorted(set(resumed(run))) and not programs(job)
    assert_result(run.folder, one_sum())


def test_a_start_that_hangs_runs_into_its_timeout(run_once):
    mpirun = run_once.folder.parent / "mpirun"
    write_program(mpirun, f'[ "$1" = --version ] && exec {run_once.mpi.mpirun} "$1"; sleep 600')
    options = ["--mpirun", mpirun, "--start-timeout=0.5", "--max-restarts=1"]
    job = run_once("launch", *options, "--program", "--", "true", code=1)
    assert job.stderr.count("the program has not started") == 2 and not names(run_once)


def test_the_run_options_reach_a_program_that_changes_its_folder(run_once):
    body = """
        os.mkdir("deep"); os.chdir("deep")
        with hetrun.Runtime(checkpoint="own", chunk=3) as runtime:
            print([device.label for device in runtime.devices])
            cosines(np.ones(9), 0)
    """
    options = ["--devices=cpu:1,cpu:1", "--chunk=5", "--report=report.json"]
    job = launch(run_once, *options, *script(run_once, body)).finish()
    assert job.stdout == "['cpu:1', 'cpu:1']\n"
    assert "own is passed over" in job.stderr and "program sets chunk=3" in job.stderr
    assert run_once.json("report.json")["state"] == "done"
    assert not list((run_once.folder / "deep").iterdir())


def test_each_group_of_a_split_communicator_keeps_its_own_sums(run_once):
    body = """
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank
        with hetrun.Runtime(MPI.COMM_WORLD.Split(rank), devices="cpu:1"):
            sums = [cosines(np.ones(500) * factor, 0.3)[0] for factor in [1, rank + 2]]
        np.save(f"{rank}.npy", sums)
        MPI.COMM_WORLD.barrier()
        sys.exit(int(open("code").read()))
    """
    for code in [4, 0]:
        (run_once.folder / "code").write_text(str(code))
        launch(run_once, "-n2", "--events=events.jsonl", *script(run_once, body)).finish(code)
        for rank in [0, 1]:
            expected = 500 * np.cos([1, rank + 2])
            assert np.load(run_once.folder / f"{rank}.npy") == pytest.approx(expected)
        assert len(run_once.events("sum_finished")) == 4
    assert not list(run_once.folder.glob("hetrun-checkpoint*"))


@every_launcher
def test_the_arguments_reach_the_program_byte_for_byte(run):
    words = ["", "a b", "it's", '"$(touch ran)"', ":", "--mca", "--devices", "-n", "--", "x\n#PBS"]
    code = "import json, sys; json.dump(sys.argv[1:], open('words.json', 'w'))"
    command = ["--program", "--", sys.executable, "-c", code, *words]
    run.launch(*command).finish()
    assert run.json("words.json") == words
    (run.folder / "words.json").unlink()
    pbs = StandIn(run)
    text = run("pbs", "--dialect=openpbs", *command).stdout
    assert "--devices cpu" in text
    pbs.start(text, ranks=1).finish()
    assert json.loads((run.folder / "words.json").read_text()) == words
    assert names(run) == ["words.json"]


def test_a_program_has_no_rank_for_a_master(run_once):
    resources = ["--nodes=2", "--ncpus=8", "--ranks-per-node=4", "--dialect=openpbs"]
    text = run_once("pbs", *resources, "--program", "--", "true").stdout
    assert "-l select=1:ncpus=8:mpiprocs=4+1:ncpus=8:mpiprocs=4" in directives(text)
    (run_once.folder / "hosts").write_text("localhost\n")
    job = run_once.launch("--hostfile=hosts", "--ranks-per-node=2", *shell("echo rank"))
    assert job.finish().stdout == "rank\n" * 2


def test_a_second_launch_is_refused_and_no_process_outlives_a_killed_one(run_once):
    words = shell("touch ready; exec sleep 600")
    job = run_once.launch(*words)
    wait_for((run_once.folder / "ready").exists)
    assert "another job" in run_once.launch(*words).finish(2).error()
    job.process.kill()
    job.finish(None)


@pytest.mark.parametrize(
    "arguments,cause",
    [
        ("launch --program -- missing", "cannot run missing: it is not on the PATH"),
        ("launch --program -- text", "put ./ before it"),
        ("launch --program -- ./text", "it is not an executable file"),
        ("pbs --submit --program -- ./missing", "there is no such file"),
        ("launch --program --enable-tensor-offload -- true", "offload has no effect on a program"),
        ("pbs --program --enable-tensor-offload -- true", "offload has no effect on a program"),
        ("launch --program --hostfile text --deadline 60 -- true", "--deadline needs an app"),
        ("pbs --program --deadline 60 -- true", "--deadline has no effect"),
        ("launch --results-limit 1gb -- ep", "--program"),
        ("launch -- python script.py", "hetrun launch --program -- COMMAND"),
    ],
)
def test_what_cannot_work_is_refused_by_name(run_once, arguments, cause):
    (run_once.folder / "text").write_text("localhost\n")
    assert cause in run_once(*arguments.split(), code=2).error()
    assert names(run_once) == ["text"]
