//! Saves one device's local output in the background, one write at a time and with no barrier.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;
use std::{fs, io};

use hetrun_core::{DeviceId, Error, cannot, count_units};
use serde::{Deserialize, Serialize};

use super::folder::sum_name;
use super::identity::Identity;
use super::sum_file::{self, SumHeader};
use crate::job::round::RoundHeader;
use crate::worker::local_output::{LocalOutput, Snapshot};

/// An idle device looks this often whether its file is still there.
const LOOK_INTERVAL_S: f64 = 5.0;

/// Where a generation's ranks write.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SaveLocation {
    /// The generation's folder, as an absolute path.
    pub(super) folder: std::ffi::OsString,
    pub(super) generation: u64,
    pub(super) job: Identity,
}

/// A save that is on disk.
pub(crate) struct CompletedSave {
    pub(crate) share: f64,
    pub(crate) bytes: u64,
    pub(crate) duration_s: f64,
    path: PathBuf,
    units: u64,
}

pub(crate) struct Saver {
    place: SaveLocation,
    device: DeviceId,
    count: u64,
    begun_s: f64,
    /// The latest file, and the number of units in it.
    latest: Option<(PathBuf, u64)>,
    /// When that file was last seen.
    looked_s: f64,
    has_tried_last: bool,
    write: Option<JoinHandle<Result<CompletedSave, Error>>>,
    /// A write of an earlier round that has yet to end.
    abandoned: Option<JoinHandle<Result<CompletedSave, Error>>>,
    /// Set when the snapshot's memory is about to be freed or used again.
    is_abandoned: Arc<AtomicBool>,
}

impl Saver {
    pub(crate) fn new(place: SaveLocation, device: DeviceId, now_s: f64) -> Self {
        let is_abandoned = Arc::default();
        Self {
            place,
            device,
            count: 0,
            begun_s: now_s,
            latest: None,
            looked_s: now_s,
            has_tried_last: false,
            write: None,
            abandoned: None,
            is_abandoned,
        }
    }

    /// Call this before the local output is emptied. A write in flight comes to nothing.
    pub(crate) fn forget_round(&mut self) {
        std::mem::take(&mut self.is_abandoned).store(true, Ordering::SeqCst);
        self.abandoned = self.write.take().or(self.abandoned.take());
        self.latest.iter_mut().for_each(|latest| latest.1 = 0);
        self.has_tried_last = false;
    }

    /// The outcome of a write that has just ended.
    pub(crate) fn poll(
        &mut self,
        output: &mut LocalOutput,
    ) -> Option<Result<CompletedSave, Error>> {
        if let Some(Ok(Ok(late))) =
            self.abandoned.take_if(|write| write.is_finished()).map(JoinHandle::join)
        {
            // It had read all its sums in time, and has replaced the file before it.
            self.latest = Some((late.path, 0));
        }
        let outcome = self.write.take_if(|write| write.is_finished())?.join();
        output.unpin();
        let outcome = outcome.expect("a panic aborts the job");
        Some(outcome.inspect(|saved| self.latest = Some((saved.path.clone(), saved.units))))
    }

    /// Begins a write if there is something new, and the interval is over or this `is_last`.
    /// Tells whether one is in flight.
    pub(crate) fn save_if_due(
        &mut self,
        now_s: f64,
        interval_s: f64,
        is_last: bool,
        round: &RoundHeader,
        output: &mut LocalOutput,
    ) -> bool {
        if self.abandoned.is_some() {
            return true;
        }
        let is_due =
            if is_last { !self.has_tried_last } else { now_s >= self.begun_s + interval_s };
        if self.write.is_none() && is_due && self.has_news(now_s, is_last, output) {
            (self.count, self.begun_s, self.has_tried_last) = (self.count + 1, now_s, is_last);
            let name = sum_name(self.place.generation, Some((self.device, self.count)));
            let path = Path::new(&self.place.folder).join(name);
            let (snapshot, earlier) = (output.pin(), self.latest.clone());
            let header = SumHeader::new(
                &self.place.job,
                self.place.generation,
                round,
                &snapshot.layout,
                &snapshot.units,
            );
            let is_abandoned = Arc::clone(&self.is_abandoned);
            self.write = Some(std::thread::spawn(move || {
                let saved = save(&path, &header, &snapshot, &is_abandoned);
                let saved = saved.map_err(cannot(&format!("write {}", path.display())))?;
                // Only now is the earlier one of no use.
                earlier.map(|(path, _)| fs::remove_file(path));
                Ok(saved)
            }));
        }
        self.write.is_some()
    }

    /// Whether `output` has units that are in no file. Someone may have removed the latest one.
    fn has_news(&mut self, now_s: f64, is_last: bool, output: &LocalOutput) -> bool {
        if is_last || now_s >= self.looked_s + LOOK_INTERVAL_S {
            self.looked_s = now_s;
            self.latest.take_if(|(path, _)| !path.exists());
        }
        count_units(&output.committed().units) > self.latest.as_ref().map_or(0, |latest| latest.1)
    }
}

impl Drop for Saver {
    /// A slow disk must not hold up the job's end, so the write is not waited for.
    fn drop(&mut self) {
        self.is_abandoned.store(true, Ordering::SeqCst);
    }
}

fn save(
    path: &Path,
    header: &SumHeader,
    snapshot: &Snapshot,
    is_abandoned: &AtomicBool,
) -> io::Result<CompletedSave> {
    let started = Instant::now();
    let bytes = sum_file::write(path, header, &snapshot.layout, &snapshot.units, |first, sums| {
        snapshot.read(first, sums)?;
        // The flag is set before any memory is freed or used again. So if it is still clear, the
        // read saw neither zeros nor a later round.
        match is_abandoned.load(Ordering::SeqCst) {
            true => Err(io::ErrorKind::Interrupted.into()),
            false => Ok(()),
        }
    })?;
    let (share, units) = (snapshot.share(), count_units(&snapshot.units));
    Ok(CompletedSave {
        share,
        bytes,
        duration_s: started.elapsed().as_secs_f64(),
        path: path.into(),
        units,
    })
}
