//! The run options that make sense inside someone else's program.

use clap::Parser;
use hetrun_core::Error;

use crate::job::options::RunOptions;
use crate::protocol::Comm;

pub const NAMES: [&str; 23] = [
    "devices",
    "schedule",
    "weights",
    "cpu-schedule",
    "partition",
    "chunk",
    "device-memory",
    "memory-limit",
    "reproducible",
    "max-restarts",
    "monitor-interval",
    "stall-timeout",
    "checkpoint",
    "checkpoint-interval",
    "walltime",
    "history",
    "no-history",
    "report",
    "trace",
    "events",
    "progress",
    "log-dir",
    "tee",
];
/// Those of them that take no value on a command line, and `true` or `false` here.
const FLAGS: [&str; 3] = ["reproducible", "no-history", "tee"];

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct Words {
    #[command(flatten)]
    options: RunOptions,
}

fn words(given: &[(&str, &str)]) -> Result<Vec<String>, Error> {
    let mut words = vec!["--quiet".into()];
    for (name, value) in given {
        let word = format!("--{name}");
        match *value {
            "true" | "1" | "" if FLAGS.contains(name) => words.push(word),
            "false" | "0" if FLAGS.contains(name) => words.retain(|other| *other != word),
            _ if NAMES.contains(name) => words.push(format!("{word}={value}")),
            _ => return Err(refusal(name)),
        }
    }
    Ok(words)
}

/// Says why `name` is no option here.
fn refusal(name: &str) -> Error {
    let cause = match name {
        "heartbeat-timeout" => {
            "a program may compute for any time between two calls, so a runtime cannot tell that a \
             rank is lost; give it to hetrun launch"
                .into()
        }
        "quiet" => {
            "a runtime prints nothing but its progress, which has an option of its own".into()
        }
        _ if name.contains("tensor-offload") => {
            "a runtime holds no model; in Python, see hetrun.torch.offload".into()
        }
        _ => format!("there are {}", NAMES.join(", ")),
    };
    Error::input(format!("there is no option '{name}'; {cause}"))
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
