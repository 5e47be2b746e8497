//! `--log-dir` and `--tee`: where a worker's output goes.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use hetrun_core::Error;
use serde::{Deserialize, Serialize};

use crate::job::options::RunOptions;
use crate::job::output_file::OutputFile;
use crate::os::tee;

/// The logs of one start of one worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Logs {
    folder: std::ffi::OsString,
    /// Put before each line that is shown as well.
    tee_prefix: Option<String>,
}

impl Logs {
    /// Refuses a `--log-dir` that cannot be written.
    pub fn check(options: &RunOptions) -> Result<(), Error> {
        let Some(folder) = &options.log_dir else {
            return Ok(());
        };
        let refuse = |cause| Error::input(format!("cannot create {}: {cause}", folder.display()));
        fs::create_dir_all(folder).map_err(refuse)?;
        OutputFile::new(&folder.join("stdout.log")).map(drop)
    }

    /// None unless the user wants logs.
    pub fn new(
        options: &RunOptions,
        attempt: u32,
        worker: impl Display,
        name: &str,
    ) -> Option<Self> {
        let folder: PathBuf = options.log_dir.as_ref()?.join(format!("attempt_{attempt}/{worker}"));
        Some(Self { folder: folder.into(), tee_prefix: options.tee.then(|| format!("[{name}]: ")) })
    }

    pub fn folder(&self) -> &Path {
        Path::new(&self.folder)
    }

    /// Points the command's output at the logs.
    pub fn redirect(&self, command: &mut Command) -> io::Result<()> {
        fs::create_dir_all(self.folder())?;
        let open = |name| File::options().create(true).append(true).open(self.folder().join(name));
        let (stdout, stderr) = (open("stdout.log")?, open("stderr.log")?);
        let Some(prefix) = &self.tee_prefix else {
            command.stdout(stdout).stderr(stderr);
            return Ok(());
        };
        command.stdout(tee::start(stdout, io::stdout(), prefix)?);
        command.stderr(tee::start(stderr, io::stderr(), prefix)?);
        Ok(())
    }
}
