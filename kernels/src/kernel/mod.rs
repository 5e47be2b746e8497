//! `hetrun kernel`: a user's own sum, from one C file, on every device.

mod gather;
mod input;
mod precision;
mod reals;
mod results;
mod resume;
mod run_time;
mod tables;

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use hetrun::{App, Error, Job, Kernel, Round, RoundResult, RunOptions};
use hetrun_compiler::{
    Bound, Caller, Checked, Outcome, Parameter, Precision, Program, Request, Rows, SOURCE_BYTES_MAX,
};
use serde_json::Value;

use self::input::Unpacked;
use self::reals::Reals;
use self::results::{Files, Results};
use self::run_time::RunTimeOptions;
use self::tables::Tables;
use crate::arguments::cannot_read;
use crate::formats::text::Lines;

const FORMS: &str = "\
The file defines one of these, and output j reduces the terms of all items:
  real term(const real *item, long j)                      with --outputs
  real term(const real *item, const real *target)          with --targets, whose row j it gets
  real term(const real *item, const real *target, long j)  with both, for every pair
  void term(..., real *out)                                any of those, with --values
  void scatter(const real *item, Sums sums)                with --outputs; calls add(sums, j, value)
  void scatter(const real *item, const real *target, Sums sums)   with both, for every pair

The distances from each point to its 10 nearest others:
  cat > distance.c <<'END'
  real term(const real *item, const real *target) {
      if (ITEM_INDEX == TARGET_INDEX) return INFINITY;
      return hypot(item[0] - target[0], item[1] - target[1]);
  }
END
  hetrun kernel distance.c --input points.npy --targets points.npy \\
      --reduce smallest:10 --indices rows.npy -o distances.npy";

/// Runs your own sum, written in C, on every device
#[derive(Debug, clap::Args)]
#[command(after_help = FORMS)]
pub struct UserKernel {
    /// C source that defines term() or scatter()
    #[arg(value_name = "FILE")]
    file: PathBuf,

    #[command(flatten)]
    tables: Tables,

    /// The number of outputs
    #[arg(long, value_name = "N", required_unless_present = "targets")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1 << 48))]
    outputs: Option<u64>,

    #[command(flatten)]
    results: Results,

    /// A constant for the source: 2.0 is a real, 2L an integer, and 2 either; may be repeated
    #[arg(long = "param", value_name = "NAME=VALUE")]
    parameters: Vec<Parameter>,

    #[command(flatten)]
    run_time: RunTimeOptions,

    /// The type of `real`, and of the output
    #[arg(long, default_value = "f64", value_parser = precision())]
    precision: Precision,

    /// Use the C library's scalar math functions on the CPU, at a cost in speed
    #[arg(long)]
    strict_math: bool,

    /// Let the compiler reorder and approximate a term's operations, and assume no NaN or infinity
    #[arg(long, conflicts_with = "strict_math")]
    fast_math: bool,

    /// For --reproducible: the most that the sizes of one output's terms add up to
    #[arg(long, value_name = "B", value_parser = bound)]
    bound: Option<f64>,
}

fn bound(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|bound| (1e-20..=1e30).contains(bound))
        .ok_or("expected a number from 1e-20 to 1e30")
}

fn precision() -> impl TypedValueParser<Value = Precision> {
    let named = |name: String| if name == "f32" { Precision::F32 } else { Precision::F64 };
    PossibleValuesParser::new(["f32", "f64"]).map(named)
}

/// What the master needs to write the result.
pub struct KernelContext {
    files: Files,
    program: Program,
    items: usize,
    /// Those of the latest round.
    constants: Vec<u8>,
    /// The result, if it is made of item outputs, which only the round's result has.
    outcome: Option<Outcome<'static>>,
}

/// The file's text, or enough of a longer file for the compiler to refuse it.
fn read_source(path: &Path) -> Result<String, Error> {
    let (name, mut text) = (path.display(), String::new());
    let mut lines = Lines::open(path).map_err(cannot_read(path))?;
    // The compiler counts a no-break space, which has two bytes, as one.
    while text.len() <= 3 * SOURCE_BYTES_MAX {
        match lines.next_line() {
            Ok(Some(line)) => text.extend([line.text, "\n"]),
            Ok(None) => break,
            Err(error) => return Err(error.at(format_args!("{name}:{}", lines.number()))),
        }
    }
    Ok(text)
}

