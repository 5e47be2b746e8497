"""A GPU's transport: a layer computes with copies of its parameters, which stay on the host.

A parameter never changes its device and is never empty. While its layer computes, the module holds
a differentiable copy in its place. The copy's gradient is sent to the host, where autograd adds it
to the parameter's as usual. Autograd saves no copy, only the way to find it again.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from . import _ddp, _disk, _refusals
from ._cuda import Link
from ._refusals import is_parameter, refuse
from ._stats import Stats
from ._transport import (
    Moved,
    Restore,
    Save,
    Saved,
    Transport,
    is_in_backward,
    move_storage,
    unobserved,
)


def version_of(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def parameters_outside(layers: list[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """Those of the process's other modules. The search is slow."""
    inside = {id(module) for layer in layers for module in layer.modules()}
    return [
        parameter
        for module in _refusals.all_modules()
        if id(module) not in inside
        for parameter in vars(module).get("_parameters", {}).values()
        if type(parameter) is torch.nn.Parameter and _disk.is_plain(parameter)
    ]


def may_be_cast_of_any(parameters: Iterable[torch.nn.Parameter], tensor: torch.Tensor) -> bool:
    whole = tensor if tensor._base is None else tensor._base
    return whole.dim() >= 2 and any(may_be_cast(whole, it) for it in parameters)


def may_be_cast(tensor: torch.Tensor, parameter: torch.nn.Parameter) -> bool:
    """Whether the tensor looks like autocast's cast of the parameter."""
    if tensor.shape != parameter.shape or tensor.dtype == parameter.dtype:
        return False
    if parameter.requires_grad:
        return tensor.grad_fn is not None and tensor.grad_fn.name() == "ToCopyBackward0"
    return tensor.is_floating_point() and not tensor.requires_grad


@dataclasses.dataclass
class Arrival:
    """A layer's copies, by the id of their parameter, and the versions that were copied."""

    parameters: list[torch.nn.Parameter]
    copies: dict[int, torch.Tensor]
    versions: dict[int, tuple[int, int]]
    event: Any
    is_awaited: bool = False
    # The backward pass may ask for a parameter twice, to differentiate with respect to it.
    lent_in_backward: dict[int, "Lent"] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Trip:
    """One use of a parameter on the device."""

    transport: "CopyTransport"
    parameter: torch.nn.Parameter
    event: Any = None


class OnHost(torch.autograd.Function):
    """Waits for the gradient. Autograd runs this on the host's thread, so the GPU goes on."""

    @staticmethod
    def forward(context: Any, parameter: torch.Tensor, trip: Trip) -> torch.Tensor:
        context.trip = trip
        context.set_materialize_grads(False)
        return parameter.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> Any:
        if context.trip.event is not None:
            context.trip.transport.link.synchronize(context.trip.event)
        return gradient, None


class OnDevice(torch.autograd.Function):
    """Stands for the copy, and begins to send its gradient."""

    @staticmethod
    def forward(context: Any, _: torch.Tensor, trip: Trip, copy: list[Any]) -> torch.Tensor:
        context.trip = trip
        context.set_materialize_grads(False)
        return copy[0].detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> Any:
        trip = context.trip
        if gradient is not None:
            gradient, trip.event = trip.transport.send_gradient(trip.parameter, gradient)
        return gradient, None, None


