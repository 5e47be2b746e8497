"""Kernel ridge regression by conjugate gradients. The kernel matrix is never stored.

Run it as `python ridge.py [POINTS]`, alone or under mpirun.
"""

import sys

import hetrun
import numpy as np
from scipy.sparse import identity
from scipy.sparse.linalg import aslinearoperator, cg
from scipy.spatial.distance import cdist

WIDTH, RIDGE = 0.2, 0.1

gauss = hetrun.Kernel("""
real term(const real *item, const real *target) {
    real dx = item[0] - target[0], dy = item[1] - target[1];
    return item[2] * exp(-(dx * dx + dy * dy) / (2 * H * H));
}""")

count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
random = np.random.default_rng(0)
points, queries = random.random((count, 2)), random.random((500, 2))
observed = np.sin(6 * points[:, 0]) * points[:, 1] + 0.1 * random.normal(size=count)

system = gauss.operator(points, points, H=WIDTH) + aslinearoperator(RIDGE * identity(count))
weights, failure = cg(system, observed, rtol=1e-10)
predicted = gauss((points, weights), queries, H=WIDTH)

if hetrun.rank() == 0:
    # The same with the whole matrix, which is possible only for a few thousand points.
    dense = np.exp(-cdist(points, points, "sqeuclidean") / (2 * WIDTH**2))
    exact = np.linalg.solve(dense + RIDGE * np.eye(count), observed)
    expected = np.exp(-cdist(queries, points, "sqeuclidean") / (2 * WIDTH**2)) @ exact
    assert not failure
    np.testing.assert_allclose(predicted, expected, atol=1e-7)
    print("the regression matches the dense solve")
