//! What the master does around the rounds of a job with a store, which a GPU may keep.

use std::sync::Arc;

use hetrun_core::{DeviceId, Error, Schedule};
use rayon::ThreadPool;

use super::coordinator::Coordinator;
use super::ending::Stop;
use super::keeping::SharedRound;
use crate::job::store::Store;
use crate::os::halt::into_error;
use crate::protocol::Down;

/// A cautious guess at how fast a GPU's store reaches the host.
const RETURN_BYTES_PER_S: f64 = 1e9;

impl Coordinator<'_, '_> {
    /// Whether `device` is a GPU that shares memory with the master.
    fn is_near_gpu(&self, device: DeviceId) -> bool {
        let placed = &self.cluster.devices[device];
        placed.spec.gpu.is_some() && placed.host == 0
    }

    fn working_devices(&self) -> impl Iterator<Item = DeviceId> {
        (0..self.records.len()).filter(|device| !self.is_retired(*device))
    }

    /// A job's only device need not be timed before it keeps the store.
    pub(super) fn entrust_lone_gpu(&mut self) {
        let is_alone = self.local.store().is_some() && self.records.len() == 1;
        self.keeping.entrust((is_alone && self.is_near_gpu(0)).then_some(0));
    }

    /// Chooses who computes the next round, after one whose reduce and step took the master `step_s`.
    pub(super) fn plan_after_step(&mut self, step_s: f64, were_all_up: bool) {
        let busy_s = (0..self.records.len()).map(|device| self.master.status(device).busy_s);
        let is_gpu = |device: &DeviceId| self.cluster.devices[*device].spec.gpu.is_some();
        // Fixed shares are the user's choice.
        let is_fixed = matches!(self.master.schedule(), Schedule::Static { .. })
            && self.working_devices().count() > 1;
        let may_keep = |device| self.is_near_gpu(device) && !self.is_retired(device) && !is_fixed;
        let round = SharedRound {
            duration_s: busy_s.fold(0.0, f64::max) + step_s,
            fastest: self.keeping.fastest(may_keep),
            has_several_gpus: self.working_devices().filter(is_gpu).count() > 1,
            were_all_up,
        };
        self.keeping.after_shared(round);
    }

    /// The same after a round whose step is left to the GPU. The next may be the last.
    pub(super) fn plan_after_kept(&mut self, is_last: bool) {
        let has_help = self.working_devices().count() > 1;
        self.keeping.after_kept(is_last, has_help);
    }

    /// Copies the store that a GPU has returned, if one has. Tells whether that could be read.
    pub(super) fn take_returned(
        &mut self,
        store: &Store,
        pool: &ThreadPool,
    ) -> Result<bool, Error> {
        let Some((begun, place)) = self.keeping.take_returned() else { return Ok(true) };
        let Some(file) = place.link.open() else {
            self.keeping.is_off = true;
            return Ok(false);
        };
        self.await_state().map_err(into_error)?;
        let copy = || pool.install(|| store.replace(&file, place.start));
        let mut copied = Ok(());
        let halted = self.comm.keep_alive_during(|| copied = copy(), |_| Ok(()));
        self.checkpoint.iter_mut().for_each(|checkpoint| checkpoint.begin_round(&begun.round));
        self.keeping.stored = begun;
        if copied.is_err() {
            self.checkpoint.iter_mut().for_each(|checkpoint| checkpoint.pass_over_state(false));
        }
        copied.and(halted.map_err(into_error)).map(|()| true)
    }

    /// Ends the workers of a job that stops, and takes the store from the GPU if that returns it in time.
    pub(super) fn recover_before(
        &mut self,
        stop: &Stop,
        store: &Store,
        pool: &ThreadPool,
    ) -> Result<(), Error> {
        if !self.keeping.lags() || self.checkpoint.is_none() {
            return Ok(());
        }
        // After a signal, the launcher sets the time.
        let return_s = match stop {
            Stop::Signal(_) => 0.0,
            _ => store.size.bytes() as f64 / RETURN_BYTES_PER_S,
        };
        let ended = self.end_work(|| Down::Stop(stop.patience_s() + return_s), false);
        self.take_returned(store, pool).and(ended.map_err(into_error))
    }

    /// Begins the round of the master's store again, after a GPU has lost its own.
    pub(super) fn go_back(&mut self) -> Result<(), Error> {
        let units = self.local.layout().units() as f64;
        for (device, record) in self.records.iter_mut().enumerate() {
            record.repeated_share += self.master.status(device).computed / units;
        }
        let (keeper, _) = self.keeping.order.expect("only a kept round can be lost");
        let (stored, lost_round) = (self.keeping.stored.clone(), self.round.header.number);
        self.records[keeper].repeated_share += f64::from(self.keeping.after_loss());
        self.records[keeper].repeated_s += stored.at.elapsed().as_secs_f64();
        if stored.round.header.number < lost_round {
            self.console.note(&format!(
                "{} lost the training state in round {lost_round}, so the job goes back to round {}",
                self.failures.name(keeper),
                stored.round.header.number
            ));
        }
        self.begin(Arc::clone(&stored.round)).map_err(into_error)
    }
}
