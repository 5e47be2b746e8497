//! Rounds that one device must compute whole, since only it has their data.

use super::{Master, Reservation};
use crate::{DeviceId, Grant, Readiness, ToMaster, UnitSet};

impl Master {
    /// Has the next round go to `device` alone, in one grant. If the device loses any work, the round
    /// ends unfinished as soon as nothing is owned, and [`Self::is_round_lost`].
    pub fn reserve_for(&mut self, device: DeviceId) {
        let is_lost = self.states[device].readiness == Readiness::Retired;
        self.next_reservation = Some(Reservation { device, is_lost });
    }

    /// Whether a reserved round has ended unfinished.
    pub fn is_round_lost(&self) -> bool {
        let is_lost = |it: Reservation| it.is_lost && self.states[it.device].owned == 0;
        self.reservation.is_some_and(is_lost) && !self.ledger.is_complete()
    }

    /// Takes in a message from `device` during a reserved round.
    pub(super) fn watch_reservation(&mut self, device: DeviceId, message: &ToMaster) {
        if let Some(reservation) = self.reservation.as_mut().filter(|it| it.device == device) {
            let has_lost_work = message.round == self.round && !message.released.is_empty();
            reservation.is_lost |= has_lost_work || message.readiness == Readiness::Retired;
        }
    }

    /// Grants all that is pending, if `device` holds the `reservation`. Tells whether there was any.
    pub(super) fn grant_reserved(
        &mut self,
        now_s: f64,
        device: DeviceId,
        reservation: Reservation,
    ) -> bool {
        let units = self.ledger.first_pending(u64::MAX, &UnitSet::new());
        let units = units.filter(|_| reservation.device == device && !reservation.is_lost);
        let grant = units.map(|units| Grant { units, is_trial: false, is_suspect: false });
        self.hand_out(now_s, device, grant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Directive, Fault, Layout, Partition, Schedule, Shape};

    fn grants(master: &mut Master) -> Vec<(DeviceId, u64)> {
        let granted = |(device, message): (DeviceId, crate::ToAgent)| match message.directive {
            Directive::Grant(grant) => Some((device, grant.count())),
            _ => None,
        };
        std::iter::from_fn(|| master.poll_message()).filter_map(granted).collect()
    }

    #[test]
    fn a_reserved_round_goes_to_one_device_and_ends_with_its_failure() {
        let (shape, partition) = (Shape::new(100, 1), Partition::Input);
        let work = Layout { shape, partition, reproducible: false, chunk_items: None }.work();
        let mut master = Master::new(Schedule::Static { weights: vec![1.0, 1.0] }, 2, work);
        master.reserve_for(1);
        master.start_round(0.0, 1, &UnitSet::new());
        assert_eq!(grants(&mut master), [(1, 100)]);
        assert!(!master.is_round_done());

        let all: UnitSet = std::iter::once(0..100).collect();
        let failure = Some((all.clone(), Fault::Own));
        let message =
            ToMaster { round: 1, released: all, failure, request: true, ..ToMaster::default() };
        master.handle_message(0.1, 1, message);
        assert!(master.is_round_done() && master.is_round_lost() && grants(&mut master).is_empty());

        master.start_round(0.2, 2, &UnitSet::new());
        assert!(!master.is_round_lost() && grants(&mut master).len() == 2);
    }
}
