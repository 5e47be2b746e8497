//! The event log of `--events`. Only the master writes it, so no two nodes append to one file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hetrun_core::{Error, WorkerState};
use serde_json::{Value, json};

use super::pipe_writer::PipeWriter;
use crate::job::options::RunOptions;
use crate::os::clock::unix_time_s;
use crate::os::{proc, stdio, stream};
use crate::protocol::{Comm, Up};

pub const VERSION: u32 = 1;
const PROGRESS_INTERVAL_S: f64 = 0.2;
/// How long a log that is dropped waits for the reader of its pipe.
const DROP_PATIENCE: Duration = Duration::from_secs(2);

fn line(rank: usize, host: &str, event: &str, fields: Value) -> String {
    let time = unix_time_s();
    let mut line =
        json!({"time": time, "event": event, "rank": rank, "host": host, "version": VERSION});
    if let (Some(line), Value::Object(fields)) = (line.as_object_mut(), fields) {
        line.extend(fields);
    }
    line.to_string()
}

/// Sends a rank's events to the master, if the user wants them.
pub struct Emitter {
    host: Option<String>,
}

impl Emitter {
    pub fn new(options: &RunOptions) -> Self {
        Self { host: options.events.is_some().then(proc::host) }
    }

    pub fn emit(&self, comm: &mut Comm, event: &str, fields: Value) {
        if let Some(host) = &self.host {
            comm.send_up(Up::Event(line(comm.rank(), host, event, fields)));
        }
    }
}

/// One worker's state, which it reports the changes of.
#[derive(Default)]
pub struct Health {
    pub state: WorkerState,
    since: Option<Instant>,
}

impl Health {
    pub fn enter(&mut self, state: WorkerState, device: usize, events: &Emitter, comm: &mut Comm) {
        let from = std::mem::replace(&mut self.state, state);
        let duration_s =
            self.since.replace(Instant::now()).map_or(0.0, |at| at.elapsed().as_secs_f64());
        let fields = json!({"device": device, "from": from, "to": state, "duration_s": duration_s});
        events.emit(comm, "worker_state", fields);
    }
}

enum EventSink {
    File(File),
    Pipe(PipeWriter),
}

fn complain(path: &Path, cause: &io::Error) {
    stdio::warning(&format!("no more events go to {}: {cause}", path.display()));
}

/// The file, if the user wants one.
pub struct EventLog {
    file: Option<(EventSink, PathBuf)>,
    host: String,
    next_progress_s: f64,
}

impl EventLog {
    pub fn open(path: Option<&Path>) -> Result<Self, Error> {
        let open = |path: &Path| {
            let sink = match path.metadata().is_ok_and(|found| found.file_type().is_fifo()) {
                true => PipeWriter::open(path).map(EventSink::Pipe),
                false => stream::append(path).map(EventSink::File),
            };
            let refuse = |cause| Error::input(format!("cannot write {}: {cause}", path.display()));
            sink.map(|sink| (sink, path.into())).map_err(refuse)
        };
        Ok(Self { file: path.map(open).transpose()?, host: proc::host(), next_progress_s: 0.0 })
    }

    /// Writes one line. A log that cannot be written is given up, and the job goes on.
    pub fn append(&mut self, line: &str) {
        let Some((sink, path)) = &mut self.file else { return };
        let written = match sink {
            EventSink::File(file) => file.write_all(format!("{line}\n").as_bytes()),
            EventSink::Pipe(pipe) => pipe.write(format!("{line}\n")),
        };
        if let Err(cause) = written {
            complain(path, &cause);
            self.file = None;
        }
    }

    /// Ends the log. For a pipe, returns a function that waits until the reader has taken all of it.
    pub(crate) fn close(&mut self) -> Option<impl FnOnce(Duration) + Send + use<>> {
        let (EventSink::Pipe(pipe), path) = self.file.take()? else { return None };
        Some(move |timeout| pipe.close(timeout).unwrap_or_else(|cause| complain(&path, &cause)))
    }

    /// Logs an event of the master.
    pub fn record(&mut self, event: &str, fields: Value) {
        self.append(&line(0, &self.host, event, fields));
    }

    /// Logs an event on behalf of any rank.
    pub(crate) fn record_for(&mut self, rank: usize, host: &str, event: &str, fields: Value) {
        self.append(&line(rank, host, event, fields));
    }

    /// Logs that `done` of the job has been computed after `now_s`, if it is time.
    pub fn progress(&mut self, now_s: f64, done: f64) {
        if self.file.is_some() && (now_s >= self.next_progress_s || done >= 1.0) {
            self.next_progress_s = now_s + PROGRESS_INTERVAL_S;
            self.record("progress", json!({"done": done}));
        }
    }
}

impl Drop for EventLog {
    fn drop(&mut self) {
        self.close().into_iter().for_each(|wait| wait(DROP_PATIENCE));
    }
}
