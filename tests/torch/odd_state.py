"""Objects of every kind that a checkpoint takes. The fixture of version 1 holds `make(1)`."""

import collections
import fractions
import random

import numpy as np
import torch
from torch import nn


class Tied(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table, self.head = nn.Embedding(rows, 4), nn.Linear(4, rows, bias=False)
        self.head.weight = self.table.weight
        self.filter = nn.Conv2d(2, 3, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        self.register_buffer("seen", torch.zeros(2, dtype=torch.int64))


def make(seed, rows=5):
    """The same objects for each seed, with other values. None of those comes from a generator."""
    model = Tied(rows)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) % 97 + seed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5 * seed, momentum=0.5)
    for parameter in model.parameters() if seed == 1 else []:
        optimizer.state[parameter]["momentum_buffer"] = parameter.detach() * 2
    grid = torch.arange(24.0).view(2, 3, 4) * seed
    odd = {
        "twice": [grid, (grid,)],
        "views": [grid.permute(2, 0, 1), grid[:, ::2, 1], grid[0, 0].expand(3, 4), grid[1, 1, 1]],
        "empty": [torch.empty(0), torch.empty(0), torch.empty(3, 0, dtype=torch.int8)],
        "types": [grid.to(it) for it in (torch.bool, torch.float16, torch.float8_e4m3fn)],
        "conjugate": (grid * 1j).conj(),
        "sparse": grid.to_sparse(),
        "leaf": grid.clone().requires_grad_(),
        ("any", 1): collections.deque([fractions.Fraction(seed, 3), np.arange(3) * seed, None]),
        f"only with {seed}": "text",
    }
    return {
        "model": model,
        "optimizer": optimizer,
        "odd": odd,
        "tensor": nn.Parameter(grid + 1),
        "seen": {seed},
        "torch_rng": torch.Generator().manual_seed(seed),
        "numpy_rng": np.random.default_rng(seed),
        "legacy_rng": np.random.RandomState(seed),
        "python_rng": random.Random(seed),
    }


def plain(value):
    """A form that `==` can compare."""
    if isinstance(value, torch.Tensor):
        values = value.detach().to_dense().to(torch.complex64).resolve_conj().numpy().tobytes()
        return values, value.shape, value.dtype, value.layout, value.requires_grad
    for method in ("state_dict", "get_state", "getstate", "tolist"):
        if hasattr(value, method):
            return plain(getattr(value, method)())
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    is_sequence = isinstance(value, list | tuple | collections.deque)
    return type(value)(map(plain, value)) if is_sequence else value


def check(objects, rows=5):
    expected = make(1, rows)
    for name, value in objects.items():
        assert plain(value) == plain(expected[name]), name
    odd, model = objects["odd"], objects["model"]
    assert odd["twice"][0] is odd["twice"][1][0] and odd["empty"][0] is not odd["empty"][1]
    assert model.head.weight is model.table.weight
    momentum = objects["optimizer"].state[model.filter.weight]["momentum_buffer"]
    assert momentum.stride() == model.filter.weight.stride()
