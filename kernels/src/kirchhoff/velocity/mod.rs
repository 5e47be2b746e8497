//! The RMS velocity as a function of two-way time, in the survey's unit of length.

mod columns;
mod comments;
mod units;

use std::fmt;
use std::path::PathBuf;

use hetrun::Error;

use self::columns::Picks;
use self::units::{FOOT_M, SpeedUnit, per_second};
use super::image::tidy;
use super::segy::{Scan, Unit};
use crate::formats::table::{Dialect, Selection};
use crate::formats::{file_of, read_table};

/// No table in seconds goes on for longer than this.
const SECONDS_MAX: f64 = 30.0;
const VELOCITY_MAX: f64 = 1e10;

/// The options that give the velocity.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct VelocityOptions {
    /// The RMS velocity in the file's length unit per second, or a table of two-way time and that
    #[arg(long, value_name = "V|FILE", allow_negative_numbers = true)]
    pub velocity: PathBuf,

    /// The velocities' unit, such as m/s, km/s or ft/s [default: the table's, or else the file's]
    #[arg(long, value_name = "UNIT", value_parser = SpeedUnit::parse)]
    velocity_unit: Option<SpeedUnit>,

    /// The unit of the table's times [default: the table's]
    #[arg(long, value_name = "s|ms")]
    #[arg(value_parser = |unit: &str| per_second(unit).ok_or("expected s or ms"))]
    time_unit: Option<f64>,

    /// The table's columns of time and velocity, by name or by number from 1
    #[arg(long, value_name = "TIME,VELOCITY", value_delimiter = ',')]
    columns: Option<Vec<String>>,

    #[command(flatten)]
    dialect: Dialect,
}

/// Linear between its knots, and constant beyond them.
#[derive(Debug)]
pub struct Velocity {
    /// Times in s, which increase, and velocities.
    knots: Vec<[f64; 2]>,
    times_per_s: f64,
    /// What the velocities as given were multiplied by.
    factor: f64,
}

fn is_speed(velocity: f64) -> bool {
    velocity > 0.0 && velocity <= VELOCITY_MAX
}

impl VelocityOptions {
    /// The velocity for the traces of `scan`. A table's comments are added to `notes`.
    pub fn read(&self, scan: &Scan, notes: &mut Vec<String>) -> Result<Velocity, Error> {
        let name = self.velocity.display();
        let describes_table = self.time_unit.is_some()
            || self.columns.is_some()
            || self.dialect != Dialect::default();
        match self.velocity.to_str().and_then(|text| text.trim().parse().ok()) {
            Some(_) if describes_table => Err(Error::input(
                "--velocity is a number, so the options for its table do not apply",
            )),
            Some(velocity) if is_speed(velocity) => {
                let rows = vec![[0.0, velocity]];
                let picks = Picks {
                    rows,
                    times_per_s: Some(1.0),
                    speed_unit: Ok(None),
                    mentioned: Vec::new(),
                };
                self.convert(picks, scan).map_err(|error| error.at("--velocity"))
            }
            Some(_) => Err(Error::input(format!(
                "--velocity must be above 0 and at most {VELOCITY_MAX:e}"
            ))),
            None if !file_of(&self.velocity).exists() => {
                Err(Error::input(format!("--velocity {name} is neither a number nor a file")))
            }
            None => {
                let (columns, dialect) = (self.columns.as_deref(), self.dialect.clone());
                let selection = Selection { columns, dialect, ..Selection::default() };
                let mut table = read_table(&self.velocity, &selection)?;
                notes.append(&mut table.notes);
                Picks::of(&table, columns.is_some())
                    .and_then(|picks| self.convert(picks, scan))
                    .map_err(|error| error.at(&name))
            }
        }
    }

    fn convert(&self, picks: Picks, scan: &Scan) -> Result<Velocity, Error> {
        let Picks { rows, times_per_s, speed_unit, mentioned } = picks;
        check(&rows)?;
        let times_per_s = match self.time_unit.or(times_per_s) {
            Some(stated) => stated,
            None => unstated_times_per_s(&rows, scan.times_s()[1])?,
        };
        let speed_unit = self.velocity_unit.map_or(speed_unit, |given| Ok(Some(given)))?;
        let is_foreign = |unit: &SpeedUnit| factor(*unit, scan.file.unit) != Ok(1.0);
        if speed_unit.is_none() && mentioned.iter().any(is_foreign) {
            return Err(Error::input(
                "its text mentions another unit than the survey's, and leaves open whether \
                        that is the velocities'; give --velocity-unit",
            ));
        }
        let factor = speed_unit.map_or(Ok(1.0), |from| factor(from, scan.file.unit))?;
        let knots = rows.iter().map(|[time, speed]| [time / times_per_s, speed * factor]).collect();
        let velocity = Velocity { knots, times_per_s, factor };
        if self.velocity_unit.is_none() {
            velocity.check_size(scan.file.unit, speed_unit.is_some())?;
        }
        Ok(velocity)
    }
}

