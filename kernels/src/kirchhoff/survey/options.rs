//! The options that settle what a survey's headers leave open.

use super::plane::LENGTH_MAX;
use super::plane::{Point, length};
use crate::arguments::number_in;

#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[command(next_help_heading = "Geometry", about = None, long_about = None)]
pub struct GeometryOptions {
    /// The X/Y fields that say where a trace is [default: those that the file has]
    #[arg(long, value_name = "FIELDS", conflicts_with = "trace_spacing")]
    pub coordinates: Option<Coordinates>,

    /// The traces are a stack: their offsets are left over, and are ignored
    #[arg(long, conflicts_with_all = ["prestack", "receivers"])]
    pub stacked: bool,

    /// The traces were recorded at their offsets
    #[arg(long)]
    pub prestack: bool,

    /// Where the receivers lie if the headers give only offsets: ahead of or behind the source as
    /// the survey moves, or the azimuth of a positive offset in degrees clockwise from y
    #[arg(long, value_name = "ahead|behind|DEGREES", value_parser = Side::parse)]
    #[arg(allow_negative_numbers = true)]
    pub receivers: Option<Side>,

    /// Ignore the coordinates, and lay the traces or CDP gathers this far apart; in a cube, the
    /// inlines, and then the crosslines if their distance differs
    #[arg(long, value_name = "LENGTH[,LENGTH]", value_parser = spacing, allow_hyphen_values = true)]
    pub trace_spacing: Option<[f64; 2]>,

    /// With --trace-spacing: the traces are one 2-D line, whatever their inline numbers say
    #[arg(long, requires = "trace_spacing")]
    pub line: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Coordinates {
    SourceGroup,
    Source,
    Group,
    Cdp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Ahead,
    Behind,
    /// A unit vector.
    Towards(Point),
}

impl Side {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "ahead" => Ok(Self::Ahead),
            "behind" => Ok(Self::Behind),
            _ => {
                let degrees = number_in(text, -360.0..=360.0)
                    .map_err(|_| "expected ahead, behind, or degrees from -360 to 360")?;
                // Rounding gives every machine the same direction, whatever its sine's last bit.
                let way = Point::from(degrees.to_radians().sin_cos()).map(|x| (x * 1e9).round());
                Ok(Self::Towards(way.map(|part| part / length(way))))
            }
        }
    }
}

fn spacing(text: &str) -> Result<[f64; 2], String> {
    let (first, second) = text.split_once(',').unwrap_or((text, text));
    Ok([number_in(first, 1e-4..=LENGTH_MAX)?, number_in(second, 1e-4..=LENGTH_MAX)?])
}

impl GeometryOptions {
    pub fn says_prestack(&self) -> bool {
        self.prestack || self.receivers.is_some()
    }

    /// `--trace-spacing`, as a checkpoint records it.
    pub fn stated_spacing(&self) -> String {
        match self.trace_spacing {
            None => "none".into(),
            Some([first, second]) if first == second => first.to_string(),
            Some([first, second]) => format!("{first},{second}"),
        }
    }
}
