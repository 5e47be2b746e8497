//! The migration in the form that the kernels take. `docs/kirchhoff.md` gives the formula.
//!
//! Times are in input samples. For a source or receiver at a distance `d` from a column, the
//! kernels form `s = depth + d² * slowness`, a quarter of the square of the time on that leg, and
//! `z = 2/√s`. All else follows without a division: the leg's time is `s * z`, its cosine is
//! `2 * z * cosine`, and its change with the midpoint is `d * z * slowness`.

use std::f64::consts::TAU;

use hetrun::Error;
use serde::{Deserialize, Serialize};

use super::filter;
use super::image::Image;
use super::segy::Scan;
use super::survey::Survey;
use super::velocity::Velocity;

/// The traces whose terms are added in `f32` before they join the output.
pub const BLOCK_TRACES: usize = 32;
/// A column's tables are padded to a multiple of this many samples.
pub const STRIP_SAMPLES: usize = 64;
/// The widest anti-alias triangle reaches 2 to this power samples to each side.
const LEVELS_MAX: u32 = 8;
/// Adding this rounds a number under 2²² to a whole one, which the sum's low bits then hold.
pub const ROUNDER: f32 = 12_582_912.0;
const TIME_MAX_SAMPLES: f64 = (1 << 22) as f64;
/// `1 / (1 - 0.8²)`: the taper begins at 0.8 of the aperture.
pub const TAPER_SLOPE: f32 = 1.0 / 0.36;
/// A seed for `1/√s` from the bits of `s`, and the two constants of the step that takes it to
/// within 7e-4. Unlike a CPU's or GPU's own estimate, this gives the same bits everywhere.
pub const SEED_MAGIC: u32 = 0x5F1F_FFF9;
pub const SEED_STEP: [f32; 2] = [-0.703_952_25, -2.389_244_6];

/// The settings that shape the operator.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub aperture: Option<f64>,
    pub antialias: f64,
    pub is_reproducible: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operator {
    pub is_prestack: bool,
    pub is_area: bool,
    pub is_reproducible: bool,
    pub counts: [usize; 3],
    pub spacing: [f32; 2],
    pub bend: Vec<f32>,
    /// The sides of a bin, times `--antialias`.
    pub sides: [f32; 2],
    /// One over the square of the aperture, or zero.
    pub aperture_factor: f32,
    /// For each image time τ: `τ²/16`, `1/(2v)²` and `τ/16`. A stacked trace has one leg of
    /// twice the time in place of two, which takes four times these.
    pub depth: Vec<f32>,
    pub slowness: Vec<f32>,
    pub cosine: Vec<f32>,
    pub taps: Vec<f32>,
    pub bank: BankShape,
}

/// A *bank* holds a filtered trace smoothed by triangles of half-width 1, 2, 4 and so on, a row
/// for each. Every row has zeros at both ends, where times outside the trace are sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BankShape {
    /// The rows after the first.
    pub levels: u32,
    /// Those of the longest trace.
    pub samples: usize,
}

impl BankShape {
    /// The index of a trace's first sample in its row.
    #[inline]
    pub fn margin(self) -> usize {
        2 << self.levels
    }

    /// The greatest index from which two values are read.
    #[inline]
    pub fn last(self) -> usize {
        self.samples + 2 * self.margin() - 2
    }

    /// A row leaves room for a whole vector after any index.
    #[inline]
    pub fn stride(self) -> usize {
        (self.last() + 2).next_multiple_of(16) + 16
    }

    pub fn values(self) -> usize {
        (self.levels as usize + 1) * self.stride()
    }

    /// The greatest half-width that has a row on either side of it.
    #[inline]
    pub fn width_max(self) -> f32 {
        ((1 << self.levels) as f32).next_down()
    }
}

impl Operator {
    pub fn new(
        scan: &Scan,
        survey: &Survey,
        image: &Image,
        velocity: &Velocity,
        settings: Settings,
    ) -> Result<Self, Error> {
        let interval_s = scan.interval_s;
        let [first_s, last_s] = scan.times_s();
        let latest_s = image.times_s().fold(last_s.max(-first_s), f64::max);
        if latest_s / interval_s > TIME_MAX_SAMPLES {
            return Err(Error::input(format!(
                "a time of {latest_s} s is more than the limit of {TIME_MAX_SAMPLES} samples of \
                 {interval_s} s"
            )));
        }
        let [slowest, fastest] = velocity.range().map(|velocity| velocity * interval_s);
        if let Some(step) = [slowest, fastest].iter().find(|step| !(1e-6..=1e6).contains(*step)) {
            return Err(Error::input(format!(
                "at this --velocity a wave goes {step:e} units in one sample"
            )));
        }
        let table = |value: &dyn Fn(f64, f64) -> f64| {
            // Time 0 gets a weight of zero later; here it must only not divide by zero.
            let samples = |time_s: f64| (time_s / interval_s).max(1e-3);
            let row = |t: f64| value(samples(t), velocity.at(t) * interval_s) as f32;
            let mut table: Vec<f32> = image.times_s().map(row).collect();
            table.resize(table.len().next_multiple_of(STRIP_SAMPLES), table[table.len() - 1]);
            table
        };
        let sides = survey.bins.sides.map(|side| side * settings.antialias);
        let width = 2.0 * sides[0].max(sides[1]) / slowest;
        let levels = (1..LEVELS_MAX).find(|level| f64::from(1 << level) >= width);
        let is_area = survey.bins.is_area();
        let scale = if survey.is_prestack() { 1.0 } else { 4.0 };
        Ok(Self {
            is_prestack: survey.is_prestack(),
            is_area,
            is_reproducible: settings.is_reproducible,
            counts: image.counts,
            spacing: [image.spacing[0] as f32, image.spacing[1] as f32],
            bend: image.bend.iter().map(|bend| *bend as f32).collect(),
            sides: sides.map(|side| side as f32),
            aperture_factor: settings
                .aperture
                .map_or(0.0, |radius| (1.0 / (radius * radius)) as f32),
            depth: table(&|time, _| scale * time * time / 16.0),
            slowness: table(&|_, step| scale * 0.25 / (step * step)),
            cosine: table(&|time, _| scale * time / 16.0),
            taps: filter::design(is_area, interval_s),
            bank: BankShape { levels: levels.unwrap_or(LEVELS_MAX), samples: scan.samples() },
        })
    }

    /// No term is larger than this, for samples of magnitude 1 at most.
    pub fn term_bound(&self) -> f64 {
        1.01 * self.taps.iter().map(|tap| f64::from(tap.abs())).sum::<f64>()
    }

    /// Where a column lies in the image's frame. `gpu/kernel.c` rounds in the same way.
    pub fn place(&self, column: usize) -> [f32; 2] {
        let (i, j) = (column / self.counts[1], column % self.counts[1]);
        [i as f32 * self.spacing[0], j as f32 * self.spacing[1] + self.bend[i]]
    }
}

/// For each image time, the part of the weight that is the same for all traces.
pub fn scales(scan: &Scan, survey: &Survey, image: &Image, velocity: &Velocity) -> Vec<f64> {
    let ([du, dv], fold) = (survey.bins.sides, survey.bins.fold);
    let scale = |time_s: f64| {
        // The square of the width of the zone over which a flat reflector adds up.
        let zone = TAU * (velocity.at(time_s) / 2.0).powi(2) * time_s * scan.interval_s;
        match survey.bins.is_area() {
            _ if time_s < 1e-3 * scan.interval_s => 0.0,
            true => du * dv / (fold * zone),
            false => du / (fold * zone.sqrt()),
        }
    };
    image.times_s().map(scale).collect()
}
