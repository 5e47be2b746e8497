//! Adds a host's GPUs to a job that has begun without them.

use hetrun_core::DeviceId;

use super::coordinator::{Coordinator, DeviceRecord};
use super::setup::describe_devices;
use super::survey::Surveys;
use crate::cluster::survey::Survey;
use crate::os::format;
use crate::protocol::Down;

impl Coordinator<'_, '_> {
    /// Call this before the first round, with the `surveys` that are still to be completed.
    pub(super) fn await_gpus(&mut self, surveys: Surveys) {
        self.surveys = Some(surveys);
        self.master.await_devices(true);
    }

    /// Takes in a survey, which may be the last of its host, or a repetition.
    pub(super) fn note_survey(&mut self, rank: usize, survey: Survey) {
        let Some(host) = self.surveys.as_mut().and_then(|it| it.note_late(rank, survey)) else {
            return;
        };
        let (known, ranks) = (self.cluster.devices.len(), host.ranks.clone());
        let addition = match self.cluster.to_mut().add_gpus(host) {
            Ok(addition) => addition,
            Err(error) => return self.defer(error),
        };
        addition.warnings.iter().for_each(|warning| self.console.warn(warning));
        addition.notes.iter().for_each(|note| self.console.note(note));
        let added = known..self.cluster.devices.len();
        let changed: Vec<DeviceId> = addition.shrunk.into_iter().chain(added.clone()).collect();
        // A rank that gets no GPU hears so too, and ends the child that it has kept for one.
        for rank in ranks {
            let devices = changed.iter().map(|id| (*id, &self.cluster.devices[*id]));
            let own = devices.filter(|(_, placed)| placed.rank == rank);
            let own = own.map(|(id, placed)| (id, placed.spec.clone())).collect();
            self.comm.send_down(rank, Down::Join(own));
        }
        changed.iter().for_each(|id| self.failures.name_device(&self.cluster, *id));
        for device in added {
            self.master.add_device(self.now_s());
            self.records.push(DeviceRecord::default());
            self.introduce(device, &self.local.layout());
        }
        if self.surveys.take_if(|surveys| surveys.are_complete()).is_some() {
            self.master.await_devices(false);
            if self.cluster.devices.iter().any(|device| device.spec.gpu.is_some()) {
                self.console.note(&format!("now {}", describe_devices(&self.cluster)));
            }
        }
    }

    /// Call this when the work ends.
    pub(super) fn stop_awaiting_gpus(&mut self) {
        if self.surveys.take().is_some() {
            let hosts = self.cluster.hosts.iter().filter(|host| host.awaits_gpus).count();
            self.console.note(&format!(
                "the work ended before the GPU drivers had started on {}",
                format::count(hosts, "node")
            ));
        }
    }
}
