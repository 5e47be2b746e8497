//! The life of one process, from its arguments to its exit status.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;

use crate::comm::packet::{Down, Hello, Up};
use crate::comm::{self, Comm};
use crate::error::{Halt, describe_panic};
use crate::view::{console, page};
use crate::worker::child::Worker;
use crate::{
    App, Error, ExecOptions, LaunchOptions, PbsOptions, PlanOptions, RunOptions, batch, exec,
    history, launch, master, plan, rank, signals,
};

/// Runs a program as one rank of a job. Call it first in `main`, before any thread is started.
///
/// It starts MPI if a launcher is there, parses the arguments as `C`, and checks that all ranks
/// have the same. `dispatch` then picks an app and calls [`Session::run`]. Help and errors are
/// printed once, and all ranks exit with the same status.
///
/// Workers are this same program, started again, so `dispatch` should do nothing else.
pub fn main<C: Parser>(dispatch: impl FnOnce(C, Session) -> ExitCode) -> ExitCode {
    let started = Instant::now();
    // SAFETY: the caller has started no other thread.
    unsafe { hetrun_device::skip_io_devices() };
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
    let mut comm = match Comm::start() {
        Ok(comm) => comm,
        Err(halt) => return report(halt).into(),
    };
    let place = comm.place();
    std::panic::set_hook(Box::new(move |panic| {
        console::error(&format!("{place} {}", describe_panic(panic)));
        comm::abort(1)
    }));
    match greet(&mut comm) {
        Ok((arguments, hellos)) => dispatch(
            arguments,
            Session(Role::Rank(Box::new(Rank { comm, hellos, started, plan: None }))),
        ),
        Err(halt) => leave(comm, Err(halt)),
    }
}

/// This process's part in a job that has yet to be chosen.
pub struct Session(Role);

enum Role {
    Rank(Box<Rank>),
    Worker(Worker),
}

/// A process that the launcher, or the user, started.
pub(crate) struct Rank {
    pub(crate) comm: Comm,
    /// Every rank's first packet, on the master. Empty elsewhere.
    pub(crate) hellos: Vec<Hello>,
    pub(crate) started: Instant,
    /// Under `hetrun plan`, the app is planned and not run.
    plan: Option<PlanOptions>,
}

impl Session {
    /// Runs `app` to its end, and returns the status for `main` to return.
    pub fn run(self, app: &impl App, options: &RunOptions) -> ExitCode {
        match self.0 {
            Role::Worker(worker) => worker.serve(app, options),
            Role::Rank(rank) => rank.play(options, true, |rank| match rank.plan.clone() {
                Some(wishes) => plan::run(rank, app, &wishes, options),
                None if rank.comm.is_master() => master::run(rank, app, options),
                None => rank::follow(&mut rank.comm, options),
            }),
        }
    }

    /// `hetrun plan`: the same session, but [`Self::run`] only plans. Not part of the public interface.
    #[doc(hidden)]
    pub fn planning(mut self, wishes: PlanOptions) -> Self {
        if let Role::Rank(rank) = &mut self.0 {
            rank.plan = Some(wishes);
        }
        self
    }

    /// `hetrun history`. Not part of the public interface.
    #[doc(hidden)]
    pub fn list_history(self, options: &RunOptions, as_json: bool) -> ExitCode {
        self.play_as_rank(options, true, |rank| match rank.comm.is_master() {
            true => Ok(history::list(options, as_json)?),
            false => Ok(()),
        })
    }

    /// `hetrun report`. Not part of the public interface.
    #[doc(hidden)]
    pub fn draw(self, page: &page::PageOptions, options: &RunOptions) -> ExitCode {
        self.play_as_rank(options, true, |rank| match rank.comm.is_master() {
            true => Ok(page::write(page, options)?),
            false => Ok(()),
        })
    }

    /// Reports `error` once. Not part of the public interface.
    #[doc(hidden)]
    pub fn refuse(self, error: Error, options: &RunOptions) -> ExitCode {
        self.play_as_rank(options, true, |_| Err(error.into()))
    }

    /// `hetrun devices`. Not part of the public interface.
    #[doc(hidden)]
    pub fn list_devices(self, options: &RunOptions, as_json: bool) -> ExitCode {
        self.play_as_rank(options, true, |rank| match rank.comm.is_master() {
            true => master::list(rank, options, as_json),
            false => rank::answer_survey(&mut rank.comm),
        })
    }

    /// Prints `text` once. Not part of the public interface.
    #[doc(hidden)]
    pub fn print(self, text: &str, options: &RunOptions) -> ExitCode {
        self.play_as_rank(options, true, |rank| {
            Ok(console::print(if rank.comm.is_master() { text } else { "" })?)
        })
    }

    /// `hetrun exec`. Not part of the public interface.
    #[doc(hidden)]
    pub fn exec(self, exec: &ExecOptions, options: &RunOptions) -> ExitCode {
        // Ranks may run different programs, in different roles.
        self.play_as_rank(options, false, |rank| exec::run(rank, exec, options))
    }

