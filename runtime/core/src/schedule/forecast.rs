//! Predicts when the devices will finish, in constant time per update.

use crate::DeviceId;

/// What the master believes about one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceForecast {
    /// Units per second, once timed.
    pub rate: Option<f64>,
    /// When the device will run out of the work that it owns.
    pub free_at_s: f64,
    /// Whether it may still get a grant in this round.
    pub active: bool,
}

/// Every device's forecast, with running sums over the active ones.
#[derive(Debug)]
pub struct Forecast {
    devices: Vec<DeviceForecast>,
    /// Σ rate.
    rate_sum: f64,
    /// Σ rate × free_at_s.
    free_sum: f64,
    /// Active devices that have no rate yet.
    untimed: usize,
    /// An active device that no other has outpaced at its latest report.
    fastest: Option<DeviceId>,
}

impl Forecast {
    /// All devices are active and free at `now_s`, with the given rates.
    pub fn new(rates: &[Option<f64>], now_s: f64) -> Self {
        let mut forecast = Self {
            devices: vec![DeviceForecast::default(); rates.len()],
            rate_sum: 0.0,
            free_sum: 0.0,
            untimed: 0,
            fastest: None,
        };
        for (device, &rate) in rates.iter().enumerate() {
            forecast.set(device, DeviceForecast { rate, free_at_s: now_s, active: true });
        }
        forecast
    }

    /// Adds a device that is not active.
    pub fn add_device(&mut self) {
        self.devices.push(DeviceForecast::default());
    }

    /// Every device's forecast.
    pub fn devices(&self) -> &[DeviceForecast] {
        &self.devices
    }

    /// An active device that no other has outpaced.
    pub fn fastest(&self) -> Option<DeviceId> {
        self.fastest
    }

    /// Replaces one device's forecast.
    pub fn set(&mut self, device: DeviceId, entry: DeviceForecast) {
        let old = std::mem::replace(&mut self.devices[device], entry);
        self.count(old, -1);
        self.count(entry, 1);
        if !entry.active {
            self.fastest = self.fastest.filter(|fastest| *fastest != device);
        } else if entry.rate > self.fastest.and_then(|fastest| self.devices[fastest].rate) {
            self.fastest = Some(device);
        }
    }

    fn count(&mut self, entry: DeviceForecast, sign: isize) {
        match entry.rate {
            _ if !entry.active => {}
            Some(rate) => {
                self.rate_sum += sign as f64 * rate;
                self.free_sum += sign as f64 * rate * entry.free_at_s;
            }
            None => self.untimed = self.untimed.wrapping_add_signed(sign),
        }
    }

    /// When all devices would finish together if `pending` units were shared out ideally.
    /// Devices not yet timed are taken to be free now and to run at `assumed_rate`.
    pub fn finish_s(&self, pending: u64, now_s: f64, assumed_rate: f64) -> f64 {
        let untimed_rate = self.untimed as f64 * assumed_rate;
        (pending as f64 + self.free_sum + untimed_rate * now_s) / (self.rate_sum + untimed_rate)
    }

    /// Whether one more unit on `device` would end after the others had finished everything.
    ///
    /// This is never true of the fastest device, so some device always stays to do the rest.
    pub fn is_too_slow(&self, device: DeviceId, pending: u64) -> bool {
        let Some(fastest) = self.fastest.filter(|fastest| *fastest != device) else {
            return false;
        };
        let (own, best) = (self.devices[device], self.devices[fastest]);
        let (Some(rate), Some(best_rate)) = (own.rate, best.rate) else {
            return false;
        };
        let others_free = self.free_sum - rate * own.free_at_s;
        let others_s = ((pending - 1) as f64 + others_free) / (self.rate_sum - rate).max(best_rate);
        own.free_at_s + 1.0 / rate > others_s.max(best.free_at_s) + 1.0 / best_rate
    }
}
