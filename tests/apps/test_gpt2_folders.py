"""A model's folder gives what transformers makes of it, and so does one that `train` saves."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.gpt2 import OFFLOAD, RECIPE, configure, pytorch, result

END = "<|endoftext|>"
# Long enough to be tokenised in two pieces.
TEXT = "ab<user> cab  [bot]  dead<pad>bed\nA ced<|endoftext|>ace,\n" * 330
# The tokenizer keeps so many of the model's 331 tokens, which leaves room for added ones.
KEPT = 327


def settings(**changes):
    return configure("tokenizer_config.json", **changes)


def whole(**changes):
    return configure("tokenizer.json", **changes)


def old_files(model):
    (model / "tokenizer.json").unlink()


def token(content, **flags):
    usual = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content, **usual, **flags}


def template(*names):
    parts = [
        {"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}}
        for name in names
    ]
    special = {END: {"id": END, "ids": [0], "tokens": [END]}}
    return {"type": "TemplateProcessing", "single": parts, "pair": [], "special_tokens": special}


ADDED = configure("added_tokens.json", **{"[bot]": KEPT + 1, "<user>": KEPT})
DECODER = {0: token(END, special=True), KEPT: token("[bot]", lstrip=True, rstrip=True)}
LOWER = whole(normalizer={"type": "Lowercase"})
CUT = {"direction": "Right", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
PAD = {"strategy": {"Fixed": 99999}, "direction": "Left", "pad_to_multiple_of": None}
PAD |= {"pad_id": 0, "pad_type_id": 0, "pad_token": END}
# Transformers 4.36, the tests' reference, reads these as 5.27.1 does. No two give the same loss.
FOLDERS = {
    "plain": [],
    "added_tokens.json": [old_files, ADDED],
    "special_tokens_map.json": [
        old_files,
        configure(
            "special_tokens_map.json", pad_token="<pad>", additional_special_tokens=["[bot]"]
        ),
    ],
    "added_tokens_decoder": [old_files, settings(added_tokens_decoder=DECODER), ADDED],
    "a role beside tokenizer.json": [settings(pad_token="<pad>")],
    "add_prefix_space": [old_files, settings(add_prefix_space=True)],
    "add_bos_token": [old_files, settings(add_bos_token=True)],
    "a post-processor": [whole(post_processor=template(END, "A", END))],
    "a plain class": [LOWER, settings(tokenizer_class="PreTrainedTokenizerFast")],
    "an alias": [configure(num_attention_heads=6)],
}
# Each is read as the folder that it names.
EQUALS = {
    "truncation and padding": ([whole(truncation=CUT, padding=PAD)], "plain"),
    "a normalizer in GPT-2's class": ([LOWER], "plain"),
    "add_bos_token beside tokenizer.json": ([settings(add_bos_token=True)], "plain"),
    "add_prefix_space beside tokenizer.json": (
        [settings(add_prefix_space=True)],
        "add_prefix_space",
    ),
    "added_tokens.json beside tokenizer.json": ([ADDED], "added_tokens.json"),
    "add_eos_token": (
        [old_files, settings(add_bos_token=True, add_eos_token=True)],
        "a post-processor",
    ),
    "extra_special_tokens": (
        [settings(extra_special_tokens=["<user>", "[bot]"])],
        "added_tokens.json",
    ),
    "aliases alone": (
        [
            configure(n_embd=768, n_layer=12, n_positions=1024, n_head=12),
            configure(hidden_size=18, num_hidden_layers=4),
            configure(max_position_embeddings=64, num_attention_heads=3),
        ],
        "plain",
    ),
}


def make(tiny, path, changes):
    model = shutil.copytree(tiny.model, path)
    bpe = json.loads((model / "tokenizer.json").read_text())["model"]
    lost = len(bpe["vocab"]) - KEPT
    bpe["vocab"] = {text: number for text, number in bpe["vocab"].items() if number < KEPT}
    bpe["merges"] = bpe["merges"][:-lost]
    whole(model=bpe)(model)
    (model / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    merges = (model / "merges.txt").read_text().splitlines(keepends=True)
    (model / "merges.txt").write_text("".join(merges[:-lost]))
    for change in changes:
        change(model)
    return model


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """The text, and each of the folders with transformers' score."""
    root = tmp_path_factory.mktemp("folders")
    (root / "text").write_text(TEXT)
    models = [make(tiny, root / name, changes) for name, changes in FOLDERS.items()]
    scores = pytorch("score", root / "text", *models)
    losses = np.sort([score["loss"] for score in scores])
    assert np.diff(losses).min() > 2e-6 * losses[-1]
    return root / "text", dict(zip(FOLDERS, zip(models, scores, strict=True), strict=True))


