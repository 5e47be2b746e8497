"""`hetrun kirchhoff`: its images, and that they are the same however they are computed."""

import os
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import segyio
from segyio import BinField as B
from segyio import TraceField as T

from support import seismic
from support.harness import ROOT, public_file, wait_for
from support.seismic import Survey, cross_spread, on_x, shot_line, stacked_area, stacked_line

TABLE = "time,vrms\n0.1,1600\n0.4,2100\n0.7,2300\n"


def table_velocity(times):
    return np.interp(times, [0.1, 0.4, 0.7], [1600, 2100, 2300])


class Migration:
    """One run, with the image as segyio reads it."""

    def __init__(self, run, source, *options, velocity=2000, devices="cpu", **how):
        if isinstance(source, Survey):
            source = source.write(run.folder / "in.sgy")
        if velocity == TABLE:
            (run.folder / (velocity := "v.csv")).write_text(TABLE)
        options = [f"--velocity={velocity}", f"--devices={devices}", *options]
        self.job = run("kirchhoff", source, "-o", "out.sgy", "--report", "r.json", *options, **how)
        self.path, self.report = run.folder / "out.sgy", run.json("r.json")
        self.found, self.bytes = self.report["result"], self.path.read_bytes()
        self.image, self.places, self.times = seismic.read_image(self.path)

    def peak(self):
        column, sample = np.unravel_index(seismic.envelope(self.image).argmax(), self.image.shape)
        return (*self.places[column], self.times[sample])

    def assert_matches(self, survey, every=1, **formula):
        expected = seismic.migrate(survey, self.places[::every], self.times, **formula)
        assert_close(self.image[::every], expected)


def assert_close(image, expected, tolerance=2e-4):
    assert image.shape == expected.shape and expected.any()
    assert np.abs(image - expected).max() <= tolerance * np.abs(expected).max()


FOCUSED = {
    "stacked": (stacked_line(), (1400, 0, 0.4)),
    "prestack": (shot_line(), (1300, 0, 0.3)),
    "3-D stacked": (stacked_area(), (1200, 1300, 0.24)),
    "3-D prestack": (cross_spread(), (1040, 940, 0.3)),
    "delayed": (stacked_line(delays=0.2 + 0.007 * (np.arange(101) % 9)), (1620, 0, 0.5)),
    "recorded early": (stacked_line(delays=-0.1), (1620, 0, 0.3)),
}


@pytest.mark.parametrize("degrees", [0, 32])
@pytest.mark.parametrize("name", FOCUSED)
def test_a_diffractor_focuses_where_it_is(run_once, name, degrees):
    survey, (x, y, time) = FOCUSED[name]
    utm = (512_000, 6_200_000)
    survey, (x, y) = survey.moved(degrees, utm), seismic.turn([x, y], degrees) + utm
    made = Migration(run_once, survey.diffracting((x, y, time)))
    assert np.allclose(made.peak(), (x, y, time), rtol=0, atol=[0.5, 0.5, 0.0041])
    # Unmigrated, the diffraction has the same amplitude on every trace.
    far = np.hypot(*(made.places - (x, y)).T) > 120
    assert np.abs(made.image[far]).max() < 0.2 * np.abs(made.image).max()


def test_feet_stay_feet_and_the_wrong_velocity_blurs(run_once):
    survey = stacked_line(spacing=33).diffracting((2650, 0, 0.4), velocity=6600)
    path = survey.write(run_once.folder / "feet.sgy", binary={B.MeasurementSystem: 2})
    right = Migration(run_once, path, velocity=6600)
    assert right.peak() == pytest.approx((2650, 0, 0.4), abs=0.0041)
    assert "bins of 33 ft" in right.job.stderr and "warning" not in right.job.stderr
    with segyio.open(right.path) as file:
        assert file.bin[B.MeasurementSystem] == 2
    assert "--velocity-unit m/s" in run_once("kirchhoff", path, "--velocity=2012", code=2).error()
    metric = Migration(run_once, path, "--velocity-unit=ft/s", velocity=2012)
    assert np.abs(metric.image).max() < 0.5 * np.abs(right.image).max()


