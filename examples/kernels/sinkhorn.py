"""One Sinkhorn iteration between two clouds by sinkhorn.c, checked against SciPy.

The exponents reach -10,000 and beyond, where a plain sum of exponentials gives zero.
"""

import numpy as np
from checking import check, kernel
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

EPSILON = 0.001


def step(sources: np.ndarray, potential: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The potential with which each target gets the same mass."""
    options = "--input from.npy --targets to.npy --reduce logsumexp"
    options += f" --set EPSILON={EPSILON} -o sums.npy"
    tables = {"from": np.column_stack([sources, potential]), "to": targets}
    sums = kernel("sinkhorn.c", options, **tables)["sums"]
    return np.asarray(EPSILON * (np.log(1 / len(targets)) - sums))


random = np.random.default_rng(4)
x, y = random.normal(size=(1200, 3)), random.normal(2, 1, (800, 3))
f = step(y, np.zeros(len(y)), x)
g = step(x, f, y)

costs = cdist(x, y, "sqeuclidean")
check("potential", f, -EPSILON * (np.log(len(x)) + logsumexp(-costs / EPSILON, axis=1)), 1e-12)
plan = np.exp((f[:, None] + g - costs) / EPSILON)
check("masses that the plan delivers", plan.sum(0), np.full(len(y), 1 / len(y)), 1e-9)
