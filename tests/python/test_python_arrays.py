"""Arrays of every layout, dtype and library go in, and the same kind comes back."""

import array
import decimal
import os
import sys
import tracemalloc
import types

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

from support import python

# Gives the table back, as the kernel sees it: a row for each column.
ECHO = "real term(const real *item, long j) { return ITEM_INDEX == j % ROWS ? item[j / ROWS] : 0; }"
ECHO = ECHO.replace("ROWS", "4")
TABLE = np.arange(12).reshape(4, 3) % 7
SHIFT = "real term(const real *item, const real *target) { return item[0] + target[0]; }"


def echo(hetrun, items, columns=3):
    return np.asarray(hetrun.Kernel(ECHO)(items, outputs=4 * columns)).reshape(columns, 4).T


def unaligned(table):
    result = np.zeros(table.size * 8 + 1, np.uint8)[1:].view(float).reshape(table.shape)
    result[:] = table
    return result


class OnlyDlpack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


FORMS = {
    "list": TABLE.tolist(),
    "fortran": np.asfortranarray(TABLE, float),
    "reversed": TABLE[::-1, ::-1].astype(float)[::-1, ::-1],
    "strided": np.repeat(TABLE, 2, axis=1).astype(float)[:, ::2],
    "unaligned": unaligned(TABLE),
    "matrix": TABLE.view(np.matrix),
    "unmasked": np.ma.array(TABLE, mask=False),
    "fields": np.array([(row[0], row[1:]) for row in TABLE], "i2,(2,)>f4"),
    "objects": np.array([[decimal.Decimal(int(x)) for x in row] for row in TABLE]),
    "buffers": (array.array("i", TABLE[:, 0]), memoryview(TABLE[:, 1:].copy())),
    "dlpack": OnlyDlpack(TABLE),
    "complex": (TABLE[:, 0] + 1j * TABLE[:, 1], TABLE[:, 2]),
    "frame": pd.DataFrame(TABLE),
    "mixed frame": pd.DataFrame(TABLE).astype({0: "Int64", 1: "float32", 2: "category"}),
    **{name: TABLE.astype(name) for name in ["f2", "f4", ">f8", "g", "i1", ">u2", "u8"]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_numbers(hetrun, form):
    assert_array_equal(echo(hetrun, FORMS[form]), TABLE)
    assert_array_equal(echo(hetrun, hetrun.keep(FORMS[form])), TABLE)


def test_files(hetrun, tmp_path):
    np.save(tmp_path / "table.npy", TABLE.astype("f4"))
    assert_array_equal(echo(hetrun, np.load(tmp_path / "table.npy", mmap_mode="r")), TABLE)
    with h5py.File(tmp_path / "tables.h5", "w") as file:
        for name in [">f8", "fields"]:
            dataset = hetrun.keep(file.create_dataset(name, data=FORMS[name], compression="gzip"))
            assert_array_equal(echo(hetrun, dataset), TABLE)
            dataset[...] = FORMS[name][::-1]
            assert_array_equal(echo(hetrun, dataset), TABLE[::-1])


def test_the_precision_is_single_only_if_all_tables_are(hetrun):
    shift, single, double = hetrun.Kernel(SHIFT), np.ones(2, "f4"), np.ones(2)
    assert shift((single, single.astype("c8")), single).dtype == np.float32
    for items, targets in [(single, double), (double, single), ((single, [1, 1]), single)]:
        assert shift(items, targets).dtype == np.float64


def test_a_large_array_is_copied_only_into_shared_memory(hetrun):
    """NumPy reports its own allocations to tracemalloc, so a second copy would show."""
    column = np.arange(4_000_000, dtype="f4")
    for items in [column, (column, column), hetrun.keep(column.astype("i4"))]:
        tracemalloc.start()
        result = hetrun.Kernel(SHIFT)(items, [0.0])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result == [3_999_999 * 2_000_000] and peak < column.nbytes / 3


def test_pandas_comes_back_with_the_index_of_the_targets(hetrun):
    targets = pd.DataFrame({"x": [10.0, 20.0]}, index=["a", "b"])
    result = hetrun.Kernel(SHIFT)([1, 2], targets)
    pd.testing.assert_series_equal(result, pd.Series({"a": 23.0, "b": 43.0}))
    _, rows = hetrun.Kernel(SHIFT, reduce="largest:2")([1, 2], targets, indices=True)
    pd.testing.assert_frame_equal(rows, pd.DataFrame([[1, 0], [1, 0]], index=["a", "b"]))


def test_columns_whose_names_show_a_mistake_are_refused(hetrun):
    frame = pd.DataFrame({"x": [1.0], "y": [2.0], "mass": [3.0]})
    assert hetrun.Kernel(SHIFT)(frame, frame[["y", "mass"]]).tolist() == [3]
    with pytest.raises(ValueError, match=r"but targets has them in the order \['y', 'x'\]"):
        hetrun.Kernel(SHIFT)(frame, frame[["y", "x"]])
    with pytest.raises(ValueError, match="the third of items is called 'mass'"):
        hetrun.Kernel(SHIFT, cutoff=1)(frame, frame)


def test_targets_without_an_index_give_no_pandas_result(hetrun):
    frame = pd.DataFrame({"x": [1.0, 2.0]}, index=[1, 0])
    frame["y"] = hetrun.Kernel(SHIFT)(frame.x, frame.x.to_numpy())
    assert frame.y.tolist() == [5, 7]


def test_missing_values_of_pandas_are_nan(hetrun):
    for dtype in [object, "Int64", "Float32"]:
        assert np.isnan(hetrun.Kernel(SHIFT)(pd.Series([1, pd.NA], dtype=dtype), [0]))


def test_pytorch_comes_back_as_tensors(run_once):
    script = f"""
        import hetrun, torch
        shift, x = hetrun.Kernel("{SHIFT}"), torch.arange(6.0).reshape(2, 3).T
        result = shift(hetrun.keep(x), x)
        assert result.dtype == torch.float32 and torch.equal(result, 3 + 3 * x[:, 0])
        x.numpy()[0, 0] = 1
        assert shift(x, [0]).tolist() == [4]
        assert shift(x.bfloat16(), x.long(), ).tolist() == [7, 7, 10]
        assert shift(torch.tensor([1j]).conj().imag, [0]).tolist() == [-1]
        try:
            shift(x.requires_grad_(), x)
        except ValueError as error:
            print(error)
    """
    interpreter = os.environ.get("HETRUN_TORCH_PYTHON", "/usr/bin/python3")
    job = python.execute(run_once, script, python=interpreter)
    assert "items requires a gradient" in job.stdout


def test_a_stand_in_for_cupy_comes_back_on_its_device(hetrun, monkeypatch):
    """CuPy needs a GPU. This has only the parts of its interface that hetrun uses."""
    current = []

    class Device(str):
        def __enter__(self):
            current.append(self)

        def __exit__(self, *_):
            current.pop()

    class Array:
        def __init__(self, values):
            self.get, self.device = np.array(values).copy, current[-1]

    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=Array, asarray=Array))
    with Device("second"):
        items = Array([1.0, 2.0])
    result = hetrun.Kernel(SHIFT)(items, [10])
    assert (result.device, result.get().tolist()) == ("second", [23])


