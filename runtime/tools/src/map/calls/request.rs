//! What a rank asks of `hetrun.map`, and how the ranks come to ask the same.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use hetrun_core::{Error, cannot, cut};
use hetrun_engine::os::halt::into_error;
use hetrun_engine::protocol::Comm;
use xxhash_rust::xxh3::Xxh3;

/// The bytes in one read, and in one broadcast.
const SEGMENT_BYTES: usize = 4 << 20;

/// One call, as one rank describes it.
pub struct Request {
    /// The number of tasks.
    pub count: usize,
    /// Files in memory with the function and with the arguments, which each worker gets.
    pub files: [File; 2],
    /// The program and the arguments that start a worker.
    pub command: Vec<OsString>,
    /// The threads of one task, if the user has said.
    pub threads_per_task: Option<usize>,
    /// How long a task may run.
    pub timeout_s: Option<f64>,
    /// Whether a failed task makes the call raise an exception.
    pub raises: bool,
    /// Needed if the runtime has a checkpoint.
    pub fingerprints: Option<Fingerprints>,
}

/// Hashes that are the same in every run of a program that makes the same call.
pub struct Fingerprints {
    /// That of the function and all that it uses, in hexadecimal.
    pub function: String,
    /// That of each task's arguments.
    pub arguments: Vec<u128>,
}

impl Request {
    /// Refuses calls that differ, and gives every rank the function and the arguments of rank 0.
    /// Equal objects can have different pickles, so it is for the caller to compare those first.
    pub(super) fn take_first_ranks(&mut self, comm: &mut Comm) -> Result<(), Error> {
        if comm.size() == 1 {
            return Ok(());
        }
        let hashes: io::Result<Vec<_>> = self.files.iter().map(measure).collect();
        let hashes = comm.agree(hashes.map_err(cannot("read shared memory")))?;
        let (facts, hashes): (Vec<_>, Vec<_>) =
            comm.exchange(&(self.facts(), hashes))?.into_iter().unzip();
        for (rank, own) in facts.iter().enumerate() {
            if let Some((first, own)) = facts[0].iter().zip(own).find(|(a, b)| a != b) {
                return Err(Error::input(format!(
                    "the ranks make different calls of map: rank 0 has {first}, but rank {rank} has {own}"
                )));
            }
        }
        let differs = |file: usize| hashes.iter().any(|own| own[file] != hashes[0][file]);
        for (index, file) in self.files.iter().enumerate().filter(|it| differs(it.0)) {
            broadcast(comm, file, hashes[0][index].0)?;
        }
        if let Some(Fingerprints { arguments, .. }) = &mut self.fingerprints {
            *arguments = comm.announce(comm.is_master().then(|| std::mem::take(arguments)))?;
        }
        Ok(())
    }

    /// What the ranks must have in common.
    fn facts(&self) -> [String; 4] {
        let or_none = |value: Option<String>| value.unwrap_or("None".into());
        [
            hetrun_engine::os::format::count(self.count, "task"),
            format!("threads_per_task={}", or_none(self.threads_per_task.map(|it| it.to_string()))),
            format!("timeout={}", or_none(self.timeout_s.map(|it| it.to_string()))),
            format!("on_error='{}'", if self.raises { "raise" } else { "return" }),
        ]
    }
}

/// A file's length and its hash.
fn measure(file: &File) -> io::Result<(usize, u128)> {
    let (length, mut hash, mut segment) = (file.metadata()?.len() as usize, Xxh3::new(), vec![]);
    for part in cut(0..length, SEGMENT_BYTES) {
        segment.resize(part.len(), 0);
        file.read_exact_at(&mut segment, part.start as u64)?;
        hash.update(&segment);
    }
    Ok((length, hash.digest128()))
}

/// Replaces what `file` holds with the `length` bytes that it holds on rank 0.
fn broadcast(comm: &mut Comm, file: &File, length: usize) -> Result<(), Error> {
    let (mut outcome, mut segment) = (file.set_len(length as u64), Vec::new());
    for part in cut(0..length, SEGMENT_BYTES) {
        segment.resize(part.len(), 0);
        if comm.is_master() {
            outcome = outcome.and(file.read_exact_at(&mut segment, part.start as u64));
        }
        comm.broadcast(&mut segment).map_err(into_error)?;
        if !comm.is_master() {
            outcome = outcome.and(file.write_all_at(&segment, part.start as u64));
        }
    }
    comm.agree(outcome.map_err(cannot("copy the function and its arguments to shared memory")))
}
