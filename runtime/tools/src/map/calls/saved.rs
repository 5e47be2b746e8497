//! A call's results in the checkpoint folder. `docs/python-map.md` gives the format.
//!
//! A result is used again only if it lies in the folder of the same function and has the key of the
//! same arguments. Each rank adds to a file of its own, and no file is ever changed or removed.
//!
//! A failed task runs again in the next run, except under `hetrun launch` if the call returns failures.
//! The script has gone on with those, and tasks that time out in every start could fill each walltime.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use hetrun_core::Error;
use hetrun_engine::checkpoint;
use hetrun_engine::checkpoint::generation::Checkpoint;
use hetrun_engine::checkpoint::identity::Identity;
use hetrun_engine::checkpoint::mailbox::{Mailbox, Note};
use hetrun_engine::checkpoint::program_folder::{MAP, MAP_FAILURES, MAP_RESULTS};
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::ending::{Outcome, status_of};
use hetrun_engine::os::halt::into_error;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::record::{Kind, Record, Records};
use super::request::Request;
use crate::map::journal::Keys;
use crate::map::saver::Saver;
use crate::map::spool::Spool;

/// The key, the length and the checksum.
const HEADER_BYTES: usize = 16 + 8 + 8;

/// How many calls with each function have returned in this process. A program that makes one call
/// twice, as for two samples of a random process, wants it computed twice.
static RETURNED: Mutex<BTreeMap<PathBuf, u64>> = Mutex::new(BTreeMap::new());

fn returned<T>(stem: &Path, look: impl FnOnce(&mut u64) -> T) -> T {
    look(RETURNED.lock().unwrap_or_else(PoisonError::into_inner).entry(stem.into()).or_default())
}

/// What goes before the kind and the bytes of a saved failure: the call's timeout, so that a task
/// runs again under another. None if failures are not saved.
pub(super) type FailureTag = Option<[u8; 8]>;

pub(super) fn failure_tag(request: &Request, options: &RunOptions) -> FailureTag {
    let timeout_s = request.timeout_s.unwrap_or(f64::INFINITY);
    (options.mailbox.is_some() && !request.raises).then_some(timeout_s.to_le_bytes())
}

fn read_failure(tag: FailureTag, bytes: &[u8]) -> Option<(Kind, &[u8])> {
    let (kind, bytes) = bytes.strip_prefix(&tag?)?.split_first()?;
    Some((*Kind::ALL.get(usize::from(*kind))?, bytes))
}

/// One call's folder, which the master holds.
pub(super) struct Folder {
    /// Its path without the number of the call.
    of_function: PathBuf,
    path: PathBuf,
    pub(super) checkpoint: Checkpoint,
    pub(super) warnings: Vec<String>,
}

impl Folder {
    /// Takes the folder for this `function` below `root`, and adds its results to `records`.
    pub(super) fn claim(
        root: &Path,
        function: &str,
        (keys, tag): (&Keys, FailureTag),
        records: &mut Records,
        options: &RunOptions,
    ) -> Result<Self, Error> {
        let root = checkpoint::create(root)?;
        let of_function = root.join(format!("{MAP}{function}"));
        let call = returned(&of_function, |count| *count + 1);
        let path = root.join(format!("{MAP}{function}-{call}"));
        let parameters = [("the function".into(), function.into())].into();
        let identity = Identity { app: "hetrun.map".into(), parameters, ..Identity::default() };
        checkpoint::examine(&path, &identity)?;
        let checkpoint = Checkpoint::claim(&path, &identity, None, options).map_err(into_error)?;

        let unreadable = |cause| Error::input(format!("cannot read {}: {cause}", path.display()));
        let (mut has_result, mut warnings) = (vec![false; keys.len()], Vec::new());
        let mut keep = |key, (kind, bytes): (Kind, &[u8])| match keys.find(key) {
            Some(row) if !std::mem::replace(&mut has_result[row as usize], true) => {
                records.push(Record { row, kind, seconds: 0.0, bytes });
            }
            _ => {}
        };
        // A task that has succeeded in any run keeps its result.
        for prefix in [MAP_RESULTS, MAP_FAILURES] {
            let mut take = |key, bytes: &[u8]| match prefix {
                MAP_RESULTS => keep(key, (Kind::Returned, bytes)),
                _ => read_failure(tag, bytes).into_iter().for_each(|failure| keep(key, failure)),
            };
            for entry in fs::read_dir(&path).map_err(unreadable)? {
                let entry = entry.map_err(unreadable)?;
                if entry.file_name().to_string_lossy().starts_with(prefix)
                    && !read(&entry.path(), &mut take).map_err(unreadable)?
                {
                    let file = entry.path();
                    warnings
                        .push(format!("{} is damaged, so some tasks run again", file.display()));
                }
            }
        }
        if let Some(mailbox) = options.mailbox.clone().filter(|_| has_result.contains(&true)) {
            Mailbox(mailbox).post(&Note::Reused);
        }
        Ok(Self { of_function, path, checkpoint, warnings })
    }

