//! The dimensions, the input and the settings of one sum.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hetrun_compiler::Program;
use hetrun_core::{Error, FixedPoint, ItemCosts, Reduction, Shape};

use super::extents::{Extent, Extents};
use super::input::JobInput;
use super::output_file::OutputFile;
use super::round::{self, Round};
use super::store::StoreSize;
use super::watch::WatchedFile;

/// No machine holds more sums than this, and below it no size in bytes overflows.
pub const OUTPUTS_MAX: usize = 1 << 48;

/// The dimensions and the input of one sum.
#[derive(Debug)]
pub struct Job {
    #[doc(hidden)]
    pub shape: Shape,
    pub(crate) input: JobInput,
    #[doc(hidden)]
    pub first_round: Round,
    pub(crate) rounds: u32,
    pub(crate) store: Option<StoreSize>,
    #[doc(hidden)]
    pub is_whole: bool,
    #[doc(hidden)]
    pub needs_one_kind: bool,
    /// The outputs and the rounds that the job had before its [`Self::new_start`].
    pub(crate) earlier_size: Option<(usize, u32)>,
    /// If the job's items are a user's targets in another order, the row of each.
    pub(crate) target_rows: Arc<[u32]>,
    pub(crate) fingerprint: Option<u128>,
    pub(crate) parameters: BTreeMap<String, String>,
    pub(crate) variant: Vec<String>,
    pub(crate) files: Vec<PathBuf>,
    /// Why the job must not run, though it may be planned.
    #[doc(hidden)]
    pub objection: Option<Error>,
    pub(crate) output_description: String,
    pub(crate) notes: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

impl Job {
    /// A sum of `items` terms for each of `outputs`. Every worker gets `input`.
    pub fn new(items: usize, outputs: usize, input: Vec<u8>) -> Self {
        Self {
            shape: Shape::new(items, outputs),
            input: JobInput::of_bytes(input),
            first_round: Round::new(Vec::new()).last(),
            rounds: 1,
            store: None,
            is_whole: false,
            needs_one_kind: false,
            earlier_size: None,
            target_rows: Arc::default(),
            fingerprint: None,
            parameters: BTreeMap::new(),
            variant: Vec::new(),
            files: Vec::new(),
            objection: None,
            output_description: format!("an output of {outputs} values"),
            notes: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// As [`Self::new`], with the contents of a regular file for the workers' input.
    ///
    /// Each worker maps the file and so reads only its own chunks, and it may be larger than the
    /// memory. A rank that cannot see the file gets a copy in memory. The file is watched, as by
    /// [`Self::watch`].
    pub fn from_file(items: usize, outputs: usize, path: &Path) -> Self {
        Self { input: JobInput::default(), ..Self::new(items, outputs, Vec::new()) }.watch(path)
    }

    /// The workers' input starts with `extents`, which may be larger than the memory, and the bytes of
    /// [`Self::new`] follow. Only the app's [`Self::fingerprint`] ties a checkpoint to the extents.
    ///
    /// A rank that cannot see an extent's file gets a copy on its disk. If a user's file changes, the
    /// job fails, as after [`Self::watch`].
    #[doc(hidden)]
    pub fn after(mut self, extents: Extents) -> Self {
        self.input.start_with(extents);
        self
    }

    /// The workers' input is all of a `file` that has no name. If the job `is_saved`, every byte of the
    /// file counts for its fingerprint.
    pub(crate) fn on_temporary_file(
        mut self,
        file: &Arc<File>,
        is_saved: bool,
    ) -> Result<Self, Error> {
        let read = WatchedFile::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())?;
        self.fingerprint = Some(if is_saved { read.checksum()? } else { read.stamp.samples });
        let whole =
            Extent { file: Arc::clone(file), path: None, bytes: 0..read.stamp.bytes as usize };
        Ok(self.after(Extents(vec![whole])))
    }

    /// A regular file that the result depends on, and that the workers read by themselves.
    ///
    /// If the file is written to or replaced while the job runs, the job fails, with no result and
    /// with nothing saved that was computed after the change. A checkpoint is tied to the file's
    /// contents, and to the order of these calls.
    ///
    /// A file that a command-line argument names is watched from before [`App::prepare`], so
    /// `prepare` must not write to it. Any other is watched from this call on.
    pub fn watch(mut self, path: &Path) -> Self {
        self.input.watch(path);
        self.file(path)
    }

    /// As [`Self::watch`], for a regular file that only the master reads. No other rank looks for the
    /// file, and it is the app's [`Self::fingerprint`] or parameters that tie a checkpoint to it.
    pub fn watch_on_master(mut self, path: &Path) -> Self {
        self.input.watch_on_master(path);
        self.file(path)
    }

    /// Gives the job the shape and the rounds of a user's `program`, with these `constants`.
    #[doc(hidden)]
    pub fn for_program(mut self, program: &Program, constants: &[u8]) -> Self {
        self.target_rows = program.target_rows(constants).into();
        self.shape = program.shape(self.shape.items);
        self.is_whole = program.needs_whole_output();
        self.variant.extend(program.variants());
        let round = Round::new(Vec::new()).item_outputs(self.shape.item_outputs);
        match program.has_two_rounds() {
            true => self.rounds(2).first_round(round),
            false => self.first_round(round.last()),
        }
    }

    /// The job begins with this round, and [`App::next_round`] gives each of the others. The
    /// default is a single round with no state.
    pub fn first_round(mut self, round: Round) -> Self {
        self.shape.item_outputs = round.header.item_outputs;
        self.first_round = round;
        self
    }

    /// As [`Self::first_round`], for a job that an earlier release began in another way. The job
    /// grows to so many `outputs`, and by so many `rounds`, so call this after [`Self::rounds`].
    ///
    /// The job's parameters must determine `round`, which is no part of the job's identity. A
    /// checkpoint of the earlier release therefore continues from its saved round.
    #[doc(hidden)]
    pub fn new_start(mut self, mut round: Round, outputs: usize, rounds: u32) -> Self {
        // This keeps out the sums of the earlier release's first round.
        round.header.state_fingerprint = round::fingerprint(&round.state);
        self.earlier_size = Some((self.shape.outputs, self.rounds));
        self.resize(outputs, self.rounds.saturating_add(rounds));
        self.first_round(round)
    }

    pub(crate) fn resize(&mut self, outputs: usize, rounds: u32) {
        (self.shape.outputs, self.rounds) = (outputs, rounds);
        if self.is_whole {
            self.shape.granule_outputs = outputs;
        }
    }

    /// The most rounds that the job is expected to take, for showing its progress. The default is 1.
    pub fn rounds(mut self, count: u32) -> Self {
        self.rounds = count.max(1);
        self
    }

    /// The kernel always gets the whole output as its tile, and threads divide the items. This
    /// suits a kernel that finds out where each item goes, as for a histogram.
    pub fn whole_output(mut self) -> Self {
        (self.is_whole, self.shape.granule_outputs) = (true, self.shape.outputs.max(1));
        self
    }

    /// The job trains a [`Model`](hetrun_device::Model), and has a [`Store`] of so many `values` that
    /// [`App::next_round`] changes. The first `shared_values` are the weights that the devices see.
    ///
    /// Checkpoints hold the store between two rounds, and no sums. With offload, the store and the
    /// sums lie on disk. So [`App::finish`] gets no sum. The job has a whole output.
    pub fn store(mut self, values: usize, shared_values: usize) -> Self {
        self.store = Some(StoreSize { values, shared_values });
        (self.shape.store_values, self.shape.weight_values) = (values, shared_values.min(values));
        self.whole_output()
    }

    /// The job runs a [`Model`](hetrun_device::Model) that takes up to so many `items` in a pass. Each chunk
    /// costs a copy of every layer, so chunks are made this large where they can be.
    pub fn passes(mut self, items: usize) -> Self {
        self.shape.pass_items = items.max(1);
        self.whole_output()
    }

    /// As [`Self::passes`], for a model that takes longer passes on a GPU.
    pub fn gpu_passes(mut self, items: usize) -> Self {
        self.shape.gpu_pass_items = items.max(1);
        self.whole_output()
    }

    /// Keeps the least or the greatest of each output's terms, in place of their sum.
    pub fn reduction(mut self, reduction: Reduction) -> Self {
        self.shape.fold.reduction = reduction;
        self
    }

    /// The kernel gives other bits on other kinds of device, as one that calls `cos` does. With
    /// `--reproducible` the job then keeps to one kind, and so does its checkpoint.
    pub fn one_kind_of_device(mut self) -> Self {
        self.needs_one_kind = true;
        self
    }

    /// The kernel sums this many items before it touches the output. The default is 1.
    pub fn block(mut self, items: usize) -> Self {
        self.shape.block_items = items.max(1);
        self
    }

    /// What is known about the time that items take. The default suits any app.
    #[doc(hidden)]
    pub fn costs(mut self, costs: ItemCosts) -> Self {
        self.shape.costs = costs;
        self
    }

    /// Every tile must start at a multiple of this many outputs. The default is 1.
    pub fn granule(mut self, outputs: usize) -> Self {
        if !self.is_whole {
            self.shape.granule_outputs = outputs.max(1);
        }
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

    /// Something that changes what a pair costs, such as a model or a precision. A job takes its
    /// warm start and its plan only from runs with the same variant. Each call adds to it.
    pub fn variant(mut self, value: impl Display) -> Self {
        self.variant.push(value.to_string());
        self
    }

    /// A file that the app reads or writes, which the report and the events must not go to.
    pub fn file(mut self, path: &Path) -> Self {
        self.files.push(path.into());
        self
    }

    /// As [`Self::file`], for a file that the app will write. The job is refused if the file has a
    /// [default name](OutputFile::with_default_name) that is taken.
    pub fn output(mut self, file: &OutputFile) -> Self {
        self.objection = self.objection.or(file.check_name().err());
        self.file(file.path())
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

    pub(crate) fn check_round(&self, round: &Round) -> Result<(), Error> {
        match round.header.item_outputs {
            1.. if self.store.is_some() => {
                Err(Error::failure("the app has item outputs and a store"))
            }
            1.. if !self.is_whole => {
                Err(Error::failure("the app has item outputs, but no whole output"))
            }
            per_item if per_item.saturating_mul(self.shape.items) > OUTPUTS_MAX => {
                Err(Error::input(format!("{per_item} outputs for each item are too many")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Shape { items, outputs, bound, .. } = self.shape;
        if items == 0 || outputs == 0 {
            return Err(Error::input(format!("the job has {items} items and {outputs} outputs")));
        }
        if !self.shape.fold.reduction.is_plain() {
            return Err(Error::input(
                "an app's reduction must be the sum, the minimum or the maximum",
            ));
        }
        self.check_round(&self.first_round)?;
        match bound.filter(|bound| !FixedPoint::BOUNDS.contains(bound)) {
            Some(bound) => {
                Err(Error::failure(format!("the app's bound {bound:e} is out of range")))
            }
            None => Ok(()),
        }
    }
}
