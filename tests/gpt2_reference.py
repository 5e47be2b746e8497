"""Runs under Debian's Python: tiny GPT-2 models, and what PyTorch and transformers make of them.

gpt2_reference.py make FOLDER       writes the models, a text and expected.json
gpt2_reference.py score MODEL TEXT  prints the loss
"""

import json
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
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
    windows = [window for window in tokens.split(context) if len(window) > 1]
    count = sum(len(window) - 1 for window in windows)
    total = sum(loss_of(model, window[None]).item() * (len(window) - 1) for window in windows)
    return {"loss": total / count, "tokens": count}


def save(model, path, value=lambda parameter: parameter):
    save_file({name: value(p).detach().clone() for name, p in model.named_parameters()}, path)


def train(model, tokens, folder):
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
            save(model, folder / "gradient.safetensors", lambda parameter: parameter.grad)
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
    expected["train"] = train(model, tokens, folder)
    expected["trained"] = score(model, tokens)
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]))
    else:
        print(score(*load(sys.argv[2], Path(sys.argv[3]).read_text()))["loss"])
