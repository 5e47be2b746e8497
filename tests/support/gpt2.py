"""What the tests of `hetrun gpt2` share."""

import json
import os
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

from support.harness import ROOT, public_file, require

OFFLOAD = "--enable-tensor-offload"
# The recipe of gpt2_reference.py.
RECIPE = ["--steps=6", "--global-batch-size=5", "--lr=0.01", "--lr-warmup-iters=2"]
RECIPE += ["--lr-decay-style=cosine", "--weight-decay=0.1", "--clip-grad=1.5"]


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

    def job(self, task, *options, model=None, text=None, context=12):
        files = ["--model", model or self.model, "--text", text or self.text]
        return ["gpt2", task, *files, f"--context={context}", "--report=report.json", *options]

    def score(self, *options, **files):
        return self.job("score", *options, **files)

    def train(self, *options, **files):
        return self.job("train", "-o", "trained", *options, **files)


def result(run):
    return run.json("report.json")["result"]


def trained_bytes(run):
    return (run.folder / "trained" / "model.safetensors").read_bytes()
