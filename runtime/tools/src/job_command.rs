//! The job that `launch` or `pbs` is given to start.

use std::ffi::OsString;

use hetrun_core::Error;
use hetrun_engine::job::options::RunOptions;

use crate::map::MapOptions;

/// A job's command line, which has been parsed and found sound.
#[derive(Clone, Debug)]
pub struct JobCommand {
    /// The name of its app, or `exec` or `map`.
    pub app: String,
    /// The arguments of `hetrun`, with the app's name and the run options.
    pub words: Vec<OsString>,
    /// The run options among them.
    pub options: RunOptions,
    /// The options of `map`, if the job is one.
    pub map: Option<MapOptions>,
}

impl JobCommand {
    /// Whether it runs a user's program, of which hetrun knows neither the size nor the progress.
    pub fn is_exec(&self) -> bool {
        self.app == "exec"
    }

    /// Whether it runs a table of tasks.
    pub fn is_map(&self) -> bool {
        self.map.is_some()
    }

    /// Whether it computes a sum, which hetrun can plan.
    pub fn is_app(&self) -> bool {
        !self.is_exec() && !self.is_map()
    }

    /// Refuses a job that would read the standard input, which a restart could not read again.
    pub(crate) fn check_restartable(&self) -> Result<(), Error> {
        let is_stdin = |word: &OsString| word.as_encoded_bytes().ends_with(b"/dev/stdin");
        let mut own = self.words.iter().take_while(|word| !self.is_map() || *word != "--");
        if !self.is_exec() && own.any(is_stdin) {
            return Err(Error::input(
                "a job under launch has no standard input, since it may have to start again; name a file",
            ));
        }
        Ok(())
    }
}
