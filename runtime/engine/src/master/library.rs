//! The master's part in a library call, which has one round and no app.

use std::time::Instant;

use hetrun_core::Error;
use hetrun_core::timeline::Activity;
use serde_json::json;

use super::coordinator::{Coordinator, Setup};
use super::ending::{Deadline, Outcome, Stop, status_of};
use super::library_records;
use super::profile::Moments;
use crate::checkpoint::generation::{Checkpoint, JobWork};
use crate::job::description::Job;
use crate::job::options::RunOptions;
use crate::os::halt::into_error;
use crate::protocol::Down;
use crate::rank::reduce::StoredResult;
use crate::records::history::folder::HistoryFolder;
use crate::records::history::profile::{Profile, Subject};
use crate::records::history::session::History;
use crate::records::trace::timeline::Timeline;

/// One sum of a library's caller.
pub struct LibrarySum<'a> {
    pub name: &'a str,
    pub job: &'a Job,
    pub work: JobWork<'a>,
    /// Each device's items a second, if earlier calls have shown them.
    pub rates: &'a [f64],
    pub checkpoint: Option<Checkpoint>,
    pub deadline: &'a Deadline,
    /// Refuses a result, as it is stored.
    pub check: &'a dyn Fn(&[f64]) -> Result<(), Error>,
}

/// How such a sum has ended, unless it has failed.
pub enum SumOutcome {
    /// With its result, and each device's items a second.
    Done(StoredResult, Vec<f64>),
    Stopped(Stop),
}

/// Computes `sum`, and then lets the other ranks go on.
pub fn run(setup: Setup<'_, '_>, sum: LibrarySum<'_>) -> Result<SumOutcome, Error> {
    let options = setup.options;
    // Only the first of many like calls is worth a file, and only if the caller has asked.
    let folder = options.history.clone().filter(|_| sum.rates.is_empty()).map(HistoryFolder::at);
    let history = folder.map(|folder| {
        let subject = Subject::new(sum.name, sum.job, &sum.work.layout, options);
        (History::open(folder, &subject), subject)
    });
    let mut coordinator = Coordinator::new(setup, sum.work);
    coordinator.failures.target_rows = sum.job.target_rows.clone();
    let finished = compute(&mut coordinator, sum, options, history);
    (1..coordinator.comm.size()).for_each(|rank| coordinator.comm.send_down(rank, Down::Leave));
    finished
}

fn compute(
    coordinator: &mut Coordinator<'_, '_>,
    sum: LibrarySum<'_>,
    options: &RunOptions,
    mut history: Option<(History, Subject)>,
) -> Result<SumOutcome, Error> {
    let (layout, started) = (sum.work.layout, Instant::now());
    let (items, units) = (layout.shape.items as f64, layout.units() as f64);
    for (device, rate) in sum.rates.iter().enumerate().filter(|known| *known.1 > 0.0) {
        coordinator.master.assume_rate(device, rate * units / items);
    }
    let devices = coordinator.cluster.devices.iter().enumerate();
    let gpus = devices.filter(|(_, device)| device.spec.gpu.is_some());
    gpus.for_each(|(id, _)| coordinator.master.expect_earlier_items(id));
    let devices = coordinator.cluster.devices.len();
    coordinator.timeline =
        Timeline::begin(coordinator.comm, options, devices, started).map_err(into_error)?;
    history.iter_mut().for_each(|(history, subject)| coordinator.warm_up(history, subject));
    sum.checkpoint
        .map(|checkpoint| coordinator.adopt(checkpoint))
        .transpose()
        .map_err(into_error)?;
    coordinator.enter(Activity::Round);
    let stop = coordinator.run_round(sum.deadline);
    coordinator.dismiss(&stop).map_err(into_error)?;
    let finished = stop.and_then(|stop| match stop {
        Some(stop) => Ok(SumOutcome::Stopped(stop)),
        None => {
            coordinator.enter(Activity::Reduce);
            let result = coordinator.collect(false).map_err(into_error)?;
            (sum.check)(result.values())?;
            Ok(SumOutcome::Done(result, measure_rates(coordinator, items)))
        }
    });
    let outcome = match &finished {
        Ok(SumOutcome::Done(..)) => Ok(None),
        Ok(SumOutcome::Stopped(stop)) => Ok(Some(stop.clone())),
        Err(error) => Err(error.clone()),
    };
    if let Some((history, subject)) = history {
        let profile =
            Profile::measure(subject, coordinator, Moments { started, reduced: None }, &outcome);
        history
            .record(profile)
            .unwrap_or_else(|cause| coordinator.console.warn(&cause.to_string()));
    }
    library_records::write(coordinator, options, (sum.name, &layout), started, &outcome)
        .unwrap_or_else(|cause| coordinator.console.warn(&cause.to_string()));
    coordinator.record_call(sum.name, &outcome);
    finished
}

impl Coordinator<'_, '_> {
    /// Notes the end of the library call `name`, in the event log and in its checkpoint.
    pub(super) fn record_call(&mut self, name: &str, outcome: &Outcome) {
        let status = status_of(outcome);
        let shares: Vec<f64> = self.records.iter().map(|record| record.totals.share).collect();
        let fields = json!({"name": name, "state": status.state, "shares": shares});
        self.log.record("sum_finished", fields);
        self.checkpoint.take().map(|checkpoint| checkpoint.close(status));
    }
}

/// A device that had no turn is taken to be like the others, until a short sum measures it. A GPU that
/// is still starting gets a rate that earns it no unit, and creeps up to one in some twenty short sums.
fn measure_rates(coordinator: &Coordinator<'_, '_>, items: f64) -> Vec<f64> {
    let measure = |id: usize| {
        let share = coordinator.records[id].totals.share;
        (share > 0.0).then(|| share * items / coordinator.busy_s(id).max(1e-9))
    };
    let measured: Vec<_> = (0..coordinator.records.len()).map(measure).collect();
    let mean =
        measured.iter().flatten().sum::<f64>() / measured.iter().flatten().count().max(1) as f64;
    let rate = |(id, rate): (usize, Option<f64>)| match rate {
        _ if coordinator.is_retired(id) => 0.0,
        None if coordinator.master.is_joining(id) => 0.4 * mean / items,
        _ => rate.unwrap_or(mean),
    };
    let rates: Vec<f64> = measured.into_iter().enumerate().map(rate).collect();
    // Devices that had only cheap items would promise a short sum, although one item was long.
    let longest_s = (0..rates.len()).map(|id| coordinator.busy_s(id)).fold(1e-9, f64::max);
    let scale = (2.0 * items / longest_s / rates.iter().sum::<f64>()).min(1.0);
    rates.into_iter().map(|rate| scale * rate).collect()
}
