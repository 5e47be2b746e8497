"""`hetrun.torch.Checkpoint`: a training script's state, kept by the agent of `hetrun exec`."""

import itertools
import json
import os
import pickle
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _native
from .._checks import to_count, to_flag
from .._errors import Error, JobWarning
from . import _disk, _optimisers, _tensor_pickle
from ._exec import find_agent
from ._saved_state import Holder, SavedState, Source, open_on_disk
from ._stateful import get_random_state, is_generator, set_random_state, to_stateful

# What is saved beside the script's objects. No keyword has a dot.
OUTLINES, RANDOM, POSITION = "hetrun.outlines", "hetrun.random", "hetrun.position"
GRADIENTS, TRAINABLE = "hetrun.gradients", "hetrun.trainable"
OBJECTS_MAX = 100


class Checkpoint:
    """Saves a training script's state under `hetrun exec`, and restores it after a restart.

    ::

        checkpoint = hetrun.torch.Checkpoint(model=model, optimizer=optimizer)
        for step in checkpoint.steps(1000):
            ...

    Every worker must make the same calls. The global random generators of PyTorch, NumPy and
    Python are saved too. Outside `hetrun exec`, nothing is saved.

    Args:
        **objects: What to save, under any names. Each is restored in place. It may be anything with
            ``state_dict`` and ``load_state_dict``, a tensor, a random generator, or a dict, list or
            set of values that can be pickled.
    """

    __module__ = "hetrun.torch"

    def __init__(self, /, **objects: Any) -> None:
        if not 1 <= len(objects) <= OBJECTS_MAX:
            raise ValueError(f"Checkpoint takes 1 to {OBJECTS_MAX} objects, as in model=model")
        for name in filter(lambda name: not name.isidentifier(), objects):
            raise ValueError(f"{name!r:.60} is not a Python identifier, so it cannot be a name")
        self._objects = {name: to_stateful(name, value) for name, value in objects.items()}
        self._given = objects
        self._accumulation = _Accumulation(objects)
        self._holder: Holder | None = None
        self._trainable_at_start: dict[tuple[str, str], bool] = {}
        self._step: int | None = None
        self._is_last_step = False
        # For `batches`: how far the epoch has come, and the generators' states at its start.
        self._position: dict[str, int] | None = None
        self._epoch_random: dict[str, Any] | None = None
        # The loader's own generators, and their saved states until the loader is known.
        self._loader_generators: list[torch.Generator] = []
        self._loader_random: list[torch.Tensor] = []

    def steps(self, count: int) -> Iterator[int]:
        """Restores the state, and gives those of `count` steps that are left, as `range` would.

        It calls `save` after each step, and forces the last.
        """
        count = to_count("count", count, least=0)
        return self._steps(self.restore(), count)

    def _steps(self, first: int, count: int) -> Iterator[int]:
        for step in range(first, count):
            self._is_last_step = step + 1 == count
            yield step
            self._save_in_loop(step + 1)

    def _save_in_loop(self, step: int) -> None:
        """The loop's body may have saved the step itself, to force a copy."""
        if step != self._step:
            self.save(step)
        self._is_last_step = False

    def batches(self, loader: Any, epochs: int = 1) -> Iterator[tuple[int, Any]]:
        """The same as `steps` for so many passes over a DataLoader. Gives each step with its batch.

        After a restart in mid-epoch, the epoch is shuffled as before, and the batches that are done
        are loaded and passed over. It calls ``set_epoch`` on a sampler that has it.
        """
        epochs = to_count("epochs", epochs, least=0)
        try:
            length = len(loader)
        except TypeError:
            raise ValueError("loader must have a length; without one, use steps()") from None
        return self._batches(self.restore(), loader, length, epochs)

    def _batches(self, step: int, loader: Any, length: int, epochs: int) -> Iterator[Any]:
        start = self._position or {"epoch": 0, "done": 0, "length": 1}
        # With another number of workers, an epoch has another number of batches.
        done = start["done"] * length // start["length"]
        for epoch in range(start["epoch"], epochs):
            rest = self._open_epoch(loader, epoch, done)
            for index, batch in enumerate(rest, start=done):
                self._position = {"epoch": epoch, "done": index + 1, "length": length}
                self._is_last_step = (epoch + 1, index + 1) == (epochs, length)
                yield step, batch
                step += 1
                self._save_in_loop(step)
            done = 0

    def _open_epoch(self, loader: Any, epoch: int, done: int) -> Iterator[Any]:
        """The batches after those that are `done`."""
        batcher = getattr(loader, "batch_sampler", None)
        samplers = [getattr(it, "sampler", None) for it in (loader, batcher)]
        owners: list[Any] = [loader, batcher, *samplers]
        for owner in filter(lambda it: hasattr(it, "set_epoch"), owners):
            owner.set_epoch(epoch)
        generators: list[Any] = [getattr(owner, "generator", None) for owner in owners]
        self._loader_generators = [it for it in generators if isinstance(it, torch.Generator)]
        now = self._get_generators()
        now["loader"], self._loader_random = self._loader_random or now["loader"], []
        if done == 0 or self._epoch_random is None:
            self._epoch_random = now
        # A loader that is saved knows its own place.
        is_given = any(it is loader for it in self._given.values())
        is_saved = is_given and hasattr(loader, "load_state_dict")
        is_persistent = getattr(loader, "persistent_workers", False)
        if epoch and is_persistent and not is_saved and getattr(loader, "_iterator", True) is None:
            # Starting the workers draws a seed, which only the first epoch has done.
            iter(loader)
        self._set_generators(self._epoch_random)
        rest = iter(loader)
        if done:
            if not is_saved:
                next(itertools.islice(rest, done, done), None)
            self._set_generators(now)
        return rest

    def _get_generators(self) -> dict[str, Any]:
        """The states of all generators that loading a batch may draw from."""
        names = [name for name, value in self._given.items() if is_generator(value)]
        return get_random_state() | {
            "loader": [it.get_state() for it in self._loader_generators],
            "given": {name: self._objects[name].get() for name in names},
        }

    def _set_generators(self, states: dict[str, Any]) -> None:
        set_random_state(states)
        for generator, state in zip(self._loader_generators, states["loader"], strict=False):
            generator.set_state(state)
        for name, state in states["given"].items():
            self._objects[name].set(state)

    def restore(self) -> int:
        """Puts the saved state back into the objects, and returns its step, or 0 if there is none.

        Raises:
            ValueError: The state is that of another model. The job then ends without a restart.
        """
        if self._step is not None:
            raise Error("a Checkpoint is restored once, by restore(), steps() or batches()")
        step, agent = 0, find_agent()
        self._trainable_at_start = {key: it.requires_grad for key, it in self._weights().items()}
        if agent is None:
            _warn("nothing is saved, since the script does not run under hetrun exec")
        else:
            self._holder = Holder(agent, maps_slots=not _disk.blocks)
            with self._holder.restore() as saved:
                if saved is not None:
                    self._load(self._holder, saved)
                    step = saved.step
            # This also refuses what cannot be pickled, before any work is done.
            self._holder.prepare(self._capture())
        self._step = step
        return step

    def save(self, step: int, *, force: bool = False) -> None:
        """Says that so many steps are done. Call it after each: it copies the state only when due.

        Args:
            step: What `restore` is to return. It must grow from call to call.
            force: Copy this very step.

        Raises:
            hetrun.Stopped: The state is saved and the job is stopping, as for the walltime.
        """
        step, force = to_count("step", step, least=0), to_flag("force", force) or self._is_last_step
        if self._step is None:
            raise Error("call restore() before save(), or a new start would replace the checkpoint")
        if step <= self._step:
            raise ValueError(f"step counts the steps done, so it must be above {self._step}")
        self._step = step
        if self._holder is not None and (not self._accumulation.is_under_way() or force):
            group = torch.distributed
            is_in_step = group.is_available() and group.is_initialized()
            self._holder.end_step(step, self._capture, is_forced=force, is_in_step=is_in_step)

    def _weights(self) -> dict[tuple[str, str], torch.nn.Parameter]:
        modules = {name: it for name, it in self._given.items() if isinstance(it, torch.nn.Module)}
        return {(name, key): it for name in modules for key, it in modules[name].named_parameters()}

    def _capture(self) -> dict[str, Source]:
        sources: dict[str, Source] = {}
        for name, stateful in self._objects.items():
            try:
                sources |= _tensor_pickle.to_sources(name, stateful.get(), stateful.weights())
            except (TypeError, AttributeError, pickle.PicklingError) as cause:
                raise ValueError(f"the state of {name} cannot be saved: {cause}") from cause
        loader = [it.get_state() for it in self._loader_generators]
        own: dict[str, Any] = {
            OUTLINES: {name: stateful.outline() for name, stateful in self._objects.items()},
            RANDOM: {"now": get_random_state(), "epoch": self._epoch_random, "loader": loader},
            POSITION: self._position,
        }
        # Only what the loop has frozen or unfrozen, so that a changed script keeps its own choice.
        now = {key: it.requires_grad for key, it in self._weights().items()}
        if changed := {k: it for k, it in now.items() if it != self._trainable_at_start.get(k, it)}:
            own[TRAINABLE] = changed
        for name, state in own.items():
            sources |= _tensor_pickle.to_sources(name, state, lambda _: False)
        if gradients := self._accumulation.unused():
            sources |= _tensor_pickle.to_sources(GRADIENTS, gradients, lambda _: True)
        return sources

    def _load(self, holder: Holder, saved: SavedState) -> None:
        remedy = "use another checkpoint folder, or remove this one"
        if difference := self._difference(_tensor_pickle.read(saved, OUTLINES)):
            holder.refuse(f"the checkpoint belongs to another job: {difference}; {remedy}")
        if saved.resized_from is not None:
            self._check_resize(holder, saved)
        for name, stateful in self._objects.items():
            _tensor_pickle.load(saved, name, stateful.set)
        if f"{TRAINABLE}/{_tensor_pickle.PICKLE}" in saved.segments:
            changed = _tensor_pickle.read(saved, TRAINABLE)
            for key, weight in self._weights().items():
                weight.requires_grad_(changed.get(key, weight.requires_grad))
        if f"{GRADIENTS}/{_tensor_pickle.PICKLE}" in saved.segments:
            _tensor_pickle.load(saved, GRADIENTS, self._accumulation.put_back)
        self._position = _tensor_pickle.read(saved, POSITION)
        # A new worker keeps its own seeds, or it would draw the same numbers as another.
        if saved.is_own:
            generators = _tensor_pickle.read(saved, RANDOM)
            self._epoch_random = generators["epoch"]
            self._loader_random = generators["loader"]
            set_random_state(generators["now"])

    def _difference(self, outlines: dict[str, dict[str, str]]) -> str | None:
        if set(outlines) != set(self._objects):
            then, now = (", ".join(sorted(names)) for names in (outlines, self._objects))
            return f"it has {then}, and the script has {now}"
        for name, stateful in self._objects.items():
            saved, own = outlines[name], stateful.outline()
            for key in saved | own:
                then, now = saved.get(key, "absent"), own.get(key, "absent")
                if then != now and now != "lazy":
                    return f"in {name}, {key} was {then}, and is {now} now"
        return None

    def _check_resize(self, holder: Holder, saved: SavedState) -> None:
        differing = [it.split("/") for it in saved.differing if it.split("/")[0] in self._objects]
        for name, segment in differing:
            if segment == _tensor_pickle.WEIGHTS:
                holder.refuse(
                    f"each of the {saved.resized_from} workers has saved a different {name}, so "
                    f"the checkpoint can continue only with {saved.resized_from} workers"
                )
        if differing and os.environ.get("RANK") == "0":
            names = ", ".join(sorted({name for name, _ in differing}))
            _warn(
                f"the {saved.resized_from} workers that saved the checkpoint differed in {names}; "
                f"each worker now gets what the one of its RANK modulo {saved.resized_from} had"
            )


