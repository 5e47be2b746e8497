//! The life of one process, from its arguments to its exit status.

use std::fs::File;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use hetrun_core::{Error, STOPPED};

use crate::comm::launcher;
use crate::job::app::{AnyApp, App};
use crate::job::attempt::Attempt;
use crate::job::options::RunOptions;
use crate::master::run;
use crate::os::halt::Halt;
use crate::os::{signals, stdio, tee};
use crate::protocol::Comm;
use crate::rank::session::{Arguments, Rank, exit_on_panic, leave};
use crate::rank::steps;
use crate::worker::channel::Channel;
use crate::worker::child::Worker;

/// Runs a program as one rank of a job. Call it first in `main`, before any thread is started.
///
/// It parses the arguments as `C`. `dispatch` then picks an app and calls [`Session::run`], which
/// starts MPI if a launcher is there, and checks that all ranks have the same arguments. Help and
/// errors are printed once, and all ranks of a job exit with the same status.
///
/// Workers are this same program, started again, so `dispatch` should do nothing else.
pub fn main<C: Parser>(dispatch: impl FnOnce(C, Session) -> ExitCode) -> ExitCode {
    main_with_tools(&[], dispatch)
}

/// The same, for a program whose subcommands `tools` are no jobs.
pub fn main_with_tools<C: Parser>(
    tools: &[&str],
    dispatch: impl FnOnce(C, Session) -> ExitCode,
) -> ExitCode {
    let code = parse_and_dispatch(tools, dispatch);
    // A job that has stopped has no time to wait for a reader.
    let has_time = code != STOPPED.into();
    tee::finish(|| has_time);
    if has_time {
        stdio::flush();
    }
    code
}

fn parse_and_dispatch<C: Parser>(
    tools: &[&str],
    dispatch: impl FnOnce(C, Session) -> ExitCode,
) -> ExitCode {
    let started = Instant::now();
    // SAFETY: the caller has started no other thread.
    unsafe {
        hetrun_device::skip_io_devices();
        launcher::keep_core_when_idle();
    }
    // SAFETY: no handler is installed.
    unsafe {
        // A write past `ulimit -f` now fails in place of killing.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        // Rust's own handler would swallow the first of these that another process sends.
        libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
    }
    if let Some(worker) = Worker::attach() {
        return dispatch(C::parse(), Session(Role::Worker(worker)));
    }
    if Attempt::is_given() {
        // `launch` never ends the launcher's stdin, so a read would wait for ever.
        let _ = File::open("/dev/null").map(rustix::stdio::dup2_stdin);
    }
    let error = match C::try_parse() {
        Ok(arguments) => {
            return dispatch(arguments, Session(Role::Rank { started, instead: None }));
        }
        Err(error) => error,
    };
    let given = C::command().ignore_errors(true).try_get_matches().unwrap_or_default();
    let is_tool = given.subcommand_name().is_some_and(|name| tools.contains(&name));
    if !error.use_stderr() || is_tool || !launcher::may_be_awaited() {
        return explain(&error);
    }
    // Other ranks may have sound arguments. Hydra and `srun` would let them wait in `MPI_Init`
    // for ever, so this one joins them.
    Rank::join(started, Arguments::MayDiffer, |mut rank| {
        let halt = blame(&mut rank.comm, &error);
        leave(rank.comm, Err(halt))
    })
}

/// This process's part in a job that has yet to be chosen.
pub struct Session(Role);

enum Role {
    /// MPI has not been started yet.
    Rank {
        started: Instant,
        instead: Option<Instead>,
    },
    Worker(Worker),
}

/// What every rank does with an app in place of running it.
pub type Instead = Box<dyn FnOnce(&mut Rank, &dyn AnyApp, &RunOptions) -> Result<(), Halt>>;

impl Session {
    /// Runs `app` to its end, and returns the status for `main` to return.
    pub fn run(self, app: &impl App, options: &RunOptions) -> ExitCode {
        match self.0 {
            Role::Worker(worker) => worker.serve(app, options),
            Role::Rank { started, instead } => run_app(started, instead, app, options),
        }
    }

