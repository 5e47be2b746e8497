//! The time that a job has left.
//!
//! A batch job's end moves: `qalter` changes it, and time spent suspended does not count. So a
//! thread notes suspensions and asks the server again now and then, and no reader waits for that.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::environment::variable;
use super::qstat::{self, Attributes};
use super::{allocation, client, slurm};
use crate::job::options::RunOptions;
use crate::os::clock::unix_time_s;
use crate::os::isolation;

const TICK: Duration = Duration::from_millis(250);
/// A process that has not run for this long was suspended.
const SUSPENDED_S: f64 = 1.5;
/// The server is asked again after a third of the time that was left, within these bounds.
const QUESTION_INTERVAL_S: (f64, f64) = (2.0, 300.0);

/// How long the batch job had run at some moment, and how long it had left.
#[derive(Clone, Copy)]
struct TimeLeft {
    age_s: f64,
    left_s: Option<f64>,
}

/// The first reading, and when it was taken.
static FIRST: LazyLock<(TimeLeft, Instant)> = LazyLock::new(|| {
    let (attributes, asked) = (qstat::this_job(), qstat::asked().unwrap_or_else(Instant::now));
    // PBS writes the node file as it starts the job.
    let file_age = || fs::metadata(allocation::node_file()?).ok()?.modified().ok()?.elapsed().ok();
    let age_s = file_age().unwrap_or_default().saturating_sub(asked.elapsed()).as_secs_f64();
    let age_s = attributes.map_or(age_s, |attributes| attributes.without_suspensions_s(age_s));
    let number = |name| variable(name)?.parse::<f64>().ok().filter(|n| n.is_finite());
    // A job that has outlived this end was suspended, or has been given more time.
    let by_variable = number("SLURM_JOB_END_TIME").map(|end_s| end_s - unix_time_s());
    let reading = match by_variable.filter(|left_s| *left_s > 0.0) {
        Some(left_s) => TimeLeft { age_s, left_s: Some(left_s) },
        None => read(attributes, age_s),
    };
    let by_torque = || Some(number("PBS_WALLTIME")? - age_s);
    (TimeLeft { left_s: reading.left_s.or_else(by_torque), ..reading }, asked)
});

/// By PBS's `attributes` of a job of at least this age, or else by Slurm's server.
fn read(attributes: Option<&Attributes>, age_s: f64) -> TimeLeft {
    let by_slurm = || {
        let id = variable("SLURM_JOB_ID")?;
        // The ID of one task of an array stands for all of them.
        let answer = client::ask("squeue", &["--noheader", "--jobs", &id, "--format", "%A %L"])?;
        let left = answer.lines().find_map(|line| line.trim().strip_prefix(&id)?.strip_prefix(' '));
        // Slurm counts whole seconds.
        Some(slurm::seconds(left?)? - 1.0)
    };
    let age_s = attributes.and_then(Attributes::used_s).map_or(age_s, |used_s| used_s.max(age_s));
    TimeLeft { age_s, left_s: attributes.map_or_else(by_slurm, |own| own.left_s(age_s)) }
}

/// How long the batch job has run at least, and how long it has left, by the first answer of its
/// server. The first call may wait for that.
pub fn age_and_left_s() -> (f64, Option<f64>) {
    let (TimeLeft { age_s, left_s }, asked) = *FIRST;
    let since_s = asked.elapsed().as_secs_f64();
    (age_s + since_s, left_s.map(|left_s| left_s - since_s))
}

/// The batch job's own clock, which stands still while the job is suspended.
struct Countdown {
    ticked: Instant,
    age_s: f64,
    suspended_s: f64,
    /// The age at which the batch system ends the job, and that at which to ask again.
    end_s: Option<f64>,
    question_s: f64,
}

