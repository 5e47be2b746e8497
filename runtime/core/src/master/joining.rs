//! Devices that join a job under way: no round waits for them, and some are found only later.

use super::Master;
use super::device::DeviceState;
use crate::{DeviceId, Readiness};

impl Master {
    /// Says that `device` takes no grants until its worker is up, as its agent's
    /// [`Supervision::joins_when_ready`](crate::Supervision) does. Call it before its first grant.
    pub fn expect_joining(&mut self, device: DeviceId) {
        self.set_readiness(device, Readiness::Joining);
    }

    /// Whether the worker of such a device has yet to come up.
    pub fn is_joining(&self, device: DeviceId) -> bool {
        self.states[device].readiness == Readiness::Joining
    }

    /// Adds such a device to a job with a dynamic schedule, at any time.
    pub fn add_device(&mut self, now_s: f64) -> DeviceId {
        let device = self.states.len();
        self.states.push(DeviceState::default());
        self.scheduler.add_device();
        self.expect_joining(device);
        // The answer tells the agent which round it is.
        self.answer(now_s, device);
        device
    }

    /// Says whether devices may yet be added. While they may, a job outlasts the last of its others.
    pub fn await_devices(&mut self, are_awaited: bool) {
        self.awaits_devices = are_awaited;
        self.scheduler.expects_device = are_awaited || self.joining > 0;
        self.check_devices(0);
    }

    /// Returns the readiness that `device` had.
    pub(super) fn set_readiness(&mut self, device: DeviceId, readiness: Readiness) -> Readiness {
        let before = std::mem::replace(&mut self.states[device].readiness, readiness);
        self.joining += usize::from(readiness == Readiness::Joining);
        self.joining -= usize::from(before == Readiness::Joining);
        self.scheduler.expects_device = self.awaits_devices || self.joining > 0;
        before
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Directive, FatalFailure, Schedule, ToMaster, UnitSet, Work};

    fn master(devices: usize) -> Master {
        let work = Work {
            units: 1000,
            grain_units: 10,
            least_units: 1,
            step_units: 1,
            pass_units: 1,
            least_s: 0.0,
        };
        Master::new(Schedule::Dynamic, devices, work)
    }

    /// The devices that have been granted units since the last call.
    fn granted(master: &mut Master) -> Vec<DeviceId> {
        let messages = std::iter::from_fn(|| master.poll_message());
        messages.filter(|it| matches!(it.1.directive, Directive::Grant(_))).map(|it| it.0).collect()
    }

    fn report(readiness: Readiness) -> ToMaster {
        ToMaster { round: 1, readiness, ..ToMaster::default() }
    }

    #[test]
    fn a_joining_device_gets_its_first_grant_when_it_is_ready() {
        let mut master = master(2);
        master.expect_joining(1);
        master.start_round(0.0, 1, &UnitSet::new());
        assert_eq!(master.add_device(0.1), 2);
        assert_eq!(granted(&mut master), [0]);
        for device in [2, 1] {
            master.handle_message(0.2, device, report(Readiness::Ready));
            assert_eq!(granted(&mut master), [device]);
        }
    }

    #[test]
    fn chunks_are_short_while_a_device_is_about_to_join() {
        let first_grant = |awaits_devices| {
            let mut master = master(1);
            master.await_devices(awaits_devices);
            master.assume_rate(0, 400.0);
            master.start_round(0.0, 1, &UnitSet::new());
            match master.poll_message().map(|(_, message)| message.directive) {
                Some(Directive::Grant(grant)) => grant.count(),
                other => panic!("{other:?}"),
            }
        };
        // A quarter of a second, and a twentieth.
        assert_eq!([false, true].map(first_grant), [100, 20]);
    }

    #[test]
    fn a_job_with_no_device_left_fails_only_when_none_can_come() {
        let mut master = master(1);
        master.await_devices(true);
        master.start_round(0.0, 1, &UnitSet::new());
        master.handle_message(0.1, 0, report(Readiness::Retired));
        assert_eq!(master.fatal_failure(), None);
        master.await_devices(false);
        assert_eq!(master.fatal_failure(), Some(&FatalFailure::NoDeviceLeft(0)));
    }
}
