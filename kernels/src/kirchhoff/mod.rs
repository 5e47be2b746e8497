//! `hetrun kirchhoff`: Kirchhoff time migration of a SEG-Y file. Items are traces.
//!
//! The master reads the headers (`segy`), finds the geometry (`survey`), lays out the `image` and
//! tabulates the `operator`. Each worker reads its `traces` from the file, and sums them in `cpu`
//! or `gpu`.

mod cpu;
mod filter;
mod floors;
#[cfg(test)]
mod fuzz;
mod gpu;
mod image;
mod input;
mod migration;
mod operator;
mod output;
mod segy;
mod summary;
mod survey;
mod traces;
mod velocity;
mod worker;

use std::path::{Path, PathBuf};

use hetrun::{App, Error, ItemCosts, Job, Kernel, OutputFile, Round, RunOptions};
use rayon::prelude::*;
use serde_json::Value;

use self::image::{Image, ImageOptions};
use self::input::Input;
use self::operator::{BLOCK_TRACES, Operator, Settings};
use self::output::Output;
use self::segy::Overrides;
use self::summary::Summary;
use self::survey::plane::LENGTH_MAX;
use self::survey::{GeometryOptions, Survey};
use self::traces::{Reader, check_samples};
use self::velocity::VelocityOptions;
use self::worker::{Plan, Worker};
use crate::arguments::{cannot_read, in_file, number_in};
use crate::formats::file_of;
use crate::simd::Isa;

/// A tile has a multiple of this many columns, among which the work of making a bank is shared.
const GRANULE_COLUMNS: usize = 8;
/// Up to this size the master checks the samples too, which then takes no noticeable time.
const CHECKED_BYTES_MAX: usize = 256 << 20;

/// Migrates seismic traces to an image in time, prestack or stacked, in 2-D or 3-D
#[derive(Debug, clap::Args)]
pub struct Kirchhoff {
    /// The traces, as SEG-Y
    #[arg(value_name = "IN.sgy")]
    input: PathBuf,

    #[command(flatten)]
    velocity: VelocityOptions,

    /// The image, as SEG-Y or as a NumPy array [default: IN-migrated.sgy in the current folder]
    #[arg(short, long, value_name = "OUT.sgy|OUT.npy")]
    output: Option<PathBuf>,

    /// Replace a file that has the image's default name
    #[arg(long)]
    overwrite: bool,

    #[command(flatten)]
    image: ImageOptions,

    /// How far from its midpoint a trace adds to the image [default: no limit]
    #[arg(long, value_name = "LENGTH", value_parser = length, allow_negative_numbers = true)]
    aperture: Option<f64>,

    /// The strength of the anti-alias filter; 0 turns it off
    #[arg(long, default_value = "1", value_name = "FACTOR", allow_negative_numbers = true)]
    #[arg(value_parser = |text: &str| number_in(text, 0.0..=100.0))]
    antialias: f64,

    #[command(flatten)]
    geometry: GeometryOptions,

    #[command(flatten)]
    overrides: Overrides,
}

fn length(text: &str) -> Result<f64, String> {
    number_in(text, 1e-4..=LENGTH_MAX)
}

/// What the master needs to write the image.
pub struct KirchhoffContext {
    output: Output,
    image: Image,
    /// For each time, turns a sum into an amplitude.
    scales: Vec<f64>,
    text: Vec<String>,
    result: Value,
}

impl Kirchhoff {
    fn output_path(&self) -> PathBuf {
        self.output.clone().unwrap_or_else(|| {
            let mut name = self.input.file_stem().unwrap_or_default().to_owned();
            name.push("-migrated.sgy");
            name.into()
        })
    }

    fn open_input(&self) -> Result<Input, Error> {
        let name = self.input.display();
        if self.input.is_dir() {
            return Err(Error::input(format!("{name} is a folder, not a SEG-Y file")));
        }
        Input::open(&self.input).map_err(cannot_read(&self.input))
    }

    /// The cards of the output's text header. Those of the input follow hetrun's own.
    fn text(&self, summary: &Summary<'_>) -> Vec<String> {
        let name = Path::new(self.input.file_name().unwrap_or_default()).display();
        let aperture = self.aperture.map_or("none".into(), |radius| radius.to_string());
        let own = [
            format!("Kirchhoff time migration by hetrun of {name}"),
            summary.geometry(),
            summary.velocity(),
            format!("aperture: {aperture}; anti-alias factor: {}", self.antialias),
            summary.image(),
            "bytes: CDP X 181, CDP Y 185, inline 189, crossline 193".into(),
        ];
        let cards = own.iter().flat_map(|line| segy::wrap(line));
        cards.chain(summary.scan.file.cards.iter().cloned()).collect()
    }

