"""Loads a Hugging Face model that need not fit the memory.

transformers does the loading, so that names, conversions and ties are its own. It is handed
tensors that stay in their files, and each tensor that it converts goes to disk before the next.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from . import _disk, _refusals
from ._offload import offload

HUB_OPTIONS = ["cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"]
# These place or read the weights in another way.
REFUSED_OPTIONS = [
    *["device_map", "max_memory", "offload_folder", "offload_buffers"],
    *["distributed_config", "device_mesh", "tp_plan", "tp_size"],
    *["quantization_config", "gguf_file", "state_dict", "disable_mmap"],
]
# Without this, transformers reads and converts all tensors at once, on several threads.
ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"
_loading = threading.Lock()


def from_pretrained(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    device: torch.device | str | int | None = None,
    prefetch: int | str | None = None,
    device_memory: int | str | None = None,
    pin_memory: bool | None = None,
    **options: Any,
) -> Any:
    """Loads a model from its safetensors files, and offloads its layers and its embeddings.

    The model is the one that transformers would load. Its attribute ``offload`` is what `offload`
    has returned.

    Args:
        name: A model on the Hugging Face Hub, or a folder.
        model_class: Such as ``AutoModelForCausalLM``. By default, the class that saved the model.
        device: Where the model computes. By default, the CPU.
        prefetch, device_memory, pin_memory: As for `offload`.
        options: For transformers' own ``from_pretrained``, such as ``dtype`` or ``revision``.

    Raises:
        ValueError: The model is quantised, or its files are damaged or lack tensors.
        OSError: There is no such model, or it has no safetensors files.
    """
    import transformers

    for option in REFUSED_OPTIONS:
        if options.get(option):
            raise ValueError(f"hetrun.torch.from_pretrained does not support {option}")
    if options.get("use_safetensors") is False:
        raise ValueError("hetrun.torch.from_pretrained reads only safetensors files")
    # Converting a large model takes minutes, so `offload` would refuse these too late.
    _refusals.to_depth(prefetch)
    _refusals.to_budget(device_memory)
    name, place = os.fspath(name), _refusals.to_device("cpu" if device is None else device, [])
    hub = {option: options[option] for option in HUB_OPTIONS if option in options}
    config, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub)
    refuse_quantised(name, config)
    model_class = model_class or saving_class(name, config)
    with _loading, streaming(name):
        loaded = model_class.from_pretrained(name, **options | {"use_safetensors": True})
    model = loaded[0] if options.get("output_loading_info") else loaded
    layers = find_layers(model)
    if place.type != "cpu":
        # `model.device` is that of the first parameter, and scripts send their inputs there.
        first = next(model.parameters())
        layers = [layer for layer in layers if first not in set(layer.parameters())] or layers
    offloaded = {parameter for layer in layers for parameter in layer.parameters()}
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor not in offloaded:
            tensor.data = tensor.data.to(place)
    model.offload = offload(
        layers, device=place, prefetch=prefetch, device_memory=device_memory, pin_memory=pin_memory
    )
    return loaded


def refuse_quantised(name: str, config: dict[str, Any]) -> None:
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method", "bitsandbytes")
        raise ValueError(f"{name} is quantised with {method}, which offload does not support")
    for part in config.values():
        if isinstance(part, dict):
            refuse_quantised(name, part)


def saving_class(name: str, config: dict[str, Any]) -> Any:
    import transformers

    if not config:
        raise OSError(f"{name} has no config.json")
    [saved, *_] = config.get("architectures") or ["no class"]
    # A model that brings its own code is reached through the Auto class that names it.
    autos = [auto for auto, to in config.get("auto_map", {}).items() if str(to).endswith(saved)]
    for known in [*autos, saved]:
        if hasattr(transformers, known):
            return getattr(transformers, known)
    raise ValueError(
        f"the config.json of {name} names {saved}, so give a class of transformers, as in "
        "from_pretrained(name, AutoModelForCausalLM)"
    )


@contextlib.contextmanager
def streaming(name: str) -> Iterator[None]:
    """Steps in where transformers has built an empty model and found the files."""
    from transformers import PreTrainedModel

    from ._safetensors import stored_tensors

    original, thread = PreTrainedModel._load_pretrained_model, threading.get_ident()

    def load(model: Any, state: Any, files: Any, *others: Any, **options: Any) -> Any:
        # An adapter's small files are read later, with the keys that they should have.
        if threading.get_ident() != thread or "expected_keys" in options:
            return original(model, state, files, *others, **options)
        state = {key: tensor for file in files for key, tensor in stored_tensors(file).items()}
        with resting(model):
            findings, index = original(model, state, files, *others, **options)
        refuse_missing(name, model, findings.missing_keys)
        return findings, index

    earlier = os.environ.get(ONE_AT_A_TIME)
    os.environ[ONE_AT_A_TIME] = "1"
    PreTrainedModel._load_pretrained_model = staticmethod(load)
    try:
        yield
    finally:
        PreTrainedModel._load_pretrained_model = staticmethod(original)
        del os.environ[ONE_AT_A_TIME]
        if earlier is not None:
            os.environ[ONE_AT_A_TIME] = earlier


def resting(model: nn.Module) -> Any:
    """A context in which each parameter that `model` is given leaves the memory at once."""
    modules = set(model.modules())

    def rest(module: nn.Module, _: str, parameter: nn.Parameter) -> None:
        if module in modules and _disk.should_move(parameter):
            # The C library would keep the memory of the tensors before, and seldom use it again.
            _disk.trim_heap()
            parameter.data = _disk.rest(parameter.data)

    return nn.modules.module.register_module_parameter_registration_hook(rest)


def refuse_missing(name: str, model: Any, missing: set[str]) -> None:
    """transformers would fill them at random. That is right only for the head of another task."""
    ties = model.all_tied_weights_keys
    present = {ties.get(key, key) for key in [*ties, *ties.values()] if key not in missing}
    is_saving_class = type(model).__name__ in (model.config.architectures or [])
    head = model.get_output_embeddings()
    parts = [model] if is_saving_class else [it for it in find_layers(model) if it is not head]
    needed = {parameter for part in parts for parameter in part.parameters()}
    lacking = [
        key
        for key, parameter in model.named_parameters()
        if key in missing and parameter in needed and ties.get(key, key) not in present
        if not any(re.search(it, key) for it in model._keys_to_ignore_on_load_missing or [])
    ]
    if lacking:
        more = f" and {len(lacking) - 3} more" if len(lacking) > 3 else ""
        listed = ", ".join(lacking[:3]) + more
        raise ValueError(f"the files of {name} lack {listed}, which {type(model).__name__} needs")


def find_layers(model: Any) -> list[nn.Module]:
    """The repeated blocks, and the modules that hold the vocabulary's tables."""
    blocks, tables = set(model._no_split_modules or []), set()
    for get in [model.get_input_embeddings, model.get_output_embeddings]:
        with contextlib.suppress(NotImplementedError, AttributeError):
            tables.add(get().weight)

    def is_layer(module: nn.Module, parent: nn.Module) -> bool:
        if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
            return False
        if type(module).__name__ in blocks or not tables.isdisjoint(module.parameters(False)):
            return True
        holds_blocks = any(type(inner).__name__ in blocks for inner in module.modules())
        return isinstance(parent, nn.ModuleList) and not holds_blocks

    def walk(parent: nn.Module) -> Iterator[nn.Module]:
        for module in parent.children():
            if not is_layer(module, parent):
                yield from walk(module)
            elif list(module.parameters()):
                yield module

    return list(dict.fromkeys(walk(model))) or [model]
