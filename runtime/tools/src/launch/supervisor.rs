//! The loop of a launch: waits for hosts, starts a job, watches it, and replaces it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use hetrun_core::{Error, STOPPED, cannot};
use hetrun_engine::checkpoint::mailbox::Order;
use hetrun_engine::checkpoint::status::{JobStatus, State, StopKind};
use hetrun_engine::checkpoint::{self, lease, names};
use hetrun_engine::job::attempt::Attempt;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::ending::Stop;
use hetrun_engine::master::setup;
use hetrun_engine::os::clock::Clock;
use hetrun_engine::os::halt::Halt;
use hetrun_engine::os::{descendants, format, random, signals, stdio};
use hetrun_engine::records::events::EventLog;
use rustix::process::Signal;
use serde_json::json;

use super::LaunchOptions;
use super::host_list::HostList;
use super::host_tracker::HostTracker;
use super::job::{JobEnd, LINGER_S, LaunchedJob, Timeouts};
use super::mpirun::{Mpirun, RankLayout};
use super::pool::Pool;
use super::process_group::ProcessGroup;
use super::program::{Program, ProgramEnd, ProgramStart};
use crate::batch::chain::Chain;
use crate::job_command::{JobCommand, ProgramCommand};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(1);
const HOST_FILE_INTERVAL_S: f64 = 0.2;

/// How one start has ended, with all its processes.
struct Ended {
    /// None if the launch has ended it, in order to stop or to go on with other hosts.
    end: Option<JobEnd>,
    /// What it has to say of lost hosts.
    status: Option<JobStatus>,
    /// Whether `mpirun` has given up before any rank was heard from.
    was_refused: bool,
}

struct LaunchState<'a> {
    own: &'a LaunchOptions,
    /// The ranks to start where there is no list of hosts.
    ranks: usize,
    options: &'a RunOptions,
    /// This program and an app's arguments, but for `--attempt`.
    words: Vec<OsString>,
    /// The time that a chain's batch job had left at the start.
    granted_s: Option<f64>,
    is_resubmitted: bool,
    root: PathBuf,
    mpirun: Mpirun<'a>,
    tracker: Option<HostTracker>,
    pool: Option<Pool>,
    log: EventLog,
    id: String,
    started: Instant,
    clock: Clock,
    starts: u32,
    restarts: u32,
    /// Why the launch is to end with a checkpoint.
    stop: Option<Stop>,
    /// Jobs that have been replaced, each with the time by which it must have gone.
    leaving: Vec<(LaunchedJob, f64)>,
}

