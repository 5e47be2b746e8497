//! The job that `launch` or `pbs` is given to start.

use std::ffi::OsString;
use std::path::Path;

use hetrun_core::Error;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::job::values;
use hetrun_engine::os::files;
use hetrun_engine::rank::library_options;

use crate::map::MapOptions;

/// The variables that a user's program needs on each host besides `PATH`, if it is to be the
/// program that the user would get at the prompt.
pub(crate) const PROGRAM_VARIABLES: [&str; 5] =
    ["LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "HETRUN_CACHE"];
/// The run options that the launch of a program takes for itself, and not for the program's runtimes.
const OF_LAUNCH: [&str; 4] = ["checkpoint", "walltime", "heartbeat-timeout", "quiet"];
const RESULTS_LIMIT_DEFAULT_BYTES: u64 = 4 << 30;

/// The options of `launch` and `pbs` for a user's own program.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ProgramOptions {
    /// Run your own program that links hetrun, in place of an app: --program -- python fit.py
    #[arg(long)]
    program: bool,

    /// The most disk space for the results of the program's finished sums [default: 4GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size, requires = "program")]
    results_limit: Option<u64>,
}

impl ProgramOptions {
    /// Whether the job is a user's program.
    pub fn is_given(&self) -> bool {
        self.program
    }

    /// The job that runs the command `words`. `given` are the run options that were typed, each as
    /// `--NAME` or `--NAME=VALUE`, and `options` is the same when parsed.
    pub fn job(
        &self,
        words: Vec<OsString>,
        mut given: Vec<OsString>,
        options: RunOptions,
    ) -> Result<JobCommand, Error> {
        let first = words.first().and_then(|word| Path::new(word).file_stem()?.to_str());
        if let Some(launcher @ ("mpirun" | "mpiexec" | "srun")) = first {
            return Err(Error::input(format!(
                "hetrun starts the program's ranks itself, so leave {launcher} out of the command"
            )));
        }
        let mut library_options = Vec::new();
        for word in &given {
            let text = word.to_str().ok_or_else(|| {
                Error::input(format!("{} is not UTF-8, which --program needs", word.display()))
            })?;
            let (name, value) = text[2..].split_once('=').unwrap_or((&text[2..], "true"));
            if OF_LAUNCH.contains(&name) {
                continue;
            } else if !library_options::NAMES.contains(&name) {
                return Err(Error::input(format!(
                    "--{name} has no effect on a program; leave it out"
                )));
            }
            library_options.push((name.into(), value.into()));
        }
        let limit = self.results_limit.map(|bytes| format!("--results-limit={bytes}").into());
        given.extend(
            limit.into_iter().chain(["--program".into(), "--".into()]).chain(words.clone()),
        );
        let results_limit_bytes = self.results_limit.unwrap_or(RESULTS_LIMIT_DEFAULT_BYTES);
        let program = Some(ProgramCommand { words, library_options, results_limit_bytes });
        Ok(JobCommand { app: "program".into(), words: given, options, map: None, program })
    }
}

/// A user's own program, and what its runtimes are to be told.
#[derive(Clone, Debug)]
pub struct ProgramCommand {
    /// The program and its arguments.
    pub(crate) words: Vec<OsString>,
    pub(crate) library_options: Vec<(String, String)>,
    pub(crate) results_limit_bytes: u64,
}

impl ProgramCommand {
    /// The file that a shell here would run, as an absolute path. Links are not followed, since a
    /// virtual environment's `python` is one.
    pub(crate) fn locate(&self) -> Result<OsString, Error> {
        let name = Path::new(&self.words[0]);
        let refuse = |cause: &str| Error::input(format!("cannot run {}: {cause}", name.display()));
        let hint = if name.is_file() {
            "; for the file in this folder, put ./ before it"
        } else if self.words[0].as_encoded_bytes().iter().any(|byte| b" =".contains(byte)) {
            "; no shell reads the command, so give its words one by one, and set variables with env"
        } else {
            ""
        };
        let path = files::find_program(name, &["PATH"])
            .ok_or_else(|| refuse(&format!("it is not on the PATH{hint}")))?;
        let path = std::path::absolute(path).map_err(|cause| refuse(&cause.to_string()))?;
        match rustix::fs::access(&path, rustix::fs::Access::EXEC_OK) {
            Ok(()) if path.is_file() => Ok(path.into()),
            _ if path.exists() => Err(refuse("it is not an executable file")),
            _ => Err(refuse("there is no such file")),
        }
    }
}

/// A job's command line, which has been parsed and found sound.
#[derive(Clone, Debug)]
pub struct JobCommand {
    /// The name of its app, or `exec`, `map` or `program`.
    pub app: String,
    /// The arguments of `hetrun`, with the app's name and the run options. For a program, they are
    /// those of `hetrun launch`.
    pub words: Vec<OsString>,
    /// The run options among them.
    pub options: RunOptions,
    /// The options of `map`, if the job is one.
    pub map: Option<MapOptions>,
    /// The user's own program, if the job is one.
    pub program: Option<ProgramCommand>,
}

impl JobCommand {
    /// Whether it is `exec`, of whose programs hetrun knows neither the size nor the progress.
    pub fn is_exec(&self) -> bool {
        self.app == "exec"
    }

    /// Whether it runs a table of tasks.
    pub fn is_map(&self) -> bool {
        self.map.is_some()
    }

    /// Whether it computes a sum, which hetrun can plan.
    pub fn is_app(&self) -> bool {
        !self.is_exec() && !self.is_map() && self.program.is_none()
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
