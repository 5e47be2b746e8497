"""What offload does not take, and how it says so."""

import gc
import numbers
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from .. import _native
from . import _disk

DEPTH_MAX = 1000


def refuse(what: str, advice: str = "") -> NoReturn:
    raise ValueError(f"hetrun.torch.offload does not support {what}" + (advice and f"; {advice}"))


def to_layers(layers: Any) -> list[torch.nn.Module]:
    """Each module once, in the order given."""
    if isinstance(layers, torch.nn.ModuleDict | dict):
        layers = layers.values()
    if not isinstance(layers, Iterable):
        kind = type(layers).__name__
        raise ValueError(f"layers must be a list of modules, such as model.layers, not a {kind}")
    found: dict[int, torch.nn.Module] = {}
    for layer in layers:
        if not isinstance(layer, torch.nn.Module):
            raise ValueError(f"layers must hold modules, not a {type(layer).__name__}")
        if type(layer).forward is torch.nn.Module.forward and "forward" not in vars(layer):
            kind = type(layer).__name__
            raise ValueError(f"a {kind} has no forward, so it is no layer; list its modules")
        found[id(layer)] = layer
    for index, layer in enumerate(found.values()):
        if any(id(part) in found and part is not layer for part in layer.modules()):
            raise ValueError(f"layer {index} contains another of the layers; list only one of them")
        parameters_of(layer)
    if not any(True for layer in found.values() for _ in layer.parameters()):
        raise ValueError("layers has no parameters to offload")
    return list(found.values())


def is_parameter(value: Any) -> bool:
    """Not a tensor from `torch.func.functional_call`, nor a copy that a layer has been lent."""
    return isinstance(value, torch.nn.Parameter) and not hasattr(value, "_is_lent")


def parameters_of(layer: torch.nn.Module) -> list[torch.nn.Parameter]:
    """The layer's parameters, each once, after checking that they can be offloaded."""
    found = {}
    for module in layer.modules():
        if vars(module).get("_is_fsdp_managed_module"):
            refuse("FSDP", "use DistributedDataParallel")
        if "_torchdynamo_orig_callable" in vars(module) or "_orig_mod" in module._modules:
            refuse("torch.compile")
        if vars(module).get("_compiled_call_impl"):
            refuse("torch.compile")
        if isinstance(module, torch.jit.ScriptModule):
            refuse("TorchScript")
        for name, parameter in module._parameters.items():
            if is_parameter(parameter):
                check_parameter(parameter, f"{type(module).__name__}.{name}")
                found[id(parameter)] = parameter
    return list(found.values())


def check_parameter(parameter: torch.nn.Parameter, name: str) -> None:
    if torch.nn.parameter.is_lazy(parameter):
        refuse(f"the lazy parameter {name}", "run the model once first")
    if type(parameter) is not torch.nn.Parameter:
        refuse(f"{name}, which is a {type(parameter).__name__}")
    if not _disk.is_plain(parameter):
        refuse(f"{name}, which is not a dense tensor")
    if parameter.is_meta:
        refuse(f"{name}, which is on the meta device", "load the weights first")


def to_device(device: Any, parameters: list[torch.nn.Parameter]) -> torch.device:
    """The device that computes: by default, that of the parameters."""
    if device is None:
        devices = {parameter.device for parameter in parameters}
        if len(devices) > 1:
            refuse(f"layers on {' and '.join(sorted(map(str, devices)))}", "give device=")
        (device,) = devices
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as cause:
        raise ValueError(f"device={device!r:.60} is not a device: {cause}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        refuse(f"the device {device}", "use cpu or cuda")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but PyTorch finds no GPU")
    return torch.empty(0, device=device).device


def to_depth(prefetch: Any) -> int | None:
    """None for auto. The default is 1."""
    if prefetch is None:
        return 1
    if isinstance(prefetch, str) and prefetch == "auto":
        return None
    is_whole = isinstance(prefetch, numbers.Integral) and not isinstance(prefetch, bool)
    if not is_whole or not 0 <= prefetch <= DEPTH_MAX:
        raise ValueError(
            f'prefetch must be "auto" or a number from 0 to {DEPTH_MAX}, not {prefetch!r:.60}'
        )
    return int(prefetch)


def to_budget(size: Any) -> int | None:
    if size is None:
        return None
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) < 2**63:
        return int(float(size))
    if isinstance(size, str):
        try:
            return _native.parse_size(size)
        except ValueError:
            pass
    raise ValueError(f'device_memory must be bytes or a size such as "200MiB", not {size!r:.60}')


def all_modules() -> list[torch.nn.Module]:
    """Every module of the process. A layer does not know the modules around it."""
    return [it for it in gc.get_objects() if issubclass(type(it), torch.nn.Module)]


@torch._disable_dynamo
def refuse_compile() -> None:
    """Runs outside the compiler, which would take an exception as a reason to fall back."""
    refuse("torch.export" if torch.compiler.is_exporting() else "torch.compile")
