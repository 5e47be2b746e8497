"""Bad input to `hetrun gpt2` gets one message with the cause, and leaves nothing behind."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.gpt2 import OFFLOAD, configure
from support.harness import require


def write(name, content):
    return lambda model: (model / name).write_bytes(content)


def replace_tensor(name, change):
    def replace(model):
        tensors = load_file(model / "model.safetensors")
        tensors |= change(tensors.pop(f"transformer.{name}"))
        save_file(tensors, model / "model.safetensors")

    return replace


DAMAGE = {
    "truncated or damaged": lambda model: os.truncate(model / "model.safetensors", 50_000),
    "its 0 bytes": write("model.safetensors", b""),
    "Git LFS pointer": write("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"),
    'the architecture is "llama"': configure(model_type="llama"),
    'activation_function is "relu"': configure(activation_function="relu"),
    "more layers than the 3": configure(n_layer=3),
    "no tensor h.4.ln_1.weight": configure(n_layer=5),
    "but config.json says [331, 24]": configure(n_embd=24),
    "is_causal is false": configure(is_causal=False),
    "quantization_config is": configure(quantization_config={"quant_method": "gptq"}),
    "auto_map names": configure(auto_map={"AutoModelForCausalLM": "own.Model"}),
    "no lm_head.weight, though": configure(tie_word_embeddings=False),
    "more layers than the 2": configure(num_hidden_layers=2),
    "lie outside this folder": configure(transformers_weights="../model/model.safetensors"),
    "no PEFT adapter": write("adapter_config.json", b"{}"),
    "the tensor ln_f.bias twice": replace_tensor(
        "ln_f.bias", lambda it: {"ln_f.bias": it, "transformer.ln_f.bias": it + 1}
    ),
    'tokenizer_class is "BertTokenizer"': configure(tokenizer_class="BertTokenizer"),
    "gives no token of the vocabulary": configure(
        "tokenizer.json", model={"vocab": {"a": 0}, "merges": ["a a"]}
    ),
    '331, "It\'s", but the model knows only 331': configure("added_tokens.json", **{"It's": 331}),
    'add_prefix_space is "no"': configure("tokenizer_config.json", add_prefix_space="no"),
    "n_head is 0": configure(n_head=0),
    "ln_f.bias is I32": replace_tensor("ln_f.bias", lambda it: {"ln_f.bias": it.astype("i4")}),
    "config.json: EOF": write("config.json", b"{"),
    "tokenizer.json: ": write("tokenizer.json", b"{}"),
    "text.txt: the text is empty": write("text.txt", b""),
    "it takes two tokens": write("text.txt", b"a"),
    "line 2: the text is not UTF-8": write("text.txt", b"a\ncaf\xe9"),
    "it may be UTF-16": write("text.txt", "some words".encode("utf-16-le")),
}


@pytest.fixture
def model(run_once, tiny):
    model = shutil.copytree(tiny.model, run_once.folder / "model")
    shutil.copy(tiny.text, model)
    return model


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file(run_once, tiny, model, cause):
    DAMAGE[cause](model)
    job = tiny.train("--steps=1", model=model, text=model / "text.txt")
    assert cause in run_once(*job, code=2).error()
    assert os.listdir(run_once.folder) == ["model"]


def test_bad_options(run_once, tiny, model):
    assert "64 tokens at most" in run_once(*tiny.score(context=65), code=2).error()
    assert "needs a folder" in run_once(*tiny.score(model="gpt2"), code=2).error()
    job = tiny.train("--steps=1", "--change-optimiser")
    assert "needs --checkpoint" in run_once(*job, code=2).error()
    job = tiny.job("train", "--steps=1", "-o", model, "--overwrite", model=model)
    assert "the model that is being trained" in run_once(*job, code=2).error()


def test_a_job_that_fails_saves_no_model(run_once, tiny):
    assert "uses already" in run_once(*tiny.train("--steps=1", "--events=trained"), code=2).error()
    assert "lower --lr" in run_once(*tiny.train("--steps=1", "--lr=1e38"), code=1).error()
    assert not (run_once.folder / "trained" / "model.safetensors").exists()


def test_nan_in_the_weights(run_once, tiny, model):
    replace_tensor("ln_f.bias", lambda it: {"ln_f.bias": it * np.nan})(model)
    for job in [tiny.score(model=model), tiny.train("--steps=2", model=model)]:
        assert "damaged" in run_once(*job, code=1).error()
        assert "NaN" in run_once(*job, "--reproducible", code=1).error()


def test_a_full_disk(run_once, tiny):
    disk = run_once.folder / "disk"
    disk.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80k", "tmpfs", disk])
    require(mount.returncode == 0, "the right to mount")
    try:
        job = tiny.job("train", "--steps=1", "-o", disk / "trained")
        assert "no space" in run_once(*job, code=2).error()
        env = {"TMPDIR": str(disk)}
        message = run_once(*tiny.train("--steps=1", OFFLOAD), env=env, code=None).error()
        assert "No space left" in message and "set TMPDIR" in message
    finally:
        subprocess.run(["umount", "-l", disk], check=True)
