//! The `hetrun` command.

mod manual;
mod run_options;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use hetrun::{RunOptions, Session};
use hetrun_kernels::{Coulomb, Ep, Gpt2, Kirchhoff, Kmeans, UserKernel};
use hetrun_tools::{
    self as tools, ExecOptions, JobCommand, LaunchOptions, MapOptions, PageOptions, PbsOptions,
    PlanOptions, ProgramOptions,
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

        #[command(flatten)]
        program: ProgramOptions,

        /// The app and its arguments, or with --program your own command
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

        #[command(flatten)]
        program: ProgramOptions,

        /// The app and its arguments, or with --program your own command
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
    tools::monitor_rank().unwrap_or_else(|| tools::main_with_tools(&TOOLS, dispatch))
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
        Command::Launch { launch, program, job } if program.is_given() => {
            launch_program(session, &launch, program_job(&program, job, own_run_options(), options))
        }
        Command::Launch { launch, job, .. } => launch_job(session, &launch, job),
        Command::Plan { constraints, job } => plan_job(session, constraints, job),
        Command::Pbs { pbs, program, job } if program.is_given() => {
            match program_job(&program, job, batch_run_options(), options) {
                // A program is not planned, so no app is run.
                Ok(job) => tools::pbs(session, pbs, job, |_| ExitCode::FAILURE),
                Err(error) => session.explain(&error),
            }
        }
        Command::Pbs { pbs, job, .. } => submit_job(session, pbs, job),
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

fn program_job(
    program: &ProgramOptions,
    words: Vec<OsString>,
    given: Vec<OsString>,
    options: RunOptions,
) -> Result<JobCommand, clap::Error> {
    program.job(words, given, options).map_err(|error| mistake(&error.to_string()))
}

fn launch_program(
    session: Session,
    launch: &LaunchOptions,
    job: Result<JobCommand, clap::Error>,
) -> ExitCode {
    match job {
        Ok(_) if launch.has_deadline() => session.explain(&mistake(
            "--deadline needs an app: hetrun cannot tell how much of a program is done",
        )),
        Ok(job) => tools::launch(session, launch, &job),
        Err(error) => session.explain(&error),
    }
}

/// The walltime of `pbs` is asked of the batch system, and the job learns there how much of it is left.
fn batch_run_options() -> Vec<OsString> {
    let mut own = own_run_options();
    own.retain(|word| !word.as_encoded_bytes().starts_with(b"--walltime="));
    own
}

fn submit_job(session: Session, pbs: PbsOptions, job: Vec<OsString>) -> ExitCode {
    let job = [batch_run_options(), job].concat();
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
    let words = [OsString::from("hetrun")].into_iter().chain(job.iter().cloned());
    let given = Checked::command().try_get_matches_from(words).map_err(|mut error| {
        if error.kind() == ErrorKind::InvalidSubcommand {
            let tip =
                format!("to run a program of your own: hetrun {command} --program -- COMMAND");
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        error
    })?;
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
    let job = JobCommand {
        app: name.into(),
        words: job.into(),
        options: parsed.options.clone(),
        map,
        program: None,
    };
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
