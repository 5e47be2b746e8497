//! `hetrun kernel`: a user's own sum, from one C file, on every device.

mod gather;
mod input;
mod precision;
mod reals;
mod resume;
mod tables;

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use hetrun::{App, Error, ItemCosts, Job, Kernel, RunOptions};
use hetrun_compiler::{
    Caller, Checked, Outcome, Parameter, Precision, Program, Request, Rows, SOURCE_BYTES_MAX,
};
use serde_json::{Value, json};

use self::input::Unpacked;
use self::reals::Reals;
use self::tables::Tables;
use crate::arguments::cannot_read;
use crate::formats::text::Lines;
use crate::formats::{Number, Output};

/// Runs your own sum, written in C, on every device
#[derive(Debug, clap::Args)]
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

    /// The result
    #[arg(short, long, value_name = "OUT.npy|OUT.csv")]
    output: PathBuf,

    /// A constant for the source: 2.0 is a real, 2L an integer, and 2 either; may be repeated
    #[arg(long = "param", value_name = "NAME=VALUE")]
    parameters: Vec<Parameter>,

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
    output: Output,
    program: Program,
    items: usize,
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
        Ok(Request {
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
        })
    }
}

impl App for UserKernel {
    const NAME: &'static str = "kernel";

    type Context = KernelContext;

    fn prepare(&self, options: &RunOptions) -> Result<(Job, KernelContext), Error> {
        let files: Vec<&Path> = [&*self.file].into_iter().chain(self.tables.files()).collect();
        let output = Output::new(&self.output, &files)?;
        let mut request = self.request(options)?;
        hetrun_compiler::check_source(&request)?;
        let input = self.tables.read(self.precision, self.outputs.is_none())?;
        request.items = input.items.shape();
        request.targets = input.targets.as_ref().map(Reals::shape);
        let _limited = input.items.within_limit(options);
        let Checked { program, warnings } =
            hetrun_compiler::check(&request, input.items.bytes(), input.target_bytes())?;
        let program = resume::fit_to_checkpoint(program, &request, options)?;

        let items = input.items.rows;
        let mut job = input
            .into_job(items, program.sums(), &program)
            .block(program.block_items())
            .costs(ItemCosts::UnevenItems)
            .one_kind_of_device()
            .file(&self.output);
        job = files.iter().fold(job, |job, file| job.file(file));
        job = program.identity().iter().fold(job, |job, (name, value)| job.parameter(name, value));
        job = program.variants().iter().fold(job, Job::variant);
        job = program.bound().into_iter().fold(job, Job::bound);
        job = warnings.into_iter().fold(job, Job::warning);
        if program.is_scatter() {
            job = job.whole_output();
        }
        Ok((job, KernelContext { output, program, items }))
    }

    fn kernel<'a>(&'a self, input: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        let Unpacked { program, items, targets, .. } = Unpacked::new(input)?;
        program.load()?.into_kernel(items, targets)
    }

    fn finish(&self, context: KernelContext, sum: &[f64]) -> Result<Value, Error> {
        let KernelContext { output, program, items } = context;
        let Outcome { outputs: sum, outside } = program.outcome(sum);
        let (number, is_finite): (_, fn(f64) -> bool) = match self.precision {
            Precision::F32 => (Number::F32, |value| (value as f32).is_finite()),
            Precision::F64 => (Number::F64, f64::is_finite),
        };
        output.write(&[sum.len()], sum, number)?;
        let not_finite = sum.iter().filter(|value| !is_finite(**value)).count();
        let largest = sum.iter().fold(0.0, |most, value| value.abs().max(most));
        if not_finite > 0 {
            let hint =
                if self.fast_math { "; if they should be, leave out --fast-math" } else { "" };
            eprintln!("hetrun: warning: {not_finite} of the outputs are not finite{hint}");
        } else if let Some(bound) = program.bound().filter(|bound| largest < bound * 1e-9) {
            eprintln!(
                "hetrun: warning: sums are rounded to about {:.0e}, and the largest is {largest:.1e}; lower --bound",
                bound * 1e-15
            );
        }
        let mut result = json!({"items": items, "outputs": sum.len(), "not_finite": not_finite});
        if program.is_scatter() {
            result["outside"] = json!(outside);
        }
        Ok(result)
    }
}
