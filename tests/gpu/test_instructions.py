"""The machine instructions that NVRTC 13 spends on a pair, for sm_90. This needs no GPU."""

import re

import numpy as np
import pytest

from support.kernel_files import arguments
from support.sass import Function

PLAIN = "real square = x * x + y * y + z * z;"
FUSED = "real square = fma(x, x, fma(y, y, z * z));"
FAST = ["--fast-math"]
FOURIER = "a[3] * cos(a[0] * t[0] + a[1] * t[1] + a[2] * t[2])"
# A thread reads a row from shared memory once for so many pairs.
HELD = 4


def term(value, square=PLAIN):
    offsets = "real x = a[0] - t[0], y = a[1] - t[1], z = a[2] - t[2];"
    return f"real term(const real *a, const real *t) {{ {offsets} {square} return {value}; }}"


@pytest.fixture
def compiled(run_once, stand_in):
    """Compiles a source, which must not spill, and returns its function for many targets."""

    def compile_source(source, *options):
        cache, rows = run_once.folder / "cache", np.ones((10, 4))
        words = arguments(
            run_once, source, "--precision=f32", *options, rows=rows, targets=rows[:, 1:] / 2
        )
        words[words.index("cpu")] = "cuda:0"
        env = {**stand_in, "STAND_IN_CAPABILITY": "90"}
        log = run_once(*words, env={**env, "HETRUN_COMPILER_LOG": "1"}).stderr
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
        run_once(*words, env={**env, "HETRUN_CACHE": str(cache)})
        (cubin,) = [path for path in cache.iterdir() if b".text.add_tiles" in path.read_bytes()]
        return Function(cubin, "add_tiles")

    return compile_source


def per_pair(function, count):
    """By `count`, in the loop that takes the most rows from shared memory in one trip."""
    loops = [loop for loop in function.loops() if not function.whole(*loop)["BAR"]]
    opcodes = count(*max(loops, key=lambda loop: function.whole(*loop)["LDS"]))
    assert not {"LDG", "STG", "LDL", "STL"} & set(opcodes)
    return opcodes.total() / opcodes["LDS"] / HELD


# The figures are those of a plain CUDA kernel with the same tiles, in which products are fused. By
# default hetrun fuses none, which costs 2 instructions for the square and 1 for the sum.
@pytest.mark.parametrize(
    "source,options,figure",
    [
        pytest.param(term("a[3] * exp(-square)"), FAST, 9.6, id="gaussian-fast"),
        pytest.param(term("a[3] * rsqrt(square)"), FAST, 8.6, id="rsqrt-fast"),
        pytest.param(term("a[3] / sqrt(square)"), FAST, 9.6, id="division-fast"),
        pytest.param(term(FOURIER), FAST, 6.6, id="fourier-fast"),
        pytest.param(term("a[3] * exp(-square)", FUSED), [], 15.7, id="gaussian-fma"),
        pytest.param(term("a[3] * rsqrt(square)", FUSED), [], 11.6, id="rsqrt-fma"),
        pytest.param(term("a[3] / sqrt(square)"), [], 35, id="division"),
        pytest.param(term("a[3] * exp(-square)"), [], 15.7 + 3, id="gaussian"),
        pytest.param(term("a[3] * rsqrt(square)"), [], 11.6 + 3, id="rsqrt"),
    ],
)
def test_a_sum_is_within_a_tenth_of_a_plain_cuda_kernel(compiled, source, options, figure):
    function = compiled(source, *options)
    assert per_pair(function, function.whole) == pytest.approx(figure, rel=0.1)


# The square takes 6 instructions. A term is compared with the last of its list, or is weighted,
# compared with the shift, and added as an exponential. A branch has 3 more for each 4 pairs.
@pytest.mark.parametrize(
    "value,reduction,most",
    [("square", "smallest:10", 9.5), ("a[3] - square", "logsumexp", 14)],
)
def test_other_reductions_keep_their_rare_work_out_of_the_loop(compiled, value, reduction, most):
    function = compiled(term(value), *FAST, "--reduce", reduction)
    assert 6 < per_pair(function, function.shortest_trip) <= most
