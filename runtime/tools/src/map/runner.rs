//! The process that runs one slot's tasks, one after another.
//!
//! It is their subreaper, and reports a task's end only when all the task's processes have gone.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hetrun_device::bind_thread;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::clock::Clock;
use hetrun_engine::os::descendants::signal_descendants;
use hetrun_engine::os::halt;
use hetrun_engine::os::signals::SIGNALS;
use hetrun_engine::worker::channel::Channel;
use hetrun_engine::worker::death::describe_exit;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};

use super::capture::{LastLine, Log, Stream, Tail};
use super::messages::{Finished, Notice, RunnerOrder, RunnerReply, Slot, Task, TaskEnd, Verdict};
use super::options::MapOptions;
use super::spawn::Spawner;
use crate::programs::{ORPHAN_GRACE, STOP_WAIT, become_subreaper, default_variables, reap};

/// The longest sleep, which is short enough for a [`Clock`] to count all of it.
const TICK_S: f64 = 0.1;
/// What a task leaves running may be a filter that still writes its output, as in `> >(gzip >f)`.
const LEFT_BEHIND: Notice = Notice { patience_s: 1.0, grace_s: ORPHAN_GRACE.as_secs_f64() };
const AT_ONCE: Notice = Notice { patience_s: 0.0, ..LEFT_BEHIND };
/// The size of a pipe, and how many such reads empty the largest that a task can make of it.
const READ_BYTES: usize = 1 << 16;
const LAST_READS_MAX: usize = 16;
const LOG_BYTES_DEFAULT: u64 = 1 << 30;
/// A shell's statuses for a program that is missing, and for one that cannot be run.
const NOT_FOUND: u8 = 127;
const NOT_RUNNABLE: u8 = 126;

struct Runner<'a> {
    /// None once the rank has gone.
    channel: Option<&'a Channel>,
    map: &'a MapOptions,
    options: &'a RunOptions,
    spawner: Spawner,
    child_ends: UnixStream,
    /// Whether a stop signal has reached this process since the task began.
    is_signalled: Arc<AtomicBool>,
    is_job_stopping: bool,
    lease_end: Instant,
    buffer: Vec<u8>,
}

/// A task that has been started. Its times leave out any suspension.
struct Running {
    pid: Pid,
    streams: [Stream; 2],
    output: LastLine,
    errors: Tail,
    clock: Clock,
    now_s: f64,
    suspended_s: f64,
    is_suspended: bool,
    /// When its processes get SIGTERM, and when SIGKILL.
    terminate_s: f64,
    kill_s: f64,
    /// The latest of those two that its program has had.
    sent: Option<Signal>,
    has_timed_out: bool,
    /// Whether any of its processes has had one.
    was_ended: bool,
    /// How its program ended, and when.
    end: Option<(ExitStatus, f64)>,
}

/// Runs tasks until the rank has gone.
pub(super) fn serve(channel: &Channel, map: &MapOptions, options: &RunOptions) -> ! {
    let run_all = || -> io::Result<()> {
        let mut runner = Runner::new(channel, map, options)?;
        loop {
            if let Some(task) = runner.obey(channel.receive()?.0, None) {
                channel.send(&RunnerReply::Ended(runner.run(&task)).reply(), &[])?;
            }
        }
    };
    let _ = run_all();
    halt::exit_now(0)
}

impl<'a> Runner<'a> {
    fn new(channel: &'a Channel, map: &'a MapOptions, options: &'a RunOptions) -> io::Result<Self> {
        let slot: Slot = channel.receive()?.0;
        bind_thread(&slot.cpus);
        let is_signalled = Arc::default();
        for signal in SIGNALS {
            signal_hook::flag::register(signal, Arc::clone(&is_signalled))?;
        }
        let defaults = default_variables(map.threads_per_task.unwrap_or(1));
        let defaults = defaults.map(|(name, value)| (name.into(), value));
        Ok(Self {
            channel: Some(channel),
            map,
            options,
            spawner: Spawner::new(defaults.chain(slot.variables))?,
            child_ends: become_subreaper()?,
            is_signalled,
            is_job_stopping: false,
            lease_end: Instant::now(),
            buffer: vec![0; READ_BYTES],
        })
    }

