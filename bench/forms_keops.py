"""The forms of forms.py in KeOps, on the CPU. Each function gives a call that computes one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pykeops.numpy import Pm, Vi, Vj

Call = Callable[[], object]


def operands(items: np.ndarray, targets: np.ndarray) -> tuple[Any, Any, Any]:
    """The items' positions, their last column, and the targets."""
    positions, weights = np.ascontiguousarray(items[:, :3]), np.ascontiguousarray(items[:, 3:])
    return Vj(positions), Vj(weights), Vi(targets)


def constant(value: float, like: np.ndarray) -> Any:
    return Pm(np.array([value], like.dtype))


def prepared(reduction: Any, *arguments: object) -> Call:
    """The formula is built once, outside the time."""
    return partial(reduction(*arguments, dim=1, backend="CPU", call=False))


def gaussian(items: np.ndarray, targets: np.ndarray, gamma: float) -> Call:
    x, weight, y = operands(items, targets)
    return prepared((weight * (constant(-gamma, items) * x.sqdist(y)).exp()).sum_reduction)


def fourier(items: np.ndarray, targets: np.ndarray, _: float) -> Call:
    x, value, k = operands(items, targets)
    phase = x | k
    parts: Any = prepared((value * phase.cos().concat(-phase.sin())).sum_reduction)
    return lambda: parts().view(np.result_type(items, np.complex64))


def forces(items: np.ndarray, targets: np.ndarray, soft: float) -> Call:
    x, mass, y = operands(items, targets)
    near = (x.sqdist(y) + constant(soft * soft, items)).rsqrt()
    return prepared(((mass * near**3) * (x - y)).sum_reduction)


def sinkhorn(items: np.ndarray, targets: np.ndarray, epsilon: float) -> Call:
    x, potential, y = operands(items, targets)
    return prepared(((potential - x.sqdist(y)) * constant(1 / epsilon, items)).logsumexp)


def neighbours(items: np.ndarray, targets: np.ndarray, count: int) -> Call:
    x, _, y = operands(items, targets)
    return prepared(x.sqdist(y).Kmin_argKmin, count)
