//! Measures a device's recent rate.

/// Work older than this counts for 1/e. Long enough to average out the kernel scheduler's time
/// slices, short enough to notice a device that has slowed before the next chunk is sized.
const MEMORY_S: f64 = 0.5;

/// A shorter sample says little by itself.
const SAMPLE_MIN_S: f64 = 0.05;

/// A device has slowed if its rate with this short a memory is below this part of the usual one.
const SHORT_MEMORY_S: f64 = 0.06;
const SLOWED_PART: f64 = 0.6;

/// A round that is this many times faster than the usual rate replaces that rate.
const SPED_UP: f64 = 1.25;

/// Work and time, with old samples fading away.
#[derive(Clone, Copy, Debug, Default)]
struct DecayingSums {
    units: f64,
    time_s: f64,
}

impl DecayingSums {
    fn record(&mut self, units: f64, time_s: f64, memory_s: f64) {
        let kept = (-time_s / memory_s).exp();
        self.units = self.units * kept + units;
        self.time_s = self.time_s * kept + time_s;
    }

    fn rate(&self) -> Option<f64> {
        // A clock can read the same before and after a tiny chunk.
        (self.units > 0.0).then(|| self.units / self.time_s.max(1e-9))
    }
}

/// A device's units per second.
#[derive(Clone, Copy, Debug, Default)]
pub struct RateEstimator {
    usual: DecayingSums,
    recent: DecayingSums,
    latest_rate: f64,
}

impl RateEstimator {
    /// Records that `units` were computed in `time_s`.
    pub fn record(&mut self, units: f64, time_s: f64) {
        self.usual.record(units, time_s, MEMORY_S);
        self.recent.record(units, time_s, SHORT_MEMORY_S);
        if time_s >= SAMPLE_MIN_S {
            self.latest_rate = units / time_s;
        }
    }

    /// Records that a round of so many `units` took `time_s` in all. If that is clearly faster than
    /// the rounds before it, those had a cost that has passed, such as a GPU's uploads.
    pub fn end_round(&mut self, units: f64, time_s: f64) {
        if time_s > 0.0 && self.rate().is_some_and(|rate| units / time_s > SPED_UP * rate) {
            *self = Self::default();
            self.record(units, time_s);
        }
    }

    /// The rate to size the next grant by. The usual one takes a second to follow a device that
    /// has slowed, and a grant that is too large costs far more than one that is too small.
    pub fn planning_rate(&self) -> Option<f64> {
        let usual = self.rate()?;
        self.recent.rate().filter(|recent| *recent < SLOWED_PART * usual).or(Some(usual))
    }

    /// The rate, or that of the latest sample if it was lower. This notices at once when a
    /// device has all but stopped.
    pub fn cautious_rate(&self) -> Option<f64> {
        self.rate()
            .map(|rate| if self.latest_rate > 0.0 { rate.min(self.latest_rate) } else { rate })
    }

    /// The rate, once there is a sample.
    pub fn rate(&self) -> Option<f64> {
        self.usual.rate()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_a_device_that_drops_to_a_quarter() {
        let mut estimator = RateEstimator::default();
        assert_eq!(estimator.rate(), None);
        (0..100).for_each(|_| estimator.record(40.0, 0.1));
        assert!((estimator.rate().unwrap() - 400.0).abs() < 1e-6);
        (0..20).for_each(|_| estimator.record(10.0, 0.1));
        assert!((estimator.rate().unwrap() - 100.0).abs() < 6.0);
    }
}