    /// Returns the task to run, if that is the order.
    fn obey(&mut self, order: RunnerOrder, running: Option<&mut Running>) -> Option<Task> {
        let from_now = |lease_s: f64| Instant::now() + Duration::from_secs_f64(lease_s.max(0.0));
        match order {
            RunnerOrder::Run { task, lease_s } => {
                self.lease_end = from_now(lease_s);
                return Some(task);
            }
            RunnerOrder::Renew { lease_s } => {
                self.lease_end = from_now(lease_s);
                // If the rank has gone, the next read says so.
                let _ = self.channel.map(|it| it.send(&RunnerReply::Renewed.reply(), &[]));
            }
            RunnerOrder::Stop(notice) => {
                self.is_job_stopping = true;
                running.into_iter().for_each(|running| running.give(notice));
            }
        }
        None
    }

    fn run(&mut self, task: &Task) -> TaskEnd {
        self.is_signalled.store(false, Ordering::Relaxed);
        let mut running = match self.start(task) {
            Ok(running) => running,
            Err(cause) => return unstartable(task, &cause),
        };
        let timeout_s = self.map.task_timeout.unwrap_or(f64::INFINITY);
        let (status, seconds) = loop {
            self.take_in(&mut running, timeout_s);
            running.follow_lease(Instant::now() < self.lease_end);
            let (status, has_processes) = reap(Some(running.pid));
            if let Some(status) = status.filter(|_| running.end.is_none()) {
                running.end = Some((status, running.run_s()));
                running.give(LEFT_BEHIND);
            }
            match running.end {
                Some((status, end_s)) if !has_processes => {
                    // If the whole job was signalled, the rank's order to stop comes soon.
                    let is_settled = self.is_job_stopping
                        || !self.may_be_stopped(&running, status)
                        || running.run_s() > end_s + STOP_WAIT.as_secs_f64();
                    if is_settled {
                        break (status, end_s);
                    }
                }
                None if running.sent.is_none() && running.run_s() >= timeout_s => {
                    running.has_timed_out = true;
                    running.give(AT_ONCE);
                }
                _ => {}
            }
            running.signal_if_due();
        };
        let is_cut_off = self.is_job_stopping
            && !running.has_timed_out
            && (running.was_ended || self.may_be_stopped(&running, status));
        let finished = self.finish(running, status);
        TaskEnd {
            seconds,
            verdict: if is_cut_off { Verdict::CutOff } else { Verdict::Finished(finished) },
        }
    }

    /// Whether a signal from outside may have ended the task. `qdel` signals every process of a
    /// job, and so does a node that shuts down. A program that catches it may exit with any status.
    fn may_be_stopped(&self, running: &Running, status: ExitStatus) -> bool {
        let signal = i32::from(shell_status(status)) - 128;
        let is_stop = SIGNALS.contains(&signal) || [libc::SIGKILL, libc::SIGHUP].contains(&signal);
        running.sent.is_none() && (is_stop || self.is_signalled.load(Ordering::Relaxed))
    }

    fn start(&mut self, task: &Task) -> io::Result<Running> {
        let (out, err, clock) = (io::pipe()?, io::pipe()?, Clock::start());
        let pid = self.spawner.spawn(&task.words, [out.1, err.1])?;
        let limit = self.map.log_limit.unwrap_or(LOG_BYTES_DEFAULT);
        let stream = |(pipe, ending)| {
            let path =
                self.options.log_dir.as_ref().map(|it| it.join(format!("{}.{ending}", task.row)));
            Stream { pipe: Some(pipe), log: path.map(|path| Log::new(path, limit)) }
        };
        Ok(Running {
            pid,
            streams: [(out.0, "out"), (err.0, "err")].map(stream),
            output: LastLine::default(),
            errors: Tail::default(),
            clock,
            now_s: 0.0,
            suspended_s: 0.0,
            is_suspended: false,
            terminate_s: f64::INFINITY,
            kill_s: f64::INFINITY,
            sent: None,
            has_timed_out: false,
            was_ended: false,
            end: None,
        })
    }

    /// Sleeps until something happens or is due, and takes in any output and any order.
    fn take_in(&mut self, running: &mut Running, timeout_s: f64) {
        let due = [timeout_s - running.run_s(), running.terminate_s - running.now_s];
        let sleep_s = due.into_iter().filter(|left_s| *left_s > 0.0).fold(TICK_S, f64::min);
        let ([out, err], rank) = (running.pipes(), self.channel.map(AsFd::as_fd));
        let [out, err, rank, child] =
            ready([out, err, rank, Some(self.child_ends.as_fd())], sleep_s);
        running.read([out, err], &mut self.buffer);
        running.read_clock();
        if child {
            let _ = self.child_ends.read(&mut [0; 64]);
        }
        if let Some(channel) = self.channel.filter(|_| rank) {
            let order =
                channel.receive().map(|(order, _)| order).inspect_err(|_| self.channel = None);
            self.obey(order.unwrap_or(RunnerOrder::Stop(AT_ONCE)), Some(running));
        }
    }

