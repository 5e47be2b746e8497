//! The run options that make sense inside someone else's program.

use clap::Parser;
use hetrun_core::Error;

use crate::job::options::RunOptions;
use crate::protocol::Comm;

pub const NAMES: [&str; 19] = [
    "devices",
    "schedule",
    "weights",
    "cpu-schedule",
    "partition",
    "chunk",
    "device-memory",
    "reproducible",
    "max-restarts",
    "monitor-interval",
    "stall-timeout",
    "checkpoint",
    "checkpoint-interval",
    "walltime",
    "history",
    "report",
    "trace",
    "events",
    "progress",
];

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct Words {
    #[command(flatten)]
    options: RunOptions,
}

fn words(given: &[(&str, &str)]) -> Result<Vec<String>, Error> {
    let mut words = vec!["--quiet".into()];
    for (name, value) in given {
        match (*name, *value) {
            ("reproducible", "true" | "1" | "") => words.push("--reproducible".into()),
            ("reproducible", "false" | "0") => words.retain(|word| word != "--reproducible"),
            _ if NAMES.contains(name) => words.push(format!("--{name}={value}")),
            _ => {
                return Err(Error::input(format!(
                    "there is no option '{name}'; there are {}",
                    NAMES.join(", ")
                )));
            }
        }
    }
    Ok(words)
}

/// Parses the options, which must be the same on all ranks.
pub fn agree_on(
    comm: &mut Comm,
    given: Result<&[(&str, &str)], Error>,
) -> Result<RunOptions, Error> {
    let own = comm.agree(given.and_then(words))?;
    let all = comm.exchange(&own)?;
    if let Some(rank) = all.iter().position(|other| *other != all[0]) {
        let [first, other] = [&all[0], &all[rank]].map(|words| words[1..].join(" "));
        return Err(Error::input(format!(
            "the ranks have different options: rank 0 has '{first}', but rank {rank} has '{other}'"
        )));
    }
    let parsed = Words::try_parse_from(own).map_err(|error| {
        let text = error.to_string();
        Error::input(
            text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().trim_end(),
        )
    })?;
    parsed.options.check().map(|()| parsed.options)
}
