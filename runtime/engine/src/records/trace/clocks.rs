//! Finds how far each rank's clock is from the master's.
//!
//! A rank asks the master for the time. The master has read its clock between the question and the
//! answer, which bounds the difference from both sides, however unequal the two ways are. Several
//! questions narrow the bounds. They are asked before the work and after it, when no worker competes
//! for the cores, and the difference is taken to change evenly in between.

use std::time::{Duration, Instant};

use crate::os::clock::now_s;
use crate::os::halt::Halt;
use crate::protocol::{Comm, Down, Offset, Up};

const QUESTIONS: usize = 8;

/// One rank's clock. The default is the master's own.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RankClock(Option<[Offset; 2]>);

impl RankClock {
    fn add(&mut self, offset: Offset) {
        self.0 = Some([self.0.map_or(offset, |[first, _]| first), offset]);
    }

    /// None if the rank reads the master's very clock, as those on its node do. Two machines would
    /// have had to boot in the same millisecond for that to be a mistake, and it would be a small one.
    fn offsets(&self) -> Option<[Offset; 2]> {
        self.0.filter(|both| both.iter().any(|it| it.least_s > 0.0 || it.most_s < 0.0))
    }

    /// The master's time when this clock showed `time_s`.
    pub(super) fn to_master(self, time_s: f64) -> f64 {
        let Some([first, last]) = self.offsets() else {
            return time_s;
        };
        let change_s = last.middle_s() - first.middle_s();
        let drift = if last.at_s > first.at_s { change_s / (last.at_s - first.at_s) } else { 0.0 };
        time_s + first.middle_s() + drift * (time_s - first.at_s)
    }

    /// The most by which that can be wrong, if the clocks ran evenly.
    pub(super) fn error_s(&self) -> f64 {
        let half = |offset: Offset| (offset.most_s - offset.least_s).abs() / 2.0;
        self.offsets().into_iter().flatten().map(half).fold(0.0, f64::max)
    }
}

/// A rank's answer to [`Down::AskTime`].
pub(crate) fn ask(comm: &mut Comm) -> Result<(), Halt> {
    let mut offset = Offset { at_s: now_s(), least_s: f64::MIN, most_s: f64::MAX };
    for _ in 0..QUESTIONS {
        let asked_s = now_s();
        comm.send_up(Up::Time(None));
        let Down::Time(master_s) = comm.wait(Comm::take_down)? else { unreachable!("out of turn") };
        offset.least_s = offset.least_s.max(master_s - now_s());
        offset.most_s = offset.most_s.min(master_s - asked_s);
    }
    comm.send_up(Up::Time(Some(offset)));
    Ok(())
}

/// The master's part. The ranks must have nothing else to do. Other packets go to `other`.
/// A rank that has not answered within `patience` keeps its earlier offset.
pub(super) fn measure(
    comm: &mut Comm,
    clocks: &mut [RankClock],
    patience: Duration,
    mut other: impl FnMut(Up),
) -> Result<(), Halt> {
    let (started, mut missing) = (Instant::now(), comm.size() - 1);
    (1..comm.size()).for_each(|rank| comm.send_down(rank, Down::AskTime));
    let is_late = || started.elapsed() > patience;
    while missing > 0 {
        match comm.wait(|comm| comm.take_up().map(Some).or(is_late().then_some(None)))? {
            Some((rank, Up::Time(None))) => comm.send_down(rank, Down::Time(now_s())),
            Some((rank, Up::Time(Some(offset)))) => {
                clocks[rank].add(offset);
                missing -= 1;
            }
            Some((_, packet)) => other(packet),
            None => break,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_runs_fast_is_followed() {
        // It starts 5000 s ahead, and gains 50 µs a second for ten hours.
        let shown = |master_s: f64| 5000.0 + master_s * (1.0 + 50e-6);
        let mut clock = RankClock::default();
        for master_s in [100.0, 36_100.0] {
            let (at_s, ahead_s) = (shown(master_s), master_s - shown(master_s));
            clock.add(Offset { at_s, least_s: ahead_s - 1e-5, most_s: ahead_s + 3e-5 });
        }
        assert!((clock.error_s() - 2e-5).abs() < 1e-9);
        for master_s in [100.0, 9000.0, 36_100.0] {
            assert!((clock.to_master(shown(master_s)) - master_s).abs() <= clock.error_s());
        }
    }
}
