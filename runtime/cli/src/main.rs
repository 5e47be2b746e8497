//! The `hetrun` command.

mod manual;
mod run_options;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use hetrun::{RunOptions, Session};
use hetrun_kernels::{Coulomb, Ep, Gpt2, Kirchhoff, Kmeans, UserKernel};
use hetrun_tools::{
    self as tools, ExecOptions, JobCommand, LaunchOptions, MapOptions, PageOptions, PbsOptions,
    PlanOptions,
};

/// Makes every CPU core and GPU of a cluster work on one job
#[derive(Parser)]
#[command(name = "hetrun", version, max_term_width = 100)]
#[command(after_help = "Run it alone, or on several nodes as: mpirun -np N hetrun APP ...")]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    options: RunOptions,
}

/// Arguments with no run option that their command would ignore.
struct Checked(Arguments);

impl Parser for Checked {}

impl CommandFactory for Checked {
    fn command() -> clap::Command {
        run_options::hide_ignored(Arguments::command())
    }

    fn command_for_update() -> clap::Command {
        Self::command()
    }
}

impl FromArgMatches for Checked {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        run_options::check(matches)?;
        Arguments::from_arg_matches(matches).map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

#[derive(Subcommand)]
enum Command {
    Coulomb(Coulomb),

    Kernel(UserKernel),

    Ep(Ep),

    Kirchhoff(Kirchhoff),
    Kmeans(Kmeans),

    Gpt2(Gpt2),

    /// Shows each rank's devices and cores, and the best -np
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },

    Exec(ExecOptions),

    Map(MapOptions),

    /// Starts mpirun, and starts it again after a loss or a change to the host file
    Launch {
        #[command(flatten)]
        launch: LaunchOptions,

        /// The app and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "APP")]
        job: Vec<OsString>,
    },

    /// Predicts a job's time and memory, and proposes resources
    Plan {
        #[command(flatten)]
        constraints: PlanOptions,

        /// The app and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "APP")]
        job: Vec<OsString>,
    },

    /// Prints or submits a batch job that continues itself until it is done
    Pbs {
        #[command(flatten)]
        pbs: PbsOptions,

        /// The app and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "APP")]
        job: Vec<OsString>,
    },

    /// Lists past runs
    History {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },

    Report(PageOptions),

    /// Prints a shell's completions for hetrun
    Completions {
        shell: clap_complete::Shell,
    },

    /// Prints the man page, as in: hetrun man | man -l -
    Man,
}

/// The commands that need no other rank, and start no MPI.
const TOOLS: [&str; 7] = ["launch", "pbs", "history", "report", "completions", "man", "help"];

fn main() -> ExitCode {
    tools::main_with_tools(&TOOLS, dispatch)
}

fn dispatch(Checked(Arguments { command, options }): Checked, session: Session) -> ExitCode {
    match command {
        Command::Coulomb(app) => session.run(&app, &options),
        Command::Ep(app) => session.run(&app, &options),
        Command::Gpt2(app) => app.run(session, &options),
        Command::Kernel(app) => session.run(&app, &options),
        Command::Kirchhoff(app) => session.run(&app, &options),
        Command::Kmeans(app) => session.run(&app, &options),
        Command::Devices { json } => tools::list_devices(session, &options, json),
        Command::Exec(exec) => tools::exec(session, &exec, &options),
        Command::Map(map) => tools::map(session, &map, &options),
        Command::Launch { launch, job } => launch_job(session, &launch, job),
        Command::Plan { constraints, job } => plan_job(session, constraints, job),
        Command::Pbs { pbs, job } => submit_job(session, pbs, job),
        Command::History { json } => tools::list_history(session, &options, json),
        Command::Report(page) => tools::draw(session, &page, &options),
        Command::Completions { shell } => tools::print(
            session,
            &manual::completions(shell, run_options::remove_ignored(Arguments::command())),
        ),
        Command::Man => tools::print(session, &manual::page(Arguments::command())),
    }
}

fn plan_job(session: Session, constraints: PlanOptions, job: Vec<OsString>) -> ExitCode {
    match Checked::try_parse_from([vec!["hetrun".into()], own_run_options(), job].concat()) {
        Ok(Checked(Arguments { command: Command::Plan { .. }, .. })) => {
            session.explain(&mistake("plan takes an app"))
        }
        Ok(parsed) => dispatch(parsed, tools::planning(session, constraints)),
        Err(error) => session.explain(&error),
    }
}

fn launch_job(session: Session, launch: &LaunchOptions, job: Vec<OsString>) -> ExitCode {
    let job = [own_run_options(), job].concat();
    match check_job("launch", &job) {
        Ok((job, _)) if launch.has_deadline() && job.is_exec() => {
            session.explain(&mistake("--deadline needs an app: exec cannot tell how much is done"))
        }
        Ok((job, _)) if launch.has_deadline() && job.is_map() => session.explain(&mistake(
            "--deadline needs an app: each change of hosts would cut off the tasks of map",
        )),
        Ok((job, _)) => tools::launch(session, launch, &job),
        Err(error) => session.explain(&error),
    }
}

fn submit_job(session: Session, pbs: PbsOptions, job: Vec<OsString>) -> ExitCode {
    // This walltime is asked of the batch system, and the job learns there how much of it is left.
    let mut own = own_run_options();
    own.retain(|word| !word.as_encoded_bytes().starts_with(b"--walltime="));
    let job = [own, job].concat();
    match check_job("pbs", &job) {
        Ok((job, parsed)) => tools::pbs(session, pbs, job, |session| dispatch(parsed, session)),
        Err(error) => session.explain(&error),
    }
}

fn mistake(message: &str) -> clap::Error {
    Arguments::command().error(ErrorKind::ArgumentConflict, message)
}

/// Checks the arguments of the job of `command` before anything is started.
fn check_job(command: &str, job: &[OsString]) -> Result<(JobCommand, Checked), clap::Error> {
    let given =
        Checked::command().try_get_matches_from([OsString::from("hetrun")].iter().chain(job))?;
    let parsed = Arguments::from_arg_matches(&given)?;
    let name = given.subcommand_name().unwrap_or_default();
    if TOOLS.contains(&name) || ["devices", "plan"].contains(&name) {
        return Err(mistake(&format!("{command} takes an app, exec or map")));
    }
    run_options::check(&given).map_err(|error| error.format(&mut Arguments::command()))?;
    let map = match &parsed.command {
        Command::Map(map) => Some(map.clone()),
        _ => None,
    };
    let job =
        JobCommand { app: name.into(), words: job.into(), options: parsed.options.clone(), map };
    Ok((job, Checked(parsed)))
}

/// The run options that were given to `launch`, `plan` or `pbs` itself, which are meant for its job.
fn own_run_options() -> Vec<OsString> {
    let matches = Arguments::command().get_matches();
    let word = |option: clap::Arg| {
        let mut word = OsString::from(format!("--{}", run_options::long(&option)));
        if option.get_action().takes_values() {
            let values = matches.get_raw(option.get_id().as_str()).into_iter().flatten();
            word.push("=");
            word.push(values.collect::<Vec<_>>().join(",".as_ref()));
        }
        word
    };
    run_options::given(&matches).map(word).collect()
}
