//! `hetrun launch --program`: a user's own MPI program in place of an app.
//!
//! hetrun cannot see into such a program, which may spend hours between two calls, or make none. So
//! `mpirun` starts a [`monitor`] for each rank, and that starts the program. The monitors show that
//! their hosts are alive, and tell a rank that was killed from one that failed by itself.
//!
//! The launch holds the checkpoint folder's lease itself. Two copies of a user's program must never
//! write their files at once, so there is no successor: one [`start`] ends before the next begins.

mod monitor;
mod progress;
mod ranks;
mod start;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use hetrun_core::{Error, STOPPED, cannot};
use hetrun_engine::checkpoint::generation::Checkpoint;
use hetrun_engine::checkpoint::identity::Identity;
use hetrun_engine::checkpoint::mailbox::{Mailbox, Note};
use hetrun_engine::checkpoint::program_folder::{self, SavedWork};
use hetrun_engine::checkpoint::status::{State, StopKind};
use hetrun_engine::checkpoint::{self, lease};
use hetrun_engine::job::launch_settings::LaunchSettings;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::ending::{Deadline, Outcome};
use hetrun_engine::os::halt::into_error;
use hetrun_engine::os::stdio;

use self::monitor::Assignment;
pub use self::monitor::monitor_rank;
use self::progress::Progress;
pub(super) use self::start::{ProgramEnd, ProgramStart};
use crate::job_command::{PROGRAM_VARIABLES, ProgramCommand};

/// The name of a start's mailbox begins with this.
const MAILBOX: &str = "hetrun-start-";
/// The library's options whose values are paths. A program may change its working folder.
const PATHS: [&str; 5] = ["events", "history", "log-dir", "report", "trace"];

/// What a launch keeps from one start of its program to the next.
pub(super) struct Program {
    root: PathBuf,
    checkpoint: Checkpoint,
    deadline: Deadline,
    started: Instant,
    assignment: Assignment,
    progress: Progress,
    warnings: BTreeSet<String>,
    /// Why the program has failed, if it has.
    failure: Option<String>,
}

fn as_text(path: &Path) -> Result<String, Error> {
    let refuse = || Error::input(format!("{} is not UTF-8, which --program needs", path.display()));
    path.to_str().map(String::from).ok_or_else(refuse)
}

fn remove_mailboxes(root: &Path, prefix: &str) {
    let entries = root.read_dir().into_iter().flatten().flatten();
    let is_own =
        |it: &fs::DirEntry| it.file_name().as_encoded_bytes().starts_with(prefix.as_bytes());
    entries.filter(is_own).for_each(|entry| drop(fs::remove_dir_all(entry.path())));
}

impl Program {
    /// Claims the folder `root` for the launch `id`. The walltime in `options` counts from `started`.
    pub(super) fn open(
        command: &ProgramCommand,
        options: &RunOptions,
        root: &Path,
        id: &str,
        started: Instant,
    ) -> Result<Self, Error> {
        let settle = |(name, value): &(String, String)| match PATHS.contains(&&**name) {
            true => {
                let path = std::path::absolute(value);
                let path = path.map_err(|cause| Error::input(format!("--{name}: {cause}")))?;
                Ok((name.clone(), as_text(&path)?))
            }
            false => Ok((name.clone(), value.clone())),
        };
        let settings = LaunchSettings {
            root: as_text(root)?,
            mailbox: PathBuf::new(),
            options: command.library_options.iter().map(settle).collect::<Result<_, Error>>()?,
            walltime_s: options.walltime,
            walltime_reserve_s: options.walltime_reserve,
            heartbeat_timeout_s: options.heartbeat_timeout,
            results_limit_bytes: command.results_limit_bytes,
            began_s: 0.0,
        };
        let variable = |name: &&str| Some((name.to_string(), env::var_os(name)?));
        let assignment = Assignment {
            settings,
            program: command.locate()?,
            words: command.words.clone(),
            folder: env::current_dir().map_err(cannot("find the current folder"))?.into(),
            variables: ["PATH"].iter().chain(&PROGRAM_VARIABLES).filter_map(variable).collect(),
        };
        let identity = Identity { app: "a program".into(), ..Identity::default() };
        checkpoint::examine(root, &identity)?;
        let mut checkpoint =
            Checkpoint::claim(root, &identity, None, options).map_err(into_error)?;
        checkpoint.warnings.drain(..).for_each(|warning| stdio::warning(&warning));
        checkpoint.announce(|status| status.attempt = Some(id.into()));
        remove_mailboxes(root, MAILBOX);
        Ok(Self {
            root: root.into(),
            checkpoint,
            deadline: Deadline::new(options, started, 0.0),
            started,
            assignment,
            progress: Progress::new(SavedWork::read(root)),
            warnings: BTreeSet::new(),
            failure: None,
        })
    }

