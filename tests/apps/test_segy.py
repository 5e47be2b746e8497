"""What `hetrun kirchhoff` makes of SEG-Y files: every form gives one image, or a clear refusal."""

import gzip
import os
import struct
from dataclasses import replace

import numpy as np
import pytest
from segyio import TraceField as T

from support import seismic
from support.seismic import Survey, on_x, shot_line, stacked_area, stacked_line

LINE = stacked_line(12, 25, samples=50).noisy()
TRACE_BYTES = 240 + 4 * 50
NO_ENDS = dict.fromkeys([T.SourceX, T.SourceY, T.GroupX, T.GroupY], 0)


def migrate(run, path, *options, code=0):
    options = ["--devices=cpu", "--reproducible", *options]
    velocity = [] if any("--velocity" in word for word in options) else ["--velocity=2000"]
    output = [] if "-o" in options else ["-o", "out.npy"]
    return run("kirchhoff", path, *velocity, *output, *options, code=code)


def image(run, path, *options):
    migrate(run, path, *options)
    return np.load(run.folder / "out.npy")


def patched(data, *changes):
    """Each change is a byte's number from 1, a format of `struct`, and a value."""
    data = bytearray(data)
    for byte, form, value in changes:
        struct.pack_into(form, data, byte - 1, value)
    return bytes(data)


def in_trace(number, byte):
    return 3600 + (number - 1) * TRACE_BYTES + byte


def in_all_traces(byte, form, value):
    return [(in_trace(number, byte), form, value) for number in range(1, 13)]


@pytest.fixture
def clean(tmp_path):
    return LINE.write(tmp_path / "clean.sgy")


@pytest.mark.parametrize("endian", ["big", "little"])
def test_every_format_that_segyio_writes_gives_one_image(run_once, tmp_path, endian):
    positive = replace(LINE, data=LINE.data + 120)
    for survey, codes in [(LINE, [1, 2, 3, 6, 8, 9]), (positive, [10, 11, 12, 16])]:
        expected = image(run_once, survey.write(tmp_path / "a.sgy"))
        for code in codes:
            path = survey.write(tmp_path / "b.sgy", code, endian, texts=code % 3)
            assert (image(run_once, path) == expected).all(), code


def test_amplitudes_of_any_size_keep_their_digits(run_once, tmp_path, clean):
    expected = image(run_once, clean)
    for factor in [2.0**-100, 2.0**80]:
        path = replace(LINE, data=LINE.data * factor).write(tmp_path / "a.sgy", code=1)
        assert np.allclose(image(run_once, path) / factor, expected, rtol=1e-6, atol=1e-9)


def test_the_same_geometry_in_other_fields_gives_one_image(run_once, tmp_path):
    x = LINE.sources[:, 0]
    shots = shot_line(6, 12, samples=50).noisy()
    middle, offset = sum(shots.ends)[:, 0] / 2, (shots.receivers - shots.sources)[:, 0]
    gather = Survey(on_x(0 * x), on_x(x - 900), samples=200).noisy()
    delayed = replace(LINE, delays=0.03)
    for survey, fields, *options in [
        (LINE, {**NO_ENDS, T.CDP_X: x / 5, T.SourceGroupScalar: 5}),
        (LINE, {**NO_ENDS, T.CDP_X: x, T.SourceGroupScalar: 0, T.offset: 1}),
        (LINE, {T.GroupX: 0}),
        (LINE, NO_ENDS, "--trace-spacing=25"),
        (LINE, {T.CoordinateUnits: 2}, "--trace-spacing=25"),
        (shots, {**NO_ENDS, T.CDP_X: 100 * middle, T.offset: offset}),
        (shots, {T.GroupX: 0, T.offset: offset}),
        (shots, {**NO_ENDS, T.CDP: middle / 10, T.offset: offset}, "--trace-spacing=10"),
        (gather.moved(by=(500, 0)), {**NO_ENDS, T.offset: x - 900}),
        (gather.moved(by=(500, 0)), {T.SourceX: 0, T.GroupX: 100 * (x - 900), T.offset: x - 900}),
        (
            gather.moved(by=(500, 0)),
            {**NO_ENDS, T.CDP_X: 100 * (500 + (x - 900) / 2), T.offset: x - 900},
        ),
        (delayed, {T.DelayRecordingTime: 300, T.ScalarTraceHeader: -10}),
        (delayed, {T.DelayRecordingTime: 3, T.ScalarTraceHeader: 10}),
    ]:
        expected = image(run_once, survey.write(tmp_path / "a.sgy"))
        path = survey.write(tmp_path / "b.sgy", fields=fields)
        assert expected.any() and (image(run_once, path, *options) == expected).all(), fields


