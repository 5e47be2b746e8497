//! The history on disk: a folder with one file for each run.
//!
//! A file appears by a rename and never changes, and anyone may remove one at any time. So any
//! number of jobs share the folder without a lock. A file's name tells its time and its kind of job,
//! so that a job opens only the few that concern it.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hetrun_core::Error;

use super::profile::{Profile, Subject};
use crate::job::options::RunOptions;
use crate::os::{files, format, random};

/// The folder keeps so many runs, and so many of one kind, so that a sweep leaves the others alone.
const RUNS_MAX: usize = 1000;
const RUNS_OF_A_KIND_MAX: usize = 100;
const FILE_BYTES_MAX: u64 = 4 << 20;
/// More damaged files than this are only counted.
const WARNINGS_MAX: usize = 3;
/// A temporary file of this age has lost its writer.
const ORPHAN_MS: u64 = 3_600_000;

#[derive(Clone, Debug)]
pub struct HistoryFolder {
    path: PathBuf,
}

/// The profiles that could be read, newest first, and why others could not.
#[derive(Debug, Default)]
pub struct FoundRuns {
    pub profiles: Vec<Profile>,
    pub warnings: Vec<String>,
}

/// What the runs that can be compared have in common, as it stands in their names.
pub fn kind_of(subject: &Subject) -> String {
    let text = format!("{}\0{}", subject.app, subject.variant.join("\0"));
    format!("{:08x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()) as u32)
}

/// The time in milliseconds and the kind in `run-TIME-KIND-RANDOM.EXTENSION`.
fn parse_name<'a>(name: &'a OsString, extension: &str) -> Option<(u64, &'a str)> {
    let middle = name.to_str()?.strip_prefix("run-")?.strip_suffix(extension)?;
    let mut parts = middle.split('-');
    let (time_ms, kind, random) = (parts.next()?, parts.next()?, parts.next()?);
    let is_own = kind.len() == 8 && random.len() == 16 && parts.next().is_none();
    Some((time_ms.parse().ok().filter(|_| is_own)?, kind))
}

impl HistoryFolder {
    /// Where a program keeps its history, unless the user wants none.
    pub fn of(options: &RunOptions) -> Option<Self> {
        let named = options.history.clone().or(std::env::var_os("HETRUN_HISTORY").map(Into::into));
        let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|p| p.is_absolute());
        let state = || absolute("XDG_STATE_HOME").or(Some(absolute("HOME")?.join(".local/state")));
        match named {
            _ if options.no_history => None,
            Some(path) => (!path.as_os_str().is_empty()).then(|| Self::at(path)),
            None => Some(Self::at(state()?.join("hetrun/history"))),
        }
    }

    pub(crate) fn at(path: PathBuf) -> Self {
        Self { path }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The newest first.
    fn names(&self) -> io::Result<Vec<OsString>> {
        let mut names: Vec<_> =
            fs::read_dir(&self.path)?.flatten().map(|e| e.file_name()).collect();
        names.sort_unstable_by(|a, b| b.cmp(a));
        Ok(names)
    }

    pub fn read_all(&self) -> io::Result<FoundRuns> {
        self.read(|_| true, 2 * RUNS_MAX)
    }

    /// The latest `most` runs of one kind. Files that someone has renamed may be of any kind.
    pub(crate) fn read_kind(&self, kind: &str, most: usize) -> io::Result<FoundRuns> {
        let mut found = self.read(|named| named.is_none_or(|named| named == kind), most)?;
        found.profiles.retain(|profile| kind_of(&profile.subject) == kind);
        Ok(found)
    }

    fn read(&self, is_wanted: impl Fn(Option<&str>) -> bool, most: usize) -> io::Result<FoundRuns> {
        let names = match self.names() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            names => names?,
        };
        let wanted = names.iter().filter(|name| {
            name.as_encoded_bytes().ends_with(b".json")
                && is_wanted(parse_name(name, ".json").map(|(_, kind)| kind))
        });
        let (own, renamed): (Vec<_>, Vec<_>) =
            wanted.partition(|n| parse_name(n, ".json").is_some());
        let mut found = FoundRuns::default();
        for name in own.into_iter().take(most).chain(renamed.into_iter().take(most)) {
            let path = self.path.join(name);
            let parsed = match read_file(&path) {
                // Another job has just made room.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                // The run is another user's.
                Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => continue,
                read => read
                    .map_err(|cause| Error::failure(cause.to_string()))
                    .and_then(|bytes| Profile::parse(&bytes)),
            };
            match parsed {
                Ok(profile) => found.profiles.push(profile),
                Err(cause) => found
                    .warnings
                    .push(format!("skipped {} in the history: {cause}", path.display())),
            }
        }
        if found.warnings.len() > WARNINGS_MAX {
            let more = format::count(found.warnings.drain(WARNINGS_MAX..).count(), "more file");
            found.warnings.push(format!("skipped {more} in the history"));
        }
        found.profiles.sort_by(|a, b| b.time.total_cmp(&a.time));
        Ok(found)
    }

    /// Adds a run, and removes the oldest if there are too many.
    ///
    /// The file is not synced. That would be the longest step of a short job, and a file that a
    /// power cut has emptied is only skipped.
    pub(crate) fn add(&self, profile: &Profile) -> io::Result<()> {
        // Commands may hold what other users should not see.
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let (now_ms, kind) = ((profile.time * 1e3) as u64, kind_of(&profile.subject));
        let name = format!("run-{now_ms:013}-{kind}-{}.json", random::id());
        let path = self.path.join(&name);
        let temporary = path.with_extension("tmp");
        let text = serde_json::to_string_pretty(profile)? + "\n";
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
        file.write_all(text.as_bytes())
            .and_then(|()| fs::rename(&temporary, &path))
            .inspect_err(|_| drop(fs::remove_file(&temporary)))?;
        self.prune(&name, &kind, now_ms);
        Ok(())
    }

    /// Touches only files that have our names. The `latest` stays even if its clock is behind.
    fn prune(&self, latest: &str, own_kind: &str, now_ms: u64) {
        let (mut all, mut of_kind) = (1, 1);
        for name in self.names().unwrap_or_default().iter().filter(|name| *name != latest) {
            let is_spare = match parse_name(name, ".json") {
                Some((_, kind)) => {
                    let is_own = kind == own_kind;
                    let is_full = all >= RUNS_MAX || (is_own && of_kind >= RUNS_OF_A_KIND_MAX);
                    all += usize::from(!is_full);
                    of_kind += usize::from(is_own);
                    is_full
                }
                None => parse_name(name, ".tmp")
                    .is_some_and(|(time_ms, _)| time_ms < now_ms.saturating_sub(ORPHAN_MS)),
            };
            if is_spare {
                // Another job may have come first.
                let _ = fs::remove_file(self.path.join(name));
            }
        }
    }
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (files::open_regular(path)?, Vec::new());
    if file.metadata()?.len() > FILE_BYTES_MAX {
        return Err(io::Error::other("it is too large to be a profile"));
    }
    file.read_to_end(&mut bytes).map(|_| bytes)
}