/// Times that go beyond [`SECONDS_MAX`] are in ms. Smaller ones are in s, unless the record is so
/// short that they would cover much of it in ms too.
fn unstated_times_per_s(rows: &[[f64; 2]], record_s: f64) -> Result<f64, Error> {
    match rows[rows.len() - 1][0] {
        last if last > SECONDS_MAX => Ok(1e3),
        last if rows.len() > 1 && last / 1e3 >= record_s / 10.0 => Err(Error::input(format!(
            "its times end at {last}, and the traces at {record_s} s; give --time-unit s or \
             --time-unit ms"
        ))),
        _ => Ok(1.0),
    }
}

/// Turns a velocity in the unit `from` into the survey's lengths a second. A survey that states no
/// unit is in metres if its velocities are metric.
fn factor(from: SpeedUnit, survey: Unit) -> Result<f64, Error> {
    match survey {
        Unit::Unstated if from.is_imperial() => Err(Error::input(
            "the velocities are in feet, and the SEG-Y \
            file does not say what its coordinates are in; give --length-unit ft or --length-unit m",
        )),
        Unit::Feet => Ok(from.metres / FOOT_M / from.seconds),
        Unit::Metres | Unit::Unstated => Ok(from.metres / from.seconds),
    }
}

impl Velocity {
    /// A velocity that no rock has is most often in another unit than the coordinates.
    fn check_size(&self, survey: Unit, has_unit: bool) -> Result<(), Error> {
        let [slowest, fastest] = self.range();
        let (speed, verdict, likely) = match survey {
            _ if fastest < 20.0 => (fastest, "low", "km/s"),
            Unit::Feet if !has_unit && fastest < 4000.0 => (fastest, "low", "m/s"),
            Unit::Metres if !has_unit && slowest > 8000.0 => (slowest, "high", "ft/s"),
            _ => return Ok(()),
        };
        let own = if survey == Unit::Feet { "ft/s" } else { "m/s" };
        Err(Error::input(format!(
            "{speed} {own} is too {verdict} for rock; give --velocity-unit {likely} if that is the \
             unit, or --velocity-unit {own} if the value is meant"
        )))
    }

    pub fn at(&self, time_s: f64) -> f64 {
        let next = self.knots.partition_point(|knot| knot[0] <= time_s);
        let [t0, v0] = self.knots[next.saturating_sub(1)];
        let [t1, v1] = self.knots[next.min(self.knots.len() - 1)];
        if t1 > t0 { v0 + (v1 - v0) * (time_s - t0) / (t1 - t0) } else { v0 }
    }

    /// The least and the greatest velocity.
    pub fn range(&self) -> [f64; 2] {
        let velocities = || self.knots.iter().map(|knot| knot[1]);
        [velocities().fold(f64::MAX, f64::min), velocities().fold(0.0, f64::max)]
    }

    /// Differs for any two functions, and is short enough for a message.
    pub fn identity(&self) -> String {
        match self.knots[..] {
            [[_, velocity]] => velocity.to_string(),
            _ => {
                let hash = xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&self.knots));
                format!("a table of {} rows with the checksum {hash:016x}", self.knots.len())
            }
        }
    }
}

fn check(knots: &[[f64; 2]]) -> Result<(), Error> {
    let mut before = None;
    for (&[time, velocity], row) in knots.iter().zip(1..) {
        let cause = match before {
            _ if !is_speed(velocity) => format!("{velocity} is no velocity"),
            _ if !(time.is_finite() && time >= 0.0) => format!("{time} is no two-way time"),
            Some(before) if time <= before => format!(
                "the time {time} follows {before}; the table must hold one function, with \
                 increasing times"
            ),
            _ => {
                before = Some(time);
                continue;
            }
        };
        return Err(Error::input(format!("data row {row}: {cause}")));
    }
    before.map(|_| ()).ok_or_else(|| Error::input("it has no rows"))
}

/// Says how the table was understood.
impl fmt::Display for Velocity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([t0, v0], [t1, v1]) = (self.knots[0], self.knots[self.knots.len() - 1]);
        let [v0, v1] = [v0, v1].map(tidy);
        match self.knots.len() {
            1 => write!(f, "{v0}"),
            rows => {
                let units = [(1.0, "s"), (1e3, "ms"), (1e6, "µs")];
                let unit = units
                    .iter()
                    .find(|unit| unit.0 == self.times_per_s)
                    .map_or("ns", |unit| unit.1);
                write!(f, "{v0} at {t0} s to {v1} at {t1} s ({rows} rows, times read as {unit})")
            }
        }?;
        if self.factor == 1.0 {
            Ok(())
        } else {
            write!(f, ", which is {} times the number given", tidy(self.factor))
        }
    }
}
