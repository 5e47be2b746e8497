//! Writes lines to a pipe from a thread, so that a reader that is slow or absent holds up no job.

use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use crate::os::stream;

pub(super) struct PipeWriter {
    lines: mpsc::Sender<String>,
    end: mpsc::Receiver<io::Result<()>>,
}

impl PipeWriter {
    /// Opening a named pipe waits for its reader too.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let ((lines, queue), (ended, end)) = (mpsc::channel::<String>(), mpsc::channel());
        let path = path.to_owned();
        std::thread::Builder::new().spawn(move || {
            let copy = |mut pipe: std::fs::File| {
                queue.iter().try_for_each(|line| pipe.write_all(line.as_bytes()))
            };
            let _ = ended.send(stream::append(&path).and_then(copy));
        })?;
        Ok(Self { lines, end })
    }

    /// Fails if an earlier line could not be written.
    pub(super) fn write(&self, line: String) -> io::Result<()> {
        self.end.try_recv().unwrap_or(Ok(())).map(|()| drop(self.lines.send(line)))
    }

    /// Waits until the pipe has taken all lines.
    pub(super) fn close(self, timeout: Duration) -> io::Result<()> {
        drop(self.lines);
        self.end.recv_timeout(timeout).unwrap_or(Err(io::Error::other("nobody reads it")))
    }
}