/// Runs `job` until it is done, stopped or out of restarts.
pub(crate) fn run(own: &LaunchOptions, job: &JobCommand) -> Result<(), Halt> {
    job.check_restartable()?;
    job.program.as_ref().map(ProgramCommand::locate).transpose()?;
    let JobCommand { words: command, options, .. } = job;
    let program = env::current_exe().map_err(cannot("find this program"))?;
    let mpirun = Mpirun::find(own)?;
    // The same command finds the same folder.
    // A program's is found with other run options too, such as a longer walltime.
    let command = job.program.as_ref().map_or(command, |program| &program.words);
    let hash = xxhash_rust::xxh3::xxh3_64(command.join("\0".as_ref()).as_encoded_bytes());
    let root = options
        .checkpoint
        .clone()
        .unwrap_or(format!("hetrun-checkpoint-{:08x}", hash as u32).into());
    let root = std::path::absolute(root)
        .map_err(|cause| Error::input(format!("--checkpoint: {cause}")))?;
    let chain = Chain::open(&own.chain, job, &root)?;
    let probe_timeout = Duration::from_secs_f64(options.heartbeat_timeout.max(5.0));
    let tracker =
        |host_list| HostTracker::new(host_list, [program.clone(), root.clone()], probe_timeout);
    let tracker = HostList::find(own, job.program.is_none()).map(tracker).transpose()?;
    if tracker.is_none() && own.min_nodes > 1 {
        return Err(Error::input("--min-nodes needs --hostfile").into());
    }
    if tracker.is_none() && own.node_timeout.is_some() {
        return Err(Error::input("--node-timeout needs --hostfile").into());
    }
    if tracker.is_none() && own.deadline.is_some() {
        return Err(
            Error::input("--deadline needs --hostfile, the pool of hosts to choose from").into()
        );
    }
    // Only the job knows its files, but this log is opened first. So any argument may be one.
    let is_own = |option: &OsString| option == "--events" || option == "--report";
    let others =
        command.windows(2).filter(|pair| !is_own(&pair[0])).map(|pair| PathBuf::from(&pair[1]));
    setup::check_paths(options, &others.filter(|path| path.is_file()).collect::<Vec<_>>())?;
    let log = EventLog::open(options.events.as_deref())?;
    checkpoint::create(&root)?;
    let mut words = vec![program.into_os_string()];
    if options.checkpoint.is_none() {
        words.extend(["--checkpoint".into(), root.clone().into()]);
    }
    let limits = chain.as_ref().map(|chain| chain.limits(options)).unwrap_or_default();
    words.extend(limits.words);
    words.extend_from_slice(command);
    if options.checkpoint.is_none() {
        signals::catch();
    }
    descendants::adopt_orphans().map_err(cannot("watch over child processes"))?;
    let id = random::id();
    let (started, clock, leaving) = (Instant::now(), Clock::start(), Vec::new());
    let mut in_job = options.clone();
    in_job.checkpoint = Some(root.clone());
    (in_job.walltime, in_job.walltime_reserve) =
        (options.walltime.or(limits.walltime_s), limits.reserve_s);
    let open = |command| Program::open(command, &in_job, &root, &id, started);
    let mut program = job.program.as_ref().map(open).transpose()?;
    let usual_ranks = u32::from(program.is_none()) + u32::from(own.ranks_per_node.unwrap_or(1));
    let mut launch = LaunchState {
        own,
        ranks: own.ranks.unwrap_or(usual_ranks) as usize,
        options,
        words,
        granted_s: limits.walltime_s,
        is_resubmitted: chain.as_ref().is_some_and(Chain::is_resubmitted),
        root,
        mpirun,
        tracker,
        pool: own.deadline.map(|s| Pool::new(s, own.min_nodes as usize, options.quiet)),
        log,
        id,
        started,
        clock,
        starts: 0,
        restarts: 0,
        stop: None,
        leaving,
    };
    let outcome = launch.run_to_end(program.as_mut());
    let is_stopped =
        outcome == Ok(STOPPED) && launch.stop.as_ref().is_none_or(|it| *it == Stop::Walltime);
    let objection = program.as_ref().filter(|_| is_stopped).and_then(Program::objection);
    let outcome = launch.close(outcome, program);
    match (chain, objection) {
        (Some(chain), objection) => chain.resubmit_after(&outcome, objection),
        (None, Some(why)) => {
            stdio::warning(&format!("the same command would get no further: {why}"))
        }
        (None, None) => {}
    }
    outcome
}

