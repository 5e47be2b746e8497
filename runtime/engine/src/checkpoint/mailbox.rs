//! The folder through which one start of a user's program and its `hetrun launch` talk.
//!
//! The program leaves [`Note`]s, and the launch one [`Order`]. Each is a small file that appears
//! whole. None is synced, since none matters once the start is over.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::json::read_small;
use super::names::names_in;
use super::status::StopKind;

const NOTE: &str = "note-";
const STOPPED: &str = "stopped";
const ORDER: &str = "order";

/// What a program's runtimes and its ranks' monitors tell the launch. The first of a kind counts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// A runtime has been opened.
    Opened,
    /// A call has returned a result that an earlier run kept.
    Reused,
    /// The result of a finished sum could not be kept.
    Full,
    /// Each different one counts.
    Warning(String),
    /// A call has told the program to stop.
    Stopped(StopKind),
    /// The master of a sum hears nothing from ranks on these hosts.
    Lost { cause: String, lost_hosts: Vec<String>, master_host: String },
    /// A rank's program has ended by itself, neither with 0 nor with 75. The `code` is as a shell's.
    Ended { code: i32, cause: String },
}

/// What the launch wants of a program, from the mildest on.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Order {
    /// Each call is to save and stop.
    Stop,
    /// The program is also to get a SIGTERM, since it makes no call.
    Terminate,
    /// The monitors may exit.
    Release,
    /// This start has been given up, so what is left of it is to be killed.
    Kill,
}

#[derive(Clone, Debug)]
pub struct Mailbox(pub PathBuf);

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&read_small(path).ok()?).ok()
}

impl Mailbox {
    fn draft(&self, value: &impl Serialize) -> io::Result<tempfile::TempPath> {
        let draft = tempfile::NamedTempFile::new_in(&self.0)?.into_temp_path();
        fs::write(&draft, serde_json::to_vec(value)?).map(|()| draft)
    }

    /// On a full disk the note is lost, and the launch goes by the exit status alone.
    pub fn post(&self, note: &Note) {
        let kind = match note {
            Note::Opened => "opened".into(),
            Note::Reused => "reused".into(),
            Note::Full => "full".into(),
            Note::Warning(text) => format!("{:016x}", xxh3_64(text.as_bytes())),
            Note::Stopped(_) => STOPPED.into(),
            Note::Lost { .. } => "lost".into(),
            Note::Ended { .. } => "ended".into(),
        };
        let path = self.0.join(format!("{NOTE}{kind}"));
        let _ = self.draft(note).map(|draft| draft.persist_noclobber(path));
    }

    /// Adds the notes that are new to those `seen`, and returns them.
    pub fn collect(&self, seen: &mut BTreeMap<String, Note>) -> Vec<Note> {
        let mut new = Vec::new();
        for name in names_in(&self.0).into_iter().filter(|name| name.starts_with(NOTE)) {
            if !seen.contains_key(&name)
                && let Some(note) = read::<Note>(&self.0.join(&name))
            {
                new.push(note.clone());
                seen.insert(name, note);
            }
        }
        new
    }

    /// Call this before any rank can hear of the stop. The launch then knows the program's end for a
    /// stop, whatever its exit status. An interrupt is the program's own affair.
    pub fn post_stop(&self, kind: StopKind) {
        if kind != StopKind::Signal {
            self.post(&Note::Stopped(kind));
        }
    }

    /// Whether a call has told the program to stop.
    pub fn has_stopped(&self) -> bool {
        self.0.join(format!("{NOTE}{STOPPED}")).exists()
    }

    pub fn give(&self, order: Order) -> io::Result<()> {
        Ok(self.draft(&order)?.persist(self.0.join(ORDER))?)
    }

    pub fn order(&self) -> Option<Order> {
        read(&self.0.join(ORDER))
    }
}
