"""The start and the end of a job with GPUs, on the stand-in for the driver.

The stand-in holds a step until a file appears, so these tests show an order, and time nothing.
"""

import json
import os
import signal

import numpy as np
import pytest

from support.harness import wait_for

GRID = ["--origin=-20,-20,-20", "--counts=8,8,20", "--spacing=2", "--reproducible"]
RECORDS = ["--report", "report.json", "--events", "events.jsonl"]
ITEMS = 600
STOPPED = 75


def pids(run, call):
    """The process of each such line in the stand-in's log."""
    path = run.folder / "log"
    lines = path.read_text().splitlines() if path.exists() else []
    return [int(line.split()[0]) for line in lines if line.split()[2:3] == [call]]


def devices(run):
    return run.json("report.json")["devices"]


@pytest.fixture
def held(stand_in):
    """The environment in which a step of the driver waits for the file `go`."""
    return lambda step: {**stand_in, "STAND_IN_LOG": "log", "STAND_IN_HOLD": f"{step}:go"}


def start_chain(run, rounds, item_ms, *options, **settings):
    """The iterative test app, whose items take that long on a CPU and next to no time on a GPU."""
    (run.folder / "bytes").write_bytes(bytes(n % 251 for n in range(ITEMS)))
    words = ["bytes", "--gpu", f"--rounds={rounds}", f"--item-ms={item_ms}", *RECORDS, *options]
    return run.start(*words, program="hetrun-test-rounds", **settings)


def is_chain_right(run, rounds):
    values, places, state = np.arange(ITEMS) % 251, np.arange(ITEMS) % 3, 1
    for _ in range(rounds):
        items = values + state
        sums = [int(items @ (places + j)) for j in [1, 2]]
        state = sums[1] % 1009
    return run.json("report.json")["result"] == {"sum": sums, "items": items.tolist()}


@pytest.mark.parametrize(
    "request_,ranks,gpus",
    [("auto", None, 1), ("auto", 3, 1), ("gpu", 3, 1), ("gpu", None, 2), ("cuda:1,cpu", 3, 1)],
)
def test_each_worker_starts_the_driver_once_and_has_its_context_before_the_input(
    run_once, stand_in, molecule, request_, ranks, gpus
):
    run = run_once
    os.mkfifo(run.folder / "in.pqr")
    (run.folder / "locks").mkdir()
    env = {**stand_in, "STAND_IN_LOG": "log", "STAND_IN_EXCLUSIVE": "locks"}
    env["STAND_IN_GPUS"] = "2" if gpus == 2 or "cuda:1" in request_ else "1"
    words = ["coulomb", "in.pqr", *GRID, "-o", "map.npy", "--devices", request_, *RECORDS]
    job = run.start(*words, "--schedule=static", ranks=ranks, env=env)
    wait_for(lambda: len(pids(run, "cuDevicePrimaryCtxRetain")) == gpus)
    (run.folder / "in.pqr").write_text(molecule.read_text())
    job.finish()
    workers = sorted(e["pid"] for e in run.events("worker_started") if e["kind"] == "cuda")
    assert sorted(pids(run, "cuInit")) == sorted(pids(run, "cuDevicePrimaryCtxRetain")) == workers
    assert sorted(set(pids(run, "cuLaunchKernel"))) == workers
    run("coulomb", molecule, *GRID, "-o", "cpu.npy", "--devices", "cpu")
    assert (run.folder / "map.npy").read_bytes() == (run.folder / "cpu.npy").read_bytes()


def test_nvrtc_is_loaded_only_for_a_kernel_that_is_not_cached(run_once, stand_in_with, tmp_path):
    """A job with several rounds has two kernels, and one of them is that of a job with one."""

    def loads_nvrtc(rounds, major=13):
        env = {**stand_in_with(major), "HETRUN_CACHE": str(tmp_path / "cache"), "LD_DEBUG": "files"}
        said = start_chain(run_once, rounds, 0, "--devices=gpu", env=env).finish().stderr
        assert is_chain_right(run_once, rounds)
        return "libnvrtc" in said

    assert [loads_nvrtc(rounds) for rounds in [1, 1, 2, 2]] == [True, False, True, False]
    # What is known of one NVRTC is not taken for true of another.
    assert [loads_nvrtc(1, major) for major in [12, 12, 13]] == [True, False, False]


