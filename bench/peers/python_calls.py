"""One measurement of python_sums.py, in an interpreter of its own. It prints JSON.

Each function imports what it needs, since the imports are part of the time of `first`.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

GAUSS = """
real term(const real *item, const real *target) {
    real dx = item[0] - target[0], dy = item[1] - target[1], dz = item[2] - target[2];
    return item[3] * exp(-GAMMA * (dx * dx + dy * dy + dz * dz));
}"""
POINTS, GAMMA, RIDGE, TOLERANCE = 20_000, 2.0, 1.0, 1e-4


def hetrun_product(points: Any) -> Callable[[Any], Any]:
    import hetrun

    hetrun.Runtime(devices="cpu").make_default()
    product: Callable[[Any], Any] = (
        hetrun.Kernel(GAUSS).operator(points, points, GAMMA=GAMMA).matvec
    )
    return product


def keops_product(points: Any) -> Callable[[Any], Any]:
    import numpy as np
    from pykeops.numpy import Genred

    names = ["x = Vi(3)", "y = Vj(3)", "v = Vj(1)", "g = Pm(1)"]
    reduction = Genred("v * Exp(g * SqDist(x, y))", names, "Sum", axis=1)
    factor = np.array([-GAMMA], points.dtype)
    return lambda vector: reduction(points, points, vector[:, None], factor, backend="CPU")[:, 0]


def ridge(name: str, real: str) -> tuple[float, int]:
    """The time of SciPy's `cg` with a compiled kernel, and the number of its products."""
    import numpy as np
    from scipy.sparse.linalg import LinearOperator, cg

    random = np.random.default_rng(0)
    points = random.random((POINTS, 3)).astype(real)
    exact = np.sin(3 * points[:, 0]) * points[:, 1] + points[:, 2]
    measured = (exact + 0.1 * random.normal(size=POINTS)).astype(real)
    product = (hetrun_product if name == "hetrun" else keops_product)(points)
    product(measured)
    products = 0

    def with_ridge(vector: Any) -> Any:
        nonlocal products
        products += 1
        return product(vector) + RIDGE * vector

    started = time.perf_counter()
    system = LinearOperator((POINTS, POINTS), with_ridge, dtype=real)
    weights, failure = cg(system, measured, rtol=TOLERANCE)
    seconds = time.perf_counter() - started
    assert not failure
    np.save(f"fitted-{name}.npy", product(weights))
    return seconds, products


def small_call() -> Callable[[], Any]:
    import hetrun
    import numpy as np

    gauss, random = hetrun.Kernel(GAUSS), np.random.default_rng(0)
    points, weights = random.random((100, 3)), random.random(100)
    return lambda: gauss((points, weights), points, GAMMA=GAMMA)


def first() -> float:
    started = time.perf_counter()
    small_call()()
    return time.perf_counter() - started


def repeat(calls: int = 5000) -> float:
    call = small_call()
    call()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - started) / calls


if __name__ == "__main__":
    modes: dict[str, Callable[..., object]] = {"ridge": ridge, "first": first, "repeat": repeat}
    print(json.dumps(modes[sys.argv[1]](*sys.argv[2:])))
