"""What hetrun makes of the launcher that started it, and what `launch` tells one."""

import json
import os
import shutil
import signal

import pytest

from support.harness import (
    BUILDS,
    OPEN_MPI_5,
    OPEN_MPI_UCX,
    ROOT,
    Mpi,
    every_launcher,
    require,
    under,
    wait_for,
)
from support.scheduler import write_program

CPUS = sorted(os.sched_getaffinity(0))
LAST = CPUS[-1]
EP = ["ep", "--class", "S", "--report", "report.json"]
SIZES = ["--nodes", "2", "--ncpus", "2", "--mem", "1gb", "--walltime", "60"]
OPEN_MPI, HYDRA = (
    next((mpi for mpi in BUILDS if mpi.name == name), Mpi(name, None, ROOT))
    for name in ["openmpi", "mpich"]
)
# A rank whose launcher has gone. It would wait in MPI_Init, or fail there.
ORPHANS = {
    "Open MPI": {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_RANK": "0"},
    "Hydra": {"MPI_LOCALNRANKS": "4", "PMI_RANK": "0", "PMI_SIZE": "4", "PMI_FD": "99"},
    "srun": {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"},
}


def node_cpus(job):
    return [sorted(node["cpus"]) for node in json.loads(job.finish().stdout)["nodes"]]


def threads(run):
    return sum(device["threads"] for device in run.json("report.json")["devices"])


@under(OPEN_MPI, OPEN_MPI_5)
def test_the_transport_of_a_parameter_file_is_used(run):
    env = {**OPEN_MPI_UCX.env, "OMPI_MCA_btl": None, "OMPI_MCA_pml_base_verbose": "10"}
    said = run(*EP, ranks=2, env=env).stderr
    assert said.count("select: component ucx selected") == 2, said


@pytest.mark.parametrize(
    "run,words",
    [
        (OPEN_MPI, f"--cpu-set {LAST} --bind-to core:overload-allowed"),
        (OPEN_MPI, "--rankfile ranks"),
        (OPEN_MPI_5, f"--cpu-set {LAST} --oversubscribe"),
        (OPEN_MPI_5, f"--map-by pe-list={LAST}:oversubscribe"),
        (OPEN_MPI_5, "--map-by rankfile:file=ranks --bind-to core:overload-allowed"),
        (HYDRA, f"-bind-to user:{LAST},{LAST}"),
    ],
    indirect=["run"],
    ids=str,
)
def test_cpus_that_the_user_has_excluded_stay_unused(run, words):
    (run.folder / "ranks").write_text("".join(f"rank {n}=localhost slot={LAST}\n" for n in [0, 1]))
    command = [*run.mpi.launcher(2, *words.split()), run.program(), "devices", "--json"]
    assert node_cpus(run.spawn(command)) == [[LAST]]


@under(OPEN_MPI, OPEN_MPI_5, HYDRA)
def test_cpus_that_a_wrapper_has_excluded_stay_unused(run):
    bound = [*run.mpi.launcher(2, "--bind-to", "none"), "taskset", "-c", LAST]
    assert node_cpus(run.spawn([*bound, run.program(), "devices", "--json"])) == [[LAST]]


@under(HYDRA)
def test_cpus_that_hydras_file_of_options_has_excluded_stay_unused(run):
    (run.folder / "job").write_text(f"-np 1 -bind-to user:{LAST} {run.program()} devices --json\n")
    assert node_cpus(run.spawn([run.mpi.mpirun, "-configfile", "job"])) == [[LAST]]


@under(OPEN_MPI_5)
def test_cpus_that_a_parameter_file_has_excluded_stay_unused(run):
    (run.folder / ".prte").mkdir()
    (run.folder / ".prte/mca-params.conf").write_text(f"hwloc_default_cpu_list = {LAST}\n")
    env = {"HOME": str(run.folder)}
    assert node_cpus(run.start("devices", "--json", ranks=1, env=env)) == [[LAST]]
    run.launch("-n", "1", "--", *EP, env=env).finish()
    assert threads(run) == 1


@under(OPEN_MPI_5)
@pytest.mark.parametrize("words,cpus", [("", CPUS), (f"--cpu-set {LAST}", [LAST])])
def test_other_hosts_go_by_the_command_line_on_the_first(run, network, words, cpus):
    agent, on_first = network.reach()
    launcher = run.mpi.launcher(2, *agent[:3], "-H", "10.77.0.1,10.77.0.2", *words.split())
    job = run.spawn([*on_first, *launcher, run.program(), "devices", "--json"])
    assert node_cpus(job) == [cpus, cpus]


@every_launcher
def test_launch_has_no_rank_bound(run):
    mask = 'grep Cpus_allowed_list /proc/self/status >>masks; exec "$@"'
    # It runs each rank through that script. The rank's program is the only word with a slash.
    wrap = f"""for word; do shift; [[ $word != /* ]] || set -- "$@" sh -c '{mask}' sh
        set -- "$@" "$word"; done; exec {run.mpi.mpirun} "$@" """
    write_program(run.folder / "mpirun", wrap)
    run("launch", "--mpirun", "./mpirun", "--checkpoint=saved", "--", *EP)
    with open("/proc/self/status") as status:
        own = [line for line in status if line.startswith("Cpus_allowed_list")]
    assert (run.folder / "masks").read_text() == own[0] * 2


@every_launcher
def test_launch_passes_on_the_users_binding(run):
    """The first is what the scripts of earlier releases give."""
    listed = f"-bind-to user:{LAST}" if run.mpi.name == "mpich" else f"--cpu-set {LAST}"
    for words, expected in [("--bind-to none", len(CPUS)), (listed, 1)]:
        options = [f"--mpirun-arg={word}" for word in words.split()]
        run.launch("-n", "1", *options, "--", *EP, "--devices", "cpu").finish()
        assert threads(run) == expected


def test_job_scripts_hold_no_launchers_words(run_once):
    scripts = [path.read_text() for path in (ROOT / "pbs").iterdir()]
    for dialect in ["openpbs", "torque", "slurm"]:
        scripts.append(run_once("pbs", "--dialect", dialect, *SIZES, "--", *EP).stdout)
    assert all("hetrun" in text and "--mpirun" not in text for text in scripts)


@under(HYDRA)
def test_hydras_ranks_find_each_other_by_its_port(run):
    job = run.spawn([*run.mpi.launcher(3, "-pmi-port"), run.program(), "devices", "--json"])
    assert {device["rank"] for device in json.loads(job.finish().stdout)["devices"]} == {1, 2}


@under(OPEN_MPI)
def test_hydras_port_is_no_way_to_start_another_mpis_ranks(run):
    require(HYDRA.mpirun, "MPICH")
    job = run.spawn([*HYDRA.launcher(3, "-pmi-port"), run.program(), *EP])
    assert "that MPI's own mpirun" in job.finish(2).error() and not list(run.folder.iterdir())


@pytest.mark.parametrize(
    "env",
    [
        {"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "4"},
        {"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "4", "SLURM_STEP_NUM_TASKS": "1"},
        {"ALPS_APP_PE": "0"},
    ],
)
def test_a_rank_of_an_unknown_launcher_does_not_do_the_whole_job(run, env):
    env = {**env, "OMPI_MCA_ess_singleton_isolated": "1"}
    assert "a launcher that hetrun does not know" in run(*EP, env=env, code=2).error()
    second = run(*EP, env={**env, next(iter(env)): "1"})
    assert second.stdout + second.stderr == "" and not list(run.folder.iterdir())


@pytest.mark.parametrize("command", [["launch"], ["pbs", *SIZES]])
def test_an_unknown_launcher_is_refused_before_it_starts_anything(run_once, command):
    fake = run_once.folder.parent / "prun"
    write_program(fake, '[ "$*" = --version ] && echo "prun 3.1" || touch started')
    message = run_once(*command, "--mpirun", fake, "--", *EP, code=2).error()
    assert all(part in message for part in ["does not know", "prun 3.1", "Hydra", "PALS"])
    assert not list(run_once.folder.iterdir())


def test_a_host_is_not_left_out_for_a_race_in_the_launcher(run_once):
    """Where probes overlap, Open MPI 4 may fail to make its session folder."""
    run = run_once
    (run.folder / "hosts").write_text("localhost\n")
    death = "touch died; echo '  orte_session_dir failed' >&2; exit 1"
    once = f'[ "$*" = --version ] || [ -e died ] || {{ {death}; }}'
    write_program(run.folder / "mpirun", f'{once}; exec {run.mpi.mpirun} "$@"')
    options = ["--mpirun", "./mpirun", "--hostfile", "hosts", "--node-timeout", "1"]
    assert "left out" not in run("launch", *options, "--", *EP).stderr
    assert (run.folder / "died").exists()


def test_a_short_job_runs_once_under_a_launcher_that_is_late_to_read_its_input(run):
    """Hydra dies of SIGPIPE if it reads end-of-file only after the job has ended."""
    (run.folder / "hosts").write_text("localhost\n")
    late = '[ "$*" != --version ] && timeout 0.5 cat && kill -PIPE $$'
    write_program(run.folder / "mpirun", f'{run.mpi.mpirun} "$@"; code=$?; {late}; exit $code')
    launch = ["launch", "--mpirun", "./mpirun", "--hostfile", "hosts", "--node-timeout", "1"]
    # Both jobs read their stdin, which must end for them all the same.
    job = run(*launch, "--program", "--", "sh", "-c", "cat; echo ran >>runs")
    assert (run.folder / "runs").read_text() == "ran\n" and "warning" not in job.stderr
    job = run(*launch, "--", "coulomb", "/dev/fd/0", code=2)
    assert "/dev/fd/0" in job.error() and "warning" not in job.stderr


def test_pbs_takes_a_launcher_that_only_the_nodes_have(run_once):
    assert (
        "--mpirun=/absent/mpiexec"
        in run_once("pbs", *SIZES, "--mpirun", "/absent/mpiexec", "--", *EP).stdout
    )


@under(HYDRA)
def test_launch_takes_mpiexec_where_there_is_no_mpirun(run):
    folder = run.folder.parent / "bin"
    folder.mkdir()
    env = {"PATH": str(folder)}
    assert "no mpirun, mpiexec or srun" in run("launch", "--", *EP, env=env, code=2).error()
    (folder / "mpiexec").write_text(f'#!{shutil.which("sh")}\nexec {run.mpi.mpirun} "$@"\n')
    (folder / "mpiexec").chmod(0o755)
    run("launch", "--", *EP, env=env)
    assert [device["rank"] for device in run.json("report.json")["devices"]] == [1]


@pytest.mark.parametrize("launcher", ORPHANS)
def test_tools_start_no_mpi(run, launcher):
    shutil.copy(ROOT / "tests/fixtures/report-v1.json", run.folder / "run.json")
    # Open MPI then fails as it starts.
    env = {**ORPHANS[launcher], "OMPI_MCA_pml": "none"}
    # In a rank's script, as opposed to being the rank.
    script = {"env": env, "prefix": ["sh", "-c", '"$@"; exit', "sh"]}
    for words in ["--help", "--version", "ep -h", "plan -- ep -h", "man", "completions bash"]:
        assert "hetrun" in run(*words.split(), **script).stdout
    assert json.loads(run("history", "--json", **script).stdout) == []
    run("report", "run.json", "-o", "run.html", **script)
    assert (run.folder / "run.html").exists()
    assert "'--jsn'" in run("history", "--jsn", code=2, **script).error()
    for command in [["launch"], ["pbs", *SIZES]]:
        assert "run it alone" in run(*command, "--", *EP, code=2, **script).error()


@every_launcher
def test_a_rank_may_run_tools_before_its_job(run):
    script = '"$0" --version >>versions && "$0" history >/dev/null && exec "$0" "$@"'
    run.spawn([*run.mpi.launcher(2), "sh", "-c", script, run.program(), *EP]).finish()
    assert (run.folder / "versions").read_text().count("hetrun") == 2
    assert [device["rank"] for device in run.json("report.json")["devices"]] == [1]


@pytest.mark.parametrize("words,code", [("--version", 0), ("launch -- ep --clas S", 2)])
def test_32_copies_of_a_tool_answer_once_and_end(run, words, code):
    """Open MPI 4 may hang where ranks exit without MPI, above all if its output is a pipe."""
    piped = ["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | cat', "bash"]
    for _ in range(3):
        said = run.start(*words.split(), ranks=32, prefix=piped).finish(code, timeout=60).stdout
        assert said.count("'--clas'" if code else "hetrun") == 1, said


def launch_through_a_wrapper(run):
    """The site's script does not `exec` the launcher."""
    write_program(run.folder / "wrapper", f'{run.mpi.mpirun} "$@"; exit')
    job = ["--items", "9999", "--item-ms", "5", "--checkpoint=saved", "--events=events.jsonl"]
    words = ["launch", "--mpirun", "./wrapper", "--", *job, "--devices=cpu:1"]
    running = run.start_triangle(*words, env={"OMPI_MCA_odls_base_sigkill_timeout": "1"})
    run.await_progress(0.01, running)
    return running


def test_a_job_behind_a_wrapper_saves_at_qdel(run):
    job = launch_through_a_wrapper(run)
    for pid in sorted(job.pids()):
        job.signal(pid, signal.SIGTERM)
    job.finish(75)
    assert run.json("saved/status.json")["saved"] > 0


def test_a_job_behind_a_wrapper_does_not_outlive_its_launch(run):
    job = launch_through_a_wrapper(run)
    job.process.kill()
    wait_for(lambda: not job.pids(), 10)


def test_the_output_that_a_stopped_launcher_holds_is_not_lost(run):
    script = "until [ -e go ]; do sleep 0.05; done; echo answer"
    words = ["--events=events.jsonl", "--devices=cpu:1", "--", "exec", "--", "sh", "-c", script]
    job = run.launch(*words)
    wait_for(lambda: run.events("worker_started"))
    job.signal(run.events("job_launched")[0]["pid"], signal.SIGSTOP)
    (run.folder / "go").touch()
    assert job.finish().stdout == "answer\n"


@under(OPEN_MPI_5)
def test_a_job_that_cannot_record_its_end_runs_once(run):
    words = ["--checkpoint=scratch/saved", "--devices=cpu:1", "--", "exec", "--"]
    assert run.launch(*words, "sh", "-c", "mv scratch gone; echo ran").finish().stdout == "ran\n"
