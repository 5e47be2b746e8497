"""The kernel cache runs no code that another user could have written."""

import os

import numpy as np
import pytest

from support.harness import require

NOBODY = 65534


def total(run, factor, cache):
    """The sum of `factor` times 1, 2 and 3."""
    source = f"real term(const real *item, long j) {{ return {factor} * item[0]; }}\n"
    (run.folder / "term.c").write_text(source)
    np.save(run.folder / "rows.npy", [[1.0], [2.0], [3.0]])
    words = ["term.c", "--input", "rows.npy", "--outputs", "1", "-o", "out.npy", "--devices", "cpu"]
    run("kernel", *words, env={"HETRUN_CACHE": str(cache)})
    return np.load(run.folder / "out.npy").item()


def entries(folder):
    return sorted(folder.glob("*.kernel"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("flaw", ["none", "owner", "mode", "folder's owner", "folder's mode"])
def test_an_entry_that_others_could_have_written_is_not_loaded(run_once, tmp_path, flaw):
    """The entries of one term are overwritten with those of another, so a load shows in the sum."""
    require(os.geteuid() == 0, "the right to give files away")
    cache, other = tmp_path / "cache", tmp_path / "other"
    assert (total(run_once, 2, cache), total(run_once, 7, other)) == (12, 42)
    assert not [path for path in [cache, *entries(cache)] if path.stat().st_mode & 0o077]
    for own, planted in zip(entries(cache), entries(other), strict=True):
        own.write_bytes(planted.read_bytes())
    for path in [cache] if "folder" in flaw else entries(cache):
        if "owner" in flaw:
            os.chown(path, NOBODY, NOBODY)
        elif "mode" in flaw:
            path.chmod(0o770)
    assert total(run_once, 2, cache) == (42 if flaw == "none" else 12)
    assert bool(entries(cache / "user-0")) == ("folder" in flaw)