impl LaunchState<'_> {
    fn run_to_end(&mut self, mut program: Option<&mut Program>) -> Result<u8, Error> {
        loop {
            let Some(layout) = self.await_hosts()? else {
                return Ok(STOPPED);
            };
            let Ended { end, status, was_refused } = match &mut program {
                Some(program) => self.run_program(program, &layout)?,
                None => self.run_app(layout)?,
            };
            let cause = match end {
                Some(JobEnd::Final(code)) => return Ok(code),
                Some(JobEnd::Lost(cause)) if self.stop.is_none() => cause,
                _ => continue,
            };
            if self.starts == 1 && was_refused {
                return Err(Error::failure("mpirun could not start the job"));
            }
            if self.restarts >= self.options.max_restarts {
                return Err(Error::failure(format!("{cause}, and the launch is out of restarts")));
            }
            self.restarts += 1;
            stdio::warning(&format!(
                "{cause}; restart {} of {}",
                self.restarts, self.options.max_restarts
            ));
            self.log.record("job_lost", json!({"cause": cause, "restarts": self.restarts}));
            self.tracker
                .iter_mut()
                .for_each(|tracker| tracker.after_loss(status.as_ref(), &mut self.log));
        }
    }

    fn run_app(&mut self, layout: RankLayout) -> Result<Ended, Error> {
        let mut job = self.start(layout, false)?;
        let end = self.watch(&mut job)?;
        let (status, has_started) = (job.status(&self.root), job.has_started);
        let was_refused = !has_started && job.mpirun.poll() == Some(1);
        drop(job);
        if !matches!(end, Some(JobEnd::Final(_))) {
            self.leaving.clear();
            self.end_strays(has_started);
            // Unless another job has moved in, the lease is that of the one that was just ended.
            if status
                .as_ref()
                .is_some_and(|s| Some(s.generation) == names::newest_generation(&self.root))
            {
                lease::revoke(&self.root);
            }
        }
        Ok(Ended { end, status, was_refused })
    }

    /// An `mpirun` that is ended while it starts may leave ranks behind, which never end.
    fn end_strays(&self, has_started: bool) {
        if !has_started || self.stop.is_some() {
            // A rank that was compiling has left a shell to remove its temporary folder.
            descendants::await_descendants(CLEAN_UP_TIMEOUT);
        }
        descendants::signal_descendants(&[Signal::KILL]);
    }

    fn run_program(&mut self, program: &mut Program, layout: &RankLayout) -> Result<Ended, Error> {
        let (mailbox, words) = program.prepare(&self.next_id(), self.restarts)?;
        let mpirun = self.spawn(layout, &[&self.words[..1], &words].concat(), false)?;
        let mut start = ProgramStart::new(mpirun, mailbox.clone(), self.clock.now_s());
        let end = self.watch_program(program, &mut start, layout);
        let has_started = start.has_started();
        let was_refused = !has_started && start.mpirun.poll() == Some(1);
        drop(start);
        // This reaches a host that `mpirun` cannot, if it still sees the folder.
        let _ = mailbox.give(Order::Kill);
        self.end_strays(has_started);
        let end = end?;
        program.after(&end);
        let mut finds_loss =
            || self.tracker.as_mut().is_some_and(|it| it.finds_loss(&self.mpirun, &mut self.log));
        let (end, status) = match end {
            ProgramEnd::Done => (Some(JobEnd::Final(0)), None),
            ProgramEnd::Lost { cause, status } => (Some(JobEnd::Lost(cause)), status),
            // The signal that stops the launch may have made the program fail.
            ProgramEnd::Failed { .. } if signals::has_come() => (None, None),
            // The death of a host makes the MPI calls of the others fail.
            ProgramEnd::Failed { cause, .. } if finds_loss() => (Some(JobEnd::Lost(cause)), None),
            ProgramEnd::Failed { code, .. } => (Some(JobEnd::Final(code)), None),
            ProgramEnd::Stopped(Some(StopKind::Launch)) => (None, None),
            ProgramEnd::Stopped(kind) => {
                let stop = match kind {
                    Some(StopKind::Walltime) => Some(Stop::Walltime),
                    Some(StopKind::StopFile) => Some(Stop::File),
                    _ => None,
                };
                self.stop = self.stop.take().or(stop);
                (Some(JobEnd::Final(STOPPED)), None)
            }
        };
        Ok(Ended { end, status, was_refused })
    }

    /// Follows a `start` of the program to its end. A change of hosts makes it stop.
    fn watch_program(
        &mut self,
        program: &mut Program,
        start: &mut ProgramStart,
        layout: &RankLayout,
    ) -> Result<ProgramEnd, Error> {
        let (mut looked_s, mut is_moving) = (self.clock.now_s(), false);
        loop {
            thread::sleep(POLL_INTERVAL);
            let now_s = self.clock.now_s();
            let signal = signals::take().map(|name| Stop::Signal(name.into()));
            self.stop = signal.or(self.stop.take()).or(program.due_stop()?);
            // This comes second, so that a program which was running at the signal counts as started.
            let end = start.poll(self.timeouts(), now_s, |note| program.hear(note));
            match (end, &self.stop) {
                (Some(end), _) => return Ok(end),
                (None, Some(_)) if !start.has_started() => {
                    return Ok(ProgramEnd::Stopped(Some(StopKind::Launch)));
                }
                (None, Some(stop)) => {
                    start.insist(&self.root, *stop != Stop::Walltime, program.left_s(), now_s)
                }
                (None, None) if is_moving => start.ask_to_stop(&self.root, now_s),
                (None, None) if start.has_started() && now_s >= looked_s + HOST_FILE_INTERVAL_S => {
                    looked_s = now_s;
                    is_moving = !self.layout().is_ok_and(|wanted| wanted.is_like(layout));
                }
                (None, None) => {}
            }
        }
    }

    fn timeouts(&self) -> Timeouts {
        Timeouts {
            start_s: self.own.start_timeout,
            heartbeat_s: self.options.heartbeat_timeout + 1.0,
        }
    }

    /// Where a job can run now, unless there are too few hosts.
    fn layout(&mut self) -> Result<RankLayout, usize> {
        let Some(tracker) = &mut self.tracker else {
            return Ok(RankLayout::Ranks(self.ranks));
        };
        let hosts = tracker.healthy(&self.mpirun, &mut self.log);
        if hosts.len() >= self.own.min_nodes as usize {
            Ok(RankLayout::Hosts(match &mut self.pool {
                Some(pool) => pool.choose(hosts),
                None => hosts,
            }))
        } else {
            Err(hosts.len())
        }
    }

    fn is_late(&mut self) -> bool {
        self.options.walltime.is_some_and(|s| self.started.elapsed().as_secs_f64() > s)
            || self.granted_s.is_some_and(|s| self.clock.now_s() > s)
    }

    /// None if the launch is asked to stop meanwhile.
    fn await_hosts(&mut self) -> Result<Option<RankLayout>, Error> {
        let (mut deadline, wanted) = (None, self.own.min_nodes);
        loop {
            let is_late = self.is_late();
            let is_asked = || lease::take_stop_request(&self.root).then_some(Stop::File);
            self.stop = self
                .stop
                .take()
                .or_else(|| signals::take().map(|name| Stop::Signal(name.into())))
                .or_else(is_asked)
                .or(is_late.then_some(Stop::Walltime));
            if self.stop.is_some() {
                return Ok(None);
            }
            let have = match self.layout() {
                Ok(layout) => return Ok(Some(layout)),
                Err(have) => format::count(have, "healthy host"),
            };
            let deadline = *deadline.get_or_insert_with(|| {
                stdio::warning(&format!(
                    "the job has {have}, and needs {wanted}; waiting {} s for more",
                    self.own.node_timeout_s()
                ));
                Instant::now() + Duration::from_secs_f64(self.own.node_timeout_s())
            });
            if Instant::now() > deadline {
                return Err(Error::failure(format!(
                    "there are only {have}, and --min-nodes is {wanted}"
                )));
            }
            thread::sleep(Duration::from_secs_f64(HOST_FILE_INTERVAL_S));
        }
    }

    fn next_id(&mut self) -> String {
        self.starts += 1;
        format!("{}-{}", self.id, self.starts)
    }

    fn start(&mut self, layout: RankLayout, takes_over: bool) -> Result<LaunchedJob, Error> {
        let (id, elapsed_s) = (self.next_id(), self.started.elapsed().as_secs_f64());
        let (restarts, is_paced) = (self.restarts, self.pool.is_some());
        let is_resubmitted = self.is_resubmitted;
        let attempt =
            Attempt { id: id.clone(), takes_over, elapsed_s, restarts, is_paced, is_resubmitted };
        let mut words = self.words.clone();
        words.insert(1, format!("--attempt={attempt}").into());
        let mpirun = self.spawn(&layout, &words, takes_over)?;
        Ok(LaunchedJob::new(id, layout, mpirun, &self.root, elapsed_s, self.clock.now_s()))
    }

    fn spawn(
        &mut self,
        layout: &RankLayout,
        words: &[OsString],
        takes_over: bool,
    ) -> Result<ProcessGroup, Error> {
        let mpirun = self.mpirun.start(layout, words).map_err(cannot("start mpirun"))?;
        let hosts = match layout {
            RankLayout::Hosts(hosts) => hosts.iter().map(|host| &host.name).collect(),
            RankLayout::Ranks(_) => Vec::new(),
        };
        self.log.record(
            "job_launched",
            json!({"pid": mpirun.pid(), "hosts": hosts, "planned": takes_over}),
        );
        Ok(mpirun)
    }

    /// Follows `job`, and each successor in its turn, to its end. None if it was ended in order
    /// to wait for hosts, or before it had begun.
    fn watch(&mut self, job: &mut LaunchedJob) -> Result<Option<JobEnd>, Error> {
        let timeouts = self.timeouts();
        let (mut successor, mut refused): (Option<LaunchedJob>, _) = (None, None);
        let (mut looked_s, mut is_pausing) = (self.clock.now_s(), false);
        loop {
            thread::sleep(POLL_INTERVAL);
            let now_s = self.clock.now_s();
            self.leaving.retain(|(old, by_s)| old.mpirun.poll().is_none() && now_s < *by_s);
            let end = job.poll(&self.root, timeouts, now_s);
            if let Some(next) = &successor {
                // Until the successor has written its status, this one's own may still be read.
                let has_yielded = job.status(&self.root).is_some_and(|status| status.handed_over);
                let is_unaccounted =
                    end.is_some() && job.status(&self.root).is_none() && job.has_started;
                if has_yielded || is_unaccounted || next.status(&self.root).is_some() {
                    let mut next = successor.take().expect("it was just seen");
                    next.alive_s = now_s;
                    self.leaving.push((std::mem::replace(job, next), now_s + LINGER_S));
                    continue;
                }
                if end.is_none()
                    && (next.mpirun.poll().is_some_and(|code| code != 0)
                        || now_s - next.alive_s > timeouts.start_s)
                {
                    stdio::warning("the job on the new hosts did not start; the old one goes on");
                    refused = successor.take().map(|next| next.layout);
                    self.tracker
                        .iter_mut()
                        .for_each(|tracker| tracker.after_loss(None, &mut self.log));
                }
            }
            // This comes after the hand-over, so that it reaches the job that holds the folder.
            if let Some(name) = signals::take() {
                (self.stop, successor) = (Some(Stop::Signal(name.into())), None);
                if end.is_none() && (!job.has_started || lease::request_pause(&self.root).is_err())
                {
                    return Ok(None);
                }
            }
            match end {
                Some(JobEnd::Final(STOPPED)) if is_pausing => return Ok(None),
                Some(end) => return Ok(Some(end)),
                // A job that still waits for MPI to start knows nothing of the walltime.
                None if !job.has_started && self.is_late() => return Ok(None),
                None => {}
            }
            let is_settled =
                job.has_started && successor.is_none() && self.stop.is_none() && !is_pausing;
            if is_settled && now_s >= looked_s + HOST_FILE_INTERVAL_S {
                looked_s = now_s;
                if let (Some(pool), Some(tracker)) = (&mut self.pool, &self.tracker) {
                    pool.follow(
                        job,
                        &self.root,
                        tracker,
                        self.started.elapsed().as_secs_f64(),
                        &mut self.log,
                    );
                }
                match self.layout() {
                    Ok(wanted) if wanted.is_like(&job.layout) => refused = None,
                    Ok(wanted) if Some(&wanted) == refused.as_ref() => {}
                    Ok(wanted) => successor = Some(self.start(wanted, true)?),
                    Err(_) => is_pausing = lease::request_pause(&self.root).is_ok(),
                }
            }
        }
    }

    fn close(mut self, outcome: Result<u8, Error>, program: Option<Program>) -> Result<(), Halt> {
        self.leaving.clear();
        if outcome != Ok(0) {
            descendants::await_descendants(CLEAN_UP_TIMEOUT);
        }
        descendants::signal_descendants(&[Signal::KILL]);
        let cause = self.stop.as_ref().map(Stop::cause).or(program.as_ref().map(|_| "the program"));
        let cause = cause.filter(|_| outcome == Ok(STOPPED));
        let mut words = Vec::from_iter(
            cause.map(|cause| format!("stopped by {cause}; the same command continues")),
        );
        let has_work = match program {
            Some(program) => program.close(&self.id, &outcome),
            None => names::newest_generation(&self.root).is_some(),
        };
        // A job that was lost could not record its own end, and one that was paused does not know why.
        let own = |status: &JobStatus| status.is_from_launch(&self.id);
        if let Some(mut status) = JobStatus::read(&self.root).filter(own) {
            match (&outcome, &self.stop) {
                (Ok(STOPPED), Some(stop)) => stop.mark(&mut status),
                (Ok(STOPPED), None) => status.state = State::Stopped,
                (Ok(_), _) => {}
                (Err(error), _) => {
                    (status.state, status.stopped_by) = (State::Failed, None);
                    status.cause = Some(error.to_string());
                }
            }
            if matches!(outcome, Ok(STOPPED) | Err(_)) {
                let _ = status.write(&self.root);
            }
        }
        let code = outcome.as_ref().map_or_else(Error::code, |code| *code);
        self.log.record(
            "launch_finished",
            json!({"status": code, "restarts": self.restarts, "starts": self.starts}),
        );
        if self.options.checkpoint.is_none() {
            if code == 0 || !has_work {
                checkpoint::remove(&self.root);
            } else {
                words.push(format!("the checkpoint is in {}", self.root.display()));
            }
        }
        if !words.is_empty() {
            stdio::notice(&words.join(", and "));
        }
        match outcome? {
            0 => Ok(()),
            code => Err(Halt::Exit(code)),
        }
    }
}