class Lent(torch.Tensor):
    """A copy in a parameter's place. It notes a use of `.data`, which no version would show."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _is_lent = True
    _is_exposed = False
    # With these it passes for a parameter, in `isinstance` and when a module is given it.
    _is_param = True
    grad_fn = None

    @property
    def data(self) -> torch.Tensor:
        self._is_exposed = True
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._is_exposed = True
        torch.Tensor.data.__set__(self, value)


class Parameters(dict[str, Any]):
    """A module's parameters, which hands out copies while checkpointing computes a layer again.

    Transformers checkpoints a layer's `forward` alone, so the layer is not called a second time.
    """

    def __init__(self, module: torch.nn.Module, find: Callable[[Any], torch.Tensor]) -> None:
        super().__init__(module._parameters)
        self.find = find

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        is_wanted = torch.is_grad_enabled() and is_in_backward()
        return self.find(value) if is_wanted and is_parameter(value) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class CopyTransport(Transport):
    lends_copies = True

    def __init__(self, link: Link, stats: Stats, pins_memory: bool) -> None:
        super().__init__(link.device, stats)
        self.link = link
        self.is_disk = not pins_memory
        self.kept = WeakIdKeyDictionary()  # the parameters that live on the device
        self.groups = WeakIdKeyDictionary()  # the ranks over which a gradient is averaged
        self._lent: set[int] = set()  # the ids of the modules that hold copies
        self._lock = threading.RLock()
        self._arrivals: dict[int, Arrival] = {}
        self._last_upload: Any = None
        # What is being sent from this layer and the one before, with the copies' events.
        self._sent: list[list[tuple[torch.Tensor, Any]]] = [[], []]

    def prepare(self, layers: list[torch.nn.Module], is_resident: list[bool]) -> None:
        """Leaves on the device the buffers, the resident layers, and what other modules use too."""
        _ddp.watch(layers, self)
        resident = [layer for layer, stays in zip(layers, is_resident, strict=True) if stays]
        self.keep_shared(layers, [p for layer in resident for p in layer.parameters()])
        for module in (module for layer in layers for module in layer.modules()):
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                module._buffers[name] = buffer.to(self.device)

    def keep_shared(
        self, layers: list[torch.nn.Module], more: Iterable[torch.nn.Parameter] = ()
    ) -> None:
        def memory(parameters: Iterable[torch.nn.Parameter]) -> set[StorageWeakRef]:
            return {StorageWeakRef(parameter.untyped_storage()) for parameter in parameters}

        inside = [p for layer in layers for p in _refusals.parameters_of(layer)]
        outside = parameters_outside(layers)
        staying = memory(inside) & memory(outside) | memory(more)
        self.keep([p for p in inside + outside if StorageWeakRef(p.untyped_storage()) in staying])

    def attach(
        self, index: int, layer: torch.nn.Module, reach: Callable[[], None]
    ) -> list[torch.nn.Module]:
        """A part may be called by itself, as when checkpointing in the layer computes it again."""
        find = functools.partial(self.lend_one, index, reach)
        for part in layer.modules():
            vars(part)["_parameters"] = Parameters(part, find)
        return [part for part in layer.modules() if any(True for _ in part.parameters())]

    def keep(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        """Moves the parameters to the device for good."""
        moved = Moved()
        for parameter in parameters:
            self.kept[parameter] = True
            if parameter.device != self.device:
                move_storage(parameter, moved, lambda storage: storage.to(device=self.device))

    def adopt(self, parameters: Iterable[torch.nn.Parameter], moved: Moved) -> None:
        away = [parameter for parameter in parameters if parameter not in self.kept]
        if self.is_disk:
            super().adopt(away, moved)
            return
        for parameter in away:
            if parameter.numel() and not self.link.is_pinned(parameter):
                move_storage(parameter, moved, self.link.pin)

    def fetch(self, index: int, parameters: list[torch.nn.Parameter]) -> None:
        away = [parameter for parameter in parameters if parameter not in self.kept]
        with torch.inference_mode(False), torch.no_grad():
            copies, self._last_upload = self.link.upload(away)
        self._arrivals[index] = Arrival(
            away,
            dict(zip(map(id, away), copies, strict=True)),
            {id(parameter): version_of(parameter) for parameter in away},
            self._last_upload,
        )

    def wait(self, index: int) -> None:
        arrival = self._arrivals[index]
        if not arrival.is_awaited:
            arrival.is_awaited = True
            self.link.finish(arrival.event)
            self._settle()

    def drop(self, index: int) -> None:
        arrival = self._arrivals.pop(index)
        if not arrival.is_awaited:
            self.link.finish(arrival.event)

    def turn_back(self, index: int) -> None:
        """Activations stay on the device: the bus is too slow for them."""

    def end_pass(self) -> None:
        for _ in range(len(self._sent)):
            self._settle()
        # The script may now change the parameters, so no copy may still be reading them.
        if self._last_upload is not None:
            self.link.synchronize(self._last_upload)
        # Only resident layers are left. They have copies of parameters that they were given later.
        for arrival in self._arrivals.values():
            arrival.versions.clear()
        self.link.collect_times()

    def device_bytes(self, weight_bytes: int) -> int:
        return self.link.peak_bytes()

    def send_gradient(
        self, parameter: torch.nn.Parameter, gradient: torch.Tensor
    ) -> tuple[torch.Tensor, Any]:
        def average(tensor: torch.Tensor) -> torch.Tensor:
            if (group := self.groups.get(parameter)) is not None:
                tensor = tensor / group.size()
                tensor = tensor if tensor.is_sparse else tensor.contiguous()
                torch.distributed.all_reduce(tensor, group=group)
            return tensor

        # Autograd reads these at once, or differentiates them again.
        if not _disk.is_plain(gradient) or torch.is_grad_enabled() or torch.is_anomaly_enabled():
            return average(gradient).to("cpu", copy=True), None
        if not self.is_disk:
            self.stats.count_offload(gradient.nbytes)
        return self._send(gradient, average)

    @contextlib.contextmanager
    def turn(self, module: torch.nn.Module) -> Iterator[bool]:
        """Lets one thread at a time call a module, and says whether to `lend` copies to it.

        A backward pass does not wait. It has a thread of its own, and the layer whose turn it is
        may be waiting for that pass. `Parameters` then hands out the copies.
        """
        if torch._C._are_functorch_transforms_active():
            refuse("vmap, jvp and the other transforms of torch.func on a GPU")
        if not self._lock.acquire(blocking=not is_in_backward()):
            yield False
            return
        try:
            yield id(module) not in self._lent
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def lend(self, index: int, layer: torch.nn.Module, reach: Callable[[], None]) -> Iterator[Save]:
        modules = [module for module in layer.modules() if id(module) not in self._lent]
        places = [
            (module._parameters, name, parameter)
            for module in modules
            for name, parameter in module._parameters.items()
            if is_parameter(parameter) and parameter not in self.kept
        ]
        reach()
        arrival = self._current(index, [parameter for _, _, parameter in places])
        stand_ins = {id(p): self._stand_in(index, p) for p in arrival.parameters}
        versions = {key: copy._version for key, copy in arrival.copies.items()}
        owners = {arrival.copies[id(p)].data_ptr(): p for p in arrival.parameters if p.numel()}
        self._lent.update(map(id, modules))
        for table, name, parameter in places:
            table[name] = stand_ins[id(parameter)]
        try:
            # Autocast's casts of the weights would otherwise add up to half the model.
            with self._moving(
                index, functools.partial(may_be_cast_of_any, owners.values())
            ) as cast:
                yield functools.partial(self._save, index, owners, reach, cast)
        finally:
            self._lent.difference_update(map(id, modules))
            # The layer may have put a copy in another place, to tie two weights.
            originals = {id(stand_ins[id(p)]): p for p in arrival.parameters}
            for table in (module._parameters for module in modules):
                table.update({k: originals[id(v)] for k, v in table.items() if id(v) in originals})
            # A layer may change its own weights, as an embedding with max_norm does.
            for parameter in arrival.parameters:
                lent, copy = stand_ins[id(parameter)], arrival.copies[id(parameter)]
                if lent._is_exposed or copy._version != versions[id(parameter)]:
                    self._write_back(arrival, parameter, lent.detach())
                vars(parameter).update(it for it in vars(lent).items() if it[0] != "_is_exposed")

    def _write_back(
        self, arrival: Arrival, parameter: torch.nn.Parameter, value: torch.Tensor
    ) -> None:
        parameter.data.copy_(value)
        if (copy := arrival.copies[id(parameter)]).data_ptr() != value.data_ptr():
            copy.data.copy_(value)
        for other in list(self._arrivals.values()):
            if other is not arrival:  # a layer with a tied weight may have been fetched already
                other.versions.pop(id(parameter), None)

    def lend_one(
        self, index: int, reach: Callable[[], None], parameter: torch.nn.Parameter
    ) -> torch.Tensor:
        if parameter in self.kept:
            return parameter
        reach()
        with unobserved():
            return self._stand_in(index, parameter)

    def _copy_of(self, index: int, parameter: torch.nn.Parameter) -> torch.Tensor:
        copy = self._arrivals[index].copies.get(id(parameter))
        if copy is None:  # torch.func.functional_call has taken its parameters out again
            (copy,), event = self.link.upload([parameter.detach()])
            self.link.finish(event)
        return copy

    def _current(self, index: int, parameters: list[torch.nn.Parameter]) -> Arrival:
        """The layer's copies, made again if the parameters have changed since."""
        arrival = self._arrivals[index]
        if any(arrival.versions.get(id(p)) != version_of(p) for p in parameters):
            self.drop(index)
            self.fetch(index, list({id(p): p for p in parameters}.values()))
            self.wait(index)
        return self._arrivals[index]

    def _stand_in(self, index: int, parameter: torch.nn.Parameter) -> Lent:
        known = self._arrivals[index].lent_in_backward if is_in_backward() else {}
        if id(parameter) in known:
            return known[id(parameter)]
        copy = self._copy_of(index, parameter)
        # Also under no_grad, since the layer or another thread may enable gradients.
        if parameter.requires_grad and not parameter.is_inference():
            trip = Trip(self, parameter)
            with torch.inference_mode(False), torch.enable_grad():
                lent: Any = OnDevice.apply(OnHost.apply(parameter, trip), trip, [copy])
        else:
            lent = copy.detach()
        lent.__class__ = Lent
        vars(lent).update(vars(parameter))  # the script's own attributes
        known[id(parameter)] = lent
        return lent

    def _save(
        self,
        index: int,
        owners: dict[int, torch.nn.Parameter],
        reach: Callable[[], None],
        save_cast: Save,
        tensor: torch.Tensor,
    ) -> Restore | None:
        tensor = tensor.detach() if isinstance(tensor, Lent) else tensor
        if not _disk.is_plain(tensor) or tensor.device != self.device:
            return None
        if (parameter := owners.get(tensor.untyped_storage().data_ptr())) is not None:
            layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
            version = version_of(parameter)
            find = functools.partial(self._find, index, reach, parameter, version, layout)
            with unobserved():
                return Saved(tensor.detach()).give_up(find)
        return save_cast(tensor)

    def _move(self, storage: torch.UntypedStorage, entries: list[tuple[int, Saved]]) -> None:
        for _, entry in entries:
            self.stats.count_offload(entry.tensor.nbytes)
            sent = self._send(entry.tensor.detach(), lambda it: it)
            entry.give_up(functools.partial(self._bring_back, *sent))

    def _bring_back(self, resting: torch.Tensor, event: Any) -> torch.Tensor:
        self.link.synchronize(event)
        (copy,), arrival = self.link.upload([resting])
        self.link.finish(arrival)
        return copy

    def _find(
        self,
        index: int,
        reach: Callable[[], None],
        parameter: torch.nn.Parameter,
        version: tuple[int, int],
        layout: tuple[Any, ...],
    ) -> torch.Tensor:
        if version_of(parameter) != version:
            raise RuntimeError(
                "a parameter that is needed for the gradient has been modified by an inplace "
                "operation since the forward pass"
            )
        reach()
        copy = self._copy_of(index, parameter)
        dtype, *geometry = layout
        return copy.new_empty(0, dtype=dtype).set_(copy.untyped_storage(), *geometry)

    def _send(
        self, tensor: torch.Tensor, prepare: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[torch.Tensor, Any]:
        resting, event = self.link.download(tensor, prepare)
        self._sent[-1].append((tensor, event))
        return resting, event

    def _settle(self) -> None:
        """Frees what was sent two layers ago."""
        oldest = self._sent.pop(0)
        self._sent.append([])
        if oldest:
            self.link.finish(oldest[-1][1])
