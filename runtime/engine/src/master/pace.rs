//! Tells `hetrun launch` how the job is doing, so that it can choose its hosts.

use hetrun_core::scaling::JobProgress;

use super::coordinator::Lead;

/// No beat of the lease carries a pace that is older than this.
const INTERVAL_S: f64 = 0.1;
/// A device that is this much overdue has no rate, whatever it had.
const OVERDUE_S: f64 = 2.0;

/// What the master keeps between paces.
#[derive(Default)]
pub(super) struct Pacer {
    next_s: f64,
    /// Each device's latest rate, in rounds a second. Its status is blank when a round begins.
    rates: Vec<f64>,
}

impl Lead<'_, '_> {
    /// For a job of so many `rounds`, which has computed for `now_s`.
    pub(super) fn publish_pace(&mut self, now_s: f64, rounds: u32) {
        if now_s < self.pacer.next_s {
            return;
        }
        let layout = self.crew.layout();
        self.pacer.rates.resize(self.records.len(), 0.0);
        self.pacer.next_s = now_s + INTERVAL_S;
        let mut rates: Vec<_> =
            self.cluster.hosts.iter().map(|host| (host.node.host.clone(), 0.0)).collect();
        for (device, placed) in self.cluster.devices.iter().enumerate() {
            let status = self.master.status(device);
            if self.is_retired(device) || status.overdue_s > OVERDUE_S {
                self.pacer.rates[device] = 0.0;
            } else if let Some(rate) = status.rate {
                self.pacer.rates[device] = rate / layout.units() as f64;
            }
            rates[placed.host].1 += self.pacer.rates[device];
        }
        let number = self.round.head.number;
        let pace = JobProgress {
            items: layout.shape.items as f64,
            outputs: layout.shape.outputs as f64,
            rounds: rounds.max(number).into(),
            rounds_done: f64::from(number - 1) + self.master.done(),
            time_s: now_s,
            rates,
        };
        self.checkpoint.iter().for_each(|checkpoint| checkpoint.set_pace(pace.clone()));
    }
}
