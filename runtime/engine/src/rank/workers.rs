//! How a rank starts the workers of its devices.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use hetrun_core::DeviceId;
use hetrun_device::DeviceSpec;

use super::input::LocalInput;
use super::mirror::Mirror;
use super::pool::{DevicePool, PooledDevice};
use crate::cluster::placement::Cluster;
use crate::job::options::RunOptions;
use crate::os::isolation;
use crate::os::shared_memory::SharedStatus;
use crate::protocol::Neighbours;
use crate::worker::handle::Handle;
use crate::worker::logs::Logs;
use crate::worker::orders::Order;
use crate::worker::process::{Process, WorkerSpec};
use crate::worker::program::WorkerProgram;
use crate::worker::source_kernel::SourceKernel;

/// Starts a device's worker as a thread, which shows its progress in that status.
pub type StartThread<'a> = dyn Fn(DeviceId, SharedStatus) -> io::Result<Box<dyn Handle>> + 'a;

/// The kind of workers that a rank's devices have.
pub enum Workers<'a> {
    /// For an app: this program, started again, unless the app is a `guest` in a library call.
    Processes {
        input: LocalInput,
        store: Option<Mirror>,
        neighbours: Neighbours,
        guest: Option<GuestWorkers<'a>>,
    },
    /// For a source in a library call: the processes that last in the pool.
    Lasting {
        pool: &'a DevicePool,
        cluster: &'a Cluster,
        program: &'a WorkerProgram,
        kernel: SourceKernel<'a>,
    },
    /// For a callback, whose code and data lie in the caller's memory.
    Threads(&'a StartThread<'a>),
}

/// How to start the workers of an app in a library call.
#[derive(Clone, Copy)]
pub struct GuestWorkers<'a> {
    /// The devices that they run on.
    pub pool: &'a DevicePool,
    pub program: &'a WorkerProgram,
    /// Those with which `program` chooses the app.
    pub arguments: &'a [&'a str],
}

impl GuestWorkers<'_> {
    fn command(&self, id: DeviceId, incarnation: u32, options: &RunOptions) -> io::Result<Command> {
        let device = own(self.pool, &self.pool.all, id);
        // The last worker may have failed because the pool holds the GPU, or much of its memory.
        if incarnation > 0 && device.spec.gpu.is_some() {
            device.worker.end_worker();
            isolation::apart(&[], || device.reset())?;
        }
        let mut command = Command::new(self.program.path());
        command.arg0("hetrun-worker").args(self.arguments).args(options.words_for_worker());
        Ok(command)
    }
}

/// One start of a device's worker.
pub(super) struct WorkerStart<'a> {
    pub(super) id: DeviceId,
    pub(super) spec: &'a DeviceSpec,
    pub(super) incarnation: u32,
    /// The file from [`Workers::status`].
    pub(super) status: &'a File,
    /// A child that has begun to open the device.
    pub(super) child: Option<Process>,
}

impl Workers<'_> {
    pub(super) fn store(&self) -> Option<&Mirror> {
        if let Self::Processes { store, .. } = self { store.as_ref() } else { None }
    }

    /// The file in which the workers of device `id` show their status.
    pub(super) fn status(&self, id: DeviceId) -> io::Result<File> {
        match self {
            Self::Lasting { pool, cluster, .. } => own(pool, cluster, id).worker.status.try_clone(),
            _ => Ok(SharedStatus::create()?.1),
        }
    }

    pub(super) fn start(
        &self,
        start: WorkerStart<'_>,
        options: &RunOptions,
    ) -> io::Result<Box<dyn Handle>> {
        let WorkerStart { id, spec, incarnation, status, child } = start;
        match self {
            Self::Threads(start) => start(id, SharedStatus::map(status)?),
            Self::Lasting { pool, cluster, program, kernel } => {
                let device = own(pool, cluster, id);
                if incarnation > 0 {
                    isolation::apart(&[], || device.reset())?;
                }
                Ok(Box::new(device.worker.lease(program, spec, *kernel)?))
            }
            Self::Processes { input, store, guest, .. } => {
                let visible_devices =
                    spec.gpu.as_ref().and_then(|it| it.visible_devices.as_deref());
                let logs = Logs::new(options, incarnation, id, &format!("device{id}"));
                // The output of a child that is running already cannot be sent to a log.
                let mut worker = match child.filter(|_| logs.is_none()) {
                    Some(child) => child,
                    None => Process::spawn_worker(
                        guest.map(|it| it.command(id, incarnation, options)).transpose()?,
                        WorkerSpec { visible_devices, logs },
                    )?,
                };
                worker.set_awaited(true);
                let extents = input.extents.iter().map(|extent| extent.bytes.clone()).collect();
                let files = input.extents.iter().map(|extent| &*extent.file);
                let files =
                    files.chain([&input.rest, status]).chain(store.iter().map(|it| &it.file));
                let files: Vec<_> = files.map(File::as_fd).collect();
                worker.order(&Order::Start(Box::new(spec.clone()), extents), &files);
                Ok(Box::new(worker))
            }
        }
    }
}

fn own<'a>(pool: &'a DevicePool, cluster: &Cluster, id: DeviceId) -> &'a PooledDevice {
    pool.find(cluster, id).expect("a rank starts only its own devices")
}