    /// `hetrun launch`, of an `app` whose `command` gave `options`. Not part of the public interface.
    #[doc(hidden)]
    pub fn launch(
        self,
        launch: &LaunchOptions,
        (app, command): (&str, &[OsString]),
        options: &RunOptions,
    ) -> ExitCode {
        self.play_as_rank(options, true, |rank| match rank.comm.size() {
            1 => launch::run(launch, (app, command), options),
            _ => Err(Error::input("hetrun launch starts mpirun itself; run it alone").into()),
        })
    }

    /// `hetrun pbs`, likewise. Not part of the public interface.
    #[doc(hidden)]
    pub fn pbs(
        self,
        pbs: &PbsOptions,
        (app, command): (&str, &[OsString]),
        options: &RunOptions,
    ) -> ExitCode {
        // Nothing runs yet, so a signal is no request to save.
        let mut own = options.clone();
        own.checkpoint = None;
        self.play_as_rank(&own, true, |rank| match rank.comm.size() {
            1 => Ok(batch::run(pbs, app, command, options)?),
            _ => Err(Error::input("the script of hetrun pbs starts mpirun; run it alone").into()),
        })
    }

    fn play_as_rank(
        self,
        options: &RunOptions,
        must_agree: bool,
        part: impl FnOnce(&mut Rank) -> Result<(), Halt>,
    ) -> ExitCode {
        match self.0 {
            Role::Worker(_) => ExitCode::FAILURE,
            Role::Rank(rank) if rank.plan.is_some() => {
                rank.play(options, true, |_| Err(Error::input("plan takes an app").into()))
            }
            Role::Rank(rank) => rank.play(options, must_agree, part),
        }
    }
}

impl Rank {
    /// Plays this rank's part, once the master has accepted every rank's arguments.
    fn play(
        mut self,
        options: &RunOptions,
        must_agree: bool,
        part: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> ExitCode {
        if options.checkpoint.is_some() && self.plan.is_none() {
            signals::catch();
        }
        let outcome = self.agree(must_agree).and_then(|()| {
            self.comm.settle(options.heartbeat_timeout);
            part(&mut self)
        });
        leave(self.comm, outcome)
    }

    fn agree(&mut self, must_agree: bool) -> Result<(), Halt> {
        if !self.comm.is_master() {
            return self.comm.wait(Comm::take_down).map(drop);
        }
        let is_exec = |hello: &Hello| hello.arguments.iter().any(|word| word == "exec");
        for (rank, hello) in self.hellos.iter().enumerate() {
            compare(&self.hellos[0], hello, rank, must_agree || !is_exec(hello))?;
        }
        (1..self.comm.size()).for_each(|rank| self.comm.send_down(rank, Down::Agreed));
        Ok(())
    }
}

/// Parses the arguments. Only the master says what is wrong with them.
fn greet<C: Parser>(comm: &mut Comm) -> Result<(C, Vec<Hello>), Halt> {
    comm.send_up(Up::Hello(Hello::own()));
    let pick = |up| if let Up::Hello(hello) = up { Some(hello) } else { None };
    let hellos = if comm.is_master() { comm.gather(pick)? } else { Vec::new() };
    let error = match C::try_parse() {
        Ok(arguments) => return Ok((arguments, hellos)),
        Err(error) => error,
    };
    if !comm.is_master() {
        // The master has the same mistake, or will see that the arguments differ. Under `exec`
        // they may, and it lets this rank go on to tell its own.
        comm.wait(Comm::take_down)?;
        let text = error.to_string();
        return Err(Error::input(text.trim_start_matches("error: ").trim_end()).into());
    }
    let _ = error.print();
    Err(Halt::Exit(error.exit_code() as u8))
}

fn compare(master: &Hello, other: &Hello, rank: usize, with_arguments: bool) -> Result<(), Error> {
    let show = |hello: &Hello| hello.arguments.join(" ".as_ref()).to_string_lossy().into_owned();
    let (what, own, others) = if master.version != other.version {
        ("versions of hetrun", master.version.clone(), other.version.clone())
    } else if with_arguments && master.arguments != other.arguments {
        ("arguments", show(master), show(other))
    } else {
        return Ok(());
    };
    let host = &other.host;
    Err(Error::input(format!(
        "the ranks have different {what}: rank 0 has '{own}', but rank {rank} ({host}) has '{others}'"
    )))
}

/// Prints the cause, if there is one, and returns the exit status.
fn report(halt: Halt) -> u8 {
    match halt {
        Halt::Exit(code) => code,
        Halt::Error(error) => {
            console::error(&error.to_string());
            error.code()
        }
    }
}

fn leave(mut comm: Comm, outcome: Result<(), Halt>) -> ExitCode {
    let code = match outcome {
        _ if comm.is_master() => outcome.map_or_else(report, |()| 0),
        Ok(()) => comm.await_finish(),
        Err(Halt::Exit(code)) => code,
        Err(Halt::Error(error)) => {
            comm.send_up(Up::Failed(error));
            comm.await_finish()
        }
    };
    comm.finish(code);
    code.into()
}
