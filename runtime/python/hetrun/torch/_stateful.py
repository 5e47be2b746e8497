"""The kinds of object that a checkpoint can save, and restore in place."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ._tensor_pickle import identity


@dataclass
class Stateful:
    """How the state of one object is taken and put back.

    Attributes:
        outline: Gives what must be the same in the script that restores the state, by name.
        weights: Gives a test for the tensors that data-parallel workers have in common.
    """

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    outline: Callable[[], dict[str, str]] = dict
    weights: Callable[[], Callable[[Any], bool]] = lambda: lambda _: False


def to_stateful(name: str, value: Any) -> Stateful:
    if isinstance(value, torch.nn.Module):
        return _of_module(_unwrap(value))
    if isinstance(value, torch.optim.Optimizer):
        return _of_optimiser(value)
    if isinstance(value, torch.Tensor):
        return _of_tensor(value)
    if isinstance(value, dict) and hasattr(value, "_metadata"):
        raise ValueError(f"{name} is a model's state_dict; give the model itself")
    if isinstance(value, dict | list | set) and not hasattr(value, "load_state_dict"):
        _check_contents(name, value, set())
        return _of_container(value)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    for pair in ("state_dict load_state_dict", "get_state set_state", "getstate setstate"):
        methods = [getattr(value, method, None) for method in pair.split()]
        if callable(methods[0]) and callable(methods[1]) and not isinstance(value, type):
            return Stateful(methods[0], methods[1])
    raise ValueError(
        f"{name} is of the type {type(value).__name__}, which cannot be restored in place; "
        "put it in a dict, or give it state_dict() and load_state_dict()"
    )


def _unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The names of a model's weights must not depend on how a job runs it."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrap(module.module)
    return _unwrap(module._orig_mod) if "_orig_mod" in module._modules else module


def _shape(tensor: torch.Tensor) -> str:
    return "lazy" if torch.nn.parameter.is_lazy(tensor) else f"of the shape {list(tensor.shape)}"


def _of_module(module: torch.nn.Module) -> Stateful:
    def weights() -> Callable[[Any], bool]:
        # A state_dict has detached tensors, or copies in place of offloaded ones.
        made = (it for it in module.buffers() if not torch.nn.parameter.is_lazy(it))
        buffers = {identity(buffer.detach()) for buffer in made}
        return lambda tensor: identity(tensor) not in buffers

    def outline() -> dict[str, str]:
        return {name: _shape(it) for name, it in module.named_parameters(remove_duplicate=False)}

    return Stateful(module.state_dict, module.load_state_dict, outline, weights)


def _of_optimiser(optimiser: torch.optim.Optimizer) -> Stateful:
    def outline() -> dict[str, str]:
        found = {"class": type(optimiser).__name__}
        for number, group in enumerate(optimiser.param_groups):
            for index, parameter in enumerate(group["params"]):
                found[f"parameter {index} of group {number}"] = _shape(parameter)
        return found

    return Stateful(optimiser.state_dict, optimiser.load_state_dict, outline, lambda: _always)


def _of_tensor(tensor: torch.Tensor) -> Stateful:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return Stateful(
        tensor.detach,
        lambda state: tensor.detach().copy_(state),
        lambda: {"tensor": _shape(tensor)},
        lambda: lambda _: is_parameter,
    )


def _always(_: Any) -> bool:
    return True


def _of_container(container: Any) -> Stateful:
    def replace(state: Any) -> None:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(state)

    kind = next(it for it in (dict, list, set) if isinstance(container, it))
    return Stateful(lambda: kind(container), replace, lambda: {"class": kind.__name__})


def _check_contents(name: str, value: Any, seen: set[int]) -> None:
    """A container gets new contents, so the script would go on training the old ones."""
    if isinstance(value, torch.nn.Parameter) or hasattr(value, "load_state_dict"):
        raise ValueError(
            f"{name} holds a {type(value).__name__}, which would be replaced and not restored in "
            "place; give it to Checkpoint under a name of its own"
        )
    if isinstance(value, Mapping | list | tuple | set) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_contents(name, item, seen)


def is_generator(value: Any) -> bool:
    kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
    return isinstance(value, kinds)


def get_random_state() -> dict[str, Any]:
    """The states of the global generators. A GPU's generator is read without a context on it."""
    has_gpus = torch.cuda.is_initialized()
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if has_gpus else [],
    }


def set_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] and torch.cuda.is_available():
        # Before CUDA has started, an earlier manual_seed is still to come, and would undo this.
        torch.cuda.init()
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
