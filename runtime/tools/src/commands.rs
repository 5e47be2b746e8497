//! Each tool as a command: from a session to an exit status.

use std::ffi::OsString;
use std::process::ExitCode;

use hetrun_core::Error;
use hetrun_engine::comm::launcher;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::stdio;
use hetrun_engine::rank::session::Arguments;
use hetrun_engine::rank::steps;
use hetrun_engine::session::{Session, catch_stop_signals};

use crate::launch::{self, LaunchOptions};
use crate::page::{self, PageOptions};
use crate::pbs::command::{self, PbsOptions};
use crate::plan::{self, PlanOptions};
use crate::{devices, history};

/// `hetrun plan`: the same session, but [`Session::run`] only plans.
pub fn planning(session: Session, wishes: PlanOptions) -> Session {
    session.instead_of_running(Box::new(move |rank, app, options| {
        plan::run(rank, app, &wishes, options)
    }))
}

/// `hetrun history`.
pub fn list_history(session: Session, options: &RunOptions, as_json: bool) -> ExitCode {
    session.run_alone(|| Ok(history::list(options, as_json)?))
}

/// `hetrun report`.
pub fn draw(session: Session, page: &PageOptions, options: &RunOptions) -> ExitCode {
    session.run_alone(|| Ok(page::write(page, options)?))
}

/// `hetrun devices`.
pub fn list_devices(session: Session, options: &RunOptions, as_json: bool) -> ExitCode {
    session.run_on_ranks(options, Arguments::MustAgree, |rank| match rank.comm.is_master() {
        true => devices::list(rank, options, as_json),
        false => steps::answer_survey(&mut rank.comm),
    })
}

/// Prints `text` once, however many copies a launcher has started.
pub fn print(session: Session, text: &str) -> ExitCode {
    session.run_alone(|| Ok(stdio::print(text)?))
}

/// `hetrun launch`, of an `app` whose `command` gave `options`.
pub fn launch(
    session: Session,
    launch: &LaunchOptions,
    app: &str,
    command: &[OsString],
    options: &RunOptions,
) -> ExitCode {
    session.run_alone(|| {
        if launcher::has_peers() {
            return Err(Error::input("hetrun launch starts mpirun itself; run it alone").into());
        }
        catch_stop_signals(options);
        launch::run(launch, (app, command), options)
    })
}

/// `hetrun pbs`, of an `app` whose `command` gave `options`.
pub fn pbs(
    session: Session,
    pbs: &PbsOptions,
    app: &str,
    command: &[OsString],
    options: &RunOptions,
) -> ExitCode {
    session.run_alone(|| match launcher::has_peers() {
        false => Ok(command::run(pbs, app, command, options)?),
        true => Err(Error::input("the script of hetrun pbs starts mpirun; run it alone").into()),
    })
}
