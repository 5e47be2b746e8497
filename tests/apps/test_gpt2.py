"""`hetrun gpt2` agrees with PyTorch on every device, with offload and without."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.gpt2 import (
    LINEAR_STEP,
    OFFLOAD,
    RECIPE,
    check_derivatives,
    published,
    pytorch,
    result,
    trained_bytes,
)

TWO = ["--devices=cpu:1,cpu:1", "--weights=2,1"]


@pytest.fixture
def device(request):
    """The options and the environment for a kind of device. None of them is a GPU."""
    if request.param in ["stand_in", "with_cublas"]:
        return ["--devices=cuda:0"], request.getfixturevalue(request.param)
    return [
        f"--devices={'cpu' if request.param == 'cpu' else request.getfixturevalue('opencl')}"
    ], {}


def on(*devices):
    return pytest.mark.parametrize("device", devices, indirect=True)


@on("cpu", "opencl", "stand_in", "with_cublas")
@pytest.mark.parametrize("kind,course", [("f32", "train"), ("own-head", "own-head train")])
def test_every_derivative_is_pytorchs(run_once, tiny, device, kind, course):
    options = [*LINEAR_STEP, "--global-batch-size=5", "--micro-batch-size=3", OFFLOAD, *device[0]]
    run_once(*tiny.train(*options, model=tiny.folder / kind), env=device[1])
    [norm] = result(run_once)["grad_norms"]
    assert norm == pytest.approx(tiny.expected[course]["grad_norms"][0], rel=1e-5)
    check_derivatives(run_once, tiny.folder / kind)


@pytest.mark.parametrize("offload", [[], [OFFLOAD]], ids=["resident", "offload"])
@pytest.mark.parametrize("devices", [[], TWO], ids=["one", "two"])
@pytest.mark.parametrize("micro_batch", [1, 3, 4])
def test_losses_and_norms_are_pytorchs(run_once, tiny, offload, devices, micro_batch):
    options = [*offload, *devices, f"--micro-batch-size={micro_batch}"]
    run_once(*tiny.score(*options))
    expected = tiny.expected["f32"]
    expected = {**expected, "perplexity": np.exp(expected["loss"])}
    assert result(run_once) == pytest.approx(expected, rel=1e-5)
    run_once(*tiny.train(*RECIPE, *options))
    for name, values in tiny.expected["train"].items():
        assert result(run_once)[name] == pytest.approx(values, rel=1e-4)


@on("cpu", "opencl")
def test_long_windows_and_a_short_last_one(run_once, tiny, device):
    run_once(*tiny.score(*device[0], context=64))
    assert result(run_once)["loss"] == pytest.approx(
        tiny.expected["long windows"]["loss"], rel=1e-5
    )


def test_a_cpu_and_opencl_train_a_model_that_transformers_loads(run, tiny, opencl):
    run(*tiny.train(*RECIPE, f"--devices=cpu:1,{opencl}", "--weights=2,3", OFFLOAD), ranks=3)
    [score] = pytorch("score", tiny.text, run.folder / "trained")
    assert score == pytest.approx(tiny.expected["trained"], rel=1e-4)


@on("cpu", "opencl", "stand_in")
@pytest.mark.parametrize("offload", [[], [OFFLOAD]], ids=["resident", "offload"])
def test_shards_with_a_head_of_their_own_score_as_in_pytorch(run_once, tiny, device, offload):
    assert len(list((tiny.folder / "shards").glob("*.safetensors"))) > 3
    run_once(*tiny.score(*device[0], *offload, model=tiny.folder / "shards"), env=device[1])
    assert result(run_once)["loss"] == pytest.approx(tiny.expected["own-head"]["loss"], rel=1e-5)


def test_reproducible_bits_do_not_depend_on_cublas(run_once, tiny, with_cublas):
    (run_once.folder / "short").write_text("abc ab")
    job = tiny.score("--reproducible", "--devices=cuda:0", text="short")
    run_once(*job, env={**with_cublas, "STAND_IN_LOG": "log"})
    log = (run_once.folder / "log").read_text()
    assert "hetrun_multiply" in log and "cublas" not in log


@on("cpu", "opencl")
def test_offload_changes_no_bit(run_once, tiny, device):
    job = tiny.train("--steps=2", "--global-batch-size=3", "--micro-batch-size=2", "--reproducible")
    run_once(*job, *device[0], env=device[1])
    expected = result(run_once), trained_bytes(run_once)
    depth = "--tensor-offload-num-prefetch-layers"
    for options in [[f"{depth}=auto"], [f"{depth}=0", "--tensor-offload-pin-memory=false"]]:
        run_once(*job, *device[0], OFFLOAD, *options, env=device[1])
        assert (result(run_once), trained_bytes(run_once)) == expected
        assert run_once.json("report.json")["devices"][0]["offload"]["prefetch_ops"] > 16


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_halves_load(run_once, tiny, kind):
    run_once(*tiny.score(OFFLOAD, model=tiny.folder / kind))
    assert result(run_once)["loss"] == pytest.approx(tiny.expected[kind]["loss"], rel=1e-6)
    run_once(*tiny.train("--steps=1", "--lr=0", model=tiny.folder / kind))
    run_once(*tiny.score(model="trained"))
    assert result(run_once)["loss"] == pytest.approx(tiny.expected[kind]["loss"], rel=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bare_names_an_old_tokenizer_and_a_windows_text_load(run_once, tiny, encoding):
    model = shutil.copytree(tiny.model, run_once.folder / "bare")
    (model / "tokenizer.json").unlink()
    tensors = load_file(model / "model.safetensors")
    tensors = {name.removeprefix("transformer."): values for name, values in tensors.items()}
    save_file(tensors | {"h.0.attn.bias": np.ones(4, bool)}, model / "model.safetensors")
    text = Path(shutil.copy(tiny.text, model))
    for path in [text, model / "config.json", model / "vocab.json", model / "merges.txt"]:
        path.write_text(path.read_text() + "\n" * (path != text), encoding=encoding, newline="\r\n")
    run_once(*tiny.score(model=model, text=text))
    assert result(run_once)["loss"] == pytest.approx(tiny.expected["f32"]["loss"], rel=1e-6)


def test_gpt2_scores_as_in_pytorch_with_two_of_twelve_layers(run_once):
    arguments, expected = published("openai-community/gpt2")
    run_once("gpt2", "score", *arguments, OFFLOAD, "--devices=cpu")
    report, expected = run_once.json("report.json"), expected["score"]["gpt2"]
    assert report["result"]["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert report["result"]["tokens"] == expected["tokens"]
    block_bytes, final_norm_bytes = 4 * (12 * 768**2 + 13 * 768), 4 * 2 * 768
    offload = report["devices"][0]["offload"]
    assert offload["peak_resident_bytes"] <= 2 * block_bytes + final_norm_bytes
    assert report["peak_memory_bytes"] < 0.4 * 548_105_171


def test_distilgpt2_trains_as_in_pytorch(run_once):
    arguments, expected = published("distilbert/distilgpt2")
    expected = expected["train"]["distilgpt2"]
    options = [f"--{name}={value}" for name, value in expected["args"].items()]
    run_once("gpt2", "train", *arguments, *options, "-o", "trained", OFFLOAD, "--devices=cpu")
    for name in ["losses", "grad_norms"]:
        assert result(run_once)[name] == pytest.approx(expected[name], rel=1e-3)
    assert run_once.json("report.json")["peak_memory_bytes"] < 352_824_413
    shutil.rmtree(run_once.folder / "trained")
