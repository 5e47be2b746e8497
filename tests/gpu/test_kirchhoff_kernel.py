"""kirchhoff's traces cross the bus once, at their size in the file, and are filtered on the GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest

from support.sass import Function
from support.seismic import cross_spread, stacked_line

# Each code of a sample format, with the bytes of a sample and the values that it holds.
FORMATS = {
    "float32": (5, 4, -(2**20), 2**20),
    "int24": (7, 3, -(2**23), 2**23),
    "int16": (3, 2, -(2**15), 2**15),
    "uint8": (16, 1, 0, 2**8),
}


def write_line(path, name, endian, lengths):
    """Noise over the format's range, 25 m and 4 ms apart. segyio writes no 24-bit samples."""
    code, size, low, high = FORMATS[name]
    order, random = {"big": ">", "little": "<"}[endian], np.random.default_rng(0)
    header = np.zeros(1800, f"{order}i2")
    header[[1608, 1610, 1612, 1627]] = 4000, lengths[0], code, 1
    parts = [header.tobytes()]
    for index, length in enumerate(lengths):
        words = np.zeros(60, f"{order}i4")
        words[[18, 20]] = 1000 + 25 * index
        words.view(f"{order}i2")[[14, 35, 57, 58]] = 1 + (index == 5), 1, length, 4000
        values = random.integers(low, high, length)
        samples = [int(value).to_bytes(size, endian, signed=low < 0) for value in values]
        parts += [words.tobytes(), *([values.astype(f"{order}f4")] if code == 5 else samples)]
    path.write_bytes(b"".join(parts))


def image(run, *options, **how):
    run("kirchhoff", "in.sgy", "--velocity=2000", "-o", "out.npy", *options, **how)
    return np.load(run.folder / "out.npy")


@pytest.mark.parametrize(
    ("name", "endian"),
    [("float32", "big"), ("int24", "big"), ("int16", "little"), ("uint8", "big")],
)
def test_traces_are_uploaded_once_and_give_the_bytes_of_the_cpu(run_once, stand_in, name, endian):
    # One trace is dead, and one is short.
    lengths = [301] * 9 + [77] + [301] * 90
    write_line(run_once.folder / "in.sgy", name, endian, lengths)
    options = ["--reproducible", "--counts=9", "--spacing=300", "--aperture=400"]
    log = run_once.folder / "log"
    env = {**stand_in, "STAND_IN_LOG": str(log)}
    found = image(run_once, *options, "--devices=cuda:0", env=env)
    assert found.any(axis=2).all()
    assert found.tobytes() == image(run_once, *options, "--devices=cpu").tobytes()

    uploads = re.findall(r"cuMemcpyHtoD.* bytes=(\d+)", log.read_text())
    # The operator's tables have three numbers for each time, and the filter 129.
    tables = 4 * (3 * 320 + 129)
    assert 1 <= (sum(map(int, uploads)) - tables) / (sum(lengths) * FORMATS[name][1]) <= 1.2


def test_a_trace_may_be_shorter_than_its_filter_and_its_widest_triangle(run_once, opencl):
    replace(cross_spread(7), samples=9).noisy().write(run_once.folder / "in.sgy", code=3)
    options = ["--reproducible", "--antialias=100"]
    expected = image(run_once, *options, "--devices=cpu")
    assert expected.any()
    assert image(run_once, *options, f"--devices={opencl}").tobytes() == expected.tobytes()


def test_an_h100_gets_thousands_of_traces_at_a_launch_and_spills_nothing(run_once, stand_in):
    count, samples = 20_000, 1000
    first = stacked_line(1, samples=samples).noisy().write(run_once.folder / "in.sgy").read_bytes()
    traces = np.tile(np.frombuffer(first[3600:], ">i4"), (count, 1))
    traces[:, [18, 20]] = 2500 * np.arange(count)[:, None]
    (run_once.folder / "in.sgy").write_bytes(first[:3600] + traces.tobytes())
    log, cache = run_once.folder / "log", run_once.folder / "cache"
    h100 = {"STAND_IN_CAPABILITY": "90", "STAND_IN_MULTIPROCESSORS": "132", "STAND_IN_DRY": "1"}
    h100 |= {"STAND_IN_MEMORY": str(80 << 30), "STAND_IN_LOG": str(log)}
    env = {**stand_in, **h100, "HETRUN_CACHE": str(cache)}
    image(run_once, "--counts=1000", "--devices=cuda:0", env=env)

    def groups(name):
        return [int(it) for it in re.findall(rf"name={name} grid=(\d+),", log.read_text())]

    # A group prepares one trace.
    traces = groups("prepare_items")
    assert sum(traces) == count and sum(it for it in traces if it >= 2000) > count / 2
    assert min(groups("add_items")) >= 2 * 132
    (cubin,) = [path for path in cache.iterdir() if b".text.add_items" in path.read_bytes()]
    for name in ["prepare_items", "add_items"]:
        assert not {"LDL", "STL"} & {it.opcode for it in Function(cubin, name).code}
