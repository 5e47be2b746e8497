"""Arrays as NumPy and h5py write them reach a kernel value for value, from one file or many."""

import gzip
import zipfile

import h5py
import numpy as np
import pytest
from test_tables import kernel, kmeans, save

ROWS = np.random.default_rng(5).integers(-99, 100, (301, 5)).astype(float)
# With one item, each output is a row of the targets, folded so that its values stay apart.
FOLD = """real term(const real *item, const real *target) {
    real sum = 0;
    for (int c = 0; c < TARGET_COLUMNS; c++) sum = 256 * sum + target[c];
    return sum;
}
"""


def folded(rows):
    return (rows @ 256.0 ** np.arange(rows.shape[1])[::-1]).tolist()


def as_targets(run, name, *options, code=0):
    save(run, "1\n", "one.csv")
    return kernel(run, "--targets", name, *options, source=FOLD, items="one.csv", code=code)


def sums(run, first, *options, columns=5, code=0):
    return kernel(run, "--outputs", str(columns), *options, items=first, code=code)


@pytest.mark.parametrize("libver", ["earliest", ("v110", "v110")])
def test_datasets_in_every_layout(run_once, libver):
    layouts = {
        "plain": {},
        "big-endian": {"dtype": ">i2", "chunks": (7, 5)},
        "halves": {"dtype": "f2", "chunks": (64, 2), "compression": "gzip", "shuffle": True},
        "deep/in/groups": {"dtype": "f4", "compression": "lzf", "fletcher32": True},
        "growing": {"chunks": (512, 8), "maxshape": (None, None), "compression": "gzip"},
        "scaled": {"dtype": "i4", "maxshape": (None, 5), "scaleoffset": 0},
    }
    with h5py.File(run_once.folder / "all.h5", "w", libver=libver, userblock_size=512) as file:
        for name, options in layouts.items():
            file.create_dataset(name, data=ROWS, **options)
    for name in layouts:
        assert as_targets(run_once, f"all.h5:/{name}") == folded(ROWS), name


def test_compounds_booleans_and_links(run_once):
    fields = [("label", "S3"), ("b", "?"), ("at", ">f4", (2,)), ("z", "c16")]
    records = np.zeros(len(ROWS), np.dtype(fields, align=True))
    records["b"], records["at"], records["z"] = ROWS[:, 0] > 0, ROWS[:, 1:3], ROWS[:, 3:] @ [1, 1j]
    with h5py.File(run_once.folder / "in.h5", "w") as file:
        file["records"] = records
        file["latest"] = h5py.SoftLink("/records")
    np.save(run_once.folder / "in.npy", records)
    for name in ["in.h5:latest", "in.npy"]:
        assert as_targets(run_once, name) == folded(np.c_[ROWS[:, 0] > 0, ROWS[:, 1:]])
        chosen = as_targets(run_once, name, "--target-columns", "z,at[1]")
        assert chosen == folded(ROWS[:, [3, 4, 2]])


def test_a_complex_column_is_read_as_two(run_once):
    numbers = ROWS[:, :4].copy().view(complex)
    np.save(run_once.folder / "in.npy", np.asfortranarray(numbers.astype(">c8")))
    with h5py.File(run_once.folder / "in.h5", "w") as file:
        file["z"] = numbers
    for name in ["in.npy", "in.h5"]:
        assert as_targets(run_once, name) == folded(ROWS[:, :4])
    assert "complex numbers" in kmeans(run_once, "-k", "1", rows="in.h5", code=2)


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_an_archive_gives_the_array_that_is_named(run_once, savez):
    savez(run_once.folder / "one.npz", np.asfortranarray(ROWS))
    savez(run_once.folder / "a:b.npz", points=ROWS, weights=ROWS[:, 0])
    assert as_targets(run_once, "one.npz") == folded(ROWS)
    assert as_targets(run_once, "a:b.npz:weights") == ROWS[:, 0].tolist()
    assert "2 arrays: points, weights; name one" in sums(run_once, "a:b.npz", code=2)
    assert 'no array "point", only points, weights' in sums(run_once, "a:b.npz:point", code=2)
    centre = kmeans(run_once, "-k", "1", rows="a:b.npz:points")
    np.testing.assert_allclose(centre, [ROWS.mean(0)])
    refusal = sums(run_once, "a:b.npz:points", "--report", "a:b.npz", code=2)
    assert "uses already" in refusal


