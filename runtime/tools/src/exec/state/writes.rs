//! The master's side of writing a copy to disk: it gathers the ranks' files, and then commits.

use std::io;
use std::path::PathBuf;
use std::thread::JoinHandle;

use hetrun_engine::checkpoint::names::StateName;

use super::folder::{self, StoredSegment, StoredWorker};
use super::messages::{INHERITED, Order};

/// Where one worker's part of a copy lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Part {
    pub(super) slot: usize,
    pub(super) step: u64,
}

/// The state of all workers.
#[derive(Clone, Debug, Default)]
pub(super) struct WholeCopy {
    /// Counts the job's copies. 0 is what the job has started with.
    pub(super) number: u64,
    pub(super) parts: Vec<Option<Part>>,
}

impl WholeCopy {
    /// The earliest of its workers' steps.
    pub(super) fn step(&self) -> Option<u64> {
        self.parts.iter().flatten().map(|part| part.step).min()
    }
}

struct Write {
    copy: WholeCopy,
    name: StateName,
    began_s: f64,
    missing: usize,
    workers: Vec<Option<StoredWorker>>,
    failure: Option<String>,
    /// Returns the bytes of the files.
    committing: Option<JoinHandle<io::Result<u64>>>,
}

/// A write that has ended well.
pub(super) struct Written {
    pub(super) bytes: u64,
    pub(super) duration_s: f64,
}

pub(super) struct Writes {
    pub(super) root: PathBuf,
    last_name: StateName,
    inherited: Option<StateName>,
    /// The newest state that is known to be intact, and the copy that it holds.
    good: Option<StateName>,
    pub(super) on_disk: WholeCopy,
    current: Option<Write>,
    pub(super) ended_s: f64,
}

impl Writes {
    pub(super) fn new(
        root: PathBuf,
        generation: u64,
        inherited: Option<StateName>,
        on_disk: WholeCopy,
    ) -> Self {
        let last_name = StateName { generation, number: 0 };
        Self { root, last_name, inherited, good: inherited, on_disk, current: None, ended_s: 0.0 }
    }

    /// The copy that is being written, whose slots must not change.
    pub(super) fn current(&self) -> Option<&WholeCopy> {
        self.current.as_ref().map(|write| &write.copy)
    }

    /// Returns the orders for the workers' holders.
    pub(super) fn begin(&mut self, copy: WholeCopy, now_s: f64) -> Vec<(usize, Order)> {
        self.last_name.number += 1;
        let folder = self.last_name.folder(&self.root).into_os_string();
        let order = |(worker, part): (usize, &Option<Part>)| {
            Some((worker, Order::Write { slot: part.as_ref()?.slot, folder: folder.clone() }))
        };
        let orders: Vec<_> = copy.parts.iter().enumerate().filter_map(order).collect();
        self.current = Some(Write {
            workers: vec![None; copy.parts.len()],
            copy,
            name: self.last_name,
            began_s: now_s,
            missing: orders.len(),
            failure: None,
            committing: None,
        });
        orders
    }

    pub(super) fn handle_written(
        &mut self,
        worker: usize,
        files: Result<Vec<StoredSegment>, String>,
    ) {
        let Some(write) = &mut self.current else { return };
        match files {
            Ok(segments) => {
                let part = write.copy.parts[worker];
                write.workers[worker] = part.map(|part| StoredWorker { step: part.step, segments });
            }
            Err(cause) => write.failure = Some(cause),
        }
        write.missing -= 1;
        if write.missing > 0 {
            return;
        }
        let (root, name, failure) = (self.root.clone(), write.name, write.failure.take());
        let workers = std::mem::take(&mut write.workers);
        let needs_inherited = write.copy.parts.iter().flatten().any(|part| part.slot == INHERITED);
        let mut kept = Vec::from_iter(self.good);
        kept.extend(self.inherited.filter(|_| needs_inherited));
        // A slow file system must not hold up the master, which its workers ask at every step.
        write.committing = Some(std::thread::spawn(move || {
            let bytes = folder::files_of(&workers).values().sum();
            let outcome = match failure {
                Some(cause) => Err(io::Error::other(cause)),
                None => folder::commit(&root, name, workers),
            };
            // After a failure only the last good state stays, which makes room on a full disk.
            kept.extend(outcome.is_ok().then_some(name));
            folder::prune(&root, name, &kept);
            outcome.map(|()| bytes)
        }));
    }

    /// How the write has ended, if it just has. A failure comes as a message for the user.
    pub(super) fn poll(&mut self, now_s: f64) -> Option<Result<Written, String>> {
        let has_ended =
            |it: &mut Write| it.committing.as_ref().is_some_and(JoinHandle::is_finished);
        let Write { copy, name, began_s, committing, .. } = self.current.take_if(has_ended)?;
        self.ended_s = now_s;
        Some(match committing?.join().expect("a panic aborts the job") {
            Ok(bytes) => {
                (self.good, self.on_disk) = (Some(name), copy);
                Ok(Written { bytes, duration_s: now_s - began_s })
            }
            Err(cause) => Err(self.failure(&copy, &cause.to_string())),
        })
    }

    pub(super) fn failure(&self, copy: &WholeCopy, cause: &str) -> String {
        let (step, root) = (copy.step().unwrap_or(0), self.root.display());
        let kept = self.on_disk.step().map(|step| format!("; step {step} is kept"));
        format!("cannot write step {step} to {root}: {cause}{}", kept.unwrap_or_default())
    }
}
