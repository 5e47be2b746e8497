"""`hetrun gpt2` loses no file in its output folder, and mixes no two versions of an input."""

import os
import shutil

import pytest

from support.gpt2 import contents, result, trained_bytes
from support.harness import wait_for

SAVING = ["--checkpoint=saved", "--checkpoint-interval=0.001", "--events=events.jsonl"]
ONE = "--devices=cpu:1"


@pytest.fixture
def model(run_once, tiny):
    """A model with the older tokenizer files, and without generation_config.json."""
    model = shutil.copytree(tiny.model, run_once.folder / "model")
    for name in ["tokenizer.json", "generation_config.json"]:
        (model / name).unlink()
    return model


@pytest.fixture
def output(run_once):
    (run_once.folder / "trained").mkdir()
    return run_once.folder / "trained"


def test_anothers_files_go_only_on_request_and_only_if_they_must(run_once, tiny, model, output):
    spared = ["README.md", "generation_config.json", "model-00001-of-00002.safetensors"]
    for name in [*spared, "config.json", "tokenizer.json"]:
        (output / name).write_text(f"my {name}")
    before, job = contents(output), tiny.train("--steps=1", "--lr=0", ONE, model=model)
    message = run_once(*job, code=2).error()
    assert "replace config.json and delete tokenizer.json," in message and "--overwrite" in message
    assert contents(output) == before
    run_once(*job, "--overwrite")
    assert contents(output).keys() == {*spared, *contents(model)}
    assert all(contents(output)[name] == before[name] for name in spared)
    run_once(*tiny.score(ONE, model=output))
    assert result(run_once)["loss"] == pytest.approx(tiny.expected["f32"]["loss"], rel=1e-5)


def test_files_that_no_loader_would_read_are_no_obstacle(run_once, tiny, model, output):
    shutil.copy(tiny.model / "tokenizer.json", model)
    for name in ["vocab.json", "merges.txt"]:
        (model / name).unlink()
        (output / name).write_text("mine")
    run_once(*tiny.train("--steps=1", ONE, model=model))
    assert contents(output)["vocab.json"] == contents(output)["merges.txt"] == b"mine"


def test_a_job_replaces_its_own_model_and_no_other(run_once, tiny, output):
    job = tiny.train("--steps=2", ONE, *SAVING)
    run_once(*job)
    first = contents(output)
    # As if the job had been killed while it saved.
    (output / "tokenizer.json").unlink()
    run_once(*job)
    assert contents(output).keys() == first.keys()
    first = contents(output)
    others = [
        tiny.train("--steps=2", "--lr=0.1"),
        tiny.train("--steps=2", model=tiny.folder / "f16"),
    ]
    for other in others:
        assert "replace model.safetensors," in run_once(*other, code=2).error()
    assert contents(output) == first
    run_once(*others[0], "--overwrite")
    assert trained_bytes(run_once) != first["model.safetensors"]
    rewrite(output / "model.safetensors")
    assert "replace model.safetensors," in run_once(*others[0], code=2).error()


def test_a_link_is_replaced_and_the_file_that_it_leads_to_is_kept(run_once, tiny, output):
    cache = shutil.copytree(tiny.folder / "own-head", run_once.folder / "cache")
    for path in cache.iterdir():
        (output / path.name).symlink_to(path)
    run_once(*tiny.train("--steps=1", ONE, "--overwrite"))
    assert contents(cache) == contents(tiny.folder / "own-head")
    assert not (output / "model.safetensors").is_symlink()


def test_a_file_that_appears_during_the_job_is_kept(run_once, tiny, output):
    job = tiny.train("--steps=150", ONE, *SAVING)
    running = run_once.start(*job)
    wait_for(lambda: run_once.events("round_finished"))
    (output / "model.safetensors").write_text("mine")
    assert "--overwrite" in running.finish(1).error()
    assert contents(output) == {"model.safetensors": b"mine"}
    run_once(*job, "--overwrite")
    assert run_once.events("generation_started")[-1]["round"] > 1


def rewrite(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"    ")


def replace(path):
    copy = path.with_name("copy")
    copy.write_bytes(path.read_bytes()[:-4] + b"    ")
    copy.replace(path)


@pytest.mark.parametrize(
    "task,kind,pattern,change",
    [
        ("score", "f32", "model.safetensors", replace),
        ("score", "shards", "model-00002-*", rewrite),
        ("score", "shards", "text.txt", rewrite),
        ("train", "shards", "model-00003-*", replace),
        ("train", "f32", "text.txt", replace),
    ],
)
def test_an_input_that_changes_fails_the_job(run_once, tiny, task, kind, pattern, change):
    model = shutil.copytree(tiny.folder / kind, run_once.folder / "model")
    text = tiny.text.read_text() * (1000 if task == "score" else 1)
    (model / "text.txt").write_text(text + "end.")
    steps = ["--steps=9999", "-o", "trained"] if task == "train" else ["--micro-batch-size=1"]
    job = run_once.start(
        *tiny.job(task, *steps, ONE, *SAVING, model=model, text=model / "text.txt")
    )
    wait_for(lambda: run_once.events("worker_started"))
    [path] = model.glob(pattern)
    change(path)
    assert f"{path.name} " in job.finish(1).error() and job.stdout == ""
    assert not (run_once.folder / "trained").exists()
    again = tiny.job(task, *steps, ONE, *SAVING, model=model, text=model / "text.txt")
    assert "belongs to another job" in run_once(*again, code=2).error()
