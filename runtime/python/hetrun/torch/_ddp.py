"""DistributedDataParallel for a GPU's offloaded layers.

DDP refuses a model whose parameters are partly on the host, and its buckets would put every
gradient back on the GPU. So it is told to ignore the offloaded parameters. Their gradients are
averaged on the way to the host. On the CPU, DDP needs none of this.
"""

import functools
import inspect
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch.nn.parallel import DistributedDataParallel

from . import _refusals
from ._refusals import refuse


class Lender(Protocol):
    """What this module needs of a GPU's transport."""

    device: torch.device
    kept: Any
    groups: Any

    def keep(self, parameters: Iterable[torch.nn.Parameter]) -> None: ...


# The transport of each offloaded layer.
transports: weakref.WeakKeyDictionary[Any, weakref.ref[Lender]] = weakref.WeakKeyDictionary()


def watch(layers: list[torch.nn.Module], transport: Lender) -> None:
    for module in _refusals.all_modules():
        is_ddp = isinstance(module, DistributedDataParallel)
        if is_ddp and any(part is layers[0] for part in module.modules()):
            refuse("a GPU's model that is in DistributedDataParallel", "call offload first")
    install()
    transports.update(dict.fromkeys(layers, weakref.ref(transport)))


@functools.cache
def install() -> None:
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def construct_with_offload(self: Any, *arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(construct).bind(self, *arguments, **keywords).arguments
        away = hide_offloaded(given["module"], given)
        construct(self, *arguments, **keywords)
        for parameter, transport in away:
            transport.groups[parameter] = self.process_group
            if given.get("init_sync", True):
                copy = parameter.detach().to(transport.device).contiguous()
                torch.distributed.broadcast(copy, group=self.process_group, group_src=0)
                parameter.detach().copy_(copy)

    DistributedDataParallel.__init__ = construct_with_offload


def hide_offloaded(
    model: torch.nn.Module, options: dict[str, Any]
) -> list[tuple[torch.nn.Parameter, Lender]]:
    """Returns the parameters that DDP is to ignore, and would otherwise have taken."""
    # What an earlier DDP of this model was told to ignore on our account does not count.
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    ignored -= getattr(model, "_hetrun_ignored", set())
    taken = {id(p): p for name, p in model.named_parameters() if name not in ignored}
    away: dict[int, tuple[torch.nn.Parameter, Lender]] = {}
    for module in model.modules():
        if module in transports and (transport := transports[module]()):
            own = [p for p in module.parameters() if id(p) in taken and p not in transport.kept]
            away |= {id(parameter): (parameter, transport) for parameter in own}
    if not away:
        return []
    if options.get("find_unused_parameters"):
        refuse("DistributedDataParallel's find_unused_parameters on a GPU")
    trained = [parameter for parameter in taken.values() if parameter.requires_grad]
    # DDP insists on a parameter of its own.
    if trained and all(id(parameter) in away for parameter in trained):
        parameter, transport = away.pop(id(min(trained, key=torch.numel)))
        transport.keep([parameter])
    names = {name for name, p in model.named_parameters(remove_duplicate=False) if id(p) in away}
    model._hetrun_ignored = names
    # DDP spells the name of a parameter of the model itself with a dot in one place.
    model._hetrun_ignored |= {f".{name}" for name in names}
    model._ddp_params_and_buffers_to_ignore = ignored | model._hetrun_ignored
    return list(away.values())