def check_score(run, tiny, model, text, expected):
    job = run(*tiny.score("--devices=cpu:1", model=model, text=text))
    assert result(run)["tokens"] == expected["tokens"]
    assert result(run)["loss"] == pytest.approx(expected["loss"], rel=5e-7)
    return job


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_scores_as_in_transformers(run_once, tiny, folders, name):
    text, (model, expected) = folders[0], folders[1][name]
    assert "warning" not in check_score(run_once, tiny, model, text, expected).stderr


@pytest.mark.parametrize("name", EQUALS)
def test_another_spelling_gives_the_same_score(run_once, tiny, folders, name):
    changes, equal = EQUALS[name]
    model = make(tiny, run_once.folder / "model", changes)
    job = check_score(run_once, tiny, model, folders[0], folders[1][equal][1])
    assert ("normalizer is passed over" in job.stderr) == (changes == [LOWER])


def test_transformers_loads_a_trained_head_shards_and_tokenizer(run_once, tiny):
    # The config says that the head is tied, and its values say that it is not.
    model = shutil.copytree(tiny.folder / "shards", run_once.folder / "model")
    configure(tie_word_embeddings=True)(model)
    run_once(*tiny.score(model=model))
    assert result(run_once)["loss"] == pytest.approx(tiny.expected["own-head"]["loss"], rel=1e-5)
    run_once(*tiny.train(*RECIPE, OFFLOAD, "--devices=cpu:1,cpu:1", model=model), ranks=2)
    for name, values in tiny.expected["own-head train"].items():
        assert result(run_once)[name] == pytest.approx(values, rel=1e-4)

    text = run_once.folder / "text"
    text.write_text(TEXT[:500])
    changes = [old_files, ADDED, settings(add_prefix_space=True, add_bos_token=True)]
    model = make(tiny, run_once.folder / "chat", changes)
    run_once(*tiny.job("train", "--steps=1", "--lr=0", "-o", "copy", model=model, text=text))
    saved = [run_once.folder / "trained", run_once.folder / "copy"]
    trained, copy, original = pytorch("score", tiny.text, *saved, model)
    assert trained == pytest.approx(tiny.expected["own-head trained"], rel=1e-4)
    assert copy == original
    assert (saved[1] / "added_tokens.json").read_text() == (model / "added_tokens.json").read_text()


@pytest.mark.parametrize("kept", [["lm_head.weight"], ["lm_head.weight", "transformer.wte.weight"]])
def test_a_head_that_equals_the_embedding_stays_tied(run_once, tiny, kept):
    model = shutil.copytree(tiny.model, run_once.folder / "model")
    tensors = load_file(model / "model.safetensors")
    tensors |= dict.fromkeys(kept, tensors.pop("transformer.wte.weight"))
    (model / "model.safetensors").write_text("not the weights")
    save_file(tensors, model / "other.safetensors")
    configure(transformers_weights="other.safetensors")(model)
    run_once(*tiny.train(*RECIPE, model=model))
    assert result(run_once)["losses"] == pytest.approx(tiny.expected["train"]["losses"], rel=1e-4)
    run_once(*tiny.score(model="trained"))
    assert result(run_once)["loss"] == pytest.approx(tiny.expected["trained"]["loss"], rel=1e-4)