def test_a_cube_without_coordinates_is_placed_by_its_numbers(run_once, tmp_path):
    cube = stacked_area((6, 5), (25.0, 25.0), samples=50).noisy()
    i, j = np.indices((6, 5)).reshape(2, -1)
    numbers = {**NO_ENDS, T.INLINE_3D: 100 + i, T.CROSSLINE_3D: 300 + 2 * j, T.offset: 1}
    expected = image(run_once, cube.write(tmp_path / "a.sgy"))
    made = image(run_once, cube.write(tmp_path / "b.sgy", fields=numbers), "--trace-spacing=25")
    assert made.shape == (6, 5, 50)
    assert np.abs(made - expected).max() < 1e-5 * expected.max()


def test_an_image_that_no_trace_reaches_is_warned_of(run_once, clean):
    near = ["--origin=1400", "--counts=3"]
    assert "warning" not in migrate(run_once, clean, *near).stderr
    for options in [["--origin=1500", "--counts=3"], [*near, "--aperture=50"]]:
        assert "no trace reaches" in migrate(run_once, clean, "--quiet", *options).stderr


def test_dead_and_auxiliary_traces_count_for_nothing(run_once, tmp_path, clean):
    points = np.vstack([LINE.sources[:5], [[0, 0], [9e6, 9e6]], LINE.sources[5:]])
    data = np.vstack([LINE.data[:5], np.full((2, 50), np.nan), LINE.data[5:]])
    codes = {T.TraceIdentificationCode: [1] * 5 + [2, 6] + [11] * 7}
    path = Survey(points, points, 50, data=data, fields=codes).write(tmp_path / "a.sgy")
    assert "skipping 2 dead or auxiliary" in migrate(run_once, path).stderr
    assert (image(run_once, path) == image(run_once, clean)).all()


def revision_2(data):
    """With an open-ended text header, two more headers on each trace, and a trailer. The narrow
    fields are empty, so all must come from the wide ones."""
    wide = [(3269, ">i", 50), (3273, ">d", 4000), (3297, ">i", 0x01020304), (3501, "B", 2)]
    wide += [(3505, ">h", -1), (3507, ">i", 2), (3513, ">q", 12), (3529, ">i", 1)]
    parts = [patched(data[:3600], (3217, ">h", 0), (3221, ">h", 0), *wide)]
    parts += [text.ljust(3200).encode("cp037") for text in ["((SEG: X))", "((SEG: EndText))"]]
    for (x, _), trace in zip(LINE.sources, LINE.data, strict=True):
        places = [(97, ">d", x), (113, ">d", x), (137, ">i", 50), (233, "8s", b"SEG00001")]
        parts += [bytes(240), patched(bytes(240), *places), b"\xff" * 240]
        parts += [trace.astype(">f4").tobytes()]
    return b"".join([*parts, b" " * 3200])


SAME = {
    "revision 2": revision_2,
    "a tape label": lambda data: b"   1SY1.0RECORD".ljust(128) + data,
    "no count in the binary header": lambda data: patched(data, (3221, ">h", 0)),
    "no count in the trace headers": lambda data: patched(data, *in_all_traces(115, ">h", 0)),
    "a wrong binary count": lambda data: patched(data, (3221, ">h", 160)),
    "wrong trace counts": lambda data: patched(data, *in_all_traces(115, ">h", 77)),
    "one wrong trace count": lambda data: patched(data, (in_trace(4, 115), ">h", 51)),
    "no binary interval": lambda data: patched(data, (3217, ">h", 0)),
    "junk in revision 0": lambda data: patched(data, (3269, ">i", 7), (3505, ">h", 1)),
}


@pytest.mark.parametrize("name", SAME)
def test_other_forms_give_the_clean_file_s_image(run_once, tmp_path, clean, name):
    (tmp_path / "a.sgy").write_bytes(SAME[name](clean.read_bytes()))
    warned = "the file's size agrees" in migrate(run_once, tmp_path / "a.sgy").stderr
    assert warned == ("wrong" in name)
    assert (np.load(run_once.folder / "out.npy") == image(run_once, clean)).all()


