"""A cluster of stars under its own gravity, by the leapfrog method with direct summation.

Run it as `python gravity.py [STARS]`, alone or under mpirun.
"""

import sys
from collections.abc import Callable

import hetrun
import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

Array = NDArray[np.float64]
SOFT, STEP, STEPS = 0.05, 0.005, 40

pull = hetrun.Kernel(
    """
void term(const real *item, const real *target, real *out) {
    real d[3] = {item[0] - target[0], item[1] - target[1], item[2] - target[2]};
    real near = rsqrt(d[0] * d[0] + d[1] * d[1] + d[2] * d[2] + SOFT * SOFT);
    for (int c = 0; c < 3; c++) out[c] = item[3] * d[c] * near * near * near;
}""",
    values=3,
)

count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
random = np.random.default_rng(0)
start, masses = random.normal(size=(count, 3)), random.random(count) / count


def evolve(accelerate: Callable[[Array], Array]) -> Array:
    positions, velocities = start.copy(), np.zeros((count, 3))
    for _ in range(STEPS):
        positions += STEP / 2 * velocities
        velocities += STEP * accelerate(positions)
        positions += STEP / 2 * velocities
    return positions


def accelerate_densely(positions: Array) -> Array:
    weights = masses * (cdist(positions, positions, "sqeuclidean") + SOFT**2) ** -1.5
    return np.asarray(weights @ positions - weights.sum(axis=1)[:, None] * positions)


end = evolve(lambda positions: pull((positions, masses), positions, SOFT=SOFT))

if hetrun.rank() == 0:
    np.testing.assert_allclose(end - start, evolve(accelerate_densely) - start, atol=1e-11)
    print("the orbits match those from the dense matrix")
