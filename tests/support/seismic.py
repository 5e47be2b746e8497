"""Synthetic surveys, SEG-Y files made by segyio, and migration in f64 from docs/kirchhoff.md."""

from dataclasses import dataclass, field, replace

import numpy as np
import segyio
from segyio import BinField as B
from segyio import TraceField as T


@dataclass
class Survey:
    """Sources and receivers are rows of x and y. Times are in seconds."""

    sources: np.ndarray
    receivers: np.ndarray
    samples: int = 200
    interval: float = 0.004
    delays: np.ndarray | float = 0.0
    data: np.ndarray | None = None
    fields: dict = field(default_factory=dict)

    @property
    def times(self):
        delays = np.broadcast_to(self.delays, len(self.sources))
        return delays[:, None] + self.interval * np.arange(self.samples)

    def diffracting(self, *points, velocity=2000, hertz=25):
        """With a wavelet from each point: x, y and two-way time."""
        data = 0
        for x, y, time in points:
            legs = [np.hypot(*(ends - (x, y)).T) / velocity for ends in self.ends]
            arrivals = sum(np.hypot(time / 2, leg) for leg in legs)
            data = data + ricker(self.times - arrivals[:, None], hertz)
        return replace(self, data=data)

    def reflecting(self, time, velocity=2000, hertz=25):
        """With a wavelet from a flat reflector."""
        arrivals = np.hypot(time, np.hypot(*(self.sources - self.receivers).T) / velocity)
        return replace(self, data=ricker(self.times - arrivals[:, None], hertz))

    def noisy(self):
        """With whole numbers that every format holds exactly."""
        data = np.random.default_rng(1).integers(-100, 100, self.times.shape)
        return replace(self, data=data.astype(float))

    def moved(self, degrees=0, by=(0, 0)):
        """Turned about the origin and then shifted, to the nearest centimetre."""
        sources, receivers = (np.round(turn(ends, degrees) + by, 2) for ends in self.ends)
        return replace(self, sources=sources, receivers=receivers)

    @property
    def ends(self):
        return self.sources, self.receivers

    def write(self, path, code=5, endian="big", binary=None, fields=None, texts=0):
        """`fields` gives one value for all traces, or one for each."""
        spec = segyio.spec()
        spec.samples = np.arange(self.samples) * self.interval * 1e3
        spec.tracecount, spec.format, spec.endian = len(self.sources), code, endian
        spec.ext_headers = texts
        places = np.round(100 * np.hstack(self.ends)).T
        fields = {
            **dict(zip([T.SourceX, T.SourceY, T.GroupX, T.GroupY], places, strict=True)),
            T.SourceGroupScalar: -100,
            T.DelayRecordingTime: np.round(1e3 * self.delays),
            T.TRACE_SAMPLE_COUNT: self.samples % 65536,
            T.TRACE_SAMPLE_INTERVAL: round(self.interval * 1e6),
            **self.fields,
            **(fields or {}),
        }
        columns = {key: np.broadcast_to(value, spec.tracecount) for key, value in fields.items()}
        with segyio.create(path, spec) as file:
            interval = {B.Interval: round(self.interval * 1e6)}
            file.bin.update({B.MeasurementSystem: 1, **interval, **(binary or {})})
            for index, trace in enumerate(self.data):
                file.header[index] = {key: int(values[index]) for key, values in columns.items()}
                file.trace[index] = trace.astype(file.dtype)
        return path


def ricker(times, hertz):
    square = (np.pi * hertz * times) ** 2
    return (1 - 2 * square) * np.exp(-square)


