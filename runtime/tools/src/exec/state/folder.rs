//! The workers' states in a checkpoint folder. `docs/torch-checkpoint.md` gives the format.
//!
//! Each write has a folder of its own, which counts once it has a manifest. A file is named by its
//! checksum, so what several workers have in common is written once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hetrun_core::Error;
use hetrun_engine::checkpoint::json::{VERSION, read_json, write_json};
use hetrun_engine::checkpoint::names::{self, STATE_MANIFEST, StateName};
use rustix::fs::Advice;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

const PIECE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredSegment {
    pub(super) name: String,
    pub(super) file: String,
    pub(super) bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct StoredWorker {
    pub(super) step: u64,
    pub(super) segments: Vec<StoredSegment>,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    /// By `RANK`. None for a worker that saves nothing.
    workers: Vec<Option<StoredWorker>>,
    checksum: String,
}

/// What one worker gets of a state on disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Inheritance {
    pub(super) step: u64,
    pub(super) segments: Vec<StoredSegment>,
    /// Whether a worker of this `RANK` has saved it.
    is_own: bool,
    /// The number of workers that the job had then, if it has another now.
    resized_from: Option<usize>,
    /// The names of the segments that were not the same for all workers.
    differing: Vec<String>,
}

/// A state on disk that has been found intact.
pub(crate) struct Found {
    pub(super) name: StateName,
    pub(super) workers: Vec<Option<StoredWorker>>,
}

impl Found {
    /// For a `worker` of a job that has so many `workers`.
    pub(super) fn inheritance(&self, worker: usize, workers: usize) -> Option<Inheritance> {
        let all: Vec<&StoredWorker> = self.workers.iter().flatten().collect();
        let resized_from = Some(self.workers.len()).filter(|then| *then != workers);
        let own = self.workers.get(worker).and_then(Option::as_ref);
        let stand_in = || all.get(worker.checked_rem(all.len())?).copied();
        let StoredWorker { step, segments } = own.or_else(|| resized_from.and(stand_in()))?.clone();
        let differs = |it: &&StoredSegment| all.iter().any(|other| !other.segments.contains(it));
        let differing = segments.iter().filter(differs).map(|it| it.name.clone()).collect();
        Some(Inheritance { step, segments, is_own: own.is_some(), resized_from, differing })
    }
}

/// The newest intact state in `root`, and a warning for each damaged one that is newer.
pub(crate) fn find(root: &Path) -> Result<(Option<Found>, Vec<String>), Error> {
    let mut damaged = Vec::new();
    for name in names::written_states(root).into_iter().rev() {
        let folder = name.folder(root);
        match read(&folder) {
            Ok(workers) => return Ok((Some(Found { name, workers }), damaged)),
            Err(cause) if cause.kind() == ErrorKind::Unsupported => {
                return Err(Error::input(format!("{} {cause}", folder.display())));
            }
            Err(cause) => damaged.push(format!("{} is damaged: {cause}", folder.display())),
        }
    }
    match damaged.first() {
        None => Ok((None, damaged)),
        Some(newest) => Err(Error::input(format!(
            "{newest}, and no earlier state is intact; to start afresh, remove {}",
            root.display()
        ))),
    }
}

/// For `hetrun.torch.load_checkpoint`: the folder of the newest intact state in `root`, what
/// `worker` has saved there as JSON, and warnings.
pub fn find_saved_state(
    root: &Path,
    worker: usize,
) -> Result<(PathBuf, String, Vec<String>), Error> {
    let (found, warnings) = find(root)?;
    let lacks = |what: String| Error::input(format!("{} holds no {what}", root.display()));
    let found = found.ok_or_else(|| lacks("saved state".into()))?;
    let own = found.inheritance(worker, found.workers.len());
    let own = own.ok_or_else(|| lacks(format!("state of worker {worker}")))?;
    Ok((found.name.folder(root), serde_json::json!(own).to_string(), warnings))
}