@pytest.mark.parametrize(
    "step,ranks", [("init", None), ("init", 3), ("context", None), ("context", 3), ("module", None)]
)
def test_no_round_waits_for_a_gpu_that_never_gets_ready(run_once, held, step, ranks):
    job = start_chain(run_once, 20, 0.05, env=held(step), ranks=ranks).finish()
    assert is_chain_right(run_once, 20) and "warning" not in job.stderr
    assert [d["chunks"] for d in devices(run_once) if d["kind"] == "cuda"] in ([], [0])
    # Had the GPU been granted any items, they would have been taken back from it.
    assert not run_once.events("chunk_recalled") and not pids(run_once, "cuLaunchKernel")
    if step == "init":
        assert "ended before the GPU drivers had started" in job.stderr


def test_a_job_does_not_wait_for_the_driver_to_free_a_gpu_that_did_not_help(run_once, held):
    job = start_chain(run_once, 1, 1, env=held("module:go,exit"))
    wait_for(lambda: run_once.events("job_finished"))
    # A rank that waited would give up only after 5 s.
    assert job.process.wait(4) == 0 and is_chain_right(run_once, 1) and job.pids()
    (run_once.folder / "go").touch()
    job.finish()


def test_a_gpu_that_did_the_work_is_freed_after_the_result_and_before_the_exit(run_once, held):
    job = start_chain(run_once, 1, 0, "--devices=gpu", env=held("exit"))
    wait_for(lambda: run_once.events("job_finished"))
    with pytest.raises(AssertionError, match="timed out"):
        wait_for(job.has_ended, 0.3)
    assert is_chain_right(run_once, 1)
    (run_once.folder / "go").touch()
    job.finish()


@pytest.mark.parametrize(
    "step,ranks,rounds",
    [("init", None, 1), ("init", None, 200), ("init", 3, 200), ("context", None, 200)],
)
def test_gpus_that_come_late_join(run_once, held, step, ranks, rounds):
    """On its own the CPU would need a minute."""
    run, env = run_once, {**held(step), "STAND_IN_GPUS": "2"}
    job = start_chain(run, rounds, 100 / rounds, "--checkpoint=saved", env=env, ranks=ranks)
    wait_for(lambda: run.events("round_finished" if rounds > 1 else "worker_computing"))
    (run.folder / "go").touch()
    job.finish()
    assert is_chain_right(run, rounds) and "warning" not in job.stderr
    shares = [device["share"] for device in devices(run) if device["kind"] == "cuda"]
    assert len(shares) == 2 and 0.5 < sum(shares) < 1
    assert sum(device["share"] for device in devices(run)) == pytest.approx(1)
    assert run.json("report.json")["metrics"]["restarts"] == 0 and len(pids(run, "cuInit")) <= 2
    run("report", "report.json", "--events", "events.jsonl")


def test_the_cpu_gives_a_core_up_to_a_gpu_that_comes_late(run_once, held):
    run = run_once
    planned = run("devices", "--json", env={**held("init"), "STAND_IN_HOLD": None}).stdout
    job = start_chain(run, 1, 100, env=held("init"))
    wait_for(lambda: run.events("worker_computing"))
    (run.folder / "go").touch()
    job.finish()
    expected = [device["device"] for device in json.loads(planned)["devices"]]
    assert [device["label"] for device in devices(run)] == expected and is_chain_right(run, 1)


def test_a_late_gpu_that_only_the_master_sees_joins(run_once, held):
    run = run_once
    rank = "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"
    script = f'[ "{rank}" = 0 ] || export CUDA_VISIBLE_DEVICES=; exec "$@"'
    prefix = [*run.mpi.launcher(2), "sh", "-c", script, "sh"]
    job = start_chain(run, 50, 2, env=held("init"), prefix=prefix)
    wait_for(lambda: run.events("round_finished"))
    (run.folder / "go").touch()
    job.finish()
    [gpu] = [device for device in devices(run) if device["kind"] == "cuda"]
    assert gpu["rank"] == 0 and gpu["share"] > 0.5 and is_chain_right(run, 50)


def test_the_gpus_of_one_host_join_while_anothers_driver_is_held(run, network, held):
    (run.folder / "h2.sh").write_text("export STAND_IN_HOLD=init:go\n")
    (run.folder / "bytes").write_bytes(bytes(n % 251 for n in range(ITEMS)))
    words = ["bytes", "--gpu", "--rounds=50", "--item-ms=4", *RECORDS]
    env = {**held("init"), "STAND_IN_HOLD": "init:never"}
    # MPICH would put the first host's setting in place of the second's.
    own = ["-genvnone"] if run.mpi.name == "mpich" else []
    job = network.start([1, 2], *words, mpirun=own, program="hetrun-test-rounds", env=env)
    wait_for(lambda: run.events("round_finished"))
    (run.folder / "go").touch()
    assert "had started on 1 node" in job.finish().stderr and is_chain_right(run, 50)
    [gpu] = [device for device in devices(run) if device["kind"] == "cuda"]
    assert gpu["host"] == "h2" and gpu["share"] > 0.5