def test_traces_may_differ_in_length(run_once, tmp_path):
    data = LINE.data.copy()
    data[3, 10:] = 0
    whole = replace(LINE, data=data).write(tmp_path / "a.sgy")
    cut = patched(whole.read_bytes(), (in_trace(4, 115), ">h", 30))
    (tmp_path / "b.sgy").write_bytes(cut[: in_trace(5, 0) - 80] + cut[in_trace(5, 0) :])
    expected = image(run_once, whole)
    # The whole trace keeps a little more of the filter's tail.
    assert np.abs(image(run_once, tmp_path / "b.sgy") - expected).max() < 0.01 * expected.max()


def test_a_pipe_is_read_too(run_once, clean):
    script = 'cat "$1" | "$0" kirchhoff /dev/stdin --velocity 2000 --reproducible -o piped.npy'
    run_once.spawn(["sh", "-c", script, run_once.program(), clean]).finish()
    assert (np.load(run_once.folder / "piped.npy") == image(run_once, clean)).all()


def test_more_traces_than_16_bits_count(run_once, tmp_path, clean):
    traces = np.zeros((70_000, 60 + 8), ">i4")
    traces[:, 45] = 10 * np.arange(70_000)
    traces.view(">f4")[69_990, 64] = 1
    (tmp_path / "a.sgy").write_bytes(patched(clean.read_bytes()[:3600], (3221, ">h", 8)))
    with (tmp_path / "a.sgy").open("ab") as file:
        file.write(traces.tobytes())
    migrate(run_once, tmp_path / "a.sgy", "--aperture=5", "--partition=input", "-o", "out.sgy")
    made, places, _ = seismic.read_image(run_once.folder / "out.sgy")
    assert (places[:, 0] == traces[:, 45]).all()
    assert np.flatnonzero(made.any(axis=1)).tolist() == [69_990]


@pytest.mark.parametrize("samples", [40_000, 70_000])
def test_more_samples_than_16_bits_count(run_once, tmp_path, samples):
    time = (samples - 500) * 0.001
    survey = stacked_line(3, samples=samples, interval=0.001).diffracting((1010, 0, time))
    migrate(run_once, survey.write(tmp_path / "a.sgy"), "-o", "out.sgy")
    made, places, times = seismic.read_image(run_once.folder / "out.sgy")
    assert made.shape == (3, samples)
    expected = seismic.migrate(survey, places, times[-1000:], velocity=2000, bin=[10])
    assert np.abs(made[:, -1000:] - expected).max() < 0.02 * expected.max()


def changed(*changes):
    return lambda data: patched(data, *changes)


