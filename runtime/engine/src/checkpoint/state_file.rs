//! The state of a round, on disk. `docs/checkpoints.md` describes the format.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use hetrun_core::{Error, cannot};
use serde::{Deserialize, Serialize};

use super::identity::Identity;
use super::json::{self, VERSION};
use crate::job::description::OUTPUTS_MAX;
use crate::job::round::{Round, RoundHeader, fingerprint};
use crate::job::store::Store;
use crate::os::files;

const HEADER_BYTES_MAX: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct StateHeader {
    version: u32,
    job: Identity,
    round: RoundHeader,
    /// The length of the job's store, which follows the state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    store_bytes: Option<usize>,
}

pub(super) fn name(generation: u64, round: u32) -> String {
    format!("g{generation}-round{round}.state")
}

/// The round and the generation in a state file's name.
pub(super) fn parse_name(text: &str) -> Option<(u32, u64)> {
    let (generation, round) =
        text.strip_prefix('g')?.strip_suffix(".state")?.split_once("-round")?;
    let (generation, round) = (generation.parse().ok()?, round.parse().ok()?);
    (text == name(generation, round)).then_some((round, generation))
}

fn write(path: &Path, job: Identity, round: &Round, store: Option<&Store>) -> io::Result<()> {
    let store_bytes = store.map(|store| store.size.bytes());
    let header = serde_json::to_string(&StateHeader {
        version: VERSION,
        job,
        round: round.header.clone(),
        store_bytes,
    })?;
    let start = format!("{header}\n{}\n", fingerprint(header.as_bytes()));
    files::replace(path, None, |file| {
        file.write_all(start.as_bytes()).and_then(|()| file.write_all(&round.state))?;
        store.map_or(Ok(()), |store| store.save(file))
    })?;
    json::sync_folder(path);
    Ok(())
}

/// Checks the whole file. A job's store takes its values only once it `is_trusted`.
pub(super) fn read(
    path: &Path,
    job: &Identity,
    store: Option<&Store>,
    is_trusted: bool,
) -> io::Result<Round> {
    let (round, store_bytes, mut rest) = open(path, job)?;
    if store_bytes != store.map(|store| store.size.bytes()) {
        Err(io::Error::other("it belongs to another job"))
    } else if !store.map_or(Ok(true), |store| store.load(&mut rest, is_trusted))? {
        Err(io::Error::other("it is truncated or corrupt"))
    } else {
        Ok(round)
    }
}

/// Checks the file only as far as the store.
pub(super) fn read_round(path: &Path, job: &Identity) -> io::Result<Round> {
    open(path, job).map(|(round, ..)| round)
}

/// The round, the length of the store, and the file from the store on.
fn open(path: &Path, job: &Identity) -> io::Result<(Round, Option<usize>, BufReader<File>)> {
    let (mut file, mut lines) =
        (BufReader::new(files::open_regular(path)?), [Vec::new(), Vec::new()]);
    for line in &mut lines {
        (&mut file).take(HEADER_BYTES_MAX).read_until(b'\n', line)?;
        line.pop();
    }
    if fingerprint(&lines[0]).as_bytes() != lines[1] {
        return Err(io::Error::other("its header is corrupt"));
    }
    let (header, mut state) = (json::parse_versioned::<StateHeader>(&lines[0])?, Vec::new());
    let RoundHeader { number, item_outputs, state_bytes, .. } = header.round;
    // The rounds that follow must have numbers too.
    if !(1..u32::MAX).contains(&number) || item_outputs.saturating_mul(job.items) > OUTPUTS_MAX {
        return Err(io::Error::other("its header is corrupt"));
    }
    (&mut file).take(state_bytes as u64).read_to_end(&mut state)?;
    if header.job != *job {
        Err(io::Error::other("it belongs to another job"))
    } else if state.len() != state_bytes || fingerprint(&state) != header.round.state_fingerprint {
        Err(io::Error::other("it is truncated or corrupt"))
    } else {
        Ok((Round { state, header: header.round }, header.store_bytes, file))
    }
}

/// Saves the current round's state in the background, once an interval. Rounds can be far shorter
/// than a write. Sums name their state, so those of a round that was not saved are just not used.
pub(super) struct StateSaver {
    /// The round that is durable, or that needs no file.
    pub(super) saved_round: u32,
    tried_round: u32,
    begun: Instant,
    /// The latest files, oldest first. The one before the newest is kept in case that is damaged.
    files: Vec<PathBuf>,
    store: Option<Arc<Store>>,
    write: Option<JoinHandle<Result<(u32, PathBuf), Error>>>,
}

impl StateSaver {
    pub(super) fn new(round: u32, files: Vec<PathBuf>, store: Option<Arc<Store>>) -> Self {
        Self {
            saved_round: round,
            tried_round: round,
            begun: Instant::now(),
            files,
            store,
            write: None,
        }
    }

    pub(super) fn is_writing(&self) -> bool {
        self.write.is_some()
    }

    /// Waits for a write in flight, whose file would otherwise appear after the job's end.
    pub(super) fn await_write(&mut self) {
        self.write.take().map(JoinHandle::join);
    }

    /// Call this when the files have been removed. The current round is then saved again.
    pub(super) fn forget_files(&mut self) {
        (self.saved_round, self.tried_round, self.files) = (1, 1, Vec::new());
    }

    /// Saves `round` no more. If it `is_bad`, its file goes too. No write may be in flight.
    pub(super) fn pass_over(&mut self, round: u32, is_bad: bool) {
        self.tried_round = round;
        if is_bad && self.saved_round == round {
            self.files.pop().map(std::fs::remove_file);
            let name = self.files.last().and_then(|path| path.file_name()?.to_str());
            self.saved_round = name.and_then(parse_name).map_or(1, |(round, _)| round);
        }
    }

    /// Begins a write of `round`, if that is new and the last began `interval_s` ago.
    pub(super) fn save_if_due(
        &mut self,
        round: &Arc<Round>,
        interval_s: f64,
        place: impl FnOnce() -> (PathBuf, Identity),
    ) {
        let number = round.header.number;
        if self.write.is_some()
            || number == self.tried_round
            || self.begun.elapsed().as_secs_f64() < interval_s
        {
            return;
        }
        (self.tried_round, self.begun) = (number, Instant::now());
        let ((path, job), round) = (place(), Arc::clone(round));
        let store = self.store.clone();
        let spent = self.files[..self.files.len().saturating_sub(1)].to_vec();
        self.write = Some(std::thread::spawn(move || {
            let remove_spent = || spent.iter().for_each(|path| drop(std::fs::remove_file(path)));
            // A store is so large that the disk may have no room for a third.
            if store.is_some() {
                remove_spent();
            }
            write(&path, job, &round, store.as_deref())
                .map_err(cannot(&format!("write {}", path.display())))?;
            remove_spent();
            Ok((number, path))
        }));
    }

    /// The outcome of a write that has just ended: the round that it saved.
    pub(super) fn poll(&mut self) -> Option<Result<u32, Error>> {
        let outcome = self
            .write
            .take_if(|write| write.is_finished())?
            .join()
            .expect("a panic aborts the job");
        Some(outcome.map(|(round, path)| {
            self.files = self.files.pop().into_iter().chain([path]).collect();
            self.saved_round = round;
            round
        }))
    }
}
