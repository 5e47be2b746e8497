//! A rank's worker processes, which last from one call to the next.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::shared_memory::memory_file;
use hetrun_engine::worker::handle::{Handle, wait_for_any};
use hetrun_engine::worker::logs::Logs;
use hetrun_engine::worker::process::{Process, WorkerSpec};

use super::claims::Claims;
use super::messages::ToWorker;
use super::record::{Record, Records};
use super::request::Request;
use crate::map::messages::Slot;
use crate::map::slots::Slots;
use crate::programs::default_variables;

/// Where a worker finds the ID of its rank's process.
pub const PARENT_VARIABLE: &str = "HETRUN_MAP_WORKER_OF";
/// How long idle workers get to close their files and run their exit handlers.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// All that a worker takes from its rank when it starts.
#[derive(Default, PartialEq)]
struct Setting {
    command: Vec<OsString>,
    /// The device and the inode of the working directory.
    folder: Option<(u64, u64)>,
    variables: Vec<(OsString, OsString)>,
    slots: Vec<Slot>,
}

/// One rank's workers. Each is started when its slot first gets a task.
#[derive(Default)]
pub struct Workers {
    setting: Setting,
    pub(super) by_slot: Vec<Option<Worker>>,
    /// The process that started them. A fork of it must leave them alone.
    owner: u32,
    /// The runtime's options, and the number of this rank's first slot among those of all ranks.
    logging: Option<(RunOptions, usize)>,
    /// How many workers each slot has had.
    starts: Vec<u32>,
}

pub(super) struct Worker {
    pub(super) process: Process,
    pub(super) claims: Claims,
    results: File,
    /// How much of that file has been read.
    read: u64,
    /// Whether it has the function and the arguments of the current call.
    has_files: bool,
}

impl Workers {
    /// Ends the workers unless new ones would be started in just the same way.
    pub(super) fn prepare(
        &mut self,
        request: &Request,
        all: &Slots,
        rank: usize,
        options: &RunOptions,
    ) {
        let slots = &all.by_rank[rank][..];
        let setting = Setting {
            command: request.command.clone(),
            folder: std::fs::metadata(".").ok().map(|folder| (folder.dev(), folder.ino())),
            variables: env::vars_os().collect(),
            slots: slots.into(),
        };
        if setting != self.setting || self.owner != std::process::id() {
            let by_slot = slots.iter().map(|_| None).collect();
            let logging = Some((options.clone(), all.counts()[..rank].iter().sum()));
            let mut starts = std::mem::take(&mut self.starts);
            starts.resize(slots.len(), 0);
            *self = Self { setting, by_slot, owner: std::process::id(), logging, starts };
        }
    }

    pub(super) fn device(&self, slot: usize) -> usize {
        self.setting.slots[slot].device
    }

    pub(super) fn get_or_start(&mut self, slot: usize) -> io::Result<&mut Worker> {
        match &mut self.by_slot[slot] {
            Some(worker) => Ok(worker),
            none => {
                let logs = self.logging.as_ref().and_then(|(options, first)| {
                    let name = format!("map{}", first + slot);
                    Logs::new(options, self.starts[slot], &name, &name)
                });
                self.starts[slot] += 1;
                Ok(none.insert(Worker::start(
                    &self.setting.command,
                    &self.setting.slots[slot],
                    logs,
                )?))
            }
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.owner != std::process::id() {
            return;
        }
        let deadline = Instant::now() + EXIT_PATIENCE;
        let processes = || self.by_slot.iter().flatten().map(|worker| &worker.process);
        processes().for_each(|process| process.send(&ToWorker::Exit, &[]));
        for Worker { process, .. } in self.by_slot.iter_mut().flatten() {
            let left = || deadline.saturating_duration_since(Instant::now());
            while wait_for_any([process.socket()], left()) && process.poll().is_ok() {}
        }
    }
}

impl Worker {
    fn start(words: &[OsString], slot: &Slot, logs: Option<Logs>) -> io::Result<Self> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        command.args(arguments).envs(default_variables(1)).envs(slot.variables.iter().cloned());
        let ((claims, claims_file), results) =
            (Claims::create()?, memory_file("hetrun-results", 0)?);
        let process = Process::spawn_as(
            command,
            PARENT_VARIABLE,
            WorkerSpec { visible_devices: None, logs },
        )?;
        // A library may start its threads as it is imported, and they inherit the binding.
        hetrun_device::bind_task(process.pid(), &slot.cpus);
        process.send(&0_u8, &[claims_file.as_fd(), results.as_fd()]);
        Ok(Self { process, claims, results, read: 0, has_files: false })
    }

    /// All results of its last batch must have been taken.
    pub(super) fn run(&mut self, rows: Vec<u32>, request: &Request) {
        let files = request.files.each_ref().map(File::as_fd);
        let files = if std::mem::replace(&mut self.has_files, true) { &[][..] } else { &files };
        self.read = 0;
        self.process.send(&ToWorker::Run(self.claims.begin(rows.len()), rows), files);
    }

    /// Adds to `records` the results that have come since the last call, and returns them.
    pub(super) fn take_results<'a>(
        &mut self,
        records: &'a mut Records,
    ) -> io::Result<impl Iterator<Item = Record<'a>>> {
        let start = std::mem::replace(&mut self.read, self.claims.written());
        records.read(&self.results, start..self.read)
    }

    /// Frees what this idle worker holds of a call.
    pub(super) fn forget_call(&mut self) {
        if std::mem::take(&mut self.has_files) {
            self.process.send(&ToWorker::Forget, &[]);
            let _ = self.results.set_len(0);
        }
    }
}
