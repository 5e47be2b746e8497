"""`offload`: follows a model through its layers, and moves them as the runtime's window says."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn import Module

from .. import _native
from .._checks import to_flag
from . import _cuda, _disk, _optimisers, _refusals
from ._copies import CopyTransport
from ._exec import offload_options
from ._refusals import parameters_of, refuse
from ._stats import Stats, publish
from ._transport import (
    Moved,
    Restore,
    Save,
    Saved,
    Transport,
    is_in_backward,
    move_aliases,
    unobserved,
)

# A trained layer that stays on a GPU has its gradient there too, and two moments for Adam.
TRAINED_COPIES = 4


def offload(
    layers: Iterable[Module],
    *,
    prefetch: int | str | None = None,
    device_memory: int | str | None = None,
    device: torch.device | str | int | None = None,
    pin_memory: bool | None = None,
) -> "Offload":
    """Keeps only a few of a model's layers in the device's memory at a time.

    On the CPU the layers rest on disk, and on a GPU in pinned host memory. Their gradients and the
    optimiser's state are offloaded too. The rest of the script stays as it is.

    Args:
        layers: The modules, in the order in which the model calls them.
        prefetch: How many layers are fetched ahead, or ``"auto"``. The default is 1.
        device_memory: A budget for the layers' weights, in bytes or as in ``"2GiB"``. The layers
            that fit it stay on the device. By default as few stay as possible.
        device: The device that computes. By default that on which the layers are.
        pin_memory: If False, a GPU's layers rest on disk. The default is True.

    Under ``hetrun exec``, an option on the command line overrides the argument.

    Raises:
        ValueError: For a bad argument, a budget below the minimum, or an unsupported model.
        hetrun.Error: If the disk lacks the room.
    """
    given = offload_options()
    depth = _refusals.to_depth(given.get("prefetch", prefetch))
    budget = _refusals.to_budget(given.get("device_memory", device_memory))
    pins = to_flag("pin_memory", given.get("pin_memory", pin_memory is None or pin_memory))
    modules = _refusals.to_layers(layers)
    if any(is_offloaded(part) for layer in modules for part in layer.modules()):
        raise ValueError("some of these layers are offloaded already")
    parameters = [parameter for layer in modules for parameter in layer.parameters()]
    transport = make_transport(_refusals.to_device(device, parameters), pins)
    return Offload(modules, transport, depth, budget)


def make_transport(device: torch.device, pins_memory: bool) -> Transport:
    stats = Stats()
    if device.type == "cpu":
        return Transport(device, stats)
    return CopyTransport(_cuda.Link(device, stats), stats, pins_memory)


class Override:
    """Stands in for a method of one module. A copy or a pickle of the module is not offloaded."""

    def __init__(self, module: Module, name: str, method: Callable[..., Any]) -> None:
        self.module, self.name, self.method = module, name, method
        vars(module)[name] = self
        if "__getstate__" not in vars(module):
            Override(module, "__getstate__", plain_state)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            _refusals.refuse_compile()
        return self.method(self.module, arguments, keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a module that copies its own attributes, as a parametrised one does."""
        return functools.partial, (getattr(type(self.module), self.name), self.module)


def is_offloaded(module: Module) -> bool:
    return isinstance(vars(module).get("_call_impl"), Override)


def guard_compile(module: Module, _: Any) -> None:
    """A hook, since the compiler skips the call machinery of a module that has none."""
    if torch.compiler.is_compiling() and isinstance(module._call_impl, Override):
        _refusals.refuse_compile()


def plain_state(module: Module, *_: Any) -> Any:
    """What `copy` and `pickle` take: the module's state without offload's methods and hooks."""
    kind: Any = type(module)
    state = kind.__getstate__(module)
    if not isinstance(state, dict):
        return state
    state = {name: value for name, value in state.items() if not isinstance(value, Override)}
    for name in state.keys() & {"_forward_pre_hooks", "_load_state_dict_pre_hooks"}:
        state[name] = collections.OrderedDict(
            (key, hook)
            for key, hook in state[name].items()
            if getattr(hook, "hook", hook) not in (guard_compile, before_load)
        )
    return state


def refuse_replica(*_: Any) -> None:
    refuse("DataParallel", "use DistributedDataParallel")


def before_load(module: Module, state: Any, prefix: str, *_: Any) -> None:
    _disk.own(p for name, p in module.named_parameters() if prefix + name in state)


@functools.cache
def drain_engine_at_exit() -> None:
    """A backward pass that has failed leaves its tasks in the engine, until the next pass.

    The engine outlives the interpreter, and would crash on freeing the tasks' hooks.
    """
    atexit.register(lambda: torch.ones((), device="cpu", requires_grad=True).backward())