def test_a_kept_array_is_never_stale(hetrun):
    base = np.zeros((4, 5))
    kept, weights = hetrun.keep(base[:, :2]), np.ones(4)
    for change in [lambda: base.fill(3), lambda: kept.__iadd__(1), lambda: weights.fill(2)]:
        change()
        assert_array_equal(echo(hetrun, kept, 2), kept)
        assert_array_equal(echo(hetrun, (kept, weights)), np.c_[kept, weights])
    zero, inverse = (
        hetrun.keep([0.0]),
        "real term(const real *item, long j) { return 1 / item[0]; }",
    )
    assert hetrun.Kernel(inverse)(zero, outputs=1) == np.inf
    zero[0] = -0.0
    assert hetrun.Kernel(inverse)(zero, outputs=1) == -np.inf


def test_items_and_targets_may_join_other_columns_to_one_kept_array(hetrun):
    kernel = hetrun.Kernel(SHIFT.replace("[0]", "[1]"))
    x = hetrun.keep(np.zeros(2))
    assert kernel((x, [1, 2]), (x, [10, 20])).tolist() == [23, 43]


def test_the_copy_of_a_kept_array_goes_with_it(hetrun):
    shift = hetrun.Kernel(SHIFT)
    shift(hetrun.keep([1.0]), [0])
    files = len(os.listdir("/proc/self/fd"))
    for value in range(20):
        assert shift(hetrun.keep([value]), [0]) == value
    assert len(os.listdir("/proc/self/fd")) <= files
    many = [hetrun.keep([value]) for value in range(300)]
    assert [shift(array, [0]) for array in many * 2] == many * 2
    assert len(os.listdir("/proc/self/fd")) <= files + 100


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (np.array([2**53 + 1]), "items has the integer 9007199254740993"),
        (np.array([2**63 - 1]), "items has the integer"),
        ([10**30 + 1], "items has the integer"),
        ([2**60 + 1, 0.5], "items has the integer"),
        (pd.Series([2**60 + 1, None], dtype="Int64"), "items has the integer"),
        (np.array(["2020-01-01"], "M8[D]"), "items has the dtype datetime64"),
        ("points.npy", "items has the dtype <U10"),
        (None, "items must be an array of numbers, but is None"),
        ([[1, 2], [3]], "items cannot be read as an array"),
        (csr_array(TABLE), "items must be an array of numbers"),
        (np.ma.masked_equal(TABLE, 0), "items has masked values"),
        ((1.0, 2.0), r"items\[0\] must have the shape.*a tuple joins"),
        ([np.ones(3), np.ones(3)], "items is a list of arrays"),
        (((0, 1), (2, 3)), r"items\[0\] is a tuple inside a tuple"),
        ((), "items has no columns"),
        (pd.DataFrame({"x": [1], "name": ["a"]}), "the column 'name' of items must be"),
        ((pd.Series([1, 2]), pd.Series([1, 2], index=[1, 0])), "have different indexes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_table_of_numbers_is_refused(hetrun, items, message):
    with pytest.raises(ValueError, match=message):
        hetrun.Kernel(SHIFT)(items, [0])