type SharedCountdown = Arc<Mutex<Countdown>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Countdown {
    /// The one of this process. It is kept up to date for as long as anyone holds it.
    fn shared() -> SharedCountdown {
        static CURRENT: Mutex<Weak<Mutex<Countdown>>> = Mutex::new(Weak::new());
        let mut current = lock(&CURRENT);
        current.upgrade().unwrap_or_else(|| {
            let ((first, asked), ticked) = (*FIRST, Instant::now());
            let age_s = first.age_s + (ticked - asked).as_secs_f64();
            let mut own =
                Self { ticked, age_s, suspended_s: 0.0, end_s: None, question_s: f64::MAX };
            own.learn(first.age_s, first);
            let shared = Arc::new(Mutex::new(own));
            *current = Arc::downgrade(&shared);
            let weak = current.clone();
            // Without the thread, the first reading stands.
            let _ =
                thread::Builder::new().name("hetrun-walltime".into()).spawn(move || poll(&weak));
            shared
        })
    }

    fn tick(&mut self) {
        let earlier = std::mem::replace(&mut self.ticked, Instant::now());
        let gap_s = (self.ticked - earlier).as_secs_f64();
        if gap_s < SUSPENDED_S {
            self.age_s += gap_s;
        } else {
            self.age_s += TICK.as_secs_f64();
            self.suspended_s += gap_s - TICK.as_secs_f64();
            // The server knows whether that was its doing.
            self.question_s = self.age_s;
        }
    }

    /// Takes the answer to a question that was asked at the age of `asked_s`.
    fn learn(&mut self, asked_s: f64, TimeLeft { age_s, left_s }: TimeLeft) {
        self.age_s += age_s - asked_s;
        self.end_s = left_s.map(|left_s| age_s + left_s).or(self.end_s);
        let (least_s, most_s) = QUESTION_INTERVAL_S;
        let interval_s = self.end_s.map_or(most_s, |end_s| (end_s - age_s) / 3.0);
        self.question_s = self.question_s.min(age_s + interval_s.clamp(least_s, most_s));
    }
}

fn poll(countdown: &Weak<Mutex<Countdown>>) {
    // In a library call, the caller's signals must not come here.
    isolation::settle_thread(&[]);
    // A wait for the server on this thread would pass for a suspension.
    let mut question: Option<(f64, thread::JoinHandle<TimeLeft>)> = None;
    while let Some(shared) = countdown.upgrade() {
        let mut own = lock(&shared);
        own.tick();
        if let Some((asked_s, asker)) = question.take_if(|(_, asker)| asker.is_finished()) {
            asker.join().into_iter().for_each(|reading| own.learn(asked_s, reading));
        } else if question.is_none() && own.age_s >= own.question_s {
            let age_s = own.age_s;
            own.question_s = f64::MAX;
            let ask = move || read(qstat::ask().as_ref(), age_s);
            question = thread::Builder::new().spawn(ask).ok().map(|asker| (age_s, asker));
        }
        drop(own);
        drop(shared);
        thread::sleep(TICK);
    }
}

/// When a job's time is up: by `--walltime`, or else by its batch job.
pub(crate) struct Walltime {
    started: Instant,
    /// By the options alone.
    end_s: f64,
    /// The batch job's clock, and the time at its end that is not this job's.
    followed: Option<(SharedCountdown, f64)>,
}

impl Walltime {
    /// Waits for the batch system's first answer, if one is needed, so that [`Self::new`] will not.
    /// Tells whether the job's end is to follow the batch job's.
    pub(crate) fn prepare(options: &RunOptions) -> bool {
        let is_in_job = ["PBS_JOBID", "SLURM_JOB_ID"].into_iter().any(|id| variable(id).is_some());
        let is_chained = options.walltime_reserve.is_some();
        if !is_in_job || options.checkpoint.is_none() || (options.walltime.is_some() && !is_chained)
        {
            return false;
        }
        // Some sites let a job run on past its end.
        FIRST.0.left_s.is_none_or(|left_s| left_s > 0.0) || is_chained
    }

    /// For a process that `started` then.
    pub(crate) fn new(options: &RunOptions, started: Instant) -> Self {
        let used_s = options.attempt.as_ref().map_or(0.0, |attempt| attempt.elapsed_s);
        let follow = || (Countdown::shared(), options.walltime_reserve.unwrap_or(0.0));
        Self {
            started,
            end_s: options.walltime.map_or(f64::MAX, |walltime_s| walltime_s - used_s),
            followed: Self::prepare(options).then(follow),
        }
    }

    /// The time now, and that of the end as far as is known, in seconds from the process's start.
    /// This never waits for the server.
    pub(crate) fn now_and_end_s(&self) -> (f64, f64) {
        let Some((countdown, reserve_s)) = &self.followed else {
            return (self.started.elapsed().as_secs_f64(), self.end_s);
        };
        let mut own = lock(countdown);
        own.tick();
        let now_s = (own.ticked - self.started).as_secs_f64();
        match own.end_s {
            Some(end_s) => (now_s, now_s + end_s - own.age_s - reserve_s),
            None => (now_s, self.end_s + own.suspended_s),
        }
    }
}