class _Accumulation:
    """Knows whether gradients are being added up over several steps. A copy waits until an
    optimiser has taken a step. Gradients that no step has used are then part of the state."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._optimisers = {
            name: it for name, it in objects.items() if isinstance(it, torch.optim.Optimizer)
        }
        # The ids of the parameters whose optimiser has stepped in this step, and in the last.
        stepping: set[int] = set()
        self._stepping, self._stepped = stepping, set[int]()
        # The global hook also sees an optimiser inside a wrapper.
        hook = register_optimizer_step_post_hook(
            lambda optimiser, *_: stepping.update(map(id, _parameters(optimiser)))
        )
        weakref.finalize(self, hook.remove)

    def is_under_way(self) -> bool:
        """Call it once after each step."""
        self._stepped = self._stepping.copy()
        self._stepping.clear()
        return not self._stepped and bool(self.unused())

    def unused(self) -> dict[tuple[str, int], torch.Tensor]:
        """The gradients of the optimisers that have not stepped in the last step."""
        return {
            (name, index): parameter.grad.detach()
            for name, optimiser in self._optimisers.items()
            for index, parameter in enumerate(_parameters(optimiser))
            if id(parameter) not in self._stepped and parameter.grad is not None
        }

    def put_back(self, gradients: Mapping[tuple[str, int], torch.Tensor]) -> None:
        parameters = {name: _parameters(it) for name, it in self._optimisers.items()}
        for (name, index), gradient in gradients.items():
            parameter = parameters[name][index]
            parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)
            if parameter in _optimisers.homes and _optimisers.homes[parameter].is_disk:
                _optimisers.rest_gradient(parameter)


def _parameters(optimiser: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def load_checkpoint(folder: str | os.PathLike[str], *, worker: int = 0) -> dict[str, Any]:
    """The newest intact state in a checkpoint folder, by the names that `Checkpoint` was given.

    A model or an optimiser comes as its ``state_dict``, with the tensors in host memory. Loading a
    pickle can run any code, so open only a folder that you trust.

    Args:
        worker: The RANK of the worker whose state is wanted.
    """
    path, description, damaged = _native.find_saved_state(
        os.fspath(folder), to_count("worker", worker, least=0)
    )
    for what in damaged:
        _warn(f"{what}; an earlier state serves")
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with open_on_disk(descriptor, json.loads(description)) as saved:
            names = _tensor_pickle.read(saved, OUTLINES)
            return {name: _tensor_pickle.read(saved, name) for name in names}
    finally:
        os.close(descriptor)


def _warn(message: str) -> None:
    warnings.warn(message, JobWarning, stacklevel=3)
