//! The life of one process, from its arguments to its exit status.

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;

use crate::comm::packet::{Down, Hello, Up};
use crate::comm::{self, Comm};
use crate::error::{Halt, describe_panic};
use crate::view::console;
use crate::worker::child::Worker;
use crate::{App, Error, RunOptions, master, rank, survey};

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
    // SAFETY: no handler is installed. A write past `ulimit -f` now fails in place of killing.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    if let Some(worker) = Worker::attach() {
        return dispatch(C::parse(), Session(Role::Worker(worker)));
    }
    let mut comm = match Comm::start() {
        Ok(comm) => comm,
        Err(halt) => return report(halt).into(),
    };
    let place = format!("rank {} ({})", comm.rank(), survey::host());
    std::panic::set_hook(Box::new(move |panic| {
        console::error(&format!("{place} {}", describe_panic(panic)));
        comm::abort(1)
    }));
    match agree_on_arguments(&mut comm) {
        Ok((arguments, hellos)) => {
            dispatch(arguments, Session(Role::Rank(Rank { comm, hellos, started })))
        }
        Err(halt) => leave(comm, Err(halt)),
    }
}

/// This process's part in a job that has yet to be chosen.
pub struct Session(Role);

enum Role {
    Rank(Rank),
    Worker(Worker),
}

/// A process that the launcher, or the user, started.
pub(crate) struct Rank {
    pub(crate) comm: Comm,
    /// Every rank's first packet, on the master. Empty elsewhere.
    pub(crate) hellos: Vec<Hello>,
    pub(crate) started: Instant,
}

impl Session {
    /// Runs `app` to its end, and returns the status for `main` to return.
    pub fn run(self, app: &impl App, options: &RunOptions) -> ExitCode {
        match self.0 {
            Role::Worker(worker) => worker.serve(app, options),
            Role::Rank(rank) => rank.play(options, |rank| master::run(rank, app, options)),
        }
    }

    /// `hetrun devices`. Not part of the public interface.
    #[doc(hidden)]
    pub fn list_devices(self, options: &RunOptions, as_json: bool) -> ExitCode {
        match self.0 {
            Role::Worker(_) => ExitCode::FAILURE,
            Role::Rank(rank) => rank.play(options, |rank| master::list(rank, options, as_json)),
        }
    }
}

impl Rank {
    /// Leads the job on rank 0, and follows the master on any other.
    fn play(
        mut self,
        options: &RunOptions,
        lead: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> ExitCode {
        let outcome = match self.comm.is_master() {
            true => lead(&mut self),
            false => rank::follow(&mut self.comm, options),
        };
        leave(self.comm, outcome)
    }
}

/// Parses the arguments. Only the master says what is wrong with them, or that ranks disagree.
fn agree_on_arguments<C: Parser>(comm: &mut Comm) -> Result<(C, Vec<Hello>), Halt> {
    comm.send_up(Up::Hello(Hello {
        version: env!("CARGO_PKG_VERSION").into(),
        arguments: std::env::args_os().skip(1).collect(),
        host: survey::host(),
        pid: std::process::id(),
        visible_devices: std::env::var(hetrun_device::VISIBLE_DEVICES).ok(),
    }));
    let parsed = C::try_parse();
    if !comm.is_master() {
        // Nothing may be done with these arguments before the master has compared them.
        let Down::Agreed = comm.wait(Comm::take_down)? else { unreachable!("out of turn") };
        return Ok((parsed.map_err(|error| Error::input(error.to_string()))?, Vec::new()));
    }
    let hellos = comm.gather(|up| if let Up::Hello(hello) = up { Some(hello) } else { None })?;
    for (rank, hello) in hellos.iter().enumerate() {
        compare(&hellos[0], hello, rank)?;
    }
    let arguments = parsed.map_err(|error| {
        let _ = error.print();
        Halt::Exit(error.exit_code() as u8)
    })?;
    (1..comm.size()).for_each(|rank| comm.send_down(rank, Down::Agreed));
    Ok((arguments, hellos))
}

fn compare(master: &Hello, other: &Hello, rank: usize) -> Result<(), Error> {
    let show = |hello: &Hello| hello.arguments.join(" ".as_ref()).to_string_lossy().into_owned();
    let (what, own, others) = if master.version != other.version {
        ("versions of hetrun", master.version.clone(), other.version.clone())
    } else if master.arguments != other.arguments {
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
