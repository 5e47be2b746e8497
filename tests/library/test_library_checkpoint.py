"""A library checkpoint is continued only by the computation that saved it."""

import shutil
import subprocess

import pytest
from test_install import compilers

from support.harness import BUILDS, ROOT, wait_for

ITEMS = 1000
PLAIN = ITEMS * (ITEMS + 1) / 2
OPTIONS = ["checkpoint=saved", "devices=cpu:1,cpu:1"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder, mpi = tmp_path_factory.mktemp("scaled"), BUILDS[0]
    (folder / "libhetrun.so.0").symlink_to(mpi.folder / "libhetrun_c.so")
    words = [
        ROOT / "tests/support/programs/scaled.c",
        f"-I{ROOT}/runtime/capi/include",
        "libhetrun.so.0",
    ]
    subprocess.run(
        [compilers(mpi)["MPICC"], *words, f"-Wl,-rpath,{folder}"], cwd=folder, check=True
    )
    return folder / "a.out"


@pytest.fixture
def finish(run_once, program):
    """Returns the total, the items that rank 0 computed, and the warnings."""

    def call(factor, first=0, items=ITEMS, ranks=1):
        words = [*run_once.mpi.launcher(ranks), program, factor, first, items, 0, *OPTIONS]
        total, computed, *warnings = run_once.spawn(words).finish().stdout.splitlines()
        return float(total), int(computed), "".join(warnings)

    return call


@pytest.fixture
def stop(run_once, program):
    """Runs until some sums are saved. Returns their folder."""

    def call(factor, items=ITEMS, item_ms=5):
        words = [program, factor, 0, items, item_ms, *OPTIONS, "checkpoint-interval=0.2"]
        job = run_once.spawn([*run_once.mpi.launcher(1), *words])
        folder = wait_for(lambda: list(run_once.folder.glob("saved/*/*/*.sum")))[0].parents[1]
        (folder / "stop").touch()
        job.finish(75)
        return folder

    return call


def test_other_terms_begin_anew_and_leave_the_checkpoint_to_its_own(run_once, stop, finish):
    folder = stop(1)
    for factor, first, total in [
        (100, 0, 100 * PLAIN),
        (1 + 2**-20, 0, (1 + 2**-20) * PLAIN),
        (0, 950, 950 * 951 / 2),
    ]:
        found, _, warning = finish(factor, first)
        assert found == total and "is of another computation" in warning
    assert list(folder.glob("*/*.sum"))
    found, _, warning = finish(1 + 2**-50)
    assert found == pytest.approx(PLAIN, rel=1e-14) and warning == ""
    assert not list((run_once.folder / "saved").iterdir())


@pytest.mark.parametrize("damage", [None, "{", '{"version": 1, "items": 5, "groups": []}'])
def test_sums_without_their_probe_are_not_trusted(stop, finish, damage):
    probe = stop(3) / "probe.json"
    probe.write_text(damage) if damage else probe.unlink()
    total, _, warning = finish(1)
    assert total == PLAIN and "cannot be checked" in warning


def test_a_launch_reuses_a_finished_sum_only_for_the_same_terms(run_once, program):
    def call(factor, first=0):
        words = ["sh", "-c", '"$@"; exit 3', "sh", program, factor, first, ITEMS, 0]
        job = run_once.launch("--checkpoint=saved", "--events=events.jsonl", "--program", *words)
        total = float(job.finish(3).stdout.split()[0])
        return total, len(run_once.events("sum_finished")), "other terms" in job.stderr

    assert call(3) == call(3) == (3 * PLAIN, 1, False)
    assert call(3, first=1) == (3 * PLAIN - 2, 2, True)


def test_a_costly_item_is_probed_alone(run_once, stop, finish):
    assert run_once.json(stop(1, items=20, item_ms=400) / "probe.json")["items"] == 1
    assert finish(2, items=20)[0] == 420


@pytest.mark.parametrize("name", ["checkpoint-library-v1", "checkpoint-library-probe-v1"])
@pytest.mark.quick
def test_the_stored_checkpoints_continue(run_once, finish, name):
    """The first is from the release that had no probes."""
    for ranks in [1, 2]:
        shutil.copytree(
            ROOT / "tests/fixtures" / name, run_once.folder / "saved", dirs_exist_ok=True
        )
        total, computed, warning = finish(3, ranks=ranks)
        assert total == 3 * PLAIN and computed < 0.8 * ITEMS
        assert warning == "" if "probe" in name else "continued unchecked" in warning
        assert not list((run_once.folder / "saved").iterdir())
