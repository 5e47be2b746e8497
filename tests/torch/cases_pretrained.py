"""The reference is transformers' own loading of the same files."""

import copy
import json
import os
from pathlib import Path

import hetrun
import pytest
import torch
import transformers as hf
from hetrun.torch._pretrained import find_layers
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
T5 = {"vocab_size": 99, "d_model": 32, "d_ff": 48, "d_kv": 16, "num_layers": 2, "num_heads": 2}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    # Its files have a tensor for each expert, and the model one for all.
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=3)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, intermediate_size=48)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, decoder_start_token_id=0)),
}
TOKENS = torch.arange(3, 27).view(2, 12)


def saved(folder, kind="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = MODELS[kind]()
    # Biases and norms would otherwise be those of a model that was never loaded.
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **options)
    return type(model)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


def configure(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same(model, expected, tolerance=0):
    assert type(model) is type(expected) and model.training == expected.training
    for listing in ["state_dict", "named_parameters", "named_buffers"]:
        found, wanted = (dict(getattr(it, listing)()) for it in [model, expected])
        assert list(found) == list(wanted)
        torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", MODELS)
def test_sharded_files_load_train_and_save(kind, stored, tmp_path):
    folder = tmp_path / "model"
    model_class = saved(folder, kind, stored, max_shard_size="20KB")
    before = contents(folder)
    assert "model.safetensors.index.json" in before
    model = hetrun.torch.from_pretrained(folder, dtype=torch.float32)
    expected = model_class.from_pretrained(folder, dtype=torch.float32)
    assert_same(model, expected)
    train(model)
    train(expected)
    assert model.offload.stats["prefetch_ops"] > 0
    model.save_pretrained(tmp_path / "tuned")
    assert_same(model_class.from_pretrained(tmp_path / "tuned"), expected, 1e-6)
    assert contents(folder) == before


def test_the_layers_are_the_blocks_and_the_tables(tmp_path):
    model = MODELS["llama"]()
    assert find_layers(model) == [model.model.embed_tokens, *model.model.layers, model.lm_head]
    model._no_split_modules = None
    assert find_layers(model)[1:-1] == list(model.model.layers)


def test_it_keeps_the_stored_type_and_generates_by_the_stored_settings(tmp_path):
    model_class = saved(tmp_path, dtype=torch.bfloat16)
    configure(tmp_path, "generation_config.json", max_new_tokens=5, min_new_tokens=5)
    model, expected = hetrun.torch.from_pretrained(tmp_path), model_class.from_pretrained(tmp_path)
    assert_same(model, expected)
    assert_same(copy.deepcopy(model), expected)
    tokens = model.generate(TOKENS)
    assert model.dtype == torch.bfloat16 and tokens.shape == (2, 17)
    assert torch.equal(tokens, expected.generate(TOKENS))


@pytest.mark.parametrize("auto", [hf.AutoModel, hf.AutoModelForSequenceClassification])
def test_another_task_gets_a_new_head_from_old_names(auto, tmp_path):
    saved(tmp_path, "bert")
    old = ("LayerNorm.weight", "LayerNorm.gamma")
    rewrite(tmp_path, lambda tensors: {name.replace(*old): it for name, it in tensors.items()})
    torch.manual_seed(1)
    model = hetrun.torch.from_pretrained(tmp_path, auto, num_labels=3)
    torch.manual_seed(1)
    assert_same(model, auto.from_pretrained(tmp_path, num_labels=3))
    assert model.config.num_labels == 3


def test_tensors_need_not_be_aligned(tmp_path):
    expected = saved(tmp_path / "a").from_pretrained(tmp_path / "a")
    saved(tmp_path / "b")
    data = (tmp_path / "b/model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    moved = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :]
    (tmp_path / "b/model.safetensors").write_bytes(moved)
    assert_same(hetrun.torch.from_pretrained(tmp_path / "b"), expected)


def test_a_model_can_be_saved_over_its_own_files(tmp_path):
    model_class = saved(tmp_path / "own")
    saved(tmp_path / "other")
    model = hetrun.torch.from_pretrained(tmp_path / "own")
    expected = model_class.from_pretrained(tmp_path / "other")
    for each in [model, expected]:
        each.model.layers[0].requires_grad_(False)
        train(each)
    model.save_pretrained(tmp_path / "own")
    assert_same(model, expected, 1e-6)
    assert_same(model_class.from_pretrained(tmp_path / "own"), expected, 1e-6)


def status_bytes(name):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_loading_holds_a_small_part_of_the_model(dtype, tmp_path):
    sizes = DECODER | {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 24}
    with torch.device("meta"):
        shapes = hf.LlamaForCausalLM(config := hf.LlamaConfig(**sizes)).state_dict()
    tensors = {name: torch.ones(it.shape, dtype=torch.bfloat16) for name, it in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config.save_pretrained(tmp_path)
    model_bytes = sum(it.numel() for it in tensors.values()) * dtype.itemsize
    Path("/proc/self/clear_refs").write_text("5")
    before, files = status_bytes("VmRSS"), len(os.listdir("/proc/self/fd"))
    model = hetrun.torch.from_pretrained(tmp_path, hf.AutoModelForCausalLM, dtype=dtype)
    assert status_bytes("VmHWM") - before < 0.25 * model_bytes
    # A large model has more tensors than a process may have open files.
    assert len(os.listdir("/proc/self/fd")) - files < 20
    assert all(it.dtype == dtype and it.eq(1).all() for it in model.parameters())


def as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def without(part):
    return lambda folder: rewrite(folder, lambda all: {k: all[k] for k in all if part not in k})


QUANTISED = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
CLASSIFIER = {"model_class": hf.AutoModelForSequenceClassification}
BAD = {
    "no file named model.safetensors": (as_pickle, {}),
    "quantised with gptq": (lambda folder: configure(folder, **QUANTISED), {}),
    "model.safetensors is damaged": (lambda it: os.truncate(it / "model.safetensors", 9000), {}),
    "lack model.norm.weight, which": (without("model.norm"), {}),
    "lack model.embed_tokens.weight": (without("embed_tokens"), {}),
    "lack model.layers.1.* and 6 more": (without("layers.1"), CLASSIFIER),
    "has no config.json": (lambda folder: (folder / "config.json").unlink(), {}),
    "names Lama, so give a class": (lambda folder: configure(folder, architectures=["Lama"]), {}),
    "does not support device_map": (lambda _: None, {"device_map": "auto"}),
    "prefetch": (as_pickle, {"prefetch": -1}),
}


@pytest.mark.parametrize("message", BAD)
def test_what_cannot_work_is_refused(message, tmp_path):
    saved(tmp_path)
    spoil, options = BAD[message]
    spoil(tmp_path)
    before = hf.PreTrainedModel._load_pretrained_model, dict(os.environ)
    with pytest.raises((ValueError, OSError), match=message):
        hetrun.torch.from_pretrained(tmp_path, **options)
    assert (hf.PreTrainedModel._load_pretrained_model, dict(os.environ)) == before