impl UserKernel {
    /// The request, but for the shapes of its rows.
    fn request(&self, options: &RunOptions) -> Result<Request, Error> {
        self.results.add_to(self.run_time.add_to(Request {
            name: self.file.display().to_string(),
            text: read_source(&self.file)?,
            parameters: self.parameters.clone(),
            precision: self.precision,
            strict_math: self.strict_math,
            fast_math: self.fast_math,
            is_reproducible: options.is_reproducible(),
            bound: self.bound,
            outputs: self.outputs.map(|count| count as usize),
            items: Rows::default(),
            targets: self.tables.has_targets().then(Rows::default),
            caller: Caller::Command,
            ..Request::default()
        }))
    }
}

impl App for UserKernel {
    const NAME: &'static str = "kernel";

    type Context = KernelContext;

    fn prepare(&self, options: &RunOptions) -> Result<(Job, KernelContext), Error> {
        let tables = self.tables.files().chain(self.run_time.files());
        let inputs: Vec<&Path> = [&*self.file].into_iter().chain(tables).collect();
        let files = self.results.open(&inputs)?;
        let mut request = self.request(options)?;
        let are_numbered = hetrun_compiler::check_source(&request)?;
        let arrays = self.run_time.read(&mut request.run_time.arrays, self.precision, options)?;
        let input = self.tables.read(self.precision, are_numbered)?;
        request.items = input.items.shape();
        request.targets = input.targets.as_ref().map(Reals::shape);
        let release = || [&input.items].into_iter().chain(&input.targets).for_each(Reals::release);
        let Checked { program, warnings } = hetrun_compiler::check_mapped(
            &request,
            input.items.bytes(),
            input.target_bytes(),
            &release,
        )?;
        let program = resume::fit_to_checkpoint(program, &request, options)?;
        let sorting_bytes = program.sorting_bytes(input.items.rows);
        options.check_memory("sorting both tables for --cutoff", sorting_bytes)?;
        let targets = request.targets.as_ref().map_or("", |rows| &rows.name);
        let rows = [(&*request.items.name, input.items.bytes()), (targets, input.target_bytes())];
        let Bound { constants, sorted, identity } = program.bind(&request.run_time, rows)?;

        let items = input.items.rows;
        let mut job = input.into_job(&program, &constants, sorted).one_kind_of_device();
        if program.has_cutoff() || program.sums() > program.outputs() + 1 {
            let tables = if program.has_cutoff() { ", with both tables," } else { "" };
            let (rows, columns) = (program.outputs(), program.columns());
            job = job.describe_output(format!("a result of {rows} x {columns} values{tables}"));
        }
        job = inputs.into_iter().chain(self.results.paths()).fold(job, Job::file);
        let identity = program.identity().into_iter().chain(identity);
        job = identity.fold(job, |job, (name, value)| job.parameter(&name, value));
        job = request.run_time.cutoff.into_iter().fold(job, Job::variant);
        job = arrays.iter().fold(job, |job, table| table.remark(job));
        job = warnings.into_iter().fold(job, Job::warning);
        Ok((job, KernelContext { files, program, items, constants, outcome: None }))
    }

    fn kernel<'a>(&'a self, input: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        let Unpacked { program, items, targets, constants } = Unpacked::new(input)?;
        program.load()?.into_kernel([items, targets, constants])
    }

    fn next_round(
        &self,
        KernelContext { program, constants, outcome, .. }: &mut KernelContext,
        result: RoundResult<'_>,
    ) -> Result<Option<Round>, Error> {
        if program.has_item_outputs() {
            *outcome = Some(program.outcome(constants, &[], result.item_outputs));
        } else if program.has_two_rounds() && result.number == 1 {
            return Ok(Some(Round::new(program.peaks(result.sum)).last()));
        } else if program.has_two_rounds() {
            *constants = program.with_peaks(constants, result.state);
        }
        Ok(None)
    }

    fn finish(&self, context: KernelContext, sum: &[f64]) -> Result<Value, Error> {
        let KernelContext { files, program, items, constants, outcome } = context;
        let outcome = outcome.unwrap_or_else(|| program.outcome(&constants, sum, &[]));
        self.results.write(&files, &program, items, outcome, self.fast_math)
    }
}
