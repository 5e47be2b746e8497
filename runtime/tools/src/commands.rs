//! Each tool as a command: from a session to an exit status.

use std::process::ExitCode;

use hetrun_core::Error;
use hetrun_engine::comm::launcher;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::halt::into_error;
use hetrun_engine::os::stdio;
use hetrun_engine::rank::session::Arguments;
use hetrun_engine::rank::steps;
use hetrun_engine::session::{Session, catch_stop_signals};

use crate::job_command::JobCommand;
use crate::launch::{self, LaunchOptions};
use crate::page::{self, PageOptions};
use crate::pbs::{PbsOptions, Submission};
use crate::plan::{self, PlanOptions};
use crate::{devices, history};

/// `hetrun plan`: the same session, but [`Session::run`] only plans.
pub fn planning(session: Session, constraints: PlanOptions) -> Session {
    session.instead_of_running(Box::new(move |rank, app, options| {
        let plan = plan::make(rank, app, &constraints, options)?;
        Ok(plan.map_or(Ok(()), |plan| plan::print(&plan, constraints.json))?)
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

/// `hetrun launch`.
pub fn launch(session: Session, launch: &LaunchOptions, job: &JobCommand) -> ExitCode {
    session.run_alone(|| {
        if launcher::has_peers() {
            return Err(Error::input("hetrun launch starts mpirun itself; run it alone").into());
        }
        catch_stop_signals(&job.options);
        launch::run(launch, job)
    })
}

/// `hetrun pbs`. If the job needs a plan, `run_app` must give its app to [`Session::run`] of the
/// session that it gets, which plans in place of running.
pub fn pbs(
    session: Session,
    pbs: PbsOptions,
    job: JobCommand,
    run_app: impl FnOnce(Session) -> ExitCode,
) -> ExitCode {
    // The workers of the plan's probe have the same arguments as this command.
    if session.is_worker() {
        return run_app(session);
    }
    let submission = match launcher::has_peers() {
        false => Submission::new(pbs, job),
        true => Err(Error::input("the script of hetrun pbs starts mpirun; run it alone")),
    };
    let submission = match submission {
        Ok(submission) => submission,
        Err(error) => return session.run_alone(|| Err(error.into())),
    };
    let Some(constraints) = submission.plan_options() else {
        return session.run_alone(|| Ok(submission.finish(None)?));
    };
    run_app(session.instead_of_running(Box::new(move |rank, app, options| {
        let plan = plan::make(rank, app, &constraints, options).map_err(into_error);
        Ok(submission.finish(plan.transpose())?)
    })))
}
