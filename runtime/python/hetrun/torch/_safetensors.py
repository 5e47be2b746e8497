"""The tensors of a safetensors file, each read only when transformers asks for it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import EllipsisType

import torch
from safetensors import SafetensorError, safe_open

from ._disk import map_file

MAPPED_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}


@dataclass
class Stored:
    """transformers reads a tensor as `tensor[...]`."""

    read: Callable[[], torch.Tensor]

    def __getitem__(self, _: EllipsisType) -> torch.Tensor:
        return self.read()


def copy(path: str, name: str) -> torch.Tensor:
    with safe_open(path, framework="pt", backend="pread") as file:
        return file.get_tensor(name)


def stored_tensors(path: str) -> dict[str, Stored]:
    """Each tensor gets a mapping of its own, so that its pages leave the memory with it."""
    try:
        # The package checks the header against the file, but does not tell where a tensor lies.
        with safe_open(path, framework="pt", backend="pread"):
            pass
    except SafetensorError as cause:
        raise ValueError(f"{path} is damaged or incomplete: {cause}") from None
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if dtype := MAPPED_TYPES.get(entry["dtype"]):
            offset = start + entry["data_offsets"][0]
            tensors[name] = Stored(partial(map_file, path, offset, entry["shape"], dtype))
        else:
            tensors[name] = Stored(partial(copy, path, name))
    return tensors
