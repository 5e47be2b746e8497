//! When one GPU trains alone, and when its store comes back to the host.

use hetrun_core::DeviceId;
use hetrun_device::Returns;

/// A GPU that trains alone shares the work again if so many rounds in a row take this many times
/// as long as shared ones did.
const SLOW_ROUNDS: u32 = 2;
const SLOW_FACTOR: f64 = 1.1;
/// Its slowness then counts for this much less after each round, since the cause may pass.
const FORGETTING: f64 = 0.99;
/// Several GPUs are judged after so many rounds that all were up for. The first is slower than the rest.
const SETTLING_ROUNDS: u32 = 2;

/// A round whose step the master has taken.
#[derive(Clone, Copy)]
pub(crate) struct SharedRound {
    /// From the first grant to the end of the step.
    pub(crate) duration_s: f64,
    /// Of the GPUs that could keep the store, the one that would compute a round soonest, and its time.
    pub(crate) fastest: Option<(DeviceId, f64)>,
    pub(crate) has_several_gpus: bool,
    /// Whether every worker was up when the round began.
    pub(crate) were_all_up: bool,
}

/// A round whose step is left to the GPU.
#[derive(Clone, Copy)]
pub(super) struct KeptRound {
    pub(super) computing_s: f64,
    /// By how many steps the master's store will be behind in the next round, and by how long it is now.
    pub(super) lag: u32,
    pub(super) age_s: f64,
    /// Whether the job has another device that could compute.
    pub(super) has_help: bool,
}

pub(super) struct Policy {
    /// The longest round that a GPU may compute without a hand-over.
    round_max_s: f64,
    /// The work that a failure may cost, besides the round under way.
    age_max_s: f64,
    /// The same in steps. It is low after a failure, so that a worker which keeps failing gets on.
    lag_max: u32,
    /// The latest two shared rounds, and how many there have been with all workers up.
    shared_s: [f64; 2],
    settled_rounds: u32,
    slow_rounds: u32,
    /// What a round has taken alone, where that was too long.
    slow_s: f64,
}

impl Policy {
    pub(super) fn new(round_max_s: f64, age_max_s: f64) -> Self {
        Self {
            round_max_s,
            age_max_s,
            lag_max: u32::MAX,
            shared_s: [f64::INFINITY; 2],
            settled_rounds: 0,
            slow_rounds: 0,
            slow_s: 0.0,
        }
    }

    fn shared_s(&self) -> f64 {
        self.shared_s[0].min(self.shared_s[1])
    }

    /// The GPU that is to keep the store from the next round on, if any.
    pub(super) fn after_shared(&mut self, round: SharedRound) -> Option<DeviceId> {
        self.shared_s = [self.shared_s[1], round.duration_s];
        self.settled_rounds += u32::from(round.were_all_up);
        (self.slow_rounds, self.slow_s) = (0, FORGETTING * self.slow_s);
        let is_known = !round.has_several_gpus || self.settled_rounds >= SETTLING_ROUNDS;
        let (device, alone_s) = round.fastest.filter(|_| is_known)?;
        (alone_s.max(self.slow_s) < self.shared_s().min(self.round_max_s)).then_some(device)
    }

    /// What the GPU is to return in the next round.
    pub(super) fn after_kept(&mut self, round: KeptRound) -> Returns {
        let most_s = if round.has_help { SLOW_FACTOR * self.shared_s() } else { f64::INFINITY };
        let is_slow = round.computing_s > most_s.min(self.round_max_s);
        self.slow_rounds = if is_slow { self.slow_rounds + 1 } else { 0 };
        if self.slow_rounds >= SLOW_ROUNDS {
            self.slow_s = round.computing_s;
            Returns::All
        } else if round.lag >= self.lag_max || round.age_s + round.computing_s >= self.age_max_s {
            self.lag_max = self.lag_max.saturating_mul(2);
            Returns::Store
        } else {
            Returns::Summary
        }
    }

    /// The GPU has lost the store.
    pub(super) fn after_loss(&mut self) {
        self.lag_max = 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared(duration_s: f64, alone_s: f64) -> SharedRound {
        let fastest = Some((1, alone_s));
        SharedRound { duration_s, fastest, has_several_gpus: false, were_all_up: true }
    }

    fn kept(computing_s: f64, lag: u32) -> KeptRound {
        KeptRound { computing_s, lag, age_s: f64::from(lag) * computing_s, has_help: true }
    }

    #[test]
    fn a_gpu_trains_alone_where_that_is_quicker_and_a_step_is_short() {
        let choose = |round| Policy::new(10.0, 10.0).after_shared(round);
        assert_eq!(choose(shared(0.5, 0.3)), Some(1));
        assert_eq!(choose(shared(0.5, 0.6)), None);
        assert_eq!(choose(shared(30.0, 20.0)), None);
    }

    #[test]
    fn several_gpus_are_not_judged_by_their_start() {
        let mut policy = Policy::new(10.0, 10.0);
        let mut choose = |duration_s, were_all_up| {
            let round =
                SharedRound { has_several_gpus: true, were_all_up, ..shared(duration_s, 1.0) };
            policy.after_shared(round)
        };
        let start = [choose(3.0, false), choose(3.0, false), choose(2.0, true), choose(0.4, true)];
        assert_eq!(start, [None; 4]);
        // One slow round is no reason either.
        assert_eq!([choose(2.0, true), choose(2.0, true)], [None, Some(1)]);
    }

    #[test]
    fn a_gpu_that_proves_slower_shares_again_and_is_tried_later() {
        let mut policy = Policy::new(10.0, 1e9);
        assert_eq!(policy.after_shared(shared(0.5, 0.3)), Some(1));
        let returns = [0.9, 0.3, 0.9, 0.9].map(|took_s| policy.after_kept(kept(took_s, 1)));
        assert_eq!(returns, [Returns::Summary, Returns::Summary, Returns::Summary, Returns::All]);
        let rounds = (0..99).position(|_| policy.after_shared(shared(0.5, 0.3)).is_some());
        assert!(rounds.is_some_and(|rounds| rounds > 50), "{rounds:?}");
    }

    #[test]
    fn the_store_returns_every_ten_seconds_and_sooner_after_a_loss() {
        let mut policy = Policy::new(10.0, 10.0);
        let lag = |policy: &mut Policy| {
            (1..).find(|lag| policy.after_kept(kept(0.25, *lag)) == Returns::Store).unwrap()
        };
        assert_eq!([lag(&mut policy), lag(&mut policy)], [39, 39]);
        policy.after_loss();
        assert_eq!([(); 8].map(|()| lag(&mut policy)), [1, 2, 4, 8, 16, 32, 39, 39]);
    }
}