@pytest.mark.parametrize(
    "survey", [stacked_line(), shot_line(40, 12), stacked_area((41, 41), (20, 20))]
)
def test_a_flat_reflector_keeps_its_amplitude_and_phase(run_once, survey):
    """This holds only if the filter, the weights and the fold are right by wave theory."""
    made = Migration(run_once, replace(survey, interval=0.002).reflecting(0.2, hertz=20))
    middle = made.image[len(made.image) // 2]
    window = np.abs(made.times - 0.2) < 0.04
    assert np.abs(middle - seismic.ricker(made.times - 0.2, 20))[window].max() < 0.12


def crooked_line():
    x = 1000 + 20.0 * np.arange(60)
    points = np.round(np.stack([x, 60 * np.cos((x - x.mean()) / 150)], axis=1), 2)
    return Survey(points, points)


REFERENCED = {
    "stacked": (stacked_line(61, 25), {"bin": [25]}),
    "delayed": (stacked_line(61, 25, delays=0.013 * (np.arange(61) % 5) - 0.02), {"bin": [25]}),
    "crooked": (crooked_line(), {"bin": [20]}),
    "prestack": (shot_line(6, 12), {"bin": [10], "fold": 72 / 32}),
    "3-D stacked": (stacked_area((9, 7), (30, 50)), {"bin": [30, 50]}),
    "3-D prestack": (cross_spread(8), {"bin": [20, 20]}),
}


@pytest.mark.parametrize("name", REFERENCED)
def test_the_image_is_that_of_the_formula(run_once, name):
    survey, bins = REFERENCED[name]
    made = Migration(run_once, survey.noisy(), velocity=TABLE)
    made.assert_matches(survey.noisy(), velocity=table_velocity(made.times), **bins)


@pytest.mark.quick
def test_every_option_follows_the_formula(run_once):
    survey = cross_spread(8).moved(20).noisy()
    grid = ["--origin=500,1200,0.05", "--spacing=33,17,0.006", "--counts=7,5,90"]
    made = Migration(run_once, survey, *grid, "--aperture=120", "--antialias=7.5", velocity=1500)
    points = np.indices((7, 5)).reshape(2, -1).T * (33, 17)
    assert np.allclose(made.places, seismic.turn(points, 20) + (500, 1200), rtol=0, atol=0.05)
    assert np.allclose(made.times, 0.05 + 0.006 * np.arange(90))
    found = {key: made.found[key] for key in ["bin", "direction"]}
    assert found["bin"] == pytest.approx([20, 20], abs=0.01)
    made.assert_matches(survey, velocity=1500, aperture=120, antialias=7.5, **found)


def test_a_crooked_line_is_imaged_along_its_traces(run_once):
    made = Migration(run_once, crooked_line().noisy())
    assert np.abs(made.places - crooked_line().sources).max() < 0.01


def test_one_trace_makes_a_semicircle(run_once):
    survey = stacked_line(1).diffracting((1000, 0, 0.6))
    grid = ["--origin=600", "--spacing=10", "--counts=81"]
    made = Migration(run_once, survey, *grid, "--antialias=0")
    expected = np.sqrt(0.6**2 - ((made.places[:, 0] - 1000) / 1000) ** 2)
    assert np.abs(made.times[seismic.envelope(made.image).argmax(axis=1)] - expected).max() < 0.005


def test_anti_aliasing_removes_the_noise_above_a_flat_reflector(run_once):
    survey = stacked_line(81, 40).reflecting(0.6, hertz=30)
    plain, filtered = (Migration(run_once, survey, f"--antialias={n}").image[30:50] for n in (0, 1))
    noise = [np.sqrt(np.mean(image[:, 25:125] ** 2)) for image in (plain, filtered)]
    assert noise[1] < 0.2 * noise[0]
    assert filtered[:, 150].mean() > 0.75


def public_survey(name):
    """As segyio reads it, with the geometry that the data's own description gives."""
    endian = "little" if "_le" in name else "big"
    with segyio.open(public_file(f"segy/{name}"), ignore_geometry=True, endian=endian) as file:
        x, y, group, offset = (file.attributes(k)[:] for k in [73, 77, T.GroupX, T.offset])
        sources = np.stack([x, y], axis=1) / 1000
        receivers = {"l": sources, "u": on_x(group / 1000), "s": on_x(offset)}[name[0]]
        interval, delay = segyio.dt(file) / 1e6, file.samples[0] / 1e3
        return Survey(sources, receivers, len(file.samples), interval, delay, file.trace.raw[:])


@pytest.mark.parametrize(
    ("name", "velocity", "counts", "side", "words"),
    [
        ("lineE.sgy", 9000, [111, 1, 1001], 118, "stacked 2-D line by source X/Y"),
        ("lineE_int16_le.sgy", 9000, [111, 1, 1001], 118, "from 400 ms, int16, little-endian"),
        ("unit_test_shot_records_2.segy", 1500, [228, 1, 501], 4.62, "offsets 3.782 to 1050"),
        ("shotgather.sgy", 2000, [31, 1, 1218], 50, "prestack 2-D line by offsets alone"),
    ],
)
def test_public_files_need_only_a_velocity(run_once, name, velocity, counts, side, words):
    survey = public_survey(name)
    made = Migration(run_once, public_file(f"segy/{name}"), velocity=velocity)
    assert words in made.job.stderr and "warning" not in made.job.stderr
    assert made.found["counts"] == counts and made.found["bin"] == pytest.approx([side], rel=0.01)
    midpoints = sum(survey.ends) / 2
    assert np.abs(made.places[[0, -1]] - midpoints[[0, -1]]).max() < 0.01
    found = {key: made.found[key] for key in ["bin", "fold", "direction"]}
    expected = seismic.migrate(survey, made.places[::15], made.times, velocity=velocity, **found)
    assert_close(made.image[::15], expected, 1e-3)


def test_segyio_finds_the_lines_of_a_turned_survey_under_their_own_numbers(run_once):
    i, j = np.indices((9, 7)).reshape(2, -1)
    # Inlines are counted along the second axis, and crosslines backwards.
    numbers = {T.INLINE_3D: 100 + 2 * j, T.CROSSLINE_3D: 58 - i}
    survey = stacked_area((9, 7), fields=numbers).moved(-25, (3e5, 5e6)).noisy()
    made = Migration(run_once, survey)
    assert np.abs(made.places - survey.sources).max() < 0.02
    with segyio.open(made.path) as file:
        assert all((file.attributes(key)[:] == numbers[key]).all() for key in numbers)
        assert sorted(file.ilines) == list(range(100, 114, 2)) and len(file.xlines) == 9

    finer = Migration(run_once, survey, "--spacing=10,12.5")
    run_once("kirchhoff", "in.sgy", "--velocity=2000", "--spacing=10,12.5", "-o", "out.npy")
    array = np.load(run_once.folder / "out.npy")
    assert array.dtype == np.float32 and array.shape == (17, 13, 200)
    assert_close(segyio.tools.cube(finer.path), array, 1e-5)


def test_the_text_header_keeps_the_input_s_words_and_its_shape(run_once):
    path = stacked_line(9).noisy().write(run_once.folder / ("línea\n((SEG: x))" + "n" * 90))
    with segyio.open(path, "r+", ignore_geometry=True) as file:
        file.text[0] = segyio.tools.create_text_header({1: "CLIENT: Acme & Sons"})
    with segyio.open(Migration(run_once, path).path) as file:
        text = bytes(file.text[0]).decode("ascii")
    cards = [text[at : at + 80] for at in range(0, 3200, 80)]
    assert [card[:4] for card in cards] == [f"C{number:2} " for number in range(1, 41)]
    assert "l?nea?((SEG:" in text and "CLIENT: Acme & Sons" in text and text.isprintable()


def test_the_default_output_is_in_the_current_folder(run_once, tmp_path):
    run_once("kirchhoff", stacked_line(9).noisy().write(tmp_path / "a.b.segy"), "--velocity=2e3")
    assert os.listdir(run_once.folder) == ["a.b-migrated.sgy"]


def test_a_velocity_table_may_be_in_ms_or_have_other_columns(run_once):
    expected = Migration(run_once, stacked_line(21).noisy(), velocity=TABLE).image
    for text in [
        "100 1600\n400 2100\n700 2300\n",
        "Vrms (m/s);TWT (ms)\r\n1600;100\r\n2100;400\r\n2300;700\r\n",
        "cdp,time_s,v_int,v_rms\n7,0.1,1,1600\n7,0.4,2,2100\n7,0.7,3,2300\n",
    ]:
        (run_once.folder / "other.txt").write_text(text)
        assert_close(Migration(run_once, "in.sgy", velocity="other.txt").image, expected, 1e-6)


@pytest.mark.parametrize("name", ["crooked", "prestack", "3-D stacked", "3-D prestack"])
def test_reproducible_bytes_on_every_instruction_set_and_device(run_once, opencl, name):
    survey, bins = REFERENCED[name]
    options = ["in.sgy", "--reproducible", "--aperture=150", "--antialias=2"]
    dead = np.arange(len(survey.sources)) == 5
    survey.noisy().write(run_once.folder / "in.sgy", fields={T.TraceIdentificationCode: 1 + dead})
    made = Migration(run_once, *options, velocity=TABLE)
    silenced = replace(survey, data=survey.noisy().data * ~dead[:, None])
    found = {key: made.found[key] for key in ["bin", "fold", "direction"]}
    velocity = table_velocity(made.times)
    made.assert_matches(silenced, velocity=velocity, aperture=150, antialias=2, **found)
    for how in [{"env": {"HETRUN_SIMD": "portable"}}, {"devices": opencl}]:
        assert Migration(run_once, *options, velocity=TABLE, **how).bytes == made.bytes


def test_opencl_and_plain_vectors_follow_the_formula(run_once, opencl):
    survey, bins = REFERENCED["prestack"]
    for how in [{"env": {"HETRUN_SIMD": "portable"}}, {"devices": opencl}]:
        Migration(run_once, survey.noisy(), **how).assert_matches(
            survey.noisy(), velocity=2000, **bins
        )


def test_cuda_on_the_stand_in(run_once, stand_in):
    survey = replace(cross_spread(6), samples=140).noisy()
    on_cuda = {"devices": "cuda:0", "env": stand_in}
    Migration(run_once, survey, **on_cuda).assert_matches(survey, velocity=2000, bin=[20, 20])
    line = stacked_line(40, 25).noisy()
    expected = Migration(run_once, line, "--reproducible").bytes
    assert Migration(run_once, line, "--reproducible", **on_cuda).bytes == expected


def test_reproducible_bytes_however_the_work_is_divided(run, opencl):
    expected = Migration(run, shot_line().noisy(), "--reproducible", devices="cpu:1").bytes
    for ranks, devices, *options in [
        (2, "cpu", "--partition=output"),
        (3, "cpu:2", "--partition=input", "--chunk=50"),
        (None, f"cpu:2,{opencl}", "--partition=both", "--schedule=static"),
    ]:
        made = Migration(run, "in.sgy", "--reproducible", *options, ranks=ranks, devices=devices)
        assert made.bytes == expected
    assert all(device["share"] > 0.3 for device in made.report["devices"])


def test_a_killed_worker_and_a_checkpoint_change_no_byte(run_once):
    survey = shot_line(40, 48, samples=300).noisy()
    options = ["--reproducible", "--spacing=4", "--chunk=64"]
    expected = Migration(run_once, survey, *options).bytes
    command = ["kirchhoff", "in.sgy", "--velocity=2000", *options, "--checkpoint=saved"]
    slow = {"HETRUN_SIMD": "portable"}
    job = run_once.start(*command, "--devices=cpu", "--events=events.jsonl", env=slow)
    run_once.await_progress(0.02, job)
    assert job.signal(run_once.events("worker_started")[0]["pid"], signal.SIGKILL)
    wait_for(lambda: len(run_once.events("worker_started")) == 2)
    run_once.await_progress(0.08, job)
    (run_once.folder / "saved" / "stop").touch()
    job.finish(75)

    for option, name in [
        ("--aperture=900", "--aperture"),
        ("--antialias=2", "--antialias"),
        ("--trace-spacing=10", "--trace-spacing"),
        ("--counts=100", "the image"),
    ]:
        assert name in run_once(*command, option, code=2).error()
    other = [word.replace("=2000", "=2001") for word in command]
    assert "--velocity" in run_once(*other, code=2).error()
    resumed = Migration(run_once, "in.sgy", *options, "--checkpoint=saved")
    assert resumed.report["resumed_share"] > 0 and resumed.bytes == expected


def write_streamer(folder):
    """The input of the stored checkpoint, byte for byte: only source X and negative offsets."""
    shot, channel = np.indices((400, 20)).reshape(2, -1)
    header, traces = np.zeros(1800, ">i2"), np.zeros((8000, 60 + 100), ">i4")
    header[[1608, 1610, 1612, 1627]] = 4000, 100, 5, 1
    traces[:, 18], traces[:, 9] = 1000 + 2 * shot, -10 - 4 * channel
    traces.view(">f4")[:, 60:] = np.arange(800_000).reshape(8000, 100) ** 2 % 201 - 100
    (folder / "in.sgy").write_bytes(header.tobytes() + traces.tobytes())
    (folder / "v.csv").write_text("twt (ms),vrms (m/s)\n0,1500\n300,1900\n")
    return ["in.sgy", "--reproducible", "--counts=10"]


def test_a_released_checkpoint_continues_with_the_option_for_its_geometry(run_once):
    options = [*write_streamer(run_once.folder), "--receivers=behind"]
    expected = Migration(run_once, *options, velocity="v.csv").bytes
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-kirchhoff-v1", run_once.folder / "saved")
    resumed = Migration(run_once, *options, "--checkpoint=saved", velocity="v.csv")
    assert resumed.report["resumed_share"] > 0 and resumed.bytes == expected
