"""The kernels of `hetrun gpt2`, the sizes that it gives them, and their precision."""

import json
import re
from collections import Counter

import pytest

from support.gpt2 import (
    LINEAR_STEP,
    OFFLOAD,
    check_derivatives,
    published,
    pytorch,
    result,
    trained_bytes,
)
from support.sass import Function
from support.stand_in import calls_of

# A model's width and heads, and a step's context and windows. Attention works in squares of 64.
SHAPES = {
    # Three squares of rows, the last with two. The heads are as wide as the published models'.
    "usual": (128, 2, 131, 2),
    # Two squares of rows, and two of columns, which start at no multiple of four.
    "wide": (70, 1, 67, 2),
    # Two squares of rows, the last with one. More heads than are under way together.
    "narrow": (20, 5, 66, 7),
}
ON_STAND_IN = ["--devices=cuda:0", "--max-restarts=0"]


@pytest.fixture(scope="module")
def shaped(tiny, tmp_path_factory):
    """The folder of each shape's model and PyTorch's gradient, and the losses by shape."""
    folder = tmp_path_factory.mktemp("shapes")
    (folder / "text").write_text(4 * tiny.text.read_text())
    for name, (width, heads, context, windows) in SHAPES.items():
        model = tiny.other_model(folder / name, width, heads, context)
        (model / "step.json").write_text(json.dumps({"context": context, "windows": windows}))
    losses = pytorch("derive", folder / "text", *(folder / name for name in SHAPES))
    return folder, dict(zip(SHAPES, losses, strict=True))


def calls(run, name):
    """The details of each such call in the stand-in's log, which is then removed."""
    found = [call for call in calls_of(run) if call["call"] == name]
    (run.folder / "log").unlink()
    return found


@pytest.mark.parametrize(
    "shape,device",
    [*((shape, "cuda:0") for shape in SHAPES), ("usual", "opencl:0"), ("wide", "cpu")],
)
def test_each_shape_has_pytorchs_derivatives(run_once, tiny, shaped, with_cublas, shape, device):
    (folder, losses), (_, _, context, windows) = shaped, SHAPES[shape]
    options = [*LINEAR_STEP, f"--global-batch-size={windows}", f"--devices={device}"]
    files = {"model": folder / shape, "text": folder / "text", "context": context}
    run_once(*tiny.train(*options, **files), env=with_cublas)
    assert result(run_once)["losses"] == pytest.approx([losses[shape]], rel=1e-6)
    check_derivatives(run_once, folder / shape)


def test_gpt2_fills_an_h100_without_spills(run_once, with_cublas):
    """The stand-in only logs the launches. It gives zeros for the results, so each job fails."""
    (run_once.folder / "text").write_text(" a" * 16 * 1024)
    model = published("openai-community/gpt2")[0][:2]
    job = [*model, "--text=text", "--context=1024", *ON_STAND_IN]
    h100 = {"CAPABILITY": 90, "MULTIPROCESSORS": 132, "MEMORY": 78 << 30, "DRY": 1, "LOG": "log"}
    env = with_cublas | {f"STAND_IN_{name}": str(value) for name, value in h100.items()}

    def launches(*arguments, **settings):
        log = run_once("gpt2", *arguments, *job, env=env | settings, code=1).stderr
        found = calls(run_once, "cuLaunchKernel")
        groups = {(call["name"], int(call["grid"].split(",")[0])) for call in found}
        # The final norm's 1,536 gradients are too few to fill a GPU, or to take any time.
        small = {(name, count) for name, count in groups if count < 2 * 132}
        assert small <= {("hetrun_set", 6), ("hetrun_add_gradient", 6)}
        return Counter(call["name"] for call in found), log

    scoring, log = launches("score", HETRUN_COMPILER_LOG="1")
    assert "for 'sm_90'" in log and set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    cache = run_once.folder / "cache"
    step = ["--steps=1", "--global-batch-size=16", "-o", "trained"]
    training, _ = launches("train", *step, HETRUN_CACHE=str(cache))
    # Each block sees the batch whole, and once.
    attention = ["attend", "query_gradient", "key_value_gradient"]
    assert [scoring["attend"], *(training[name] for name in attention)] == [12] * 4

    (cubin,) = [path for path in cache.iterdir() if b".text.attend" in path.read_bytes()]
    for name, products in zip(attention, [2, 3, 4], strict=True):
        function = Function(cubin, name)
        loops = [function.whole(*loop) for loop in function.loops()]
        inner = [loop for loop in loops if loop["LDS"] and not loop["BAR"]]
        assert len(inner) == products
        assert all(loop["FFMA"] > 0.85 * loop.total() for loop in inner), inner