    /// Finds the cause of a sum that is not finite: a sample that the master had not read.
    fn explain_non_finite_image(&self) -> Result<Error, Error> {
        let input = self.open_input()?;
        let scan = segy::scan(input.bytes(), &self.overrides).map_err(in_file(&self.input))?;
        check_samples(&scan, input.bytes()).map_err(in_file(&self.input))?;
        Ok(Error::failure("the image is not finite, although all samples are"))
    }
}

impl App for Kirchhoff {
    const NAME: &'static str = "kirchhoff";

    type Context = KirchhoffContext;

    fn prepare(&self, options: &RunOptions) -> Result<(Job, KirchhoffContext), Error> {
        Isa::choose()?;
        let (path, is_reproducible) = (self.output_path(), options.is_reproducible());
        let file = match self.output.is_some() || self.overwrite {
            true => OutputFile::new(&path)?,
            false => OutputFile::with_default_name(&path, options)?,
        };
        let mut output = Output::new(file, [&self.input, file_of(&self.velocity.velocity)])?;
        let input = self.open_input()?;
        let refuse = in_file(&self.input);

        let scan = segy::scan(input.bytes(), &self.overrides).map_err(&refuse)?;
        let (mut notes, mut warnings) = (Vec::new(), scan.warnings.clone());
        let velocity = self.velocity.read(&scan, &mut notes)?;
        let lone_side = self.image.first_spacing();
        let survey = Survey::find(&scan, &self.geometry, lone_side).map_err(&refuse)?;
        let image = self.image.cover(&scan, &survey.bins).map_err(&refuse)?;
        output.accept(&path, &image, scan.file.unit)?;
        let settings =
            Settings { aperture: self.aperture, antialias: self.antialias, is_reproducible };
        let operator =
            Operator::new(&scan, &survey, &image, &velocity, settings).map_err(&refuse)?;

        let is_checked =
            is_reproducible || input.is_piped() || input.bytes().len() <= CHECKED_BYTES_MAX;
        let peak =
            is_checked.then(|| check_samples(&scan, input.bytes())).transpose().map_err(&refuse)?;
        if peak == Some(0.0) {
            warnings.push("all samples are zero, so the image is zero".into());
        }
        let gain = peak.map_or(1.0, traces::gain_for);
        let bound = scan.live().count() as f64 * operator.term_bound();

        let summary = Summary { scan: &scan, survey: &survey, image: &image, velocity: &velocity };
        let (name, [nx, ny, nt]) = (self.input.display(), image.counts);
        let reader = Reader {
            layout: scan.layout.clone(),
            placement: survey.placement,
            frame: image.frame,
            interval_s: scan.interval_s,
            gain,
        };
        let stated = |length: Option<f64>| length.map_or("none".into(), |x| x.to_string());
        let mut job = input
            .into_job(scan.headers.len(), nx * ny * nt, &self.input)
            .first_round(Round::new(Plan { reader, operator }.encode()).last())
            .block(BLOCK_TRACES)
            .costs(ItemCosts::Even)
            .granule(GRANULE_COLUMNS * nt)
            .describe_output(format!("an image of {nx} x {ny} x {nt} points (see --spacing)"))
            .file(&self.input)
            .file(file_of(&self.velocity.velocity))
            .output(&output.file)
            .variant(format!("--aperture {} --antialias {}", stated(self.aperture), self.antialias))
            .parameter("the image", summary.image())
            .parameter("--velocity", velocity.identity())
            .parameter("--aperture", stated(self.aperture))
            .parameter("--trace-spacing", self.geometry.stated_spacing())
            .parameter("--antialias", self.antialias);
        // A bound makes a GPU's sums fixed-point, which one spike in the data would make coarse.
        if is_reproducible {
            job = job.bound(bound);
        }
        notes.extend([
            format!("{name}: {}", summary.traces()),
            format!("{name}: {}", summary.geometry()),
            summary.velocity(),
            format!("{}: {}", path.display(), summary.image()),
        ]);
        let warnings = warnings.iter().map(|warning| format!("{name}: {warning}"));
        job = notes.into_iter().fold(job, Job::note);
        job = warnings.chain(summary.warning(self.aperture)).fold(job, Job::warning);

        let scales = operator::scales(&scan, &survey, &image, &velocity);
        let scales = scales.into_iter().map(|scale| scale / gain).collect();
        let (text, result) = (self.text(&summary), summary.result());
        Ok((job, KirchhoffContext { output, image, scales, text, result }))
    }

    fn kernel<'a>(&'a self, input: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        Ok(Worker::new(Isa::choose()?, input))
    }

    fn finish(&self, context: KirchhoffContext, sum: &[f64]) -> Result<Value, Error> {
        if sum.par_chunks(1 << 16).any(|sums| !sums.iter().sum::<f64>().is_finite()) {
            return Err(self.explain_non_finite_image()?);
        }
        context.output.write(&context.image, &context.text, sum, &context.scales)?;
        Ok(context.result)
    }
}
