"""Times one form in KeOps: keops.py FORM BACKEND GPU RUNS

Reads items.npy and targets.npy, and writes keops.npy. The last line that it prints is the median
time in seconds, from arrays on the host to a result on the host, after a run that compiles.
"""

import statistics
import sys
import time

import numpy as np
import pykeops
from pykeops.numpy import LazyTensor

form, backend, gpu, runs = sys.argv[1:]
if backend == "GPU" and not pykeops.config.gpu_available:
    sys.exit("KeOps finds no GPU; it needs the CUDA toolkit")
where = {"dim": 1, "backend": backend, "device_id": int(gpu)}

items = np.load("items.npy")
position, weight = (LazyTensor(part[None].copy()) for part in (items[:, :3], items[:, 3:]))
target = LazyTensor(np.load("targets.npy")[:, None])
square = position.sqdist(target)
pull = weight * (square + 0.01).rsqrt() ** 3
compute = {
    "gaussian": lambda: (weight * (-square).exp()).sum(**where),
    "fourier": lambda: (weight * (position | target).cos()).sum(**where),
    "forces": lambda: (pull * (position - target)).sum(**where),
    "log-sum-exp": lambda: (weight - square).logsumexp(**where),
    "nearest": lambda: square.Kmin_argKmin(10, **where)[0],
}[form]

np.save("keops.npy", np.ascontiguousarray(compute()))
times = []
for _ in range(int(runs)):
    started = time.perf_counter()
    compute()
    times.append(time.perf_counter() - started)
print(statistics.median(times))
