"""SEG-Y headers that can be read in two ways: each is refused, and the option named settles it."""

from dataclasses import replace

import numpy as np
import pytest
from segyio import BinField as B
from segyio import TraceField as T
from test_segy import LINE, NO_ENDS, image, migrate, patched

from support.seismic import Survey, on_x, shot_line, stacked_area, stacked_line

X = LINE.sources[:, 0]
SHOTS = shot_line(6, 12, samples=50).noisy()
STACKED = {B.SortingCode: 4}


def offsets(survey):
    return (survey.receivers - survey.sources)[:, 0]


def spread(shots, distances):
    sources, offset = (grid.ravel() for grid in np.meshgrid(shots, distances, indexing="ij"))
    return Survey(on_x(sources), on_x(sources + offset), samples=100).noisy()


def source_only(survey, stated):
    return {T.GroupX: 0, T.offset: stated(offsets(survey))}


STREAMER = spread(1000.0 + 40 * np.arange(6), -20.0 * np.arange(1, 9))
WESTWARD = spread(1200.0 - 40 * np.arange(6), 20.0 * np.arange(1, 9))
WESTWARD_SPLIT = spread(1200.0 - 40 * np.arange(6), 20.0 * np.arange(-2, 6))
FROM_ZERO = spread([0.0], 20.0 * np.arange(1, 15))
PROFILE = Survey(on_x(X - 50), on_x(X + 50), samples=50).noisy()
# Each stacked trace has kept the ends of its gather's first trace, so neighbours share a source.
LEFT_OVER = {T.SourceX: 100 * (X // 100 * 100), T.GroupX: 100 * (2 * X - X // 100 * 100)}
AREA = stacked_area((6, 5), (25.0, 25.0), samples=50).noisy()
NORTHWARD = replace(AREA, sources=AREA.sources - (0, 30), receivers=AREA.sources + (0, 30))
AT_CDPS = {**NO_ENDS, T.CDP_X: 100 * AREA.sources[:, 0], T.CDP_Y: 100 * AREA.sources[:, 1]}
ZIGZAG = {**NO_ENDS, T.INLINE_3D: X, T.CROSSLINE_3D: X * 7 % 31}

# The true survey, what its headers hold in place of its ends, and the options that settle it.
DOUBTS = {
    "a streamer": (STREAMER, source_only(STREAMER, np.abs), "--receivers behind"),
    "a streamer with signs": (STREAMER, source_only(STREAMER, np.array), "--receivers behind"),
    "a streamer going west": (WESTWARD, source_only(WESTWARD, np.abs), "--receivers behind"),
    "offsets along x": (
        WESTWARD_SPLIT,
        source_only(WESTWARD_SPLIT, np.array),
        "--receivers behind",
    ),
    "offsets in dm": (STREAMER, {T.offset: 10 * offsets(STREAMER)}, "--coordinates source-group"),
    "a shot from 0,0": (FROM_ZERO, {}, "--coordinates source-group"),
    "a stack at its groups": (LINE, {T.SourceX: 0}, "--stacked"),
    "one offset left over": (LINE, {**NO_ENDS, T.CDP_X: 100 * X, T.offset: 100}, "--stacked"),
    "offsets left over": (LINE, {T.GroupX: 0, T.offset: X % 70}, "--stacked"),
    "ends left over": (LINE, {**LEFT_OVER, T.CDP: X // 25}, "--stacked"),
    "a profile at its CDPs": (PROFILE, {**NO_ENDS, T.CDP_X: 100 * X, T.offset: 100}, "--prestack"),
    "a binned profile": (PROFILE, {T.CDP_X: 100 * X}, "--prestack"),
    "CDPs elsewhere": (LINE, {T.GroupX: 100_000, T.CDP_X: 100 * X}, "--coordinates cdp"),
    "CDPs in other units": (LINE, {T.CDP_X: X}, "--coordinates source-group"),
    "a cube's azimuth": (NORTHWARD, {**AT_CDPS, T.offset: 60}, "--receivers 0", "--prestack"),
    "numbers off any grid": (LINE, ZIGZAG, "--line", "--trace-spacing=25"),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_doubtful_geometry_is_refused_until_an_option_settles_it(run_once, tmp_path, name):
    survey, fields, remedy, *options = DOUBTS[name]
    path = survey.write(tmp_path / "a.sgy", fields=fields)
    assert remedy.removesuffix(" 0") in migrate(run_once, path, *options, code=2).error()
    stated = {T.offset: offsets(survey)}
    expected = image(run_once, survey.write(tmp_path / "true.sgy", fields=stated))
    assert "warning" not in migrate(run_once, path, *options, *remedy.split()).stderr
    made = np.load(run_once.folder / "out.npy")
    assert expected.any() and np.abs(made - expected).max() < 1e-5 * expected.max()


def test_the_sorting_code_settles_it_unless_the_traces_contradict_it(run_once, tmp_path):
    for survey, binary, fields, *options in [
        (LINE, STACKED, LEFT_OVER),
        (LINE, STACKED, {T.SourceX: 0}),
        (PROFILE, {B.SortingCode: 7}, {T.CDP_X: 100 * X}),
        (SHOTS, STACKED, {T.CDP_X: 50 * sum(SHOTS.ends)[:, 0]}, "--prestack"),
    ]:
        path = survey.write(tmp_path / "a.sgy", binary=binary, fields=fields)
        assert (image(run_once, path, *options) == image(run_once, survey.write(path))).all()
    path = SHOTS.write(tmp_path / "a.sgy", binary=STACKED)
    assert "--prestack" in migrate(run_once, path, code=2).error()


def test_gathers_that_have_lost_their_offsets_or_signs_are_refused(run_once, tmp_path):
    split = spread([0.0], 20.0 * np.arange(-5, 6))
    for survey, fields, cause in [
        (SHOTS, {T.GroupX: 0}, "hold no offsets"),
        (SHOTS, {T.GroupX: 100 * SHOTS.sources[:, 0], T.offset: offsets(SHOTS)}, "are equal"),
        (split, {**NO_ENDS, T.offset: np.abs(offsets(split))}, "as in a split spread"),
    ]:
        path = survey.write(tmp_path / "a.sgy", fields=fields)
        assert cause in migrate(run_once, path, code=2).error()


def test_a_cube_without_coordinates_may_have_oblong_bins(run_once, tmp_path):
    cube = stacked_area((6, 5), (25.0, 12.5), samples=50).noisy()
    i, j = np.indices((6, 5)).reshape(2, -1)
    path = cube.write(tmp_path / "a.sgy", fields={**NO_ENDS, T.INLINE_3D: i, T.CROSSLINE_3D: 2 * j})
    made = image(run_once, path, "--trace-spacing=25,12.5")
    assert np.abs(made - image(run_once, cube.write(path))).max() < 1e-5 * made.max()


NAMES = {1: "ibm", 2: "int32", 5: "ieee"}


@pytest.mark.parametrize(("true", "stated"), [(a, b) for a in NAMES for b in NAMES if a != b])
def test_samples_that_contradict_their_format_code(run_once, tmp_path, true, stated):
    data = np.random.default_rng(3).normal(0, 3000 if true == 2 else 0.7, LINE.data.shape)
    endian, form = ("little", "<h") if true == 1 else ("big", ">h")
    path = replace(LINE, data=data).write(tmp_path / "a.sgy", true, endian)
    expected = image(run_once, path)
    path.write_bytes(patched(path.read_bytes(), (3225, form, stated)))
    remedy = f"--sample-format {NAMES[true]}"
    assert f"{remedy} if the header is wrong" in migrate(run_once, path, code=2).error()
    assert (image(run_once, path, *remedy.split()) == expected).all()


def test_spikes_in_ieee_floats_are_not_taken_for_ibm_zeros(run_once, tmp_path):
    data = np.random.default_rng(3).choice([0, 1, -0.5], LINE.data.shape)
    path = replace(LINE, data=data).write(tmp_path / "a.sgy", 5)
    path.write_bytes(patched(path.read_bytes(), (3225, ">h", 1)))
    assert "--sample-format ieee" in migrate(run_once, path, code=2).error()


@pytest.mark.parametrize("code", NAMES)
def test_unusual_samples_in_the_stated_format_are_not_doubted(run_once, tmp_path, code):
    """Wavelets that fade into underflow, a few levels, a narrow range, and the full range."""
    line, rng = stacked_line(40, samples=100), np.random.default_rng(4)
    for data in [
        line.diffracting((1200, 0, 0.1)).data * (1e6 if code == 2 else 1),
        rng.choice([-1.0, 0.0, 5.0, 1500.0], line.times.shape),
        rng.uniform(2400, 8000, line.times.shape),
        rng.uniform(-2e9, 2e9, line.times.shape),
    ]:
        assert image(run_once, replace(line, data=data).write(tmp_path / "a.sgy", code)).any()


def test_traces_that_are_no_seismic_data_in_time(run_once, tmp_path):
    expected = image(run_once, LINE.write(tmp_path / "a.sgy"))
    for codes, cause in [
        (25, "trace 1 holds seismic data in depth"),
        ([1] * 11 + [33], "trace 12 holds a magnetic field"),
        ([12, 13, 14] * 4, "traces 1 and 2 are different components"),
    ]:
        path = LINE.write(tmp_path / "a.sgy", fields={T.TraceIdentificationCode: codes})
        assert cause in migrate(run_once, path, code=2).error()
    assert (image(run_once, path, "--any-trace-code") == expected).all()