def test_files_that_hold_no_whole_table_are_refused(run_once):
    folder = run_once.folder
    np.savez(folder / "flipped.npz", ROWS)
    flipped = bytearray((folder / "flipped.npz").read_bytes())
    flipped[flipped.index(ROWS[7].tobytes())] ^= 1
    save(run_once, flipped, "flipped.npz")
    with zipfile.ZipFile(folder / "sheet.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    with h5py.File(folder / "in.h5", "w") as file:
        file["cube"], file["words"] = np.ones((2, 2, 2)), ["a", "b"]
        file["group/gap"], file["group/circle"] = [1.0, np.nan], file["/"]
        file["linked"] = h5py.ExternalLink("other.h5", "/x")
        file.create_dataset("begun", (100, 2), "f8", chunks=(10, 2))[:25] = 1
        file.create_dataset("elsewhere", data=ROWS, external=str(folder / "raw"))
    save(run_once, (folder / "in.h5").read_bytes()[:3000], "cut.h5")
    with h5py.File(folder / "in.mat", "w", userblock_size=512) as file:
        file["x"] = ROWS.T
    save(run_once, b"MATLAB 7.3" + (folder / "in.mat").read_bytes()[10:], "in.mat")
    np.save(folder / "in.npy", ROWS)
    for name, cause in {
        "flipped.npz": "checksum",
        "sheet.xlsx": "without a NumPy array",
        "in.h5": "datasets: /begun, /cube, /elsewhere",
        "in.h5:/group": 'no dataset "/group"',
        "in.h5:/cube": "3 dimensions",
        "in.h5:/words": "holds text",
        "in.h5:/group/gap": "row 2, column 1: the value is missing",
        "in.h5:/begun": "only 3 of the dataset's 10 chunks",
        "in.h5:/elsewhere": "other files",
        "in.h5:/linked": "a link to another file",
        "cut.h5:/cube": "cut off",
        "in.mat": "MATLAB",
        "in.npy:x": "leave out :x",
    }.items():
        message = sums(run_once, name, code=2)
        assert name in message and cause in message, message


def test_several_files_are_one_table(run_once):
    folder, parts = run_once.folder, np.split(ROWS, [1, 100, 200])
    np.save(folder / "a.npy", parts[0].astype("i1"))
    np.savetxt(folder / "b.csv", parts[1], delimiter=",", header="v,w,x,y,z", comments="")
    np.savez_compressed(folder / "c.npz", parts[2])
    with h5py.File(folder / "d.h5", "w") as file:
        file["rows"] = parts[3]
    save(run_once, gzip.compress((folder / "d.h5").read_bytes()), "d.h5.gz")
    more = ["--input", "b.csv", "--input", "c.npz", "--input", "d.h5.gz:rows"]
    assert sums(run_once, "a.npy", *more) == ROWS.sum(0).tolist()


def test_files_whose_columns_disagree_are_refused(run_once):
    save(run_once, "x,y\n1,2\n", "a.csv")
    save(run_once, "y,x\n10,20\n", "b.csv")
    np.save(run_once.folder / "two.npy", ROWS[:, :2])
    np.save(run_once.folder / "five.npy", ROWS)
    refusal = sums(run_once, "a.csv", "--input", "five.npy", code=2)
    assert "five.npy: it has 5 columns, but a.csv has 2" in refusal
    refusal = sums(run_once, "two.npy", "--input", "a.csv", "--input", "b.csv", code=2)
    assert 'b.csv: it has the column "y" where a.csv has "x"' in refusal
    both = ["a.csv", "--input", "b.csv", "--columns"]
    assert sums(run_once, *both, "x,y", columns=2) == [21, 12]
    assert sums(run_once, *both, "1-2", columns=2) == [11, 22]
