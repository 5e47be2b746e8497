//! What goes wrong in a simulated job.

use hetrun_core::Fault;
use rand::Rng;
use rand::rngs::SmallRng;

use crate::random::log_uniform;

/// One injected fault. A device's number is taken modulo the devices that there are then.
#[derive(Clone, Copy, Debug)]
pub enum Injection {
    /// The device's worker dies. A reply that it had just sent may still arrive.
    WorkerDies(usize, Fault),
    /// The device's worker does nothing for so many seconds, and then goes on as before.
    WorkerFreezes(usize, f64),
    /// To save memory, the device's orders are kept to so many units, and its worker is replaced:
    /// at once, or after a hand-over.
    WorkerIsRenewed(usize, u64, bool),
    /// A rank or the master dies, and the job is started again on other devices.
    JobCrashes {
        /// Each of so many restarts is itself killed partway.
        failed_restarts: u32,
        /// Whether the old ranks are only cut off, and so finish the saves that they had begun.
        has_late_writers: bool,
    },
    /// A file on the disk is damaged.
    FileRots,
}

/// All that goes wrong in a job. The injections are finite, so the job must end.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// Each with its time in seconds.
    pub injections: Vec<(f64, Injection)>,
    /// A unit that kills any worker.
    pub poison: Option<u64>,
    /// A device on which every chunk fails.
    pub broken_device: Option<usize>,
    /// A chunk of more units than this is killed for its memory.
    pub memory_units: Option<u64>,
}

impl Faults {
    /// For a job of `units` that would take about `length_s`. The rates are drawn too.
    pub(crate) fn random(rng: &mut SmallRng, units: u64, length_s: f64) -> Self {
        let kinds: Vec<u8> = (0..6).map(|_| rng.random_range(0..6)).collect();
        let count = log_uniform(rng, 1.0..25.0) as usize;
        let mut time_s = 0.0;
        let injections = (0..count).map(|_| {
            // Some come in bursts, and so strike while the last is being dealt with.
            time_s += log_uniform(rng, 1e-4..4.0) * length_s / count as f64;
            let device = rng.random_range(0..100);
            let injection = match kinds[rng.random_range(0..kinds.len())] {
                0 => Injection::WorkerDies(device, Fault::Outside),
                1 => Injection::WorkerDies(device, [Fault::Own, Fault::Memory][device / 80]),
                2 => Injection::WorkerFreezes(device, log_uniform(rng, 0.01..200.0)),
                3 => Injection::FileRots,

                _ => Injection::JobCrashes {
                    failed_restarts: rng.random_range(0..3),
                    has_late_writers: rng.random(),
                },
            };
            (time_s, injection)
        });
        Self {
            injections: injections.collect(),
            poison: rng.random_bool(0.1).then(|| rng.random_range(0..units)),
            broken_device: rng.random_bool(0.1).then_some(1),
            memory_units: rng.random_bool(0.05).then_some((units / 30).max(1)),
        }
    }
}
