"""What the tests of `hetrun gpt2` share."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from support.harness import ROOT, public_file, require

OFFLOAD = "--enable-tensor-offload"
# The recipe of gpt2_reference.py.
RECIPE = ["--steps=6", "--global-batch-size=5", "--lr=0.01", "--lr-warmup-iters=2"]
RECIPE += ["--lr-decay-style=cosine", "--weight-decay=0.1", "--clip-grad=1.5"]
# Far below AdamW's epsilon a step is linear: this one is the gradient over its norm.
LINEAR_STEP = ["--steps=1", "--clip-grad=1e-13", "--lr=1e5"]


def pytorch(*arguments):
    packages = os.environ.get("HETRUN_TEST_TRANSFORMERS", "")
    require(Path(packages, "transformers").is_dir(), "transformers")
    command = ["/usr/bin/python3", ROOT / "tests/support/gpt2_reference.py", *arguments]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": packages})
    return json.loads(output) if output.strip() else None


def published(name):
    """A real model, and the arguments for the text that PyTorch's figures are of."""
    text = public_file("lm/text.txt")
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    try:
        folder = snapshot_download(name, allow_patterns=files)
    except OSError:
        require(False, name)
    expected = json.loads(public_file("lm/reference.json").read_text())
    return ["--model", folder, "--text", text, "--report=report.json"], expected


def configure(name="config.json", **changes):
    """A change to a model's folder, which sets keys in one of its JSON files."""

    def change(model):
        earlier = json.loads((model / name).read_text()) if (model / name).exists() else {}
        (model / name).write_text(json.dumps(earlier | changes))

    return change


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Tiny:
    """Tiny models that transformers wrote, and the arguments of jobs on them."""

    def __init__(self, folder):
        pytorch("make", folder)
        self.folder, self.model, self.text = folder, folder / "f32", folder / "text.txt"
        self.expected = json.loads((folder / "expected.json").read_text())

    def other_model(self, folder, width, heads, positions, layers=1):
        """Writes a model of other sizes with random weights, for the same tokenizer."""
        shutil.copytree(self.model, folder)
        sizes = {"n_embd": width, "n_head": heads, "n_positions": positions, "n_layer": layers}
        configure(**sizes)(folder)
        maps = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4)}
        maps |= {"mlp.c_proj": (4, 1), "ln_1": (1,), "ln_2": (1,)}
        maps = {f"h.{n}.{name}": widths for n in range(layers) for name, widths in maps.items()}
        shapes = {"wte.weight": (331, width), "wpe.weight": (positions, width)}
        for name, widths in (maps | {"ln_f": (1,)}).items():
            shapes[f"{name}.weight"] = [count * width for count in widths]
            shapes[f"{name}.bias"] = widths[-1] * width
        random = np.random.default_rng(0)
        tensors = {
            f"transformer.{name}": random.normal("ln_" in name, width**-0.5, shape).astype("f4")
            for name, shape in shapes.items()
        }
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    def job(self, task, *options, model=None, text=None, context=12):
        files = ["--model", model or self.model, "--text", text or self.text]
        return ["gpt2", task, *files, f"--context={context}", "--report=report.json", *options]

    def score(self, *options, **files):
        return self.job("score", *options, **files)

    def train(self, *options, **files):
        return self.job("train", "-o", "trained", *options, **files)


def result(run):
    return run.json("report.json")["result"]


def check_derivatives(run, model):
    """After a `LINEAR_STEP`: each tensor's gradient is PyTorch's, which lies beside the model."""
    [norm] = result(run)["grad_norms"]
    before = load_file(model / "model.safetensors")
    after = load_file(run.folder / "trained" / "model.safetensors")
    expected = load_file(model.with_suffix(".gradient"))
    assert after.keys() == expected.keys()
    for name, gradient in expected.items():
        error = np.abs((before[name] - after[name]) * norm - gradient).max()
        assert error < 1e-3 * np.abs(gradient).max(), name


def trained_bytes(run):
    return (run.folder / "trained" / "model.safetensors").read_bytes()
