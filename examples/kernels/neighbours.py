"""The 10 nearest of 20,000 points by neighbours.c, checked against SciPy's k-d tree."""

import numpy as np
from checking import check, kernel
from scipy.spatial import KDTree

random = np.random.default_rng(3)
points, queries = random.normal(size=(20_000, 3)), random.normal(size=(1000, 3))
options = "--input points.npy --targets queries.npy --reduce smallest:10"
options += " --indices rows.npy -o squares.npy"
found = kernel("neighbours.c", options, points=points, queries=queries)

distances, rows = KDTree(points).query(queries, k=10)
check("distances", np.sqrt(found["squares"]), distances, 1e-12)
check("rows", found["rows"], rows)