def turn(points, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.asarray(points) @ np.array([[cos, sin], [-sin, cos]])


def on_x(places):
    return np.stack([places, np.zeros(len(places))], axis=1)


def stacked_line(count=101, spacing=10.0, **more):
    points = on_x(1000 + spacing * np.arange(count))
    return Survey(points, points, **more)


def shot_line(shots=20, channels=24, **more):
    """A split spread of receivers 20 apart, with shots 40 apart: bins of 10."""
    shot, channel = (index.ravel() for index in np.indices((shots, channels)))
    sources = 1000 + 40.0 * shot
    return Survey(on_x(sources), on_x(sources + 20 * (channel - channels // 2)), **more)


def stacked_area(counts=(25, 21), spacing=(20.0, 25.0), **more):
    points = np.indices(counts).reshape(2, -1).T * spacing + 1000
    return Survey(points, points, **more)


def cross_spread(count=24, **more):
    """A line of shots across a line of receivers, each 40 apart: bins of 20 by 20."""
    shot, channel = (40.0 * (index.ravel() - count // 2) for index in np.indices((count, count)))
    return Survey(on_x(shot)[:, ::-1] + 1000, on_x(channel) + 1000, **more)


def read_image(path):
    """The traces of a file, their places, and their times."""
    with segyio.open(path, ignore_geometry=True) as file:
        scalar = file.header[0][T.SourceGroupScalar]
        places = np.stack([file.attributes(key)[:] for key in (T.CDP_X, T.CDP_Y)], axis=1)
        return file.trace.raw[:], places * abs(scalar) ** float(np.sign(scalar)), file.samples / 1e3


def migrate(survey, places, times, *, velocity, bin, fold=1, direction=(1, 0), **options):
    """`bin` has one side for a line and two for an area. `velocity` has a value for each time."""
    aperture, antialias = options.get("aperture", np.inf), options.get("antialias", 1)
    dt, power = survey.interval, len(bin) / 2
    reach = int(np.clip(round(0.256 / dt), 32, 256))
    lags = np.arange(-reach, reach + 1)
    response = (-2j * np.pi * np.fft.rfftfreq(4096)) ** power
    taps = np.fft.irfft(response)[lags] * (1 + np.cos(np.pi * lags / (reach + 1))) / 2
    widths = 2 ** np.arange(9)
    triangles = [(w - np.abs(np.arange(-256, 257))).clip(0) / w**2 for w in widths]
    indices = np.arange(-256, survey.samples + 256)

    axes = np.array([direction, (-direction[1], direction[0])])[: len(bin)]
    tau, v = times[times > 0], np.broadcast_to(velocity, times.shape)[times > 0]
    image = np.zeros((len(places), len(tau)))
    for source, receiver, start, trace in zip(
        *survey.ends, survey.times[:, 0], survey.data, strict=True
    ):
        filtered = np.convolve(trace, taps)[reach:-reach] / dt**power
        time, cosine, slope = 0, 0, 0
        for end in (source, receiver):
            leg = np.hypot(tau / 2, np.hypot(*(places - end).T)[:, None] / v)
            time, cosine = time + leg, cosine + tau / (4 * leg)
            slope = slope + ((places - end) @ axes.T * bin).T[:, :, None] / (v**2 * leg)
        width = np.clip(antialias * np.abs(slope).max(axis=0) / dt, 1, 256)
        value = 0
        for level in np.flatnonzero(widths < 2 * width.max()):
            smooth = np.convolve(filtered, triangles[level])
            share = np.interp(width, widths, widths == widths[level])
            value = value + share * np.interp((time - start) / dt, indices, smooth, 0, 0)
        distance = np.hypot(*(places - (source + receiver) / 2).T)
        x = np.clip((1 - (distance / aperture) ** 2) / 0.36, 0, 1)
        image += (x * x * (3 - 2 * x))[:, None] * cosine ** (1 + power) * value
    image *= np.prod(bin) / fold / (np.pi * v**2 * tau / 2) ** power
    return np.pad(image, [(0, 0), (len(times) - len(tau), 0)])


def envelope(traces):
    """The magnitude of the analytic signal, which no rotation of phase changes."""
    count = traces.shape[-1]
    return np.abs(np.fft.ifft(2 * np.fft.rfft(traces, 2 * count), 2 * count))[..., :count]
