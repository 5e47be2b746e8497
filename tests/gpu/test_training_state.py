"""Where `gpt2 train` keeps its state if the model fits a GPU, and what a fault or stop costs."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import statistics
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.gpt2 import OFFLOAD, RECIPE, configure, result, trained_bytes
from support.harness import wait_for
from support.stand_in import calls_of

EVENTS = ["--events", "events.jsonl"]
LONG = ["--steps=30", "--global-batch-size=2", "--reproducible"]
SHORT = ["--steps=4", "--global-batch-size=2", "--micro-batch-size=1"]
ALONE = ["--devices=cuda:0", "--max-restarts=0"]
LAYER_BYTES = 4 * (12 * 18**2 + 13 * 18)
MODEL_BYTES = 4 * LAYER_BYTES + 4 * 18 * (331 + 64 + 2)
UP, DOWN = "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"


def moved(calls, *directions):
    return sum(int(call["bytes"]) for call in calls if call["call"] in directions)


def outcome(run):
    return result(run), trained_bytes(run)


def rounds(run):
    return [event["round"] for event in run.events("round_finished")]


def await_round(run, job, number):
    wait_for(lambda: job.has_ended() or number in rounds(run))


def thread_name(task):
    with contextlib.suppress(OSError):
        return (task / "comm").read_text()
    return ""


def worker_of(run, kind):
    return [event["pid"] for event in run.events("worker_started") if event["kind"] == kind][-1]


@pytest.mark.quick
def test_a_step_on_a_model_that_fits_moves_under_a_twentieth_of_it(run_once, tiny, with_cublas):
    run_once(*tiny.train(*RECIPE, "--devices=cuda:0"), env={**with_cublas, "STAND_IN_LOG": "log"})
    for name, values in tiny.expected["train"].items():
        assert result(run_once)[name] == pytest.approx(values, rel=1e-4)
    calls = calls_of(run_once)
    starts = [index for index, call in enumerate(calls) if call.get("name") == "adamw"]
    steps = [moved(calls[a:b], UP, DOWN) for a, b in itertools.pairwise(starts)]
    # On a busy machine the job may take 10 s, and one step then returns the store.
    assert len(steps) == 4 and statistics.median_low(steps) < 0.05 * MODEL_BYTES
    assert 3 * MODEL_BYTES <= moved(calls, UP) < 3.2 * MODEL_BYTES


def test_scoring_looks_its_tokens_up_on_the_device(run_once, tiny, with_cublas):
    run_once(*tiny.score("--devices=cuda:0"), env={**with_cublas, "STAND_IN_LOG": "log"})
    assert result(run_once)["loss"] == pytest.approx(tiny.expected["f32"]["loss"], rel=1e-5)
    assert moved(calls_of(run_once), UP) < MODEL_BYTES + 12 * result(run_once)["tokens"]


def test_steps_on_the_stand_in_have_the_masters_bits(run_once, tiny, stand_in):
    options = [*SHORT, "--reproducible", "--weight-decay=0.1", "--devices=cuda:0"]
    job = tiny.train(*options, model=tiny.folder / "own-head", context=3)
    run_once(*job, OFFLOAD, env=stand_in)
    expected = outcome(run_once)
    run_once(*job, env={**stand_in, "STAND_IN_LOG": "log"})
    assert outcome(run_once) == expected
    assert sum(call.get("name") == "adamw" for call in calls_of(run_once)) == 3


def test_a_model_of_several_pieces_keeps_the_masters_bits(run_once, tiny, opencl):
    # Copies are cut after 2^21 values and the norm after 2^15. This puts both cuts into a block.
    model = shutil.copytree(tiny.model, run_once.folder / "long")
    tensors, positions = load_file(model / "model.safetensors"), 2**21 // 18 - 400
    table = np.resize(tensors["transformer.wpe.weight"], (positions, 18))
    save_file(tensors | {"transformer.wpe.weight": table}, model / "model.safetensors")
    configure(n_positions=positions)(model)
    job = tiny.train(
        *SHORT, "--reproducible", "--weight-decay=0.1", f"--devices={opencl}", model=model
    )
    run_once(*job, OFFLOAD)
    expected = outcome(run_once)
    run_once(*job)
    assert outcome(run_once) == expected


def test_a_gpu_fault_or_taken_memory_changes_no_bit(run_once, tiny, with_cublas):
    job = tiny.train(*SHORT, "--devices=cuda:0", "--reproducible", *EVENTS, context=3)
    run_once(*job, env={**with_cublas, "STAND_IN_LOG": "log"})
    expected, calls = outcome(run_once), calls_of(run_once)
    launches = [call["name"] for call in calls if call["call"] == "cuLaunchKernel"]
    second_step = [index for index, name in enumerate(launches) if name == "adamw"][1]
    allocations = sum(call["call"] == "cuMemAlloc" and int(call["bytes"]) > 0 for call in calls)
    # The third is the very last launch, when the store is about to return.
    for fault, restarts in [
        (f"sticky:0:{second_step + 1}", 1),
        (f"sticky:0:{len(launches)}", 1),
        (f"oom:0:{allocations}", 0),
    ]:
        token = run_once.folder / "token"
        token.touch()
        run_once(*job, env={**with_cublas, "STAND_IN_FAULT": f"{fault}:{token}"})
        report = run_once.json("report.json")
        assert outcome(run_once) == expected and not token.exists()
        assert report["metrics"]["restarts"] == restarts
        assert report["devices"][0]["share"] == pytest.approx(1)


def test_a_worker_that_leaks_returns_the_store_before_it_is_replaced(run_once, tiny, with_cublas):
    job = tiny.train("--steps=40", "--global-batch-size=1", *ALONE, *EVENTS, context=2)
    env = {**with_cublas, "STAND_IN_LEAK": "100000"}
    run_once(*job, "--memory-limit=400MiB", env=env)
    assert "replace_worker" in [event["action"] for event in run_once.events("memory_low")]
    assert len(run_once.events("worker_started")) > 1 and rounds(run_once) == list(range(1, 41))


def test_a_gpu_without_room_for_adamw_still_sums_the_gradient(run_once, tiny, with_cublas):
    job = tiny.train(*SHORT, "--devices=cuda:0", context=3)
    run_once(*job, env=with_cublas)
    expected = result(run_once)
    env = {**with_cublas, "STAND_IN_MEMORY": str(4 * MODEL_BYTES), "STAND_IN_LOG": "log"}
    run_once(*job, env=env)
    assert result(run_once)["losses"] == pytest.approx(expected["losses"], rel=1e-6)
    names = {call.get("name") for call in calls_of(run_once)}
    assert "hetrun_add_gradient" in names and "adamw" not in names


def test_two_gpus_send_each_layers_gradient_once_behind_the_backward_pass(
    run_once, tiny, with_cublas
):
    devices = ["--devices=cuda:0,cuda:1", "--weights=3,2"]
    env = {**with_cublas, "STAND_IN_GPUS": "2", "STAND_IN_LOG": "log"}
    run_once(*tiny.train(*RECIPE, *devices), env=env)
    for name, values in tiny.expected["train"].items():
        assert result(run_once)[name] == pytest.approx(values, rel=1e-4)
    for gpu in "01":
        calls = [call for call in calls_of(run_once) if call["gpu"] == gpu]
        [computing] = {call["stream"] for call in calls if call["call"] == "cuLaunchKernel"}
        begun = max(i for i, call in enumerate(calls) if call.get("bytes") == str(MODEL_BYTES))
        last_step = calls[begun:]
        assert 0.9 * MODEL_BYTES < moved(last_step, DOWN) < 1.05 * MODEL_BYTES
        # D is a block's download on another stream, and P one product or more.
        is_block = {"call": DOWN, "bytes": str(LAYER_BYTES)}.items()
        order = "".join(
            "D" * (is_block <= call.items() and call["stream"] != computing)
            + "P" * (call["call"] == "cublasSgemm")
            for call in last_step
        )
        assert re.sub("P+", "P", order) == "PDPDPDPD"


def waits_on_copies(calls):
    """The sites at which a stream waits, or the host waits for a download."""
    downloaded, sites = set(), set()
    for before, call in itertools.pairwise(calls):
        if call["call"] == "cuEventRecord":
            (downloaded.add if before["call"] == DOWN else downloaded.discard)(call["event"])
        elif call["call"] == "cuStreamWaitEvent" or (
            "site" in call and call["event"] in downloaded
        ):
            sites.add(call["site"])
    return sites


def needed_sites(run, job, env, sites, outcome_of):
    expected, needed = outcome_of(run), set()
    for site in sites:
        without = run.start(*job, env={**env, "STAND_IN_SKIP_WAIT": site})
        if without.process.wait(60) != 0 or outcome_of(run) != expected:
            needed.add(site)
    return needed


def test_each_wait_for_the_loss_the_norm_the_gradient_and_the_store_is_needed(
    run_once, tiny, with_cublas
):
    job = tiny.train("--steps=3", "--global-batch-size=1", *ALONE, context=2)
    run_once(*job, env={**with_cublas, "STAND_IN_LOG": "log"})
    sites = waits_on_copies(calls_of(run_once))
    assert len(sites) >= 4 and needed_sites(run_once, job, with_cublas, sites, outcome) == sites


def test_the_gradients_stream_and_the_computing_wait_for_each_other(run_once, tiny, stand_in):
    # A reproducible job sends a gradient for each micro-batch, and so soon reuses its tensor.
    batches = ["--steps=1", "--global-batch-size=3", "--micro-batch-size=1", "--reproducible"]
    job = tiny.train(*batches, *ALONE, OFFLOAD, context=2)
    run_once(*job, env={**stand_in, "STAND_IN_LOG": "log"})
    calls = calls_of(run_once)
    leaving = next(
        c["stream"] for c in calls if c["call"] == DOWN and c["bytes"] == str(LAYER_BYTES)
    )
    sites, recorded_in = set(), {}
    for call in calls:
        if call["call"] == "cuEventRecord":
            recorded_in[call["event"]] = call["stream"]
        elif call["call"] == "cuStreamWaitEvent":
            sites |= (
                {call["site"]} if leaving in (call["stream"], recorded_in[call["event"]]) else set()
            )
    assert len(sites) >= 2 and needed_sites(run_once, job, stand_in, sites, outcome) == sites


def test_a_models_upload_waits_for_the_pinned_memory_that_it_reuses(run_once, tiny, with_cublas):
    (run_once.folder / "short").write_text("abc ab")
    job = tiny.score(*ALONE, model=tiny.folder / "own-head", text="short")
    run_once(*job, env={**with_cublas, "STAND_IN_LOG": "log"})
    first = next(call["site"] for call in calls_of(run_once) if "site" in call)
    assert needed_sites(run_once, job, with_cublas, {first}, result) == {first}


def test_the_step_and_a_gpus_sums_use_all_cores_though_mpirun_binds_ranks(run, tiny, stand_in):
    job = run.start(
        *tiny.train("--steps=999", *ALONE, OFFLOAD, *EVENTS, context=2), ranks=2, env=stand_in
    )
    await_round(run, job, 1)
    master = next(event["pid"] for event in run.events("rank_started") if event["rank"] == 0)
    cpus = os.sched_getaffinity(0)

    def threads(pid, name):
        tasks = Path(f"/proc/{pid}/task").iterdir()
        return [int(task.name) for task in tasks if thread_name(task).startswith(name)]

    pools = [(master, "hetrun-step"), (worker_of(run, "cuda"), "hetrun-cpu")]
    # A thread takes its name only when it first runs.
    wait_for(lambda: all(len(threads(*pool)) >= min(len(cpus), 2) for pool in pools))
    assert all(os.sched_getaffinity(it) == cpus for pool in pools for it in threads(*pool))
    job.end()


@pytest.fixture(scope="module")
def undisturbed():
    return {}


@pytest.fixture
def is_as_with_offload(run_once, tiny, opencl, undisturbed):
    """With offload, the master takes every step."""
    if not undisturbed:
        run_once(*tiny.train(*LONG, f"--devices={opencl}", OFFLOAD))
        undisturbed.update(outcome=outcome(run_once))
        shutil.rmtree(run_once.folder / "trained")
    return lambda run: outcome(run) == undisturbed["outcome"]


def test_a_killed_worker_takes_the_job_back_to_the_masters_store(
    run_once, tiny, opencl, is_as_with_offload
):
    options = [f"--devices={opencl}", "--max-restarts=9", *EVENTS]
    job = run_once.start(*tiny.train(*LONG, *options), ranks=2)
    for number in [5, 16]:
        await_round(run_once, job, number)
        job.signal(worker_of(run_once, "opencl"), signal.SIGKILL)
    job.finish()
    assert is_as_with_offload(run_once)
    # The store has come back between the kills, so only the first repeats the first steps.
    assert rounds(run_once).count(2) == 2


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_stop_brings_the_store_back_and_loses_no_finished_step(
    run_once, tiny, opencl, is_as_with_offload, ranks
):
    run, training = (
        run_once,
        tiny.train(*LONG, f"--devices={opencl}", "--checkpoint=saved", *EVENTS),
    )
    job = run.start(*training, ranks=ranks)
    await_round(run, job, 3)
    (run.folder / "saved" / "stop").touch()
    job.finish(75)
    stopped_in = [rounds(run)[-1] + 1]
    job = run.start(*training)
    await_round(run, job, stopped_in[0] + 3)
    job.signal(job.process.pid, signal.SIGTERM)
    job.finish(75)
    stopped_in += [rounds(run)[-1] + 1]
    run(*training)
    assert [event["round"] for event in run.events("generation_started")] == [1, *stopped_in]
    assert is_as_with_offload(run)


def test_a_crash_leaves_a_checkpoint_that_continues_with_offload(
    run_once, tiny, opencl, is_as_with_offload
):
    saving = ["--checkpoint=saved", "--checkpoint-interval=0.001", *EVENTS]
    training = tiny.train(*LONG, f"--devices={opencl}", *saving)
    job = run_once.start(*training)
    wait_for(lambda: any(event["round"] > 4 for event in run_once.events("checkpoint_saved")))
    job.end()
    run_once(*training, OFFLOAD)
    assert run_once.events("generation_started")[-1]["round"] > 4 and is_as_with_offload(run_once)


def test_a_gpu_takes_the_job_from_a_slow_cpu_which_goes_on_when_the_gpu_is_lost(
    run_once, tiny, with_cublas
):
    training = tiny.train("--steps=1000", "--global-batch-size=2", "--lr=1e-5", context=3)
    run_once(*training, "--devices=cpu:1")
    expected = result(run_once)["losses"]
    options = ["--devices=cpu:1,cuda:0", "--max-restarts=0", "--stall-timeout=999", *EVENTS]
    job = run_once.start(*training, *options, env={**with_cublas, "STAND_IN_LOG": "log"})
    await_round(run_once, job, 1)
    job.signal(worker_of(run_once, "cpu"), signal.SIGSTOP)
    log = run_once.folder / "log"
    wait_for(lambda: log.exists() and "name=adamw" in log.read_text())
    job.signal(worker_of(run_once, "cuda"), signal.SIGKILL)
    job.signal(worker_of(run_once, "cpu"), signal.SIGCONT)
    assert "lost the training state" in job.finish().stderr
    assert result(run_once)["losses"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("interval", [0.001, 600])
def test_a_divergence_on_the_device_leaves_a_sound_checkpoint(run_once, tiny, opencl, interval):
    # Each step makes the weights a thousand times as large.
    saving = ["--checkpoint=saved", f"--checkpoint-interval={interval}", *EVENTS]
    steps = ["--steps=12", "--global-batch-size=1", "--lr=1", "--weight-decay=1000"]
    job = tiny.train(*steps, f"--devices={opencl}", *saving)
    message = run_once(*job, code=1).error()
    step = int(re.search(r"NaN or infinite in step (\d+); try a lower --lr", message)[1])
    assert step > 2 and not (run_once.folder / "trained").exists()
    run_once(*["--lr=0" if word == "--lr=1" else word for word in job])
    resumed = run_once.events("generation_started")[-1]["round"]
    assert (1 < resumed < step) if interval < 1 else (resumed == 1)
    assert len(result(run_once)["losses"]) == 12