def test_a_gpu_keeps_activations_only_where_they_fit(run_once, tiny, with_cublas):
    def products(*options, **settings):
        job = tiny.train(*LINEAR_STEP, "--global-batch-size=5", *ON_STAND_IN, *options)
        run_once(*job, "--overwrite", env=with_cublas | {"STAND_IN_LOG": "log"} | settings)
        check_derivatives(run_once, tiny.model)
        is_offloaded = "offload" in run_once.json("report.json")["devices"][0]
        return len(calls(run_once, "cublasSgemm")), is_offloaded

    # Four blocks have four products each, and the head has five strips. The backward pass has two
    # for each. It needs all again, but for each block's last.
    kept, again = 3 * (4 * 4 + 5), 4 * 3 + 5
    assert products() == (kept, False)
    assert products(OFFLOAD) == (kept + again, True)
    # The activations and logits take 327 kB, the weights 89 kB, and all else under 150 kB.
    assert products("--device-memory=350kb") == (kept + again, False)
    assert products(STAND_IN_MEMORY="350000") == (kept + again, False)


def test_memory_that_is_taken_during_the_start_means_computing_again(run_once, tiny, with_cublas):
    job = tiny.train(*LINEAR_STEP, "--global-batch-size=5", *ON_STAND_IN)
    (run_once.folder / "token").touch()
    env = {"STAND_IN_LOG": "log", "STAND_IN_FAULT": "oom:0:20:token", "STAND_IN_MEMORY": "700000"}
    run_once(*job, env=with_cublas | env)
    assert not (run_once.folder / "token").exists()
    assert len(calls(run_once, "cublasSgemm")) > 3 * (4 * 4 + 5)
    check_derivatives(run_once, tiny.model)


def test_a_cpu_keeps_activations_only_within_its_memory_limit(run_once, tiny):
    model = tiny.other_model(run_once.folder / "deep", 32, 1, 64, layers=48)
    options = ["--steps=1", "--global-batch-size=64", "--devices=cpu", "--reproducible"]
    job = tiny.train(*options, "--events=events.jsonl", model=model, context=64)
    activation_bytes = 48 * 64 * 63 * 16 * 32 * 4

    def outcome(*limit):
        run_once(*job, *limit)
        report = run_once.json("report.json")
        assert not run_once.events("memory_low") and "offload" not in report["devices"][0]
        return report["peak_memory_bytes"], trained_bytes(run_once)

    peak_bytes, expected = outcome()
    assert peak_bytes > activation_bytes
    for limit in ["--memory-limit=350MiB", "--device-memory=100MiB"]:
        peak_bytes, trained = outcome(limit)
        assert peak_bytes < 0.7 * activation_bytes and trained == expected


def test_only_the_option_brings_tf32(run_once, tiny, with_cublas):
    def error(*options, **settings):
        run_once(*tiny.score(*options), env=with_cublas | settings)
        return abs(result(run_once)["loss"] / tiny.expected["f32"]["loss"] - 1)

    # A factor is rounded by 5e-4 at most, and the errors of a mean mostly cancel.
    assert 2e-6 < error(*ON_STAND_IN, "--precision=tf32", NVIDIA_TF32_OVERRIDE="0") < 5e-4
    assert error(*ON_STAND_IN, NVIDIA_TF32_OVERRIDE="1") < 2e-7
    assert error("--devices=cpu", "--precision=tf32") < 2e-7


@pytest.mark.parametrize(
    "options,setting,cause",
    [
        (["--devices=cuda:0"], "with_cublas", "needs sm_80 or later, and this one is sm_75"),
        (["--devices=cuda:0"], "stand_in", "needs cuBLAS"),
        (["--devices=opencl:0"], "stand_in", "needs CUDA"),
        (["--devices=cpu", "--reproducible"], "stand_in", "--reproducible does not use"),
    ],
)
def test_tf32_is_refused_where_it_is_lacking(request, run_once, tiny, options, setting, cause):
    capability = {"STAND_IN_CAPABILITY": "75" if "sm_75" in cause else "80"}
    env = request.getfixturevalue(setting) | capability
    assert cause in run_once(*tiny.score("--precision=tf32", *options), env=env, code=2).error()