    /// Makes the mailbox of the start `id`. Returns it, and the arguments of `hetrun` for each rank.
    pub(super) fn prepare(
        &mut self,
        id: &str,
        restarts: u32,
    ) -> Result<(Mailbox, [OsString; 2]), Error> {
        self.checkpoint.announce(|status| status.restarts = restarts);
        let mailbox = Mailbox(self.root.join(format!("{MAILBOX}{id}")));
        let settings = &mut self.assignment.settings;
        (settings.mailbox, settings.began_s) =
            (mailbox.0.clone(), -self.started.elapsed().as_secs_f64());
        let words = ranks::create_folder(&mailbox).and_then(|()| self.assignment.write(&mailbox));
        let words = words.map_err(cannot(&format!("write in {}", self.root.display())))?;
        Ok((mailbox, words))
    }

    /// Why the program must stop now, if the stop file or the walltime says that it must.
    pub(super) fn due_stop(&self) -> Outcome {
        self.deadline.check(Some(&self.checkpoint))
    }

    /// The walltime that is left.
    pub(super) fn left_s(&self) -> f64 {
        self.deadline.left_s()
    }

    /// Takes what a start has newly posted.
    pub(super) fn hear(&mut self, note: Note) {
        self.progress.hear(&note);
        if let Note::Warning(text) = note
            && self.warnings.insert(text.clone())
        {
            stdio::warning(&text);
        }
    }

    /// Call this once all processes of a start that has ended in this way are gone.
    pub(super) fn after(&mut self, end: &ProgramEnd) {
        program_folder::calls(&self.root).iter().for_each(|folder| lease::revoke(folder));
        self.progress.saves_for_itself = matches!(end, ProgramEnd::Stopped(None));
        self.failure = match end {
            ProgramEnd::Failed { cause, .. } => Some(cause.clone()),
            _ => None,
        };
    }

    /// Why another batch job would get no further than this one, if it would not.
    pub(super) fn objection(&self) -> Option<Error> {
        self.progress.judge(&SavedWork::read(&self.root)).err()
    }

    /// Records the exit status of the launch `id`, and lets go of the folder. Tells whether the
    /// folder is worth keeping.
    pub(super) fn close(mut self, id: &str, outcome: &Result<u8, Error>) -> bool {
        remove_mailboxes(&self.root, &format!("{MAILBOX}{id}"));
        let Ok(code) = *outcome else { return !SavedWork::read(&self.root).is_empty() };
        let (state, stopped_by, cause) = match code {
            0 => (State::Done, None, None),
            STOPPED => (State::Stopped, Some(StopKind::Program), Some("the program".into())),
            _ => (State::Failed, None, self.failure.take()),
        };
        cause.iter().filter(|_| state == State::Failed).for_each(|cause| stdio::error(cause));
        self.checkpoint
            .announce(|it| (it.state, it.stopped_by, it.cause) = (state, stopped_by, cause));
        if state != State::Failed {
            lease::take_stop_request(&self.root);
        }
        if state == State::Done {
            program_folder::clear(&self.root);
        } else if state == State::Failed {
            // The user may now mend their cause.
            program_folder::forget_failures(&self.root);
        }
        state == State::Stopped || !SavedWork::read(&self.root).is_empty()
    }
}
