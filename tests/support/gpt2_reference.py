"""Runs under Debian's Python: tiny GPT-2 models, and what PyTorch and transformers make of them.

gpt2_reference.py make FOLDER          writes the models, a text and expected.json
gpt2_reference.py score TEXT MODEL...  prints each model's loss and its count of tokens
gpt2_reference.py derive TEXT MODEL... writes each model's first gradient, for its step.json
gpt2_reference.py continue FIXTURE     prints the courses of the stored training job
"""

import json
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

CONTEXT, BATCH, STEPS, WARMUP, LR, DECAY, CLIP = 12, 5, 6, 2, 0.01, 0.1, 1.5


def load(folder, text):
    model = AutoModelForCausalLM.from_pretrained(folder).double().eval()
    return model, torch.tensor(AutoTokenizer.from_pretrained(folder)(text).input_ids)


def loss_of(model, windows):
    logits = model(windows).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def score(model, tokens, context=CONTEXT):
    whole = len(tokens) // context * context
    batches = [tokens[:whole].view(-1, context), tokens[whole:][None]]
    counts = [batch[:, 1:].numel() for batch in batches]
    parts = zip(batches, counts, strict=True)
    with torch.no_grad():
        total = sum(loss_of(model, batch).item() * count for batch, count in parts if count)
    return {"loss": total / sum(counts), "tokens": sum(counts)}


def save(model, path, value=lambda parameter: parameter):
    save_file({name: value(p).detach().clone() for name, p in model.named_parameters()}, path)


def train(model, tokens, gradient_path):
    windows = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    optimiser = torch.optim.AdamW(model.parameters(), LR, weight_decay=DECAY)
    cosine, losses, norms = None, [], []
    for step in range(STEPS):
        if step <= WARMUP:
            optimiser.param_groups[0]["lr"] = LR * min((step + 1) / WARMUP, 1)
        if step == WARMUP:
            cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS - WARMUP)
        optimiser.zero_grad()
        loss = loss_of(model, windows[(step * BATCH + torch.arange(BATCH)) % len(windows)])
        loss.backward()
        if step == 0:
            save(model, gradient_path, lambda parameter: parameter.grad)
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimiser.step()
        if cosine:
            cosine.step()
    return {"losses": losses, "grad_norms": norms}


def make(folder):
    torch.manual_seed(0)
    random.seed(0)
    words = ["".join(random.choices("abcdeé字", k=random.randint(1, 5))) for _ in range(400)]
    text = " ".join(words[:30]) + ".\n<|endoftext|>It's  " + " ".join(words[30:70]) + "\n"
    (folder / "text.txt").write_text(text)
    tokenizer = ByteLevelBPETokenizer()
    special = ["<|endoftext|>"]
    tokenizer.train_from_iterator([" ".join(words)], 331, special_tokens=special)
    # No size is a multiple of a vector or a tile, and the embedding takes two tiles.
    sizes = {"n_embd": 18, "n_head": 3, "n_layer": 4, "n_positions": 64, "vocab_size": 331}
    model = GPT2LMHeadModel(GPT2Config(**sizes))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("ln_" in name and "weight" in name), 0.3)
    expected = {}
    for name, kind in [("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)]:
        model.to(kind).save_pretrained(folder / name)
        tokenizer.save(str(folder / name / "tokenizer.json"))
        tokenizer.save_model(str(folder / name))
        expected[name] = score(*load(folder / name, text))
    model, tokens = load(folder / "f32", text)
    expected["long windows"] = score(model, tokens, 64)
    expected["train"] = train(model, tokens, folder / "f32.gradient")
    expected["trained"] = score(model, tokens)

    model = GPT2LMHeadModel(GPT2Config(**sizes, tie_word_embeddings=False))
    model.load_state_dict(load(folder / "f32", text)[0].state_dict())
    torch.nn.init.normal_(model.lm_head.weight, 0, 0.3)
    for name, shard_size in [("own-head", "1GB"), ("shards", "30KB")]:
        model.save_pretrained(folder / name, max_shard_size=shard_size)
        tokenizer.save(str(folder / name / "tokenizer.json"))
    model, tokens = load(folder / "shards", text)
    expected["own-head"] = score(model, tokens)
    expected["own-head train"] = train(model, tokens, folder / "own-head.gradient")
    expected["own-head trained"] = score(model, tokens)
    (folder / "expected.json").write_text(json.dumps(expected))


def derive(folder, text):
    """Returns the loss."""
    model, tokens = load(folder, text)
    step = json.loads((folder / "step.json").read_text())
    loss = loss_of(model, tokens[: step["windows"] * step["context"]].view(step["windows"], -1))
    loss.backward()
    save(model, folder.with_suffix(".gradient"), lambda parameter: parameter.grad)
    return loss.item()


def stored_state(fixture):
    """The weights and AdamW's two moments after 120 steps, as docs/checkpoints.md has them."""
    stored = (fixture / "saved" / "generation-000001" / "g1-round121.state").read_bytes()
    header, _, rest = stored.split(b"\n", 2)
    header = json.loads(header)
    store = rest[header["round"]["state_bytes"] :][: header["store_bytes"]]
    return torch.frombuffer(bytearray(store), dtype=torch.float32).double().view(3, -1)


def stored_job(fixture, steps, lr):
    """These `steps`, counted from 0, of the job in the fixture. Later ones begin with its state."""
    config = GPT2Config.from_pretrained(fixture / "model")
    weights = load_file(fixture / "model" / "model.safetensors")
    model = GPT2LMHeadModel.from_pretrained(None, config=config, state_dict=weights).double().eval()
    letters = (fixture / "model" / "text.txt").read_text()
    windows = torch.tensor(["abc".index(letter) for letter in letters]).view(-1, 4)
    parameters = list(model.parameters())
    optimiser = torch.optim.AdamW(parameters, lr, weight_decay=0)
    if steps.start:
        parts = stored_state(fixture).split([it.numel() for it in parameters], dim=1)
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.data, mean, square = (row.view_as(parameter).clone() for row in part)
            state = {"step": torch.tensor(float(steps.start)), "exp_avg": mean}
            optimiser.state[parameter] = {**state, "exp_avg_sq": square}
    losses, norms = [], []
    for step in steps:
        optimiser.zero_grad()
        loss = loss_of(model, windows[(8 * step + torch.arange(8)) % len(windows)])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1).item())
        optimiser.step()
    weights = {name: values.flatten().tolist() for name, values in model.named_parameters()}
    return {"losses": losses, "grad_norms": norms, "weights": weights}


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]))
    elif sys.argv[1] == "score":
        text = Path(sys.argv[2]).read_text()
        print(json.dumps([score(*load(folder, text)) for folder in sys.argv[3:]]))
    elif sys.argv[1] == "derive":
        text = Path(sys.argv[2]).read_text()
        print(json.dumps([derive(Path(folder), text) for folder in sys.argv[3:]]))
    else:
        courses = [(range(120), 1e-3), (range(120, 200), 1e-3), (range(120, 200), 1e-4)]
        print(json.dumps([stored_job(Path(sys.argv[2]), *course) for course in courses]))
