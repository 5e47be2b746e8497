//! How a job fared with its failures, for the report and the last event.

use serde::Serialize;

use crate::checkpoint::status::State;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Metrics {
    restarts: u32,
    time_lost_s: f64,
    succeeded_without_retries: bool,
    succeeded_with_retries: bool,
    /// As in PyTorch's elastic agent: 100 for a failed job, else the percentage of its allowed
    /// starts that the worst worker lost.
    flakiness: f64,
}

impl Metrics {
    /// From the restarts of each thing that has its own `max_restarts`.
    pub fn new(state: State, restarts: &[u32], max_restarts: u32, time_lost_s: f64) -> Self {
        let (worst, is_done) = (restarts.iter().copied().max().unwrap_or(0), state == State::Done);
        let lost_part = f64::from(worst) / (f64::from(max_restarts) + 1.0);
        let is_clean = worst == 0 && time_lost_s == 0.0;
        Self {
            restarts: restarts.iter().sum(),
            time_lost_s,
            succeeded_without_retries: is_done && is_clean,
            succeeded_with_retries: is_done && !is_clean,
            flakiness: 100.0 * if state == State::Failed { 1.0 } else { lost_part.min(1.0) },
        }
    }
}
