//! Which run options each command takes. The others are refused, and left out of its help.
//!
//! To clap all run options are global, so that they may stand before the command too.

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command};
use hetrun::RunOptions;

const OFFLOAD: [&str; 3] =
    ["enable-tensor-offload", "tensor-offload-pin-memory", "tensor-offload-num-prefetch-layers"];

/// `exec` has no sums, so it takes only what concerns its workers and its end. `launch` takes
/// `--quiet` from its job. It also hands the offload options to its workers.
const OF_EXEC: [&str; 16] = [
    "devices",
    "device-memory",
    "checkpoint-interval",
    "max-restarts",
    "monitor-interval",
    "stall-timeout",
    "heartbeat-timeout",
    "log-dir",
    "tee",
    "checkpoint",
    "walltime",
    "walltime-reserve",
    "attempt",
    "report",
    "events",
    "quiet",
];

/// `map` saves each result as it comes, and has `--task-timeout` for a task that hangs.
const OF_MAP: [&str; 12] = [
    "devices",
    "max-restarts",
    "heartbeat-timeout",
    "log-dir",
    "checkpoint",
    "walltime",
    "walltime-reserve",
    "attempt",
    "report",
    "events",
    "progress",
    "quiet",
];

/// `plan` writes no file and times its probe in its own way. The command line of the job that it
/// plans may still have these.
const NOT_OF_PLAN: [&str; 11] = [
    "schedule",
    "weights",
    "log-dir",
    "tee",
    "checkpoint-interval",
    "walltime",
    "attempt",
    "report",
    "events",
    "trace",
    "progress",
];

fn takes(command: &str, option: &Arg) -> bool {
    let is_in = |names: &[&str]| names.contains(&long(option));
    match command {
        "coulomb" | "kernel" | "kirchhoff" => !is_in(&OFFLOAD),
        "ep" => !is_in(&OFFLOAD) && !is_in(&["partition", "device-memory"]),
        "kmeans" => !is_in(&OFFLOAD) && !is_in(&["partition"]),
        "gpt2" => !is_in(&["partition", "cpu-schedule"]),
        "exec" => is_in(&OF_EXEC) || is_in(&OFFLOAD),
        "map" => is_in(&OF_MAP),
        "plan" => !is_in(&NOT_OF_PLAN),
        // These pass every option on to their job, whose own command decides.
        "launch" | "pbs" => true,
        "devices" => is_in(&["devices", "heartbeat-timeout"]),
        "history" => is_in(&["history"]),
        "report" => is_in(&["events", "quiet"]),
        _ => false,
    }
}

pub fn long(option: &Arg) -> &str {
    option.get_long().unwrap_or_default()
}

fn all() -> Vec<Arg> {
    RunOptions::augment_args(Command::default()).get_arguments().cloned().collect()
}

/// The run options that the user has typed.
pub fn given(matches: &ArgMatches) -> impl Iterator<Item = Arg> {
    let source = |option: &Arg| matches.value_source(option.get_id().as_str());
    all().into_iter().filter(move |option| source(option) == Some(ValueSource::CommandLine))
}

/// The run options that the help of `command` lists.
pub fn shown(command: &str) -> impl Iterator<Item = Arg> {
    all().into_iter().filter(move |option| takes(command, option) && !option.is_hide_set())
}

/// Refuses a run option that the chosen command would ignore.
pub fn check(matches: &ArgMatches) -> Result<(), clap::Error> {
    let command = matches.subcommand_name().unwrap_or_default();
    let Some(option) = given(matches).find(|option| !takes(command, option)) else {
        return Ok(());
    };
    let remedy = match (command, long(&option)) {
        ("exec", "trace") => "give --events, and draw that with hetrun report",
        ("map", "trace") => "give --report, and draw that with hetrun report",
        ("map", "stall-timeout") => "give --task-timeout",
        ("map", "checkpoint-interval") => "each result is saved as it comes",
        _ => "leave it out",
    };
    let message = format!("--{} has no effect on {command}; {remedy}", long(&option));
    Err(clap::Error::raw(ErrorKind::ArgumentConflict, message))
}

/// For parsing and `--help`. A command's own copy of an option stands in for the global one.
pub fn hide_ignored(program: Command) -> Command {
    program.mut_subcommands(|command| {
        let name = command.get_name().to_owned();
        let ignored = all().into_iter().filter(|option| !takes(&name, option));
        let read = all().into_iter().filter(|option| name == "report" && long(option) == "events");
        let read = read.map(|option| option.help("The run's event log, to draw its timeline from"));
        command.args(ignored.map(|option| option.hide(true))).args(read)
    })
}

/// For completions, which offer hidden options too. Each command gets only those that it shows.
pub fn remove_ignored(program: Command) -> Command {
    program.mut_args(|option| option.global(false)).mut_subcommands(|command| {
        let is_own = |option: &Arg| command.get_arguments().any(|own| long(own) == long(option));
        let options: Vec<Arg> = shown(command.get_name()).filter(|it| !is_own(it)).collect();
        command.args(options)
    })
}
