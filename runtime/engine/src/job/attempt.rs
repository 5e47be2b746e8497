//! What `hetrun launch` tells the job that it starts, through the hidden option `--attempt`.
//! Variables would not reach other nodes under every `mpirun`.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Debug)]
pub struct Attempt {
    /// The launch's own name, a dash, and the number of this start.
    pub id: String,
    /// Whether to get ready beside a running job, and then ask it for its checkpoint folder.
    pub takes_over: bool,
    /// The part of the walltime that is gone.
    pub elapsed_s: f64,
    /// The restarts that the launch has used.
    pub restarts: u32,
    /// Whether the launch wants to know how fast each node is.
    pub is_paced: bool,
    /// Whether an earlier batch job has submitted this one, and not the user.
    pub is_resubmitted: bool,
}

impl Attempt {
    /// Whether `hetrun launch` has started this process. It puts the option first.
    pub(crate) fn is_given() -> bool {
        std::env::args_os()
            .nth(1)
            .is_some_and(|word| word.as_encoded_bytes().starts_with(b"--attempt="))
    }

    pub fn launch_id(&self) -> &str {
        self.id.split('-').next().unwrap_or_default()
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, takes_over, elapsed_s, restarts, is_paced, is_resubmitted } = self;
        write!(f, "{id},{takes_over},{elapsed_s:.3},{restarts},{is_paced},{is_resubmitted}")
    }
}

impl FromStr for Attempt {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let [id, takes_over, elapsed_s, restarts, is_paced, is_resubmitted] =
                text.split(',').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let (takes_over, elapsed_s) = (takes_over.parse().ok()?, elapsed_s.parse().ok()?);
            let (restarts, is_paced) = (restarts.parse().ok()?, is_paced.parse().ok()?);
            let is_resubmitted = is_resubmitted.parse().ok()?;
            Some(Self { id: id.into(), takes_over, elapsed_s, restarts, is_paced, is_resubmitted })
        };
        parse().ok_or("only hetrun launch gives this option")
    }
}

/// The exit status of a job that has lost a rank. Before the job has a `status.json`, only this
/// tells `hetrun launch` that another start may succeed.
pub(crate) fn status_after_loss() -> u8 {
    if Attempt::is_given() { 69 } else { 1 }
}