fn read(folder: &Path) -> io::Result<Vec<Option<StoredWorker>>> {
    let Manifest { workers, checksum, .. } = read_json(&folder.join(STATE_MANIFEST))?;
    let mismatch = |name: &str| io::Error::other(format!("{name} does not match its checksum"));
    if checksum != checksum_of(&workers)? {
        return Err(mismatch(STATE_MANIFEST));
    }
    for (name, bytes) in files_of(&workers) {
        let is_intact = |file| Ok(FilePart { file: &file, offset: 0, bytes }.file_name()? == name);
        match File::open(folder.join(name)).and_then(is_intact) {
            Ok(true) => {}
            Ok(false) => return Err(mismatch(name)),
            Err(cause) => return Err(io::Error::other(format!("cannot read {name}: {cause}"))),
        }
    }
    Ok(workers)
}

/// Each file once, with its length.
pub(super) fn files_of(workers: &[Option<StoredWorker>]) -> BTreeMap<&str, u64> {
    let segments = workers.iter().flatten().flat_map(|worker| &worker.segments);
    segments.map(|segment| (&*segment.file, segment.bytes)).collect()
}

fn checksum_of(workers: &[Option<StoredWorker>]) -> io::Result<String> {
    Ok(format!("{:032x}", xxh3_128(&serde_json::to_vec(workers)?)))
}

/// Some bytes of an open file.
pub(super) struct FilePart<'a> {
    pub(super) file: &'a File,
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

impl FilePart<'_> {
    fn for_each_piece(&self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut buffer = vec![0; self.bytes.min(PIECE_BYTES) as usize];
        (0..self.bytes).step_by(PIECE_BYTES as usize).try_for_each(|done| {
            let piece = &mut buffer[..(self.bytes - done).min(PIECE_BYTES) as usize];
            self.file.read_exact_at(piece, self.offset + done)?;
            take(piece)
        })
    }

    fn file_name(&self) -> io::Result<String> {
        let mut hash = Xxh3::new();
        self.for_each_piece(|piece| {
            hash.update(piece);
            Ok(())
        })?;
        Ok(format!("{:032x}.bin", hash.digest128()))
    }

    /// Stores the bytes in `folder`, unless another worker's rank has begun to store the same.
    /// The manifest waits for that rank too.
    pub(super) fn store(&self, name: &str, folder: &Path) -> io::Result<StoredSegment> {
        let stored =
            StoredSegment { name: name.into(), file: self.file_name()?, bytes: self.bytes };
        let unless_there = |cause: io::Error| match cause.kind() {
            ErrorKind::AlreadyExists => Ok(()),
            _ => Err(cause),
        };
        fs::create_dir(folder).or_else(unless_there)?;
        match File::create_new(folder.join(&stored.file)) {
            Ok(mut file) => {
                self.for_each_piece(|piece| file.write_all(piece))?;
                file.sync_all()?;
                // This job will not read it again, and its cache counts against the job's memory.
                let _ = rustix::fs::fadvise(&file, 0, None, Advice::DontNeed);
            }
            Err(cause) => unless_there(cause)?,
        }
        Ok(stored)
    }
}

/// A job that was cut off may still be running. It must leave alone the job that has replaced it.
fn is_fenced(root: &Path, name: StateName) -> bool {
    names::newest_generation(root) > Some(name.generation)
}

/// Makes the state count, once all its files are on disk.
pub(super) fn commit(
    root: &Path,
    name: StateName,
    workers: Vec<Option<StoredWorker>>,
) -> io::Result<()> {
    if is_fenced(root, name) {
        return Err(io::Error::other("another job has taken over the folder"));
    }
    let folder = name.folder(root);
    // Someone may have emptied the folder meanwhile.
    files_of(&workers).keys().try_for_each(|file| fs::metadata(folder.join(file)).map(drop))?;
    // The names must be durable before the manifest that relies on them. Some file systems cannot
    // sync a folder, and need not.
    [&*folder, root].iter().for_each(|it| _ = File::open(it).and_then(|it| it.sync_all()));
    let manifest = Manifest { version: VERSION, checksum: checksum_of(&workers)?, workers };
    write_json(&folder.join(STATE_MANIFEST), &manifest)
}

/// Removes the states up to `last`, but for those that are `kept`.
pub(super) fn prune(root: &Path, last: StateName, kept: &[StateName]) {
    if !is_fenced(root, last) {
        let old = names::states(root).into_iter().filter(|it| *it <= last && !kept.contains(it));
        old.for_each(|name| name.remove(root));
    }
}
