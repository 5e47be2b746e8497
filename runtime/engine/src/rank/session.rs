//! How a rank joins its job and leaves it.

use std::process::ExitCode;
use std::time::Instant;

use hetrun_core::Error;

use crate::cluster::hello::Hello;
use crate::comm::{launcher, world};
use crate::job::options::RunOptions;
use crate::os::halt::{Halt, describe_panic};
use crate::os::stdio;
use crate::protocol::{Comm, Down, Up};

/// Whether a command's ranks must all have the same arguments.
#[derive(Clone, Copy, PartialEq)]
pub enum Arguments {
    MustAgree,
    MayDiffer,
}

/// A process that the launcher, or the user, started.
pub struct Rank {
    pub comm: Comm,
    /// Every rank's first packet, on the master. Empty elsewhere.
    pub hellos: Vec<Hello>,
    pub started: Instant,
}

impl Rank {
    /// Starts MPI if there may be other ranks, greets the master, and goes on with `then`.
    pub(crate) fn join(
        started: Instant,
        arguments: Arguments,
        then: impl FnOnce(Self) -> ExitCode,
    ) -> ExitCode {
        let mut comm = match Comm::start() {
            Ok(comm) => comm,
            Err(halt) => return halt.report().into(),
        };
        exit_on_panic(comm.place());
        comm.send_up(Up::Hello(Hello {
            may_differ: arguments == Arguments::MayDiffer,
            ..Hello::own()
        }));
        let pick = |up| if let Up::Hello(hello) = up { Some(hello) } else { None };
        match if comm.is_master() { comm.gather(pick) } else { Ok(Vec::new()) } {
            Ok(hellos) => then(Self { comm, hellos, started }),
            Err(halt) => leave(comm, Err(halt)),
        }
    }

    /// Plays this rank's part, once the master has accepted every rank's arguments.
    pub(crate) fn play(
        mut self,
        options: &RunOptions,
        part: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> ExitCode {
        let outcome = self.agree().and_then(|()| {
            self.comm.settle(options.heartbeat_timeout);
            part(&mut self)
        });
        leave(self.comm, outcome)
    }

    fn agree(&mut self) -> Result<(), Halt> {
        if !self.comm.is_master() {
            if let Down::Agreed { may_widen } = self.comm.wait(Comm::take_down)? {
                launcher::settle_binding(may_widen);
            }
            return Ok(());
        }
        let master = &self.hellos[0];
        for (rank, hello) in self.hellos.iter().enumerate() {
            compare(master, hello, rank, !(master.may_differ && hello.may_differ))?;
        }
        let may_widen = self.hellos.iter().any(|hello| hello.sees_no_cpu_list);
        launcher::settle_binding(may_widen);
        (1..self.comm.size())
            .for_each(|rank| self.comm.send_down(rank, Down::Agreed { may_widen }));
        Ok(())
    }
}

pub(crate) fn exit_on_panic(place: String) {
    std::panic::set_hook(Box::new(move |panic| {
        stdio::error(&format!("{place} {}", describe_panic(panic)));
        world::abort(1)
    }));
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

pub(crate) fn leave(mut comm: Comm, outcome: Result<(), Halt>) -> ExitCode {
    let code = match outcome {
        _ if comm.is_master() => outcome.map_or_else(Halt::report, |()| 0),
        Ok(()) => comm.await_finish(),
        Err(Halt::Exit(code)) => code,
        Err(Halt::Error(error)) => comm.fail(error),
    };
    comm.finish(code);
    code.into()
}
