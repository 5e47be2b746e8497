//! A worker's end of its link to the rank.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Instant;

use hetrun_engine::os::halt::exit_now;
use hetrun_engine::worker::channel::Channel;
use hetrun_engine::worker::child::{join_rank, outlive_starting_thread};
use hetrun_engine::worker::orders::Reply;

use super::claims::Claims;
use super::messages::ToWorker;
use super::record::{Kind, Record};

/// A shorter result is copied to its header, so that one write takes both.
const JOINED_BYTES_MAX: usize = 1 << 14;

/// The socket to the rank, or -1 in a process that a task has forked.
static SOCKET: AtomicI32 = AtomicI32::new(-1);

/// What a worker is to do next.
pub enum Instruction {
    /// Claim and finish tasks until none is left. A new call brings its function and its arguments.
    Run(Vec<File>),
    /// Free the function and the arguments.
    Forget,
    /// End the process.
    Exit,
}

/// This process, as a worker.
pub struct Server {
    /// The rank takes its closing for the end of the process, so it is never dropped.
    channel: &'static Channel,
    claims: Claims,
    results: File,
    written: u64,
    batch: u32,
    rows: Vec<u32>,
    /// The row that it has claimed last, and when.
    task: (u32, Instant),
}

impl Server {
    /// Takes up the part of a worker of the rank `parent`. Call it once, before any file is open.
    pub fn connect(parent: u32) -> io::Result<Self> {
        let channel: &Channel = Box::leak(Box::new(join_rank(parent)?));
        outlive_starting_thread();
        SOCKET.store(channel.as_fd().as_raw_fd(), Ordering::Relaxed);
        // SAFETY: the handler only swaps an atomic and closes a file, which is safe after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(leave_rank)) };
        let (_, files): (u8, _) = channel.receive()?;
        let [claims, results] = files.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        let (claims, task) = (Claims::map(&claims)?, (0, Instant::now()));
        Ok(Self { channel, claims, results, written: 0, batch: 0, rows: Vec::new(), task })
    }

    /// Waits for the rank.
    pub fn receive(&mut self) -> Instruction {
        match self.channel.receive() {
            Ok((ToWorker::Run(batch, rows), files)) => {
                (self.batch, self.rows, self.written) = (batch, rows, 0);
                Instruction::Run(files)
            }
            Ok((ToWorker::Forget, _)) => Instruction::Forget,
            Ok((ToWorker::Exit, _)) | Err(_) => Instruction::Exit,
        }
    }

    /// The row to run next, unless the batch is over.
    pub fn claim(&mut self) -> Option<u32> {
        let Some(place) = self.claims.claim(self.batch) else {
            // This only wakes the rank. If that has gone, the next read says so.
            let _ = self.channel.send(&Reply::Tool(Vec::new()), &[]);
            return None;
        };
        self.task = (self.rows[place], Instant::now());
        Some(self.task.0)
    }

    /// Hands over the end of the task that was claimed last. It is then safe from the next task's crash.
    pub fn finish(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()> {
        if SOCKET.load(Ordering::Relaxed) < 0 {
            exit_now(0);
        }
        let (row, started) = self.task;
        let header = Record { row, kind, seconds: started.elapsed().as_secs_f32(), bytes }.header();
        let (joined, rest) = bytes.split_at(bytes.len().min(JOINED_BYTES_MAX));
        for part in [&[&header, joined].concat(), rest] {
            self.results.write_all_at(part, self.written)?;
            self.written += part.len() as u64;
        }
        self.claims.set_written(self.written);
        Ok(())
    }
}

/// A fork that kept the socket would hide the worker's death from the rank.
extern "C" fn leave_rank() {
    // SAFETY: a fork never uses the channel, since `finish` ends it. Closing -1 only fails.
    unsafe { libc::close(SOCKET.swap(-1, Ordering::Relaxed)) };
}
