"""Times GPT-2 in plain PyTorch: gpt2.py DEVICE f32|tf32 WINDOWS CONTEXT RUNS

Scores steps.txt with the model in gpt2/, and then trains on it with hetrun's default settings.
Finds the loss, each step's loss and gradient norm, and the times of a scored token and of a step.
"""

import json
import sys
from pathlib import Path

import torch
from timing import DEVICE, IS_CUDA, finish, median_s
from torch import Tensor
from torch.nn import functional

# The device memory for training on one window, with its share of the weights and the optimiser.
WINDOW_BYTES = 2 << 30

is_tf32 = sys.argv[2] == "tf32"
if is_tf32 and IS_CUDA and torch.cuda.get_device_capability(DEVICE) < (8, 0):
    finish(skipped="the GPU has no TF32")
torch.backends.cuda.matmul.allow_tf32 = is_tf32
batch_windows, context, runs = map(int, sys.argv[3:])
config = json.loads(Path("gpt2/config.json").read_text())
vocabulary = json.loads(Path("gpt2/vocab.json").read_text())
tokens = [vocabulary[letter] for letter in Path("steps.txt").read_text()]
batches = torch.tensor(tokens, device=DEVICE).view(-1, batch_windows, context)
at_once = batch_windows
while IS_CUDA and at_once > 1 and at_once * WINDOW_BYTES > torch.cuda.mem_get_info(DEVICE)[0]:
    at_once //= 2


def read_weights(path: Path) -> dict[str, Tensor]:
    """A safetensors file of float32, without the package."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    values, weights = torch.frombuffer(data, dtype=torch.float32, offset=start), {}
    for name, entry in json.loads(data[8:start]).items():
        first, end = (offset // 4 for offset in entry["data_offsets"])
        weights[name] = values[first:end].view(entry["shape"]).to(DEVICE, copy=True)
    return {name: weight.requires_grad_() for name, weight in weights.items()}


weights = read_weights(Path("gpt2/model.safetensors"))


def norm(x: Tensor, name: str) -> Tensor:
    return functional.layer_norm(
        x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"]
    )


def linear(x: Tensor, name: str) -> Tensor:
    return functional.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])


def attend(x: Tensor) -> Tensor:
    q, k, v = (part.unflatten(2, (config["n_head"], -1)).transpose(1, 2) for part in x.chunk(3, 2))
    if hasattr(functional, "scaled_dot_product_attention"):
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    else:
        # Before PyTorch 2.
        future = torch.full((x.shape[1],) * 2, -torch.inf, device=DEVICE).triu(1)
        heads = (q @ k.mT / q.shape[-1] ** 0.5 + future).softmax(-1) @ v
    return heads.transpose(1, 2).flatten(2)


def mean_loss(windows: Tensor) -> Tensor:
    x = functional.embedding(windows[:, :-1], weights["wte.weight"]) + weights["wpe.weight"][:-1]
    for layer in (f"h.{index}" for index in range(config["n_layer"])):
        attended = attend(linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn"))
        x = x + linear(attended, f"{layer}.attn.c_proj")
        inner = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        x = x + linear(functional.gelu(inner, approximate="tanh"), f"{layer}.mlp.c_proj")
    logits = functional.linear(norm(x, "ln_f"), weights["wte.weight"])
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def score() -> float:
    parts = batches.flatten(0, 1).split(at_once)
    return torch.stack([mean_loss(part) for part in parts]).mean().item()


optimiser = torch.optim.AdamW(
    weights.values(), 1e-4, weight_decay=0, **({"fused": True} if IS_CUDA else {})
)
losses: list[float] = []
grad_norms: list[float] = []


def step() -> None:
    optimiser.zero_grad(set_to_none=True)
    parts, total = (
        batches[len(losses) % len(batches)].split(at_once),
        torch.zeros((), device=DEVICE),
    )
    for part in parts:
        loss = mean_loss(part) / len(parts)
        loss.backward()
        total += loss.detach()
    grad_norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
    optimiser.step()
    losses.append(total.item())
    grad_norms.append(grad_norm.item())


untrained, token_s = score(), median_s(score, runs) / len(tokens)
step_s = median_s(step, runs)
finish(loss=untrained, token_s=token_s, step_s=step_s, losses=losses, grad_norms=grad_norms)
