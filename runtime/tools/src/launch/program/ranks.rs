//! The ranks' heartbeats: a file for each, which its monitor rewrites and the launch reads.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use hetrun_engine::checkpoint::mailbox::Mailbox;
use hetrun_engine::os::files;
use serde::{Deserialize, Serialize};

/// Every beat is this long, so that it is written in place and needs no free space.
const BEAT_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Beat {
    pub(super) rank: usize,
    /// The number of ranks, if the launcher tells.
    pub(super) size: Option<usize>,
    pub(super) host: String,
    pub(super) count: u64,
    /// The program's exit status as a shell would give it, once it has ended.
    pub(super) code: Option<i32>,
    /// Whether the monitor has had a signal, which was then meant for the whole rank.
    pub(super) was_signalled: bool,
}

fn folder(mailbox: &Mailbox) -> PathBuf {
    mailbox.0.join("ranks")
}

/// Makes the mailbox too, but not the folders above it, whose file system may be unmounted.
pub(super) fn create_folder(mailbox: &Mailbox) -> io::Result<()> {
    let _ = fs::create_dir(&mailbox.0);
    fs::create_dir(folder(mailbox))
}

/// The seconds between two beats.
pub(super) fn interval_s(timeout_s: f64) -> f64 {
    (timeout_s / 10.0).min(2.0)
}

impl Beat {
    pub(super) fn write(&self, mailbox: &Mailbox) -> io::Result<()> {
        let (path, text) =
            (folder(mailbox).join(self.rank.to_string()), serde_json::to_string(self)?);
        // Opened anew each time, since NFS shows a change only after the close.
        let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.write_all(format!("{text:BEAT_BYTES$}").as_bytes())
    }
}

/// The latest beat of each rank that has been heard from, and when it was first seen.
#[derive(Default)]
pub(super) struct Ranks(BTreeMap<usize, (Beat, f64)>);

impl Ranks {
    pub(super) fn read(&mut self, mailbox: &Mailbox, now_s: f64) {
        let Ok(entries) = folder(mailbox).read_dir() else {
            // Someone has removed the checkpoint folder, which says nothing against the ranks.
            let _ = create_folder(mailbox);
            self.0.retain(|_, (beat, _)| beat.code.is_none());
            return self.0.values_mut().for_each(|(_, seen_s)| *seen_s = now_s);
        };
        let parse = |bytes: Vec<u8>| serde_json::from_slice::<Beat>(&bytes).ok();
        for beat in entries.flatten().filter_map(|it| parse(files::read_small(&it.path()).ok()?)) {
            if self.0.get(&beat.rank).is_none_or(|(last, _)| *last != beat) {
                self.0.insert(beat.rank, (beat, now_s));
            }
        }
    }

    pub(super) fn beats(&self) -> impl Iterator<Item = &Beat> {
        self.0.values().map(|(beat, _)| beat)
    }

    pub(super) fn have_all_started(&self) -> bool {
        self.beats().next().is_some_and(|beat| self.0.len() >= beat.size.unwrap_or(1))
    }

    /// The running ranks whose beat has not changed since `since_s`.
    pub(super) fn silent(&self, since_s: f64) -> impl Iterator<Item = &Beat> {
        let is_silent =
            move |(beat, seen_s): &&(Beat, f64)| beat.code.is_none() && *seen_s < since_s;
        self.0.values().filter(is_silent).map(|(beat, _)| beat)
    }
}
