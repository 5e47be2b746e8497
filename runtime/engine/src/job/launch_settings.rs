//! What `hetrun launch --program` tells the runtimes of a user's program.
//!
//! The program's arguments are its own, so this travels in a variable. The program may link another
//! release of hetrun than the command, so it is JSON.

use std::env;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use hetrun_core::Error;
use serde::{Deserialize, Serialize};

use super::options::RunOptions;
use crate::os::clock;

/// The variable. Each rank's monitor sets it, since not every `mpirun` passes variables on.
pub const VARIABLE: &str = "HETRUN_LAUNCH";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaunchSettings {
    /// The checkpoint folder.
    pub root: String,
    /// The folder through which this start of the program and its launch talk.
    pub mailbox: PathBuf,
    /// The names and values of the library's options that the launch was given.
    pub options: Vec<(String, String)>,
    /// The launch's walltime and its reserve, as the run options of those names.
    pub walltime_s: Option<f64>,
    pub walltime_reserve_s: Option<f64>,
    pub heartbeat_timeout_s: f64,
    /// The most that the results of finished sums may take on disk.
    pub results_limit_bytes: u64,
    /// When the launch began: relative to this start, until [`Self::for_this_node`] has put it on
    /// the node's monotonic clock.
    pub began_s: f64,
}

impl LaunchSettings {
    /// The value of the variable, for a program that is about to start on this node.
    pub fn for_this_node(&self) -> String {
        let own = Self { began_s: clock::now_s() + self.began_s, ..self.clone() };
        serde_json::to_string(&own).expect("its paths are below the root, which is text")
    }

    /// None unless a launch has started this process.
    pub fn inherited() -> Result<Option<Self>, Error> {
        let parse = |text: std::ffi::OsString| serde_json::from_slice(text.as_encoded_bytes());
        env::var_os(VARIABLE).map(parse).transpose().map_err(|cause| {
            Error::input(format!(
                "{VARIABLE} is not as this release of hetrun launch sets it ({cause})"
            ))
        })
    }

    /// The launch's options and the program's `own`, in an order in which the last of a name counts.
    /// The program has the last word, except on the folder, which the launch must be able to watch.
    pub fn merge<'a>(&'a self, own: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        let given = self.options.iter().map(|(name, value)| (&**name, &**value));
        given.chain(own.iter().copied()).chain([("checkpoint", &*self.root)]).collect()
    }

    /// A warning for each option on which the program and its launch disagree.
    pub fn conflicts(&self, own: &[(&str, &str)]) -> Vec<String> {
        let is_root = |path: &str| {
            let [own, root] = [path, &self.root].map(std::fs::canonicalize);
            own.is_ok_and(|own| root.is_ok_and(|root| own == root))
        };
        let conflict = |&(name, value): &(&str, &str)| match name {
            "checkpoint" => (!is_root(value)).then(|| {
                format!(
                    "the program's checkpoint={value} is passed over for the launch's folder, {}",
                    self.root
                )
            }),
            "walltime" => self.walltime_s.map(|_| {
                format!("the program's walltime={value} is passed over for the launch's walltime")
            }),
            _ => {
                let (_, given) = self.options.iter().find(|(other, _)| other == name)?;
                (given != value).then(|| {
                    format!(
                        "--{name}={given} is passed over, since the program sets {name}={value}"
                    )
                })
            }
        };
        own.iter().filter_map(conflict).collect()
    }

    /// Gives `options` the launch's walltime, if it has one. Returns when that began to count.
    pub fn impose_walltime(&self, options: &mut RunOptions) -> Option<Instant> {
        options.walltime = Some(self.walltime_s?);
        options.walltime_reserve = self.walltime_reserve_s;
        Instant::now().checked_sub(Duration::try_from_secs_f64(clock::now_s() - self.began_s).ok()?)
    }
}