class Offload:
    """The layers of one call of `offload`. The script need not keep this object."""

    def __init__(
        self, layers: list[Module], transport: Transport, depth: int | None, budget: int | None
    ) -> None:
        self._layers, self._transport, self._stats = layers, transport, transport.stats
        self._is_auto, self._budget = depth is None, budget
        self._lock = threading.RLock()
        self._present: dict[int, int | None] = {}  # each layer that is here, with its slot
        self._at: tuple[int, bool] | None = None  # the last layer, and whether going backward
        self._is_resized = False
        self._compute_s, self._computed = 0.0, 0
        self._home = _optimisers.Home(
            transport.is_disk, self._stats, weakref.WeakMethod(self._end_pass)
        )
        self._depth = 1 if depth is None else depth
        self._window = self._plan(self._depth)
        self._is_resident = self._window.is_resident
        self._place()
        for index, layer in enumerate(layers):
            self._attach(index, layer)

    @property
    def stats(self) -> dict[str, float]:
        """The totals so far, under the names that an app's report has for offload."""
        return dataclasses.asdict(self._stats)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model may hold this object. A copy of the model is not offloaded, and holds None."""
        return type(None), ()

    def _plan(self, depth: int) -> _native.Window:
        self._bytes = [sum(p.nbytes for p in layer.parameters()) for layer in self._layers]
        least, budget = _native.least_window_bytes(self._bytes, depth), self._budget
        if budget is not None and budget < least:
            raise ValueError(
                f"device_memory is {budget / 2**20:.1f}MiB, but the minimum for these layers is "
                f"{math.ceil(least / 2**20)}MiB ({least} bytes)"
                + "; less prefetch needs less"
                * (depth > 0)
            )
        is_trained = any(p.requires_grad for layer in self._layers for p in layer.parameters())
        if budget is not None and self._transport.lends_copies and is_trained:
            budget = least + (budget - least) // TRAINED_COPIES
        return _native.Window(self._bytes, depth, budget)

    def _place(self) -> None:
        """Moves every parameter to where it rests."""
        self._transport.prepare(self._layers, self._is_resident)
        moved = Moved()
        for layer in self._layers:
            self._adopt(layer, moved)
        move_aliases(moved)
        _disk.trim_heap()

    def _adopt(self, layer: Module, moved: Moved) -> list[torch.nn.Parameter]:
        """The layer's parameters. The script may have added, replaced or unfrozen some."""
        parameters = parameters_of(layer)
        self._transport.adopt(parameters, moved)
        for parameter in parameters:
            _optimisers.watch(parameter, self._home)
        return parameters

    def _adopt_again(self, layer: Module) -> list[torch.nn.Parameter]:
        """A new parameter may share its memory with other tensors, which then move too."""
        moved = Moved()
        parameters = self._adopt(layer, moved)
        if not all(storage.expired() for storage in moved):
            # All layers move now, so that one search serves for a whole state that was assigned.
            for other in self._layers:
                self._adopt(other, moved)
            move_aliases(moved)
            self._transport.keep_shared(self._layers)
        return parameters

    def _attach(self, index: int, layer: Module) -> None:
        Override(layer, "_call_impl", functools.partial(self._call, index))
        Override(layer, "_apply", self._convert)
        Override(layer, "_replicate_for_data_parallel", refuse_replica)
        layer.register_forward_pre_hook(guard_compile)
        layer.register_load_state_dict_pre_hook(before_load)
        for part in self._transport.attach(index, layer, functools.partial(self._reach, index)):
            if not is_offloaded(part):
                Override(part, "_call_impl", functools.partial(self._call, index))

    def _convert(self, layer: Module, arguments: Any, keywords: Any) -> Module:
        """`Module.to` and its kin may change the type, but not the device."""
        convert, device = arguments[0] if arguments else keywords["fn"], self._transport.device
        probe = convert(torch.empty(1, device=device))
        if probe.device != device:
            refuse(
                f"moving its layers from {device} to {probe.device}",
                f'call offload(layers, device="{probe.device}") in the first place',
            )
        if probe.is_cpu and probe.is_shared():
            refuse("share_memory()")

        def convert_in_place(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device == device:
                return convert(tensor)
            return tensor.to(convert(tensor.new_empty(0, device=device)).dtype)

        self._end_pass()
        type(layer)._apply(layer, convert_in_place, *arguments[1:], **keywords)
        self._adopt_again(layer)
        self._is_resized = True
        return layer

    def _call(self, index: int, module: Module, arguments: Any, keywords: Any) -> Any:
        with (
            self._transport.turn(module) as must_lend,
            self._computing(index) if must_lend else contextlib.nullcontext(),
        ):
            return type(module)._call_impl(module, *arguments, **keywords)

    @contextlib.contextmanager
    def _computing(self, index: int) -> Iterator[None]:
        layer, is_backward = self._layers[index], is_in_backward()
        reach = functools.partial(self._reach, index)
        with self._lock, unobserved():
            if not is_backward and (self._at is None or self._at[1] or index <= self._at[0]):
                self._begin_pass()
            if index in self._present:
                self._adopt_again(layer)
            reach()
        started = time.perf_counter()
        stack = contextlib.ExitStack()
        try:
            with unobserved():
                save = stack.enter_context(self._transport.lend(index, layer, reach))
            if torch.is_grad_enabled():
                stack.enter_context(self._saving(save, reach))
            # The cache would keep a cast of every layer until autocast ends.
            stack.callback(torch.clear_autocast_cache)
            yield
        finally:
            with unobserved():
                stack.close()
        with self._lock:
            self._compute_s += time.perf_counter() - started
            self._computed += 1
            if not is_backward and not torch.is_grad_enabled():
                self._drop(index)
                if index == len(self._layers) - 1:
                    self._end_pass()

    @contextlib.contextmanager
    def _saving(self, save: Save, reach: Callable[[], None]) -> Iterator[None]:
        """Hooks for the tensors that autograd saves. Their use shows where the backward pass is."""
        if not torch._C._autograd._saved_tensors_hooks_is_enabled():
            refuse("the transforms of torch.func that differentiate", "use torch.autograd.grad")
        outer = torch._C._autograd._top_saved_tensors_default_hooks(False)

        def pack(tensor: torch.Tensor) -> Restore:
            # Hooks of the script's own get every tensor. Those of checkpointing count them.
            if outer:
                return functools.partial(outer[1], outer[0](tensor))
            return save(tensor) or Saved(tensor)

        def unpack(restore: Restore) -> torch.Tensor:
            if is_in_backward():
                reach()
            return restore()

        # Selective checkpointing refuses to run under hooks, unless they are marked as its own.
        vars(pack)["_checkpoint_internal"] = True
        with torch.utils.checkpoint._checkpoint_internal_hook(pack, unpack):
            yield

    def _reach(self, index: int) -> None:
        """Waits until a layer is on the device, and begins to fetch those that come next."""
        is_backward = is_in_backward()
        with self._lock, unobserved():
            if self._at == (index, is_backward) and index in self._present:
                return
            if is_backward:
                if self._at is None or not self._at[1]:
                    drain_engine_at_exit()
                    torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)
                self._transport.turn_back(index)
            self._at = index, is_backward
            try:
                for layer, slot in self._window.enter(index, is_backward):
                    self._fetch(layer, slot)
                self._transport.wait(index)
            except BaseException:
                self._follow(self._plan(self._depth))  # the window counts on all its fetches
                raise
            stats, size = self._stats, sum(self._bytes[layer] for layer in self._present)
            stats.peak_resident_bytes = max(stats.peak_resident_bytes, size)
            stats.prefetch_layers = max(stats.prefetch_layers, self._depth)
            size = self._transport.device_bytes(size)
            stats.peak_device_bytes = max(stats.peak_device_bytes, size)

    def _fetch(self, index: int, slot: int | None) -> None:
        for other in [it for it, taken in self._present.items() if taken == slot is not None]:
            del self._present[other]
            self._transport.drop(other)
        self._transport.fetch(index, self._adopt_again(self._layers[index]))
        self._present[index] = slot
        self._stats.prefetch_bytes += self._bytes[index]
        self._stats.prefetch_ops += 1

    def _drop(self, index: int) -> None:
        if self._present.get(index) is not None:
            del self._present[index]
            self._window.offload(index)
            self._transport.drop(index)

    def _end_pass(self) -> None:
        """Empties the window, since the script may change the weights before the next pass."""
        with self._lock:
            if self._at is not None:
                self._at = None
                for index in list(self._present):
                    self._drop(index)
                self._transport.end_pass()
                publish()

    def _begin_pass(self) -> None:
        self._end_pass()
        if self._is_resized:
            self._replan(self._depth)
            self._is_resized = False
        if self._is_auto and self._computed and self._stats.prefetch_ops:
            copy_s = self._stats.copy_s / self._stats.prefetch_ops
            wanted = _native.depth_for(copy_s, self._compute_s / self._computed)
            for depth in range(wanted, self._depth, -1):
                with contextlib.suppress(ValueError):  # the budget is too small for this depth
                    if self._replan(depth):
                        break

    def _replan(self, depth: int) -> bool:
        window = self._plan(depth)
        # A GPU's resident layers have their optimiser's state with them, and do not move.
        if self._transport.lends_copies and window.is_resident != self._is_resident:
            return False
        self._depth = depth
        self._follow(window)
        return True

    def _follow(self, window: _native.Window) -> None:
        self._window = window
        while self._present:
            self._transport.drop(self._present.popitem()[0])
