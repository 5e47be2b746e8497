"""Makes the script's own optimisers step through offloaded parameters a few at a time.

The optimiser may be made before or after offload is called, so the hooks are PyTorch's global ones.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from . import _disk
from ._stats import Stats, publish
from ._transport import is_in_backward

PIECE_BYTES = 8 << 20
# These steps treat each parameter by itself. Another may sum over a group, or count its calls.
SEPARABLE_MODULES = ("torch.optim.", "transformers.optimization")
Group = dict[str, Any]


@dataclasses.dataclass
class Home:
    """Where a parameter's gradient and state rest: on disk, or else beside the parameter."""

    is_disk: bool
    stats: Stats
    before_step: weakref.WeakMethod[Callable[[], None]]
    has_gradient_hook: bool = False
    is_gradient_new: bool = False  # autograd has just made it, so the script cannot have a view


homes = WeakIdKeyDictionary()
# The gradients that are hidden from the step that is under way, since they have been applied.
applied: weakref.WeakKeyDictionary[Optimizer, list[Any]] = weakref.WeakKeyDictionary()


def watch(parameter: torch.nn.Parameter, home: Home) -> None:
    """Offloads the parameter's gradient and state from now on."""
    install()
    if (known := homes.get(parameter)) is None:
        known = homes[parameter] = dataclasses.replace(home)
    if known.is_disk and parameter.requires_grad and not known.has_gradient_hook:
        known.has_gradient_hook = True
        parameter.register_hook(functools.partial(note_gradient, weakref.ref(parameter)))
        parameter.register_post_accumulate_grad_hook(rest_gradient)
        # The script's hooks may keep views of the gradient, so they come after the move.
        hooks = parameter._post_accumulate_grad_hooks
        for key in list(hooks)[:-1]:
            hooks[key] = hooks.pop(key)
        rest_gradient(parameter)


def note_gradient(reference: weakref.ref[torch.nn.Parameter], _: torch.Tensor) -> None:
    if (parameter := reference()) is not None:
        homes[parameter].is_gradient_new = parameter.grad is None


def rest_gradient(parameter: torch.nn.Parameter) -> None:
    home, gradient = homes[parameter], parameter.grad
    is_new, home.is_gradient_new = home.is_gradient_new, False
    # A gradient that is itself differentiable belongs to a graph.
    if gradient is None or gradient.requires_grad:
        return
    if _disk.should_move(gradient):
        # The script may read or clear its gradients through a buffer, which may be NumPy's.
        storage = gradient.untyped_storage()
        if not is_new and (_disk.is_shared(storage) or not storage.resizable()):
            return
        gradient.data = _disk.rest(gradient)
    elif _disk.block_of(gradient):
        _disk.release(gradient)
    else:
        return
    home.stats.count_offload(gradient.nbytes)


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(on_any_step)
    load = Optimizer.load_state_dict

    # PyTorch has no global hook for this.
    @functools.wraps(load)
    def load_state_dict(self: Optimizer, *arguments: Any, **keywords: Any) -> None:
        load(self, *arguments, **keywords)
        rest_state(self, offloaded(self))

    Optimizer.load_state_dict = load_state_dict
    clipping = torch.nn.utils.clip_grad
    if scale := getattr(clipping, "_clip_grads_with_norm_", None):
        clipping._clip_grads_with_norm_ = functools.partial(clip_in_pieces, scale)


def clip_in_pieces(
    scale: Callable[..., None], parameters: Any, *arguments: Any, **keywords: Any
) -> None:
    """Scales the gradients a few at a time. Unheld, each page would cost a fault to write to."""
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    for piece in pieces([{"params": parameters}]):
        hold = _disk.Hold((), [parameter.grad for parameter in piece["params"]])
        hold.wait()
        scale(piece["params"], *arguments, **keywords)
        hold.release()
    if others := [parameter for parameter in parameters if parameter not in homes]:
        scale(others, *arguments, **keywords)


def offloaded(optimiser: Optimizer) -> list[torch.nn.Parameter]:
    return [p for group in optimiser.param_groups for p in group["params"] if p in homes]


def on_any_step(optimiser: Optimizer, *_: Any) -> None:
    """Runs before the optimiser's own hooks, and puts ours nearest to the step."""
    if not offloaded(optimiser):
        return
    before, after = optimiser._optimizer_step_pre_hooks, optimiser._optimizer_step_post_hooks
    if __name__ not in before:
        before[__name__], after[__name__] = before_step, after_step
    if next(reversed(before)) != __name__:
        before.move_to_end(__name__)
    if next(iter(after)) != __name__:
        after.move_to_end(__name__, last=False)


