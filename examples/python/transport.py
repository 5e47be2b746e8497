"""Optimal transport between two clouds of points, by Sinkhorn's iteration in the log domain.

Run it as `python transport.py [POINTS]`, alone or under mpirun.
"""

import sys

import hetrun
import numpy as np
from scipy.spatial.distance import cdist

BLUR, ITERATIONS = 0.05, 100

# An item is a position and its dual potential.
soft_maximum = hetrun.Kernel(
    """
real term(const real *item, const real *target) {
    real dx = item[0] - target[0], dy = item[1] - target[1];
    return (item[2] - (dx * dx + dy * dy)) / EPS;
}""",
    reduce="logsumexp",
)

count = int(sys.argv[1]) if len(sys.argv) > 1 else 1500
random = np.random.default_rng(0)
x = hetrun.keep(random.random((count, 2)))
y = hetrun.keep(0.5 + 0.2 * random.normal(size=(count // 2, 2)))

g = np.zeros(len(y))
for _ in range(ITERATIONS):
    f = -BLUR * (soft_maximum((y, g), x, EPS=BLUR) - np.log(len(y)))
    g = -BLUR * (soft_maximum((x, f), y, EPS=BLUR) - np.log(len(x)))

if hetrun.rank() == 0:
    # The same iteration in its classic form, which scales the rows and columns of a dense matrix.
    dense, v = np.exp(-cdist(x, y, "sqeuclidean") / BLUR), np.ones(len(y))
    for _ in range(ITERATIONS):
        u = len(y) / (dense @ v)
        v = len(x) / (dense.T @ u)
    np.testing.assert_allclose(f, BLUR * np.log(u), atol=1e-10)
    np.testing.assert_allclose(g, BLUR * np.log(v), atol=1e-10)
    print(f"the transport costs {f.mean() + g.mean():.5f}, and matches the dense solve")
