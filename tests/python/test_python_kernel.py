"""Each form and option of hetrun.Kernel against NumPy and SciPy, and its refusals."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import aslinearoperator, eigsh, lsqr, svds
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

SQUARE = """
real square(const real *a, const real *b) {
    return (a[0] - b[0]) * (a[0] - b[0]) + (a[1] - b[1]) * (a[1] - b[1]);
}
"""
PAIR = "real term(const real *item, const real *target)"
GAUSS = f"{SQUARE}{PAIR} {{ return item[2] * exp(-square(item, target) / (2 * H * H)); }}"
DISTANCE = f"{SQUARE}{PAIR} {{ return square(item, target); }}"
FOURIER = """void term(const real *item, long j, real *out) {
    out[0] = item[1] * cos(item[0] * j) + item[2] * sin(item[0] * j);
    out[1] = item[2] * cos(item[0] * j) - item[1] * sin(item[0] * j);
}"""
HISTOGRAM = "void scatter(const real *item, Sums sums) { add(sums, item[0] * OUTPUTS, 1); }"

random = np.random.default_rng(1)
X, Y, W = random.random((300, 2)), random.random((70, 2)), random.normal(size=300)
D2 = cdist(Y, X, "sqeuclidean")


@pytest.mark.quick
def test_a_sum_follows_its_keywords(hetrun):
    gauss = hetrun.Kernel(GAUSS)
    for width in [0.3, 2, np.float32(0.5), np.array(0.25)]:
        assert_allclose(gauss((X, W), Y, H=width), np.exp(-D2 / (2 * width**2)) @ W, atol=1e-12)


def test_a_kernel_comes_from_a_file_and_survives_pickling(hetrun, tmp_path):
    (tmp_path / "gauss.c").write_bytes(b"\xef\xbb\xbf" + GAUSS.replace("\n", "\r\n").encode())
    gauss = pickle.loads(pickle.dumps(hetrun.Kernel(tmp_path / "gauss.c")))
    assert_allclose(gauss((X, W), Y, H=1.0), np.exp(-D2 / 2) @ W, atol=1e-12)


def test_reductions(hetrun):
    values, rows = hetrun.Kernel(DISTANCE, reduce="smallest:4")(X, Y, indices=True)
    assert_array_equal(rows, D2.argsort(axis=1)[:, :4])
    assert_allclose(values, np.sort(D2, axis=1)[:, :4])
    values, rows = hetrun.Kernel(DISTANCE, reduce="max")(X, Y, indices=True)
    assert_array_equal(rows, D2.argmax(axis=1))
    assert_allclose(values, D2.max(axis=1))
    assert_allclose(hetrun.Kernel(DISTANCE, reduce="logsumexp")(X, Y), logsumexp(D2, axis=1))
    attention = f"""{SQUARE} void term(const real *item, const real *target, real *out) {{
        out[0] = -square(item, target), out[1] = item[0], out[2] = item[1];
    }}"""
    means = hetrun.Kernel(attention, values=3, reduce="softmax")(X, Y)
    assert_allclose(means, softmax(-D2, axis=1) @ X)


def test_complex_columns_and_results(hetrun):
    z, matrix = W + 1j * X[:, 1], np.exp(-1j * np.outer(np.arange(9), X[:, 0]))
    fourier = hetrun.Kernel(FOURIER, complex=True)
    assert_allclose(fourier((X[:, 0], z), outputs=9), matrix @ z)
    operator = fourier.operator(X[:, 0], outputs=9)
    assert_allclose(operator @ z, matrix @ z)
    assert_allclose(operator @ W, matrix @ W)
    assert_allclose(operator.H @ z[:9], matrix.conj().T @ z[:9])
    assert_allclose(operator.T @ z[:9], matrix.T @ z[:9])


def test_a_scatter_tells_of_its_misses(hetrun):
    histogram, expected = hetrun.Kernel(HISTOGRAM), np.histogram(W, 8, (0, 1))[0]
    counts, outside = histogram(W, outputs=8, outside=True)
    assert (counts.tolist(), outside) == (expected.tolist(), 300 - expected.sum())
    with pytest.warns(hetrun.JobWarning, match=f"{outside} calls of add missed") as caught:
        assert_array_equal(histogram(W, outputs=8), expected)
    assert caught[0].filename == __file__


def test_a_periodic_cutoff(hetrun):
    count = hetrun.Kernel(f"{PAIR} {{ return 1; }}", cutoff=0.2, periodic=[1, 1])
    expected = cKDTree(X, boxsize=1).query_ball_point(Y, 0.2, return_length=True)
    assert_array_equal(count(X, Y), expected)
    with pytest.raises(ValueError, match=r"items\[0\] has 2; give dimensions=2"):
        hetrun.Kernel(GAUSS, cutoff=0.2)((X, W), (X, W), H=1.0)


def test_arrays_and_parameters(hetrun):
    source = "real term(const real *item, long j) { real a[N] = {1}; return a[0] * T(item[0], j) * V(j); }"  # noqa: E501
    kinds, table = random.integers(3, size=50), random.random((4, 3)).T
    result = hetrun.Kernel(source, parameters={"N": 2})(kinds, outputs=4, T=table, V=[1, 2, 3, 4])
    assert_allclose(result, table[kinds].sum(axis=0) * [1, 2, 3, 4])


def test_no_rows(hetrun):
    gauss = hetrun.Kernel(GAUSS)
    assert_array_equal(gauss(np.empty((0, 3)), Y, H=1.0), np.zeros(70))
    assert gauss((X, W), Y[:0], H=1.0).shape == (0,)
    nearest = hetrun.Kernel(DISTANCE, reduce="smallest:4")(X, Y[:0], indices=True)
    assert [it.shape for it in nearest] == [(0, 4), (0, 4)]


def test_an_operator_is_the_dense_matrix(hetrun):
    gauss = hetrun.Kernel(GAUSS)
    operator, matrix = gauss.operator(X, Y, H=0.5), np.exp(-2 * D2)
    assert (operator.shape, operator.dtype) == ((70, 300), np.float64)
    for right in [W, X, W[:, None], W + 2j * W[::-1], np.arange(300)]:
        assert_allclose(operator @ right, matrix @ right, atol=1e-10)
    square = gauss.operator(Y, Y, H=0.5) + aslinearoperator(np.eye(70))
    expected = np.linalg.eigvalsh(np.exp(-2 * cdist(Y, Y, "sqeuclidean")) + np.eye(70))
    assert_allclose(eigsh(square, 2, return_eigenvectors=False), expected[-2:])
    with pytest.raises(ValueError, match=r"must multiply by the vector's entry, item\[3\]"):
        gauss.operator((X, np.arange(300) > 100), Y, H=0.5)


def test_an_operator_has_a_transpose(hetrun):
    source = f"""{PAIR} {{  // neither M nor term is renamed in "a comment"
        if (ITEM_INDEX == TARGET_INDEX + 1) return 0;
        return item[M - 1] * sin(H * item[0] * target[TARGET_COLUMNS - 1] + item[1]) / OUTPUTS;
    }}"""
    operator = hetrun.Kernel(source).operator(X, (Y, Y[:, 0]), H=40.0)
    matrix = np.sin(40 * np.outer(Y[:, 0], X[:, 0]) + X[:, 1]) / 70 * (1 - np.eye(70, 300, 1))
    for right in [W[:70], Y, W[:70] + 1j]:
        assert_allclose(operator.T @ right, matrix.T @ right, atol=1e-12)
    expected = np.linalg.lstsq(matrix, W[:70])[0]
    assert_allclose(lsqr(operator, W[:70], atol=1e-14, btol=1e-14)[0], expected, atol=1e-6)
    assert_allclose(svds(operator, 1, v0=W[:70])[1], np.linalg.norm(matrix, 2))


@pytest.mark.parametrize(
    ("entry", "dtype", "matrix"),
    [
        ("p[2] * 1e-200 * p[0] * j", np.float64, 1e-200 * np.outer(range(5), X[:, 0])),
        ("p[2] * (1e7 + j * p[0]) - p[2] * 1e7", np.float32, np.outer(range(5), X[:, 0]).round()),
    ],
    ids=["tiny", "cancelling"],
)
def test_the_transpose_takes_any_scale_and_any_names(hetrun, entry, dtype, matrix):
    source = f"""
        #ifndef M
        #define M 3
        #endif
        real term(const real *p, long j) {{ return target * ({entry}); }}"""
    operator = hetrun.Kernel(source).operator(X.astype(dtype), outputs=5, target=1.0)
    for _ in range(2):
        assert_allclose(operator.T @ np.ones(5, dtype), matrix.sum(0))
        operator = pickle.loads(pickle.dumps(operator))


def test_the_transpose_in_a_periodic_box_is_right_or_refused(hetrun):
    def operator(entry):
        source = f"{PAIR[:-1].replace('real', 'void', 1)}, real *out) {{ out[0] = {entry}; }}"
        kernel = hetrun.Kernel(source, values=1, cutoff=0.3, periodic=[1, 1])
        return kernel.operator(X.astype(np.float32), Y.astype(np.float32))

    offsets = (X[None] - Y[:, None] + 0.5) % 1 - 0.5
    matrix = offsets[..., 0] * (np.linalg.norm(offsets, axis=2) < 0.3)
    product = operator("item[2] * (item[0] - target[0])").T @ W[:70].astype(np.float32)
    assert product.dtype == np.float32
    assert_allclose(product, matrix.T @ W[:70], atol=1e-5)
    with pytest.raises(ValueError, match="transpose does not fit its product"):
        operator("item[2] * item[0]").T @ W[:70]


def test_a_scatter_has_no_transpose_and_says_what_to_do(hetrun):
    operator = hetrun.Kernel(HISTOGRAM.replace("1);", "item[1]);")).operator(X[:, 0], outputs=8)
    with pytest.raises(NotImplementedError, match="as a second kernel"):
        lsqr(operator, W[:8])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduce": "mean"}, 'reduce is "mean"; expected sum, min'),
        ({"reduce": min}, "reduce must be a name"),
        ({"reduce": "smallest:0"}, "the K of reduce"),
        ({"values": 2.5}, "values must be a whole number"),
        ({"complex": True, "values": 3}, "values must be even"),
        ({"complex": True, "reduce": "min"}, "complex=True goes only"),
        ({"cutoff": -1}, "cutoff must be"),
        ({"periodic": [1, np.nan]}, "periodic must be"),
        ({"math": "quick"}, "math must be"),
        ({"parameters": {"N": [1]}}, r"parameters\['N'\] must be"),
    ],
)
def test_a_bad_definition_names_its_argument(hetrun, options, message):
    with pytest.raises(ValueError, match=message):
        hetrun.Kernel(GAUSS, **options)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (((X, W),), {"H": 1}, "needs targets, or"),
        (((X, W), Y), {"h": 1}, "does not use the keyword h"),
        (((X, W), Y), {}, r"(?s):5: 'H' undeclared.*keyword of the call.*5 \| real term"),
        (((X, W), Y), {"H": "wide"}, "the keyword H has the dtype"),
        (((X, W), Y), {"H": [1]}, r"the keyword H has rows, so the source must read it as H\(i\)"),
        (((X, W), Y), {"H": 1j}, "the keyword H must be a real number"),
        (((X, W), Y), {"H": np.nan}, "the keyword H is NaN"),
        (((X, W), Y), {"H": 1, "outputs": 0}, "outputs must be from 1"),
        (((X, W), Y), {"H": 1, "indices": True}, "indices"),
        ((X, Y), {"H": 1}, r"reads \[2\] of a row, but items has 2 columns"),
        (((X, W[1:]), Y), {"H": 1}, r"items\[0\] has 300 rows, but items\[1\] has 299"),
        (((X, W), Y[None]), {"H": 1}, r"targets must have the shape .* but has \(1, 70, 2\)"),
    ],
)
def test_a_bad_call_names_its_argument(hetrun, arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        hetrun.Kernel(GAUSS)(*arguments, **keywords)


@pytest.mark.filterwarnings("ignore:the worker of device .* passed NaN")
@pytest.mark.filterwarnings("error:.*lack the size")
def test_a_failed_job_leaves_the_runtime_usable(hetrun):
    with pytest.raises(hetrun.Error, match="item 1"):
        hetrun.Kernel(HISTOGRAM)([0.5, np.nan], outputs=2)
    assert hetrun.Kernel(HISTOGRAM)([0.5, 0.1, 0.2], outputs=2).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu"}, "no option 'device'.* max_restarts"),
        ({"max_restarts": -1}, "invalid value '-1' for 'max_restarts'"),
        ({"walltime": 60}, "^walltime needs checkpoint,"),
        ({"checkpoint": True}, "checkpoint must be a path"),
        ({"report": "/no/such/folder/run.json"}, "/no/such/folder"),
        ({"comm": "world"}, "comm must be a communicator"),
    ],
)
def test_a_bad_option_names_its_keyword(hetrun, options, message):
    with pytest.raises(ValueError, match=message):
        hetrun.Runtime(**options)
