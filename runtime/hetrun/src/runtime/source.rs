//! A sum from source: its program, its run-time values, and its one or two rounds.

use hetrun_compiler::{Bound, Outcome, Program, interruptible};
use hetrun_core::{Error, Fold, cannot};
use hetrun_engine::job::description::Job;
use hetrun_engine::job::round;
use hetrun_engine::master::plan;
use hetrun_engine::os::caller;
use hetrun_engine::os::shared_buffer::SharedBuffer;
use hetrun_engine::rank::room;
use hetrun_engine::worker::source_kernel::SourceKernel;

use super::{Agreed, Runtime};
use crate::call::context::Computation;
use crate::call::programs::{Ready, table_names};
use crate::call::rows::{BoundBuffers, KEPT_BYTES_MAX, TableRole, Transfer};
use crate::call::settings::Settings;
use crate::chunk::Value;
use crate::totals::Totals;

/// Constants of up to this size fit the buffer that a runtime always has.
const SMALL_BYTES: usize = 4096;

/// Copies `bytes` to where a worker can map them.
fn share(bytes: &[u8], place: &mut Option<SharedBuffer>) -> Result<(), Error> {
    if !place.as_mut().is_some_and(|buffer| buffer.try_resize(bytes.len())) {
        room::check_room("the sum's arrays and cells", bytes.len())?;
        *place = Some(SharedBuffer::new(bytes.len()).map_err(cannot("create shared memory"))?);
    }
    place.iter_mut().for_each(|buffer| buffer.bytes_mut().copy_from_slice(bytes));
    Ok(())
}

/// A sum whose rounds can begin.
struct Prepared<'a> {
    sum: Agreed<'a>,
    ready: &'a Ready,
    /// The items and the targets.
    rows: (&'a SharedBuffer, Option<&'a SharedBuffer>),
    bound: Bound,
    buffers: &'a mut BoundBuffers,
}

impl Runtime {
    pub(super) fn run_source<T: Value>(&mut self, sum: Agreed<'_>) -> Result<Totals<T>, Error> {
        let Agreed { settings, agreement, cluster, .. } = sum;
        let mut fetch = |role, rows, table| {
            self.transfers
                .for_workers(&mut self.context.comm, &Transfer { role, rows, table, cluster })
        };
        let items = fetch(TableRole::Items, &settings.items, &agreement.items)?;
        let targets = match settings.targets.as_ref().zip(agreement.targets.as_ref()) {
            Some(_) if settings.has_one_array() => Some(items.clone()),
            Some((rows, table)) => Some(fetch(TableRole::Targets, rows, table)?),
            None => None,
        };
        let rows = [items.bytes(), targets.as_ref().map_or(&[], |buffer| buffer.bytes())];
        let ready = self.programs.get(&mut self.context, settings, agreement, rows)?;
        if let bytes @ 1.. = ready.program.sorting_bytes(agreement.items.count) {
            const WHAT: &str = "sorting the rows for the cut-off";
            let on_node = |node: usize| bytes as f64 * cluster.hosts[node].ranks.len() as f64;
            room::check_nodes(cluster, WHAT, on_node)?;
            self.context.comm.agree(room::check_room(WHAT, bytes))?;
        }
        let named = [0, 1].map(|table| (table_names(settings)[table], rows[table]));
        let run_time = &settings.source_options.run_time;
        let bind = || ready.program.bind(run_time, named);
        // All ranks have the same rows and values. Only the sorting is long enough to be interrupted.
        let bound = match ready.program.has_cutoff() {
            true => self.context.comm.agree(interruptible(caller::check_interrupt, bind))?,
            false => bind()?,
        };
        let is_wanted = self.rank() == 0 || !settings.is_for_root;
        let values = ready.program.outputs() * ready.program.columns();
        if !ready.program.is_plain_sum() && room::is_checked(values) {
            // The stored words, twice over, and the values, their indices and their copy as `T`.
            let words = 2 * ready.program.shape(agreement.items.count).values() + 3 * values;
            let bytes = if is_wanted { words.saturating_mul(size_of::<f64>()) } else { 1 };
            self.context.comm.agree(room::check_room("the result", bytes))?;
        }
        if agreement.is_empty() {
            let settings = &stored_as(settings, values);
            self.make_room::<T>(settings, agreement, cluster, None)?;
            return Ok(if is_wanted {
                totals(ready.program.empty_outcome())
            } else {
                totals(Outcome::default())
            });
        }
        let mut buffers = std::mem::take(&mut self.bound);
        if buffers[0].is_none() {
            self.context.comm.agree(share(&[0; SMALL_BYTES], &mut buffers[0]))?;
        }
        let rows = (&*items, targets.as_deref());
        let prepared = &mut Prepared { sum, ready: &ready, rows, bound, buffers: &mut buffers };
        let result = self.run_rounds(prepared, is_wanted);
        // What is kept must be the same on all ranks.
        if result.is_ok() {
            self.bound =
                buffers.map(|buffer| buffer.filter(|it| it.bytes().len() <= KEPT_BYTES_MAX));
        } else {
            self.context.pool.own.iter().for_each(|device| device.worker.end_late_worker());
        }
        result
    }

