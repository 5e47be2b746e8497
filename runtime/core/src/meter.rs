//! Measures a device's recent rate.

/// Work older than this counts for 1/e. Long enough to average out the kernel scheduler's time
/// slices, short enough to notice a device that has slowed before the next chunk is sized.
const MEMORY_S: f64 = 0.5;

/// A shorter sample says little by itself.
const SAMPLE_MIN_S: f64 = 0.05;

/// Units per second, with old samples fading away.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    units: f64,
    time_s: f64,
    latest_rate: f64,
}

impl Meter {
    /// Records that `units` were computed in `time_s`.
    pub fn record(&mut self, units: f64, time_s: f64) {
        let kept = (-time_s / MEMORY_S).exp();
        self.units = self.units * kept + units;
        self.time_s = self.time_s * kept + time_s;
        if time_s >= SAMPLE_MIN_S {
            self.latest_rate = units / time_s;
        }
    }

    /// The rate, or that of the latest sample if it was lower. This notices at once when a
    /// device has all but stopped.
    pub fn cautious_rate(&self) -> Option<f64> {
        self.rate()
            .map(|rate| if self.latest_rate > 0.0 { rate.min(self.latest_rate) } else { rate })
    }

    /// The rate, once there is a sample.
    pub fn rate(&self) -> Option<f64> {
        // A clock can read the same before and after a tiny chunk.
        (self.units > 0.0).then(|| self.units / self.time_s.max(1e-9))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_a_device_that_drops_to_a_quarter() {
        let mut meter = Meter::default();
        assert_eq!(meter.rate(), None);
        (0..100).for_each(|_| meter.record(40.0, 0.1));
        assert!((meter.rate().unwrap() - 400.0).abs() < 1e-6);
        (0..20).for_each(|_| meter.record(10.0, 0.1));
        assert!((meter.rate().unwrap() - 100.0).abs() < 6.0);
    }
}