ENDS_GONE = [change for byte in (73, 81) for change in in_all_traces(byte, ">q", 0)]
REFUSED = {
    "the file is empty": lambda data: b"",
    "only 3000 bytes": lambda data: data[:3000],
    "it has no traces": lambda data: data[:3600],
    "cut off in the header of trace 12": lambda data: data[: in_trace(12, 100)],
    "cut off in trace 12, after 437 of its 440 bytes": lambda data: data[:-3],
    "ends after trace 11, but bytes 3513-3520 announce 12": lambda data: patched(
        data[:-TRACE_BYTES], (3501, "B", 2), (3513, ">q", 12)
    ),
    "trace 1 has 50 samples by its own header, but 60": lambda data: patched(
        data[:-8], (3221, ">h", 60)
    ),
    "it is compressed": gzip.compress,
    "is it a SEG-Y file": lambda data: b"x,y\n1,2\n" * 999,
    "format 4": changed((3225, ">h", 4)),
    "swapped in pairs": changed((3297, ">i", 0x02010403)),
    "EndText": changed((3501, "B", 1), (3505, ">h", -1)),
    "the limit is 1048576": changed(
        (3501, "B", 2), (3269, ">i", 2**31 - 1), *in_all_traces(115, ">h", 0)
    ),
    "no header says how many samples trace 1": changed((3221, ">h", 0), (3715, ">h", 0)),
    "no header gives the sample interval": changed((3217, ">h", 0), *in_all_traces(117, ">h", 0)),
    "trace 3 has a sample interval of 2000": changed((in_trace(3, 117), ">h", 2000)),
    "trace 7, sample 3 is NaN": changed((in_trace(7, 249), ">f", np.nan)),
    "trace 2, sample 1 is -inf": changed((in_trace(2, 241), ">f", -np.inf)),
    "all 12 traces are marked as dead": changed(*in_all_traces(29, ">h", 2)),
    "it has no coordinates": changed(*ENDS_GONE),
    "all traces have the same coordinates": changed(*ENDS_GONE, *in_all_traces(73, ">i", 5)),
    "trace 1 has geographic coordinates": changed(*in_all_traces(89, ">h", 3)),
    "trace 9 has its midpoint at 0,0": changed(
        *in_all_traces(77, ">i", 600_000_000),
        *in_all_traces(85, ">i", 600_000_000),
        *[(in_trace(9, byte), ">q", 0) for byte in (73, 81)],
    ),
    "trace 5 has a coordinate that is not within": changed((in_trace(5, 71), ">h", 10_000)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(run_once, tmp_path, clean, cause):
    (tmp_path / "bad.sgy").write_bytes(REFUSED[cause](clean.read_bytes()))
    message = migrate(run_once, tmp_path / "bad.sgy", code=2).error()
    assert "bad.sgy" in message and cause in message
    assert os.listdir(run_once.folder) == []


def test_bad_options_are_refused_with_their_cause(run_once, tmp_path, clean):
    area = stacked_area((4, 4)).noisy().write(tmp_path / "area.sgy")
    oblique = LINE.moved(30).write(tmp_path / "oblique.sgy")
    tables = {"back": "0,1500\n2,1800\n1,2000\n", "zero": "0,1500\n1,0\n", "one": "1500\n1600\n"}
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    for path, options, cause in [
        (tmp_path / "absent.sgy", [], "cannot read"),
        (tmp_path, [], "is a folder"),
        (clean, ["-o", str(clean)], "it is an input"),
        (clean, ["-o", "out.png"], "must end in .sgy, .segy or .npy"),
        (clean, ["--velocity=-5"], "--velocity must be above 0"),
        (clean, ["--velocity=nan"], "--velocity must be above 0"),
        (clean, ["--velocity=2km/s"], "neither a number nor a file"),
        (clean, ["--velocity=../back"], "data row 3: the time 1 follows 2"),
        (clean, ["--velocity=../zero"], "data row 2: 0 is no velocity"),
        (clean, ["--velocity=../one"], "it has 1 column of numbers"),
        (clean, ["--decimal=,"], "options for its table do not apply"),
        (clean, ["--aperture=0"], "--aperture"),
        (clean, ["--counts=12,50"], "NX,1,NT"),
        (clean, ["--spacing=25,0.004"], "DX,DX,DT"),
        (clean, ["--spacing=25,25,4"], "in s and not in ms"),
        (clean, ["--spacing=1e-9"], "too large for any memory"),
        (clean, ["--counts=1000000,1000,1000"], "of memory"),
        (clean, ["--origin=0,0,-1"], "before time 0"),
        (oblique, ["--origin=0"], "needs --origin X,Y"),
        (area, ["--counts=5"], "needs --counts NX,NY"),
    ]:
        assert cause in migrate(run_once, path, *options, code=2).error()
    assert os.listdir(run_once.folder) == []


def test_a_bad_sample_in_a_large_file_is_named_later(run_once, tmp_path, clean, opencl):
    """The master reads no samples of so large a file. Its trailer is a hole."""
    records, large = 90_000, tmp_path / "large.sgy"
    command = ["kirchhoff", large, "--velocity=2000", "-o", "out.npy", "--max-restarts=0"]

    def write(*changes):
        data = patched(clean.read_bytes(), (3501, "B", 2), (3529, ">i", records), *changes)
        large.write_bytes(data)
        os.truncate(large, len(data) + 3200 * records)

    write((in_trace(2, 277), ">f", np.nan))
    for devices, code in [("cpu", 1), (opencl, 2)]:
        job = run_once(*command, f"--devices={devices}", code=code)
        assert "trace 2, sample 10 is NaN" in job.error() and os.listdir(run_once.folder) == []
    write()
    run_once(*command, "--devices=cpu")
    made = np.load(run_once.folder / "out.npy")
    assert np.abs(made - image(run_once, clean)).max() < 1e-4 * made.max()
