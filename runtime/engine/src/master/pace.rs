//! Tells `hetrun launch` how the job is doing, so that it can choose its hosts.

use hetrun_core::scaling::JobProgress;
use hetrun_core::{DeviceId, Layout, Master};

use crate::cluster::placement::Cluster;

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

impl Pacer {
    /// The job's pace after `now_s`, if it is time for one.
    pub(super) fn poll(&mut self, now_s: f64, job: &RoundState<'_>) -> Option<JobProgress> {
        if now_s < self.next_s {
            return None;
        }
        let RoundState { cluster, master, layout, round, rounds, is_retired } = *job;
        self.rates.resize(cluster.devices.len(), 0.0);
        self.next_s = now_s + INTERVAL_S;
        let mut rates: Vec<_> =
            cluster.hosts.iter().map(|host| (host.node.host.clone(), 0.0)).collect();
        for (device, placed) in cluster.devices.iter().enumerate() {
            let status = master.status(device);
            if is_retired(device) || status.overdue_s > OVERDUE_S {
                self.rates[device] = 0.0;
            } else if let Some(rate) = status.rate {
                self.rates[device] = rate / layout.units() as f64;
            }
            rates[placed.host].1 += self.rates[device];
        }
        Some(JobProgress {
            items: layout.shape.items as f64,
            outputs: layout.shape.outputs as f64,
            rounds: rounds.max(round).into(),
            rounds_done: f64::from(round - 1) + master.done(),
            time_s: now_s,
            rates,
        })
    }
}

/// Where a job stands.
pub(super) struct RoundState<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) master: &'a Master,
    pub(super) layout: Layout,
    pub(super) round: u32,
    /// How many rounds are expected.
    pub(super) rounds: u32,
    pub(super) is_retired: &'a dyn Fn(DeviceId) -> bool,
}
