//! What a program tells hetrun about its sum.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use hetrun_core::{FixedPoint, Shape};

use crate::{Error, Kernel, RunOptions};

/// One kind of job: how to read its input, compute its terms and write its result.
///
/// Every rank and every worker is the same program with the same arguments, so each has its own
/// equal copy of the app.
pub trait App: Sync {
    /// The name in reports.
    const NAME: &'static str;

    /// What [`Self::prepare`] keeps for [`Self::finish`].
    type Context: Send;

    /// Reads and checks the input. Runs once, on the master.
    fn prepare(&self, options: &RunOptions) -> Result<(Job, Self::Context), Error>;

    /// Makes the kernel from the bytes given to [`Job::new`]. Runs in each worker, where `input`
    /// starts on a page boundary.
    fn kernel<'a>(&'a self, input: &'a [u8]) -> Result<impl Kernel + 'a, Error>;

    /// Writes the output, and returns a JSON object for stdout and the report. Runs once, on the
    /// master, inside a rayon pool over the cores that the job has there.
    fn finish(&self, context: Self::Context, sum: &[f64]) -> Result<serde_json::Value, Error>;
}

/// The dimensions and the input of one sum.
#[derive(Debug)]
pub struct Job {
    pub(crate) shape: Shape,
    pub(crate) input: Vec<u8>,
    pub(crate) fingerprint: Option<u128>,
    pub(crate) parameters: BTreeMap<String, String>,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) output_description: String,
    pub(crate) notes: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

impl Job {
    /// A sum of `items` terms for each of `outputs`. Every worker gets `input`.
    pub fn new(items: usize, outputs: usize, input: Vec<u8>) -> Self {
        let shape = Shape { items, outputs, block_items: 1, granule_outputs: 1, bound: None };
        Self {
            shape,
            input,
            fingerprint: None,
            parameters: BTreeMap::new(),
            files: Vec::new(),
            output_description: format!("an output of {outputs} values"),
            notes: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// The kernel sums this many items before it touches the output. The default is 1.
    pub fn block(mut self, items: usize) -> Self {
        self.shape.block_items = items.max(1);
        self
    }

    /// Every tile must start at a multiple of this many outputs. The default is 1.
    pub fn granule(mut self, outputs: usize) -> Self {
        self.shape.granule_outputs = outputs.max(1);
        self
    }

    /// For every output, the magnitudes of its terms add up to `bound` at most, which lies
    /// between 1e-20 and 1e30. `--reproducible` needs this, and keeps 51 bits below it.
    pub fn bound(mut self, bound: f64) -> Self {
        self.shape.bound = Some(bound);
        self
    }

    /// The bytes that identify the input in reports and checkpoints. The default is the workers'
    /// input, which may change with a parameter or with the app's version.
    pub fn fingerprint(mut self, bytes: &[u8]) -> Self {
        self.fingerprint = Some(xxhash_rust::xxh3::xxh3_128(bytes));
        self
    }

    /// A setting that the result depends on. A checkpoint made with another value is refused.
    pub fn parameter(mut self, name: &str, value: impl Display) -> Self {
        self.parameters.insert(name.into(), value.to_string());
        self
    }

    /// A file that the app reads or writes, which the report and the events must not go to.
    pub fn file(mut self, path: &Path) -> Self {
        self.files.push(path.into());
        self
    }

    /// What to call the output if it does not fit the memory, such as `a grid of 9 x 9 points`.
    pub fn describe_output(mut self, text: impl Into<String>) -> Self {
        self.output_description = text.into();
        self
    }

    /// Adds a line to show when the job starts, unless the user asked for quiet.
    pub fn note(mut self, text: impl Into<String>) -> Self {
        self.notes.push(text.into());
        self
    }

    /// Adds a warning to show when the job starts.
    pub fn warning(mut self, text: impl Into<String>) -> Self {
        self.warnings.push(text.into());
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Shape { items, outputs, bound, .. } = self.shape;
        if items == 0 || outputs == 0 {
            return Err(Error::input(format!("the job has {items} items and {outputs} outputs")));
        }
        match bound.filter(|bound| !FixedPoint::BOUNDS.contains(bound)) {
            Some(bound) => {
                Err(Error::failure(format!("the app's bound {bound:e} is out of range")))
            }
            None => Ok(()),
        }
    }
}
