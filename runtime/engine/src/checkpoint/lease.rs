//! The heartbeat file, which keeps a second job out of a checkpoint folder.
//!
//! `flock` is unsafe on cluster file systems, and their clocks disagree. So the master rewrites a
//! file twice a second, and another job watches whether it changes. The `mkdir` of a generation
//! settles a race between two that start together. None of this is needed for a right sum, only
//! to keep jobs from wasting each other's work.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hetrun_core::scaling::JobProgress;
use serde::{Deserialize, Serialize};

use super::json::{VERSION, read_small};
use super::names::{generation_folder, newest_generation};
use crate::os::proc;

const HEARTBEAT: &str = "heartbeat";
/// The heartbeat is renamed to this when its job has let go.
const RELEASED: &str = "released";
/// Created by a job that is ready to replace the running one.
const HAND_OVER: &str = "hand-over";
/// Created by `hetrun launch` to stop its job.
const PAUSE: &str = "pause";
/// Written with each beat for `hetrun launch --deadline`, and removed when the job lets go.
const PACE: &str = "pace";
pub(super) const NAMES: [&str; 5] = [HEARTBEAT, RELEASED, HAND_OVER, PAUSE, PACE];
const STOP: &str = "stop";

/// How often the stop file is looked for, and how many looks there are to a beat.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const LOOKS_PER_BEAT: u64 = 5;
/// A heartbeat that has not changed for this long has lapsed.
const LAPSE: Duration = Duration::from_secs(4);
/// Every beat is this long, so that it is written in place and needs no free space.
const BEAT_BYTES: usize = 512;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Beat {
    version: u32,
    count: u64,
    pub(super) host: String,
    pub(super) pid: u32,
    /// Names the kernel and the namespace in which `pid` has a meaning.
    pid_space: String,
    /// The part of the job that is on disk.
    pub(super) saved: f64,
}

fn pid_space() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
}

impl Beat {
    fn is_from_a_dead_process(&self) -> bool {
        let pid = rustix::process::Pid::from_raw(self.pid as i32 & i32::MAX);
        // `/proc` may hide other users' processes, but a signal tells that they are there.
        let is_gone =
            || pid.map(rustix::process::test_kill_process) == Some(Err(rustix::io::Errno::SRCH));
        self.pid_space == pid_space()
            && proc::state_of(self.pid).map_or_else(is_gone, |state| state == 'Z')
    }

    fn write(&self, mut file: File) -> io::Result<()> {
        file.write_all(format!("{:BEAT_BYTES$}", serde_json::to_string(self)?).as_bytes())
    }
}

/// The newest generation and the bytes of its latest beat, if it has been able to write one.
pub fn heartbeat(root: &Path) -> Option<(u64, Vec<u8>)> {
    let newest = newest_generation(root)?;
    let read = |name| read_small(&generation_folder(root, newest).join(name)).ok();
    Some((newest, read(HEARTBEAT).filter(|beat| !beat.is_empty()).or_else(|| read(RELEASED))?))
}

/// The part of the job that was on disk at the latest beat.
pub(super) fn saved(root: &Path) -> f64 {
    let beat = heartbeat(root).and_then(|(_, bytes)| serde_json::from_slice::<Beat>(&bytes).ok());
    beat.map_or(0.0, |beat| beat.saved)
}

/// Whether the newest generation's job has yet to let go of its lease. That needs no room on the disk.
pub fn is_held(root: &Path) -> bool {
    newest_generation(root).is_some_and(|it| generation_folder(root, it).join(HEARTBEAT).exists())
}

/// How a generation's job is doing. None also while the file is being written.
pub fn pace(root: &Path, generation: u64) -> Option<JobProgress> {
    serde_json::from_slice(&read_small(&generation_folder(root, generation).join(PACE)).ok()?).ok()
}

/// Ends the newest generation's lease. Only for one who knows that its job is over.
pub fn revoke(root: &Path) {
    if let Some(newest) = newest_generation(root) {
        let folder = generation_folder(root, newest);
        if fs::rename(folder.join(HEARTBEAT), folder.join(RELEASED)).is_err() {
            let _ = File::create_new(folder.join(RELEASED));
        }
    }
}

/// Asks the newest generation's job to save and stop, on behalf of `hetrun launch`.
pub fn request_pause(root: &Path) -> io::Result<()> {
    let newest = newest_generation(root).ok_or(io::ErrorKind::NotFound)?;
    File::create(generation_folder(root, newest).join(PAUSE)).map(drop)
}

/// Removes the stop file, and tells whether there was one.
pub fn take_stop_request(root: &Path) -> bool {
    fs::remove_file(root.join(STOP)).is_ok()
}

