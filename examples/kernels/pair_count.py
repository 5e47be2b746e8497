"""The pairs among 20,000 points in a periodic box by pair_count.c, checked against SciPy."""

import numpy as np
from checking import check, kernel
from scipy.spatial import KDTree

PERIOD, CUTOFF, BINS = 50, 5, 20

points = np.random.default_rng(5).uniform(0, PERIOD, (20_000, 3))
options = f"--input points.npy --targets points.npy --periodic {PERIOD} --cutoff {CUTOFF}"
options += f" --outputs {BINS} --set BIN_WIDTH={CUTOFF / BINS} -o counts.npy"
counts = kernel("pair_count.c", options, points=points)["counts"]

tree = KDTree(points, boxsize=PERIOD)
# The count within the first edge, 0, is that of each point with itself.
within = tree.count_neighbors(tree, np.linspace(0, CUTOFF, BINS + 1))
check("counts", counts, np.diff(within))