    fn finish(&mut self, mut running: Running, status: ExitStatus) -> Finished {
        for _ in 0..LAST_READS_MAX {
            match ready(running.pipes(), 0.0) {
                [false, false] => break,
                streams => running.read(streams, &mut self.buffer),
            }
        }
        // A task that answers SIGTERM with an exit status of 0 has still not done its work.
        let (status, cause) = match running.sent {
            Some(signal) => (128 + signal.as_raw() as u8, "ran past --task-timeout".into()),
            None => (shell_status(status), describe_exit(status)),
        };
        let (output, cut) = running.output.finish();
        let left_behind = (running.was_ended && running.sent.is_none())
            .then(|| "the processes that it left running were ended; have it wait for them".into());
        let logs = running.streams.into_iter().filter_map(|stream| stream.log?.omission);
        let failure = (status != 0).then(|| cause + &running.errors.lines());
        Finished {
            status,
            output,
            failure,
            omissions: logs.chain(cut).chain(left_behind).collect(),
        }
    }
}

impl Running {
    fn run_s(&self) -> f64 {
        self.now_s - self.suspended_s
    }

    fn read_clock(&mut self) {
        let before_s = std::mem::replace(&mut self.now_s, self.clock.now_s());
        self.suspended_s += if self.is_suspended { self.now_s - before_s } else { 0.0 };
    }

    fn pipes(&self) -> [Option<BorrowedFd<'_>>; 2] {
        self.streams.each_ref().map(|stream| stream.pipe.as_ref().map(AsFd::as_fd))
    }

    fn read(&mut self, [out, err]: [bool; 2], buffer: &mut [u8]) {
        if out {
            self.output.push(self.streams[0].read(buffer));
        }
        if err {
            self.errors.push(self.streams[1].read(buffer));
        }
    }

    /// Without a lease, another job may start this task anew, so it must not go on.
    fn follow_lease(&mut self, has_lease: bool) {
        if !has_lease {
            // This is repeated, for a process that was forked meanwhile.
            signal_descendants(&[Signal::STOP]);
        } else if self.is_suspended {
            signal_descendants(&[Signal::CONT]);
        }
        self.is_suspended = !has_lease;
    }

    fn give(&mut self, Notice { patience_s, grace_s }: Notice) {
        self.terminate_s = self.terminate_s.min(self.now_s + patience_s);
        self.kill_s = self.kill_s.min(self.now_s + patience_s + grace_s);
    }

    fn signal_if_due(&mut self) {
        let is_due = self.now_s >= self.terminate_s;
        let signal = if self.now_s >= self.kill_s || (is_due && self.is_suspended) {
            Signal::KILL
        } else if is_due {
            Signal::TERM
        } else {
            return;
        };
        (self.terminate_s, self.was_ended) = (f64::INFINITY, true);
        signal_descendants(&[signal, Signal::CONT]);
        self.sent = if self.end.is_none() { Some(signal) } else { self.sent };
    }
}

/// Waits until one of the `files` can be read, for `timeout_s` at most. Tells which can.
fn ready<const N: usize>(files: [Option<BorrowedFd<'_>>; N], timeout_s: f64) -> [bool; N] {
    let watch = |file| PollFd::from_borrowed_fd(file, PollFlags::IN);
    let mut watched: Vec<PollFd<'_>> = files.into_iter().flatten().map(watch).collect();
    let timeout = Timespec::try_from(Duration::from_secs_f64(timeout_s)).ok();
    let _ = rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout.as_ref()));
    let mut answers = watched.iter().map(|file| !file.revents().is_empty());
    files.map(|file| file.is_some() && answers.next() == Some(true))
}

fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

fn unstartable(task: &Task, cause: &io::Error) -> TaskEnd {
    let (status, hint) = match cause.kind() {
        io::ErrorKind::NotFound => (NOT_FOUND, "; it is missing, or the program in its #! line is"),
        _ => (NOT_RUNNABLE, ""),
    };
    let failure = Some(format!("cannot start {:?}: {cause}{hint}", task.words[0]));
    let finished = Finished { status, failure, ..Finished::default() };
    TaskEnd { seconds: 0.0, verdict: Verdict::Finished(finished) }
}
