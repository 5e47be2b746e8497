"""Times a transformer with and without hetrun.torch: torch_offload.py DEVICE WIDTH CONTEXT RUNS

Finds how far the gradients and the trained weights differ, and the times of a step of 16 windows.
"""

import copy
import sys

import hetrun
import torch
from timing import DEVICE, IS_CUDA, finish, median_s
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

LAYERS = 12
WINDOWS = 16

width, context, runs = map(int, sys.argv[2:])
if IS_CUDA:
    torch.cuda.set_device(DEVICE)
is_old = IS_CUDA and torch.cuda.get_device_capability(DEVICE) < (8, 0)
# With its weights, its gradients and AdamW's state, the model without offload takes 28 GB.
while IS_CUDA and 28e9 * width / 2048 > torch.cuda.mem_get_info(DEVICE)[0]:
    width //= 2
torch.manual_seed(0)
sizes = {"nhead": max(1, width // 128), "dim_feedforward": 4 * width, "dropout": 0.0}
blocks = [
    nn.TransformerEncoderLayer(width, **sizes, batch_first=True, norm_first=True)
    for _ in range(LAYERS)
]
inputs = torch.randn(WINDOWS, context, width, device=DEVICE)


def build(dtype: torch.dtype, is_offloaded: bool) -> nn.Sequential:
    model = nn.Sequential(*copy.deepcopy(blocks)).to(DEVICE, dtype)
    if is_offloaded:
        hetrun.torch.offload(list(model))
    return model


def backward(model: nn.Sequential, windows: Tensor) -> None:
    model(windows).float().square().mean().backward()


def results(is_offloaded: bool) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients of two passes, and how far three steps move the weights, all in float32."""
    model = build(torch.float32, is_offloaded)
    # AdamW would blow up the rounding in a gradient near zero, unless its epsilon is large.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
    gradients: list[Tensor] = []
    for _ in range(3):
        optimizer.zero_grad()
        # The faster kernels for attention add up in an order that changes from run to run.
        with sdpa_kernel(SDPBackend.MATH):
            for window in inputs[:2].split(1):
                backward(model, window)
        gradients = gradients or [it.grad.to("cpu", copy=True) for it in model.parameters()]
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    pairs = zip(model.state_dict().values(), nn.Sequential(*blocks).parameters(), strict=True)
    return gradients, [after.cpu() - before.detach() for after, before in pairs]


def difference(found: list[Tensor], expected: list[Tensor]) -> float:
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def times_s(is_offloaded: bool) -> list[float]:
    """Of the forward and the backward pass, and of those with AdamW's step."""
    dtype = torch.bfloat16 if IS_CUDA and not is_old else torch.float32
    model, windows = build(dtype, is_offloaded), inputs.to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def passes() -> None:
        optimizer.zero_grad()
        backward(model, windows)

    def step() -> None:
        passes()
        optimizer.step()

    return [median_s(passes, runs), median_s(step, runs)]


gradient_error, weight_error = map(difference, results(True), results(False))
finish(
    width=width,
    gradient_error=gradient_error,
    weight_error=weight_error,
    plain_s=times_s(False),
    offloaded_s=times_s(True),
)
