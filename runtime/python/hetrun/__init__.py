"""Sums, k-means and task farms on every CPU core and GPU of a laptop or a cluster.

>>> import hetrun
>>> gauss = hetrun.Kernel('''real term(const real *item, const real *target) {
...     return exp(-(item[0] - target[0]) * (item[0] - target[0]) / (2 * H * H));
... }''')
>>> gauss([0.0, 1.0, 3.0], [0.0, 2.0], H=1.0).round(3)
array([1.618, 1.348])

The same script runs under ``mpirun``. Every rank then makes the same calls, and gets the result.
Importing the package starts nothing: the first call opens the devices.
"""

import importlib
from typing import TYPE_CHECKING

from ._errors import Error, JobWarning, Stopped, TaskError, TaskTimeout
from ._keep import keep
from ._kernel import Kernel
from ._kmeans import Clustering, kmeans
from ._map import map
from ._native import __version__
from ._runtime import Device, Runtime, rank, size

__all__ = [
    "Clustering",
    "Device",
    "Error",
    "JobWarning",
    "Kernel",
    "Runtime",
    "Stopped",
    "TaskError",
    "TaskTimeout",
    "__version__",
    "keep",
    "kmeans",
    "map",
    "rank",
    "size",
]

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        # PyTorch is optional, and takes seconds to import.
        if name == "torch":
            return importlib.import_module(".torch", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
