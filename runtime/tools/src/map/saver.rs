//! Keeps a copy of the journal in the checkpoint folder. A thread does that, so that a slow or full
//! file system never holds up the master.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hetrun_core::{Error, cannot};
use hetrun_engine::job::output_file::OutputFile;
use hetrun_engine::os::stdio;

/// Results are written at once, and so outlast the master. After this long they outlast its node.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const COPY_BYTES: u64 = 1 << 20;

pub(super) struct Saver {
    lengths: Sender<u64>,
    thread: JoinHandle<Result<(), Error>>,
}

struct Replica {
    source: Arc<File>,
    path: PathBuf,
    file: File,
    written: u64,
    synced: u64,
}

impl Saver {
    /// Puts the first `length` bytes of `source` at `path`, in a new file. So an earlier master
    /// that was only cut off goes on writing where nothing looks.
    pub(super) fn start(source: Arc<File>, length: u64, path: PathBuf) -> Result<Self, Error> {
        let file = replace(&source, length, &path)?;
        let replica = Replica { source, path, file, written: length, synced: length };
        let (lengths, receiver) = mpsc::channel();
        let thread = std::thread::Builder::new().spawn(move || replica.follow(&receiver));
        Ok(Self { lengths, thread: thread.map_err(cannot("start a thread"))? })
    }

    /// The source has grown to this length.
    pub(super) fn extend_to(&self, length: u64) {
        let _ = self.lengths.send(length);
    }

    /// Waits until all is on disk.
    pub(super) fn finish(self) -> Result<(), Error> {
        drop(self.lengths);
        self.thread.join().expect("a panic aborts the job")
    }
}

impl Replica {
    fn follow(mut self, lengths: &Receiver<u64>) -> Result<(), Error> {
        let (mut length, mut synced, mut has_warned) = (self.written, Instant::now(), false);
        loop {
            let next = lengths.recv_timeout(SYNC_INTERVAL.saturating_sub(synced.elapsed()));
            length = lengths.try_iter().last().or(next.ok()).unwrap_or(length);
            if next == Err(RecvTimeoutError::Disconnected) {
                return self.sync(length);
            }
            let outcome = match synced.elapsed() >= SYNC_INTERVAL {
                true => {
                    synced = Instant::now();
                    self.sync(length)
                }
                false => self.write(length),
            };
            if let Err(cause) = outcome
                && !std::mem::replace(&mut has_warned, true)
            {
                stdio::warning(&format!("{cause}; the job goes on, and saves when it can"));
            }
        }
    }

    fn write(&mut self, length: u64) -> Result<(), Error> {
        copy(&self.source, self.written..length, &self.file).map_err(|it| self.explain(&it))?;
        self.written = length;
        Ok(())
    }

    fn sync(&mut self, length: u64) -> Result<(), Error> {
        // The lease makes a folder again that was removed under the job.
        if !self.path.exists() {
            self.file = replace(&self.source, length, &self.path)?;
            (self.written, self.synced) = (length, length);
        }
        self.write(length)?;
        if self.synced < length {
            // After a failed sync, the kernel may have dropped what it could not write.
            self.written = self.synced;
            self.file.sync_data().map_err(|cause| self.explain(&cause))?;
            (self.written, self.synced) = (length, length);
        }
        Ok(())
    }

    fn explain(&self, cause: &io::Error) -> Error {
        Error::failure(format!("cannot write {}: {cause}", self.path.display()))
    }
}

fn replace(source: &File, length: u64, path: &Path) -> Result<File, Error> {
    OutputFile::new(path)?.write(|file| copy(source, 0..length, file))?;
    File::options().write(true).open(path).map_err(cannot(&format!("open {}", path.display())))
}

fn copy(source: &File, range: Range<u64>, target: &File) -> io::Result<()> {
    for start in range.clone().step_by(COPY_BYTES as usize) {
        let mut bytes = vec![0; COPY_BYTES.min(range.end - start) as usize];
        source.read_exact_at(&mut bytes, start)?;
        target.write_all_at(&bytes, start)?;
    }
    Ok(())
}
