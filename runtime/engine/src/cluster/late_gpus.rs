//! A cluster whose drivers have yet to list the GPUs of some hosts.

use std::borrow::Cow;

use hetrun_core::{DeviceId, Error};
use hetrun_device::{DeviceRequest, DeviceSpec, Gpu, place};

use super::placement::{Cluster, Host, Placed};
use super::views;

/// What else has come of adding a host's GPUs.
#[derive(Default)]
pub(crate) struct Addition {
    /// The CPU devices that have given cores up to them.
    pub(crate) shrunk: Vec<DeviceId>,
    /// Those that the user has not had for this host or another.
    pub(crate) warnings: Vec<String>,
    pub(crate) notes: Vec<String>,
}

impl Cluster {
    /// The cluster to plan memory and saves for. Each host that awaits its GPUs has as many as it was
    /// granted, or else as are on its bus, and one at least.
    pub(crate) fn foreseen(&self) -> Cow<'_, Self> {
        let mut foreseen = Cow::Borrowed(self);
        for (host, own) in self.hosts.iter().enumerate().filter(|(_, host)| host.awaits_gpus) {
            let Self { hosts, devices, .. } = foreseen.to_mut();
            let allowance = &own.node.allowance;
            let count = Some(allowance.granted_gpus).filter(|count| *count > 0);
            let end = devices.partition_point(|device| device.host <= host);
            let cpu = devices[end - 1].clone();
            let spec = DeviceSpec { gpu: Some(Gpu::unlisted()), threads: 1, ..cpu.spec };
            let gpus = vec![Placed { spec, ..cpu }; count.unwrap_or(allowance.machine_gpus.max(1))];
            devices.splice(end..end, gpus);
            hosts[host].awaits_gpus = false;
        }
        foreseen
    }

    /// Takes in a `host` that has now listed its GPUs, and appends those that `auto` takes to the
    /// devices. Its CPU devices keep their number and their ranks.
    pub(crate) fn add_gpus(&mut self, host: Host) -> Result<Addition, Error> {
        let index = self.hosts.iter().position(|own| own.ranks == host.ranks);
        let index = index.expect("the host is one of the job's");
        let cpus: Vec<DeviceId> =
            (0..self.devices.len()).filter(|id| self.devices[*id].host == index).collect();
        let gpu_count = place(&host.node, &DeviceRequest::Auto, 1)?.devices.len() - 1;
        let placement = place(&host.node, &DeviceRequest::Auto, cpus.len() + gpu_count)?;
        let (gpus, new_cpus): (Vec<_>, Vec<_>) =
            placement.devices.into_iter().partition(|spec| spec.gpu.is_some());

        let mut addition = Addition::default();
        // Under a cap on the threads, fewer CPU devices may be left. All then keep their cores.
        if gpu_count > 0 && new_cpus.len() == cpus.len() {
            for (id, spec) in cpus.into_iter().zip(new_cpus) {
                if std::mem::replace(&mut self.devices[id].spec, spec) != self.devices[id].spec {
                    addition.shrunk.push(id);
                }
            }
        }
        // The last rank has looked for the GPUs, and so has a child whose driver has started.
        let ranks: Vec<usize> = host.device_ranks().iter().rev().copied().collect();
        for (rank, spec) in views::deal(gpus, &ranks, &host.visible) {
            let spec = DeviceSpec { joins_when_ready: true, ..spec };
            self.devices.push(Placed { index: self.devices.len(), rank, host: index, spec });
        }
        let mut is_news = |text: &String| self.remarks.add(&host.node.host, text.clone());
        let warnings = placement.warnings.into_iter().chain(host.doubt.clone());
        addition.warnings = warnings.filter(&mut is_news).collect();
        addition.notes = placement.notes.into_iter().filter(is_news).collect();
        self.hosts[index] = host;
        Ok(addition)
    }
}