    /// The same session, in which [`Self::run`] gives the app to `other` and does not run it.
    #[doc(hidden)]
    pub fn instead_of_running(mut self, other: Instead) -> Self {
        if let Role::Rank { instead, .. } = &mut self.0 {
            *instead = Some(other);
        }
        self
    }

    /// Prints a mistake in the arguments, or the help that they ask for, once.
    #[doc(hidden)]
    pub fn explain(self, error: &clap::Error) -> ExitCode {
        explain(error)
    }

    /// Whether a rank has started this process.
    #[doc(hidden)]
    pub fn is_worker(&self) -> bool {
        matches!(self.0, Role::Worker(_))
    }

    /// The socket to the rank, if a rank has started this process.
    #[doc(hidden)]
    pub fn channel_to_rank(&self) -> Option<&Channel> {
        if let Role::Worker(worker) = &self.0 { Some(&worker.channel) } else { None }
    }

    /// Runs a command that needs no other rank, and so no MPI.
    #[doc(hidden)]
    pub fn run_alone(self, tool: impl FnOnce() -> Result<(), Halt>) -> ExitCode {
        let outcome = match self.0 {
            Role::Worker(_) => return ExitCode::FAILURE,
            Role::Rank { .. } if !launcher::claim_command() => Ok(()),
            Role::Rank { instead: Some(_), .. } => Err(Error::input("plan takes an app").into()),
            Role::Rank { .. } => {
                exit_on_panic("the command".into());
                tool()
            }
        };
        outcome.map_or_else(Halt::report, |()| 0).into()
    }

    /// Runs a command that has no app, and in which every rank has a `part`.
    #[doc(hidden)]
    pub fn run_on_ranks(
        self,
        options: &RunOptions,
        arguments: Arguments,
        part: impl FnOnce(&mut Rank) -> Result<(), Halt>,
    ) -> ExitCode {
        match self.0 {
            Role::Rank { started, instead: None } => Rank::join(started, arguments, |rank| {
                catch_stop_signals(options);
                rank.play(options, part)
            }),
            // A worker or a plan takes only an app, which this says.
            _ => self.run_alone(|| Ok(())),
        }
    }
}

fn run_app(
    started: Instant,
    instead: Option<Instead>,
    app: &dyn AnyApp,
    options: &RunOptions,
) -> ExitCode {
    Rank::join(started, Arguments::MustAgree, |rank| {
        if instead.is_none() {
            catch_stop_signals(options);
        }
        rank.play(options, |rank| match instead {
            Some(other) => other(rank, app, options),
            None if rank.comm.is_master() => run::run(rank, app, options),
            None => steps::follow(&mut rank.comm, options),
        })
    })
}

/// A job with nowhere to save leaves the signals their usual effect.
pub fn catch_stop_signals(options: &RunOptions) {
    if options.checkpoint.is_some() {
        signals::catch();
    }
}

/// Prints help or a mistake once, without MPI.
fn explain(error: &clap::Error) -> ExitCode {
    if !launcher::claim_command() {
        // The first rank to fail has the others killed, so only the one that explains does.
        return ExitCode::SUCCESS;
    }
    let _ = error.print();
    ExitCode::from(error.exit_code() as u8)
}

/// How a rank ends whose arguments have a mistake. Only the master says what is wrong.
fn blame(comm: &mut Comm, error: &clap::Error) -> Halt {
    if comm.is_master() {
        let _ = error.print();
        return Halt::Exit(error.exit_code() as u8);
    }
    // The master has the same mistake, or will see that the arguments differ. Under `exec`
    // they may, and it lets this rank go on to tell its own.
    let text = error.to_string();
    let own = Error::input(text.trim_start_matches("error: ").trim_end());
    comm.wait(Comm::take_down).err().unwrap_or(own.into())
}
