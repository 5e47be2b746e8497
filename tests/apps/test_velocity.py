"""The velocity of `hetrun kirchhoff`: stated units are converted, and other quantities refused."""

import numpy as np
import pytest
from segyio import BinField as B
from test_segy import LINE, image, migrate

from support import seismic

FOOT = 0.3048
TIMES, SPEEDS = np.array([0.04, 0.1, 0.16]), np.array([1600.0, 2100.0, 2300.0])
METRES, FEET, UNSTATED = 1, 2, 0


def table(run, top, per_second=1, metres=1.0, separator=","):
    rows = [
        f"{t * per_second:g}{separator}{v / metres:.9g}\n"
        for t, v in zip(TIMES, SPEEDS, strict=True)
    ]
    (run.folder / "v.csv").write_text(top + "".join(rows))
    return "--velocity=v.csv"


def survey(run, unit):
    return LINE.write(run.folder / "in.sgy", binary={B.MeasurementSystem: unit})


def assert_right(run, unit, *options):
    times = LINE.times[0]
    velocity = np.interp(times, TIMES, SPEEDS) / (FOOT if unit == FEET else 1)
    expected = seismic.migrate(LINE, LINE.sources, times, velocity=velocity, bin=[25])
    made = image(run, survey(run, unit), *options)[:, 0]
    assert np.abs(made - expected).max() < 2e-4 * expected.max()


@pytest.mark.parametrize(
    ("unit", "top", "per_second", "metres", "separator"),
    [
        (FEET, "TWT [ms],Vrms [m/s]\n", 1e3, 1, ","),
        (FEET, "t_s,vel_ms\n", 1, 1, ","),
        (FEET, "time;velocity\nmsec;km/sec\n", 1e3, 1e3, ";"),
        (FEET, "# two-way time (s)  RMS velocity (m s-1)\n", 1, 1, " "),
        (FEET, "time (ms) vrms (m/s)\n", 1e3, 1, " "),
        (FEET, "twt,vrms\n", 1, FOOT, ","),
        (METRES, "TimeMs,VnmoFtps\n", 1e3, FOOT, ","),
        (METRES, "Zeit (s),Stacking velocity (feet per second)\n", 1, FOOT, ","),
        (METRES, "# picks at 4 ms sampling; velocities in kft/s\ntnmo,vnmo\n", 1, 1e3 * FOOT, ","),
        (METRES, "# water is 4900 ft/s\ntime (µs),v (m/ms)\n", 1e6, 1e3, ","),
        (METRES, "# RMS velocities in feet per second\n", 1, FOOT, " "),
        (METRES, "# units: msec, fps\ntime vrms\n", 1e3, FOOT, " "),
        (METRES, "time,v\n# in ft s-1; water 1500 m/s\n", 1, FOOT, ","),
        (METRES, "# Author(s): KMS; sample interval (us): 4; average of three\n", 1e3, 1, " "),
        (METRES, "TIME,VRMSFPS\n", 1, FOOT, ","),
        (UNSTATED, "twt,vrms_kms\n", 1, 1e3, ","),
    ],
)
def test_stated_units_are_converted(run_once, unit, top, per_second, metres, separator):
    assert_right(run_once, unit, table(run_once, top, per_second, metres, separator))


@pytest.mark.parametrize(
    ("unit", "top", "metres", "remedy"),
    [
        (METRES, "time,vrms\n", 1e3, "--velocity-unit km/s"),
        (FEET, "", 1, "--velocity-unit m/s"),
        (METRES, "time,vrms (knots/h)\n", 1, "--velocity-unit m/s"),
        (METRES, "# Units: feet\ntime,v\n", FOOT, "--velocity-unit ft/s"),
        (METRES, "# ft/s, converted from m/s\ntime,v\n", FOOT, "--velocity-unit ft/s"),
        (METRES, "# converted from ft/s to metric\ntime,v\n", 1, "--velocity-unit m/s"),
        (METRES, "a,b\n", 1, "--columns 1,2"),
        (METRES, "# from the depth migration of line 7\n", 1, "--columns 1,2"),
        (UNSTATED, "time,vrms (ft/s)\n", FOOT, "--length-unit m"),
    ],
)
def test_a_doubt_is_refused_until_an_option_settles_it(run_once, unit, top, metres, remedy):
    velocity = table(run_once, top, metres=metres)
    message = migrate(run_once, survey(run_once, unit), velocity, code=2).error()
    assert remedy.split()[0] in message
    assert_right(run_once, unit, velocity, *remedy.split())


def test_other_quantities_are_refused(run_once):
    path = survey(run_once, METRES)
    for top, cause in [
        ("depth,velocity", "depths"),
        ("TVDSS (ft),v", "depths"),
        ("below datum (m),vrms", "depths"),
        ("# depth (m), velocity (m/s), well 7", "depths"),
        ("# time-depth table: depth (m), velocity (m/s), well 7", "depths"),
        ("# Interval velocities\ntime,velocity", "interval velocities"),
        ("# one-way time from checkshot\ntime,velocity", "one-way times"),
        ("CMP No,vnmo", "CDP numbers"),
        ("OWT,vrms", "one-way times"),
        ("1-way time (ms),vrms", "one-way times"),
        ("twt,Interval velocity", "interval velocities"),
        ("time,IntVel", "interval velocities"),
        ("time,Vavg", "average velocities"),
    ]:
        message = migrate(run_once, path, table(run_once, top + "\n"), code=2).error()
        assert cause in message and "convert the table" in message, top


def test_columns_are_found_by_name_and_not_guessed_by_order(run_once):
    path, file = survey(run_once, METRES), run_once.folder / "v.csv"
    expected = image(run_once, path)
    for text, cause, *options in [
        ("depth,owt (s),twt,vint,vrms\n0,0,0,1500,2000\n900,.5,1,2500,2000\n", None),
        ("2000 100\n2000 1200\n", "--columns 2,1", "--columns=2,1"),
        ("cdp,twt,vrms\n1,0,2000\n2,1,2000\n", "one place", "--columns=twt,vrms"),
        ("0,2000\n25,2000\n", "--time-unit", "--time-unit=ms"),
    ]:
        file.write_text(text)
        assert not cause or cause in migrate(run_once, path, "--velocity=v.csv", code=2).error()
        assert (image(run_once, path, "--velocity=v.csv", *options) == expected).all()
    assert (image(run_once, path, "--velocity=2", "--velocity-unit=km/s") == expected).all()
