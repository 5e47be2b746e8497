"""Where `gpt2 train` keeps its state when the model fits a GPU, and what a fault or a stop costs."""

import re
import shutil
import signal
import statistics

import pytest

from support.gpt2 import OFFLOAD, RECIPE, result, trained_bytes
from support.harness import wait_for

EVENTS = ["--events", "events.jsonl"]
LONG = ["--steps=30", "--global-batch-size=2", "--reproducible"]
SHORT = ["--steps=4", "--global-batch-size=2", "--micro-batch-size=1"]
LAYER_BYTES = 4 * (12 * 18**2 + 13 * 18)
MODEL_BYTES = 4 * LAYER_BYTES + 4 * 18 * (331 + 64 + 2)
UP, DOWN = "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"


def calls_of(run):
    """The stand-in's log: each call's name and details."""
    lines = [line.split() for line in (run.folder / "log").read_text().splitlines()]
    details = [dict(word.split("=", 1) for word in line if "=" in word) for line in lines]
    return [{"gpu": line[1], "call": line[2], **own} for line, own in zip(lines, details, strict=True)]


def moved(calls, *directions):
    return sum(int(call["bytes"]) for call in calls if call["call"] in directions)


def outcome(run):
    return result(run), trained_bytes(run)


def rounds(run):
    return [event["round"] for event in run.events("round_finished")]


def await_round(run, job, number):
    wait_for(lambda: job.has_ended() or number in rounds(run))


def worker_of(run, kind):
    return [event["pid"] for event in run.events("worker_started") if event["kind"] == kind][-1]


@pytest.mark.quick
def test_a_step_on_a_model_that_fits_moves_under_a_twentieth_of_it(run_once, tiny, with_cublas):
    run_once(*tiny.train(*RECIPE, "--devices=cuda:0"), env={**with_cublas, "STAND_IN_LOG": "log"})
    for name, values in tiny.expected["train"].items():
        assert result(run_once)[name] == pytest.approx(values, rel=1e-4)
    calls = calls_of(run_once)
    starts = [index for index, call in enumerate(calls) if call.get("name") == "adamw"]
    steps = [moved(calls[a:b], UP, DOWN) for a, b in zip(starts, starts[1:], strict=False)]
    # On a busy machine the job may take 10 s, and one step then returns the store.
    assert len(steps) == 4 and statistics.median_low(steps) < 0.05 * MODEL_BYTES
    assert 3 * MODEL_BYTES <= moved(calls, UP) < 3.2 * MODEL_BYTES


def test_scoring_looks_its_tokens_up_on_the_device(run_once, tiny, with_cublas):
    run_once(*tiny.score("--devices=cuda:0"), env={**with_cublas, "STAND_IN_LOG": "log"})
    assert result(run_once)["loss"] == pytest.approx(tiny.expected["f32"]["loss"], rel=1e-5)
    assert moved(calls_of(run_once), UP) < MODEL_BYTES + 12 * result(run_once)["tokens"]


@pytest.mark.parametrize("kind", ["f32", "own-head"])
def test_steps_on_the_stand_in_have_the_masters_bits(run_once, tiny, stand_in, kind):
    options = [*SHORT, "--reproducible", "--weight-decay=0.1", "--devices=cuda:0"]
    job = tiny.train(*options, model=tiny.folder / kind, context=3)
    run_once(*job, OFFLOAD, env=stand_in)
    expected = outcome(run_once)
    run_once(*job, env={**stand_in, "STAND_IN_LOG": "log"})
    assert outcome(run_once) == expected
    assert sum(call.get("name") == "adamw" for call in calls_of(run_once)) == 3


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
    # Each GPU takes its windows in several passes.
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
    run, training = run_once, tiny.train(*LONG, f"--devices={opencl}", "--checkpoint=saved", *EVENTS)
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


def test_a_gpu_that_is_left_alone_keeps_the_store(run_once, tiny, with_cublas):
    devices = ["--devices=cpu:1,cuda:0", "--max-restarts=0", *EVENTS]
    job = run_once.start(*tiny.train(*RECIPE, *devices), env={**with_cublas, "STAND_IN_LOG": "log"})
    wait_for(lambda: any(event["kind"] == "cpu" for event in run_once.events("worker_started")))
    job.signal(worker_of(run_once, "cpu"), signal.SIGKILL)
    job.finish()
    assert result(run_once)["losses"] == pytest.approx(tiny.expected["train"]["losses"], rel=1e-4)
    assert any(call.get("name") == "adamw" for call in calls_of(run_once))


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