def test_a_gpu_joins_a_model_that_is_being_trained(run_once, with_cublas, tiny):
    run, words = run_once, ["--events=events.jsonl", "--global-batch-size=2", "--lr=0.001"]
    env = {**with_cublas, "STAND_IN_HOLD": "init:go", "STAND_IN_LOG": "log"}
    endless = tiny.train("--steps=1000000", "--checkpoint=saved", *words)
    job = run.start(*endless, env=env)
    wait_for(lambda: run.events("round_finished"))
    (run.folder / "go").touch()
    wait_for(lambda: job.has_ended() or pids(run, "cublasSgemm"))
    joined = len(run.events("round_finished"))
    wait_for(lambda: job.has_ended() or len(run.events("round_finished")) > joined + 3)
    job.signal(job.process.pid, signal.SIGTERM)
    assert "warning" not in job.finish(STOPPED).stderr and devices(run)[-1]["launches"] > 0


def test_a_late_gpu_takes_over_from_a_cpu_that_is_out_of_restarts(run_once, held):
    job = start_chain(run_once, 1, 100, "--max-restarts=0", env=held("init"))
    wait_for(lambda: run_once.events("worker_computing"))
    job.signal(run_once.events("worker_started")[0]["pid"], signal.SIGKILL)
    wait_for(lambda: run_once.events("device_retired"))
    (run_once.folder / "go").touch()
    job.finish()
    assert is_chain_right(run_once, 1)


def test_a_late_gpu_that_is_unusable_is_warned_of(run_once, stand_in_with):
    env = {**stand_in_with(13), "STAND_IN_HOLD": "init:go", "STAND_IN_CAPABILITY": "70"}
    job = start_chain(run_once, 1, 100, "--checkpoint=saved", env=env)
    wait_for(lambda: run_once.events("worker_computing"))
    (run_once.folder / "go").touch()
    wait_for(lambda: "load an older CUDA" in job.stderr)
    job.signal(job.process.pid, signal.SIGTERM)
    assert job.finish(STOPPED).stderr.count("warning:") == 1


@pytest.mark.parametrize("option", ["--devices=gpu", "--devices=cpu,cuda:0", "--weights=1,1"])
def test_a_job_that_names_its_gpus_waits_for_the_driver(run_once, held, option):
    job = start_chain(run_once, 1, 5, option, env=held("init"))
    wait_for(lambda: pids(run_once, "held"))
    with pytest.raises(AssertionError, match="timed out"):
        wait_for(lambda: run_once.events("worker_started"), 0.3)
    (run_once.folder / "go").touch()
    job.finish()
    assert is_chain_right(run_once, 1) and devices(run_once)[-1]["kind"] == "cuda"


def test_reproducible_gpt2_waits_for_the_gpu_whose_bits_it_keeps_to(run_once, held, tiny):
    job = run_once.start(*tiny.score("--reproducible"), env=held("init"))
    wait_for(lambda: pids(run_once, "held"))
    with pytest.raises(AssertionError, match="timed out"):
        wait_for(job.has_ended, 0.5)
    (run_once.folder / "go").touch()
    job.finish()
    assert [device["kind"] for device in devices(run_once)] == ["cuda"]


@pytest.mark.parametrize("request_", ["auto", "gpu"])
@pytest.mark.parametrize("step", ["init", "context"])
def test_a_stop_does_not_wait_for_the_driver(run_once, held, request_, step):
    """The signal goes to every process, as that of a batch system does."""
    run, words = run_once, ["--checkpoint=saved", "--devices", request_]
    job = start_chain(run, 2, 100, *words, env=held(step))
    wait_for(lambda: pids(run, "held") and (request_ == "gpu" or run.events("worker_computing")))
    for pid in job.pids():
        job.signal(pid, signal.SIGTERM)
    assert "warning" not in job.finish(STOPPED).stderr
    (run.folder / "go").touch()
    start_chain(run, 2, 0, *words, env=held(step)).finish()
    assert is_chain_right(run, 2)


def test_bad_input_does_not_wait_for_the_driver(run_once, held):
    job = run_once("coulomb", "missing.pqr", "--devices=gpu", env=held("init"), code=2)
    assert "missing.pqr" in job.error()
