//! The options that say what a kernel gives, and the files that it is written to.

use std::path::{Path, PathBuf};

use hetrun::{Error, Reduction};
use hetrun_compiler::{Outcome, Precision, Program, Request};
use serde_json::{Value, json};

use crate::formats::{Number, Output};

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Results {
    /// The result
    #[arg(short, long, value_name = "OUT.npy|OUT.csv")]
    output: PathBuf,

    /// term() fills out[0] to out[V-1], in place of returning one value
    #[arg(long, value_name = "V")]
    values: Option<usize>,

    /// Write each two values as a complex number; --values is then 2 by default
    #[arg(long)]
    complex: bool,

    /// What becomes of an output's terms: sum, min, max, smallest:K, largest:K, logsumexp or softmax
    #[arg(long, value_name = "HOW", default_value = "sum")]
    reduce: Reduction,

    /// Write the row number of the item behind each term that is kept
    #[arg(long, value_name = "FILE")]
    indices: Option<PathBuf>,
}

/// The files, which have been found writable.
pub struct Files {
    values: Output,
    indices: Option<Output>,
}

impl Results {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        [&*self.output].into_iter().chain(self.indices.as_deref())
    }

    pub fn open(&self, inputs: &[&Path]) -> Result<Files, Error> {
        let values = Output::new(&self.output, inputs)?;
        let indices = self.indices.as_deref().map(|path| Output::new(path, inputs)).transpose()?;
        match indices.as_ref().is_some_and(|indices| indices.is_same_as(&values)) {
            true => Err(Error::input("--indices and -o name the same file")),
            false => Ok(Files { values, indices }),
        }
    }

    /// Puts these options into a `request`.
    pub fn add_to(&self, request: Request) -> Result<Request, Error> {
        let weights = usize::from(self.reduce == Reduction::Softmax);
        let values = self.values.or(self.complex.then_some(weights + 2));
        if self.complex && !matches!(self.reduce, Reduction::Sum | Reduction::Softmax) {
            Err(Error::input("--complex goes with --reduce sum or softmax only"))
        } else if self.complex && values.is_some_and(|count| count % 2 != weights) {
            let kind = ["even", "odd, since out[0] is the weight"][weights];
            Err(Error::input(format!("with --complex, --values must be {kind}")))
        } else {
            let has_indices = self.indices.is_some();
            Ok(Request { values, reduction: self.reduce, has_indices, ..request })
        }
    }

    /// Writes the `outcome`, warns of what is doubtful in it, and returns its summary.
    pub fn write(
        &self,
        files: &Files,
        program: &Program,
        items: usize,
        Outcome { values, indices, outside }: Outcome<'_>,
        has_fast_math: bool,
    ) -> Result<Value, Error> {
        let (outputs, precision) = (program.outputs(), program.precision());
        let columns = program.columns() / if self.complex { 2 } else { 1 };
        let is_table = if self.complex { columns > 1 } else { program.has_columns() };
        let shape = &[outputs, columns][..1 + usize::from(is_table)];
        let number = match (precision, self.complex) {
            (Precision::F32, false) => Number::F32,
            (Precision::F64, false) => Number::F64,
            (Precision::F32, true) => Number::C64,
            (Precision::F64, true) => Number::C128,
        };
        if let Some(file) = &files.indices {
            let indices: Vec<f64> = indices.into_iter().map(|index| index as f64).collect();
            file.write(shape, &indices, Number::I64)?;
        }
        files.values.write(shape, &values, number)?;

        let written = || values.iter().map(|value| precision.round(*value));
        let not_finite = written().filter(|value| !value.is_finite()).count();
        // Infinity is how the other reductions say that there was no pair.
        let (doubtful, what) = match self.reduce {
            Reduction::Sum => (not_finite, "not finite"),
            _ => (written().filter(|value| value.is_nan()).count(), "NaN"),
        };
        let largest = values.iter().fold(0.0, |most, value| value.abs().max(most));
        let bound = program.bound().filter(|_| program.is_plain_sum());
        if doubtful > 0 {
            let hint = match self.reduce {
                Reduction::Softmax => ", as is the softmax of no pairs",
                Reduction::Sum if has_fast_math => "; if they should be, leave out --fast-math",
                _ => "",
            };
            eprintln!("hetrun: warning: {doubtful} of the outputs are {what}{hint}");
        } else if let Some(bound) = bound.filter(|bound| largest < bound * 1e-9) {
            eprintln!(
                "hetrun: warning: sums are rounded to about {:.0e}, and the largest is {largest:.1e}; lower --bound",
                bound * 1e-15
            );
        }
        let mut summary = json!({"items": items, "outputs": outputs, "not_finite": not_finite});
        if program.is_scatter() {
            summary["outside"] = json!(outside);
        }
        Ok(summary)
    }
}