def separable_step(optimiser: Optimizer) -> Callable[..., Any] | None:
    """The optimiser's step without its hooks, if that may be taken for some parameters alone."""
    step: Any = type(optimiser).step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    is_known = step.__module__.startswith(SEPARABLE_MODULES)
    is_separable = is_known and not isinstance(optimiser, torch.optim.LBFGS)
    return step if is_separable and not optimiser.defaults.get("differentiable") else None


def before_step(optimiser: Optimizer, arguments: Any, keywords: Any) -> Any:
    """Takes the whole step, and hides the gradients from the step that follows.

    No hook runs after a step that fails, so that step must be left with nothing to fail on.
    """
    step = separable_step(optimiser)
    closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
    replaced: Any = None
    if step and closure:
        with torch.enable_grad():
            loss = closure()
        replaced = (optimiser, lambda: loss), {}
    parameters = offloaded(optimiser)
    for prepare in {homes[parameter].before_step() for parameter in parameters}:
        # A step in a gradient's hook must leave the window to the pass, which has its own thread.
        if prepare and not is_in_backward():
            prepare()
    stepped = [parameter for parameter in parameters if parameter.grad is not None]
    for parameter in stepped:
        follow_parameter(optimiser, parameter)
    if step:
        step_in_pieces(optimiser, step)
        everything = [p for group in optimiser.param_groups for p in group["params"]]
        applied[optimiser] = [(p, p.grad) for p in everything if p.grad is not None]
        for parameter, _ in applied[optimiser]:
            parameter.grad = None
    else:
        _disk.own(stepped)
    return replaced


def after_step(optimiser: Optimizer, *_: Any) -> None:
    for parameter, gradient in applied.pop(optimiser, []):
        parameter.grad = gradient
    if not separable_step(optimiser):
        # Such an optimiser may keep its state in a list too.
        rest_state(optimiser, offloaded(optimiser), in_place=True)
    publish()


def pieces(groups: list[Group]) -> Iterator[Group]:
    for group in groups:
        piece, size = [], 0
        for parameter in group["params"]:
            if parameter in homes and parameter.grad is not None:
                piece.append(parameter)
                size += parameter.nbytes
                if size >= PIECE_BYTES:
                    yield group | {"params": piece}
                    piece, size = [], 0
        if piece:
            yield group | {"params": piece}


def step_in_pieces(optimiser: Optimizer, step: Callable[..., Any]) -> None:
    def hold(piece: Group) -> _disk.Hold:
        parameters = piece["params"]
        state = [value for p in parameters for _, value in state_tensors(optimiser, p)]
        return _disk.Hold([p.grad for p in parameters], [*parameters, *state])

    groups = optimiser.param_groups
    queue = list(pieces(groups))
    ahead = None
    try:
        optimiser.param_groups = [
            group | {"params": [p for p in group["params"] if p not in homes]} for group in groups
        ]
        step(optimiser)
        for index, piece in enumerate(queue):
            current = ahead or hold(piece)
            # Two large pieces at once, such as two embeddings, would set the peak of memory.
            pair = queue[index : index + 2]
            is_light = sum(p.nbytes for it in pair for p in it["params"]) <= 16 * PIECE_BYTES
            ahead = hold(pair[1]) if len(pair) == 2 and is_light else None
            current.wait()
            optimiser.param_groups = [piece]
            step(optimiser)
            current.release()
            rest_state(optimiser, piece["params"])
            _disk.heap.tidy()
    finally:
        optimiser.param_groups = groups


def state_tensors(optimiser: Optimizer, parameter: torch.nn.Parameter) -> list[tuple[Any, Any]]:
    state = optimiser.state.get(parameter)
    entries = state.items() if isinstance(state, dict) else ()
    return [(key, value) for key, value in entries if isinstance(value, torch.Tensor)]


def follow_parameter(optimiser: Optimizer, parameter: torch.nn.Parameter) -> None:
    """Moves state that was made before the parameter came to its device."""
    for key, value in state_tensors(optimiser, parameter):
        if value.device != parameter.device and (parameter.is_cpu or value.dim()):
            optimiser.state[parameter][key] = value.to(parameter.device)


def rest_state(
    optimiser: Optimizer, parameters: list[torch.nn.Parameter], in_place: bool = False
) -> None:
    for parameter in parameters:
        if homes[parameter].is_disk:
            for key, value in state_tensors(optimiser, parameter):
                if value.requires_grad or not _disk.should_move(value):
                    continue
                # Other state may be one of several views of a flat tensor, as in L-BFGS.
                if not separable_step(optimiser) and _disk.is_shared(value.untyped_storage()):
                    continue
                if in_place:
                    value.data = _disk.rest(value)
                else:
                    optimiser.state[parameter][key] = _disk.rest(value)