    /// The folder, and the number of this run in it.
    pub(super) fn place(&self) -> (OsString, u64) {
        (self.path.clone().into(), self.checkpoint.generation())
    }

    /// `share` of the tasks have a result. Unless the call `has_returned`, the next one continues it.
    pub(super) fn close(mut self, outcome: &Outcome, share: f64, has_returned: bool) {
        returned(&self.of_function, |count| *count += u64::from(has_returned));
        self.checkpoint.announce(|status| status.saved = share);
        // The results do not depend on the status.
        let _ = self.checkpoint.close(status_of(outcome));
    }
}

fn checksum(key: u128, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, key as u64 ^ (key >> 64) as u64)
}

/// Gives `keep` each intact result in a file, with its key. Tells whether all were intact. A job
/// that is killed may leave half a result at the end, which is no damage.
fn read(path: &Path, keep: &mut impl FnMut(u128, &[u8])) -> io::Result<bool> {
    let (mut file, mut bytes, mut is_intact) = (BufReader::new(File::open(path)?), vec![], true);
    loop {
        let mut header = [[0; 8]; HEADER_BYTES / 8];
        match file.read_exact(header.as_flattened_mut()) {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => return Ok(is_intact),
            other => other?,
        }
        let [low, high, length, expected] = header.map(u64::from_le_bytes);
        bytes.clear();
        if (&mut file).take(length).read_to_end(&mut bytes)? as u64 != length {
            return Ok(is_intact);
        }
        let key = u128::from(high) << 64 | u128::from(low);
        match checksum(key, &bytes) == expected {
            true => keep(key, &bytes),
            false => is_intact = false,
        }
    }
}

/// The files to which one rank saves.
pub(super) struct ResultsFiles {
    keys: Keys,
    tag: FailureTag,
    results: SavedFile,
    failures: SavedFile,
}

impl ResultsFiles {
    pub(super) fn new(
        (folder, run): (OsString, u64),
        rank: usize,
        keys: Keys,
        tag: FailureTag,
    ) -> Self {
        let [results, failures] = [MAP_RESULTS, MAP_FAILURES].map(|prefix| {
            let path = Path::new(&folder).join(format!("{prefix}{run}.{rank}"));
            SavedFile { path, writer: None, has_news: false }
        });
        Self { keys, tag, results, failures }
    }

    pub(super) fn add(&mut self, Record { row, kind, bytes, .. }: Record<'_>) -> Result<(), Error> {
        let key = self.keys.of_row(row);
        match (kind, self.tag) {
            (Kind::Returned, _) => self.results.add(key, bytes),
            (_, Some(tag)) => self.failures.add(key, &[&tag[..], &[kind as u8], bytes].concat()),
            (_, None) => Ok(()),
        }
    }

    /// Passes what has been added on to the checkpoint.
    pub(super) fn flush(&mut self) -> Result<(), Error> {
        self.results.flush().and(self.failures.flush())
    }

    /// Waits until all is on disk.
    pub(super) fn close(self) -> Result<(), Error> {
        self.results.close().and(self.failures.close())
    }
}

/// It is made when its first entry comes.
struct SavedFile {
    path: PathBuf,
    writer: Option<(Spool, Saver)>,
    has_news: bool,
}

impl SavedFile {
    fn add(&mut self, key: u128, bytes: &[u8]) -> Result<(), Error> {
        let (spool, _) = match &mut self.writer {
            Some(writer) => writer,
            none => {
                let spool = Spool::new()?;
                let saver = Saver::start(spool.file(), 0, self.path.clone())?;
                none.insert((spool, saver))
            }
        };
        let header = [key as u64, (key >> 64) as u64, bytes.len() as u64, checksum(key, bytes)];
        self.has_news = true;
        spool.append(header.map(u64::to_le_bytes).as_flattened())?;
        spool.append(bytes).map(drop)
    }

    fn flush(&mut self) -> Result<(), Error> {
        match self.writer.as_mut().filter(|_| std::mem::take(&mut self.has_news)) {
            Some((spool, saver)) => spool.flush().map(|length| saver.extend_to(length)),
            None => Ok(()),
        }
    }

    fn close(mut self) -> Result<(), Error> {
        let flushed = self.flush();
        self.writer.map_or(Ok(()), |(_, saver)| saver.finish()).and(flushed)
    }
}