/// Waits until the generation's lease has ended, and returns its last beat. If the job is alive,
/// either asks it to hand over, or fails with its beat.
pub(super) fn await_end(folder: &Path, takes_over: bool) -> Result<Option<Beat>, Option<Beat>> {
    let parse = |bytes: &[u8]| serde_json::from_slice::<Beat>(bytes).ok();
    let read = || read_small(&folder.join(HEARTBEAT)).ok();
    let (mut seen, mut since) = (read(), Instant::now());
    if takes_over {
        let _ = File::create_new(folder.join(HAND_OVER));
    }
    loop {
        if let Ok(last) = read_small(&folder.join(RELEASED)) {
            return Ok(parse(&last));
        }
        let beat = seen.as_deref().and_then(parse);
        if since.elapsed() > LAPSE || beat.as_ref().is_some_and(Beat::is_from_a_dead_process) {
            return Ok(beat);
        }
        std::thread::sleep(Duration::from_millis(5));
        if let Some(bytes) = read().filter(|bytes| Some(bytes) != seen.as_ref()) {
            if !takes_over {
                return Err(parse(&bytes));
            }
            (seen, since) = (Some(bytes), Instant::now());
        }
    }
}

/// What the folder has to tell the running job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Notice {
    StopFile,
    Pause,
    HandOver,
    /// The lease lapsed, and another job has begun a generation.
    Fenced,
}

struct Shared {
    beat: Beat,
    notice: Option<Notice>,
    /// Unless it has been written.
    pace: Option<JobProgress>,
    /// Whether the generation's folder has been found gone, unless that has been told.
    was_removed: bool,
}

/// A held lease. A thread keeps it, so that a slow file system never holds up the master.
pub(super) struct Lease {
    folder: PathBuf,
    shared: Arc<Mutex<Shared>>,
    state_saver: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Lease {
    /// For a generation whose folder has just been made.
    pub(super) fn begin(root: &Path, generation: u64, is_paused: bool) -> Self {
        let (root, folder) = (root.to_owned(), generation_folder(root, generation));
        let (host, pid) = (proc::host(), std::process::id());
        let beat =
            Beat { version: VERSION, count: 0, host, pid, pid_space: pid_space(), saved: 0.0 };
        // On a full disk the job goes on without a lease.
        let _ = File::create(folder.join(HEARTBEAT)).and_then(|file| beat.write(file));
        let notice = root.join(STOP).is_file().then_some(Notice::StopFile);
        let notice = notice.or(is_paused.then_some(Notice::Pause));
        let shared = Arc::new(Mutex::new(Shared { beat, notice, pace: None, was_removed: false }));
        let (end, ended) = mpsc::channel();
        let (own, own_folder) = (Arc::clone(&shared), folder.clone());
        let state_saver = std::thread::spawn(move || {
            // On a full disk there may never have been a folder.
            let mut was_there = own_folder.exists();
            for look in 1.. {
                let is_last = ended.recv_timeout(LOOK_INTERVAL) != Err(RecvTimeoutError::Timeout);
                // A later generation removes the folder on purpose.
                if !own_folder.exists() && newest_generation(&root).is_none() {
                    let is_back = restore(&root, &own_folder);
                    lock(&own).was_removed |= was_there || is_back;
                    was_there = is_back;
                }
                let is_beat = is_last || look % LOOKS_PER_BEAT == 0;
                if is_beat {
                    let beat = Beat { count: look, ..lock(&own).beat.clone() };
                    // Opened anew each time, since NFS shows a change only after the close.
                    let file = File::options().write(true).open(own_folder.join(HEARTBEAT));
                    let _ = file.and_then(|file| beat.write(file));
                    let pace =
                        lock(&own).pace.take().and_then(|pace| serde_json::to_vec(&pace).ok());
                    let _ = pace.map(|text| fs::write(own_folder.join(PACE), text));
                }
                if is_last {
                    let _ = fs::remove_file(own_folder.join(PACE));
                    return;
                }
                let notice = if is_beat && newest_generation(&root) > Some(generation) {
                    Notice::Fenced
                } else if own_folder.join(HAND_OVER).exists() {
                    Notice::HandOver
                } else if own_folder.join(PAUSE).exists() {
                    Notice::Pause
                } else if root.join(STOP).is_file() {
                    Notice::StopFile
                } else {
                    continue;
                };
                lock(&own).notice.get_or_insert(notice);
            }
        });
        Self { folder, shared, state_saver: Some((end, state_saver)) }
    }

    pub(super) fn notice(&self) -> Option<Notice> {
        lock(&self.shared).notice
    }

    /// Whether the folder has been removed since the last call.
    pub(super) fn take_removal(&self) -> bool {
        std::mem::take(&mut lock(&self.shared).was_removed)
    }

    pub(super) fn set_pace(&self, pace: JobProgress) {
        lock(&self.shared).pace = Some(pace);
    }

    pub(super) fn set_saved(&self, share: f64) {
        lock(&self.shared).beat.saved = share;
    }
}

/// Makes a generation's `folder` again, so that its job can go on saving. Tells whether it could.
fn restore(root: &Path, folder: &Path) -> bool {
    // Not the folders above it: they may be those of a file system that is unmounted.
    let _ = fs::create_dir(root);
    fs::create_dir(folder).and_then(|()| File::create(folder.join(HEARTBEAT))).is_ok()
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((end, state_saver)) = self.state_saver.take() {
            drop(end);
            let _ = state_saver.join();
        }
        let _ = fs::rename(self.folder.join(HEARTBEAT), self.folder.join(RELEASED));
    }
}

fn lock(shared: &Mutex<Shared>) -> std::sync::MutexGuard<'_, Shared> {
    shared.lock().expect("a panic aborts the job")
}