    fn run_rounds<T: Value>(
        &mut self,
        prepared: &mut Prepared<'_>,
        is_wanted: bool,
    ) -> Result<Totals<T>, Error> {
        let (program, Agreed { settings, agreement, .. }) = (&prepared.ready.program, prepared.sum);
        let mut job = job(program, agreement.items.count, &prepared.bound);
        if program.is_plain_sum() {
            let settings = stored_as(settings, program.outputs() * program.columns());
            return self.run_round(prepared, &job, &settings);
        }
        let settings = stored_as(settings, job.shape.values());
        let last_fold = job.shape.fold_in(2);
        if std::mem::take(&mut job.shape.finds_peaks) {
            let for_all = Settings { is_for_root: false, ..settings.clone() };
            let peaks = program.peaks(&self.run_round(prepared, &job, &for_all)?.outputs);
            prepared.bound.constants = program.with_peaks(&prepared.bound.constants, &peaks);
            job.shape.fold = last_fold;
            job = job.parameter("the peaks", round::fingerprint(&peaks));
        }
        let stored: Vec<f64> = self.run_round(prepared, &job, &settings)?.outputs;
        Ok(totals(match stored.split_at_checked(job.shape.outputs).filter(|_| is_wanted) {
            Some((sums, of_items)) => program.outcome(&prepared.bound.constants, sums, of_items),
            None => Outcome::default(),
        }))
    }

    /// Gives the first so many stored words as `settings` has outputs.
    fn run_round<T: Value>(
        &mut self,
        Prepared { sum, ready, rows, bound, buffers }: &mut Prepared<'_>,
        job: &Job,
        settings: &Settings<'_>,
    ) -> Result<Totals<T>, Error> {
        let is_large = bound.constants.len() > SMALL_BYTES || bound.sorted.is_some();
        let parts = [&bound.constants].into_iter().chain(bound.sorted.iter().flatten());
        let shared = parts.zip(&mut **buffers).try_for_each(|(bytes, place)| share(bytes, place));
        // Ranks may differ in their room, but agreeing would slow the shortest sums.
        if is_large {
            self.context.comm.agree(shared)?;
        }
        let [Some(constants), sorted @ ..] = &**buffers else {
            unreachable!("it has just been made")
        };
        let (items, targets) = match sorted {
            [Some(items), Some(targets)] if bound.sorted.is_some() => (items, Some(targets)),
            _ => *rows,
        };
        let Ready { program, encoded, worker } = *ready;
        let kernel = SourceKernel { program: encoded, constants, items, targets };
        let layout = plan::layout(job, &self.context.options, sum.cluster, None)?;
        let computation = Computation::Source { program, kernel, worker };
        let sum = Agreed { settings, ..*sum };
        Ok(self.collect(sum, job, layout, items.bytes(), computation)?.close_for(program))
    }
}

/// Each round is a job of its own here.
fn job(program: &Program, items: usize, bound: &Bound) -> Job {
    let mut job = Job::new(items, program.outputs() * program.columns(), Vec::new())
        .for_program(program, &bound.constants);
    job.first_round = job.first_round.last();
    bound.identity.iter().fold(job, |job, (name, value)| job.parameter(name, value))
}

/// The sum as one of so many plain `outputs`.
fn stored_as<'a>(settings: &Settings<'a>, outputs: usize) -> Settings<'a> {
    Settings { outputs, fold: Fold::default(), source_options: Default::default(), ..*settings }
}

fn totals<T: Value>(Outcome { values, indices, .. }: Outcome<'_>) -> Totals<T> {
    let outputs = values.iter().map(|value| T::from_wide(value.to_bits())).collect();
    Totals { outputs, indices, item_outputs: Vec::new(), outside: 0 }
}
