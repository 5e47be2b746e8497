"""Kept arrays on PoCL and on the stand-in for CUDA. Neither is a GPU."""

from support import python
from support.stand_in import uploaded_bytes

SCRIPT = """
import sys
import numpy as np
import hetrun

dot = hetrun.Kernel("real term(const real *item, const real *target) { return item[1] * target[0]; }")
x, y = hetrun.keep(np.arange(40_000.0).reshape(-1, 2)), hetrun.keep(np.arange(8.0))

def check(items, column):
    assert np.array_equal(dot(items, y), column.sum() * y)

with hetrun.Runtime(devices=sys.argv[1]):
    for _ in range(5):
        check(x, x[:, 1])
    if len(sys.argv) == 2:
        for weights in np.eye(2, len(x)) + 1:
            x[-1] += 1
            y[0] += 1
            check(x, x[:, 1])
            check((x[:, 0], weights), weights)
"""  # noqa: E501


def test_a_device_sees_each_change_to_a_kept_array(run_once, device):
    assert not python.execute(run_once, SCRIPT, device["devices"], env=device.get("env")).stderr


def test_a_kept_array_is_uploaded_once(run_once, stand_in):
    python.execute(run_once, SCRIPT, "cuda:0", "unchanged", env={**stand_in, "STAND_IN_LOG": "log"})
    assert 320_000 <= uploaded_bytes(run_once) < 350_000
