//! `--log-dir` and `--tee`: where a worker's output goes.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::JoinHandle;

use hetrun_core::Error;
use serde::{Deserialize, Serialize};

use crate::job::options::RunOptions;
use crate::job::output_file::OutputFile;

/// A longer line is shown in pieces.
const LINE_BYTES_MAX: u64 = 1 << 16;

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

    /// Points the command's output at the logs. Any threads end when it and the command have gone.
    pub fn redirect(&self, command: &mut Command) -> io::Result<Vec<JoinHandle<()>>> {
        fs::create_dir_all(self.folder())?;
        let open = |name| File::options().create(true).append(true).open(self.folder().join(name));
        let (stdout, stderr) = (open("stdout.log")?, open("stderr.log")?);
        let Some(prefix) = &self.tee_prefix else {
            command.stdout(stdout).stderr(stderr);
            return Ok(Vec::new());
        };
        let (out, err) = (io::pipe()?, io::pipe()?);
        command.stdout(out.1).stderr(err.1);
        Ok(vec![
            tee(out.0, stdout, io::stdout(), prefix)?,
            tee(err.0, stderr, io::stderr(), prefix)?,
        ])
    }
}

fn tee(
    pipe: io::PipeReader,
    mut log: File,
    mut console: impl Write + Send + 'static,
    prefix: &str,
) -> io::Result<JoinHandle<()>> {
    let (mut pipe, mut line) = (BufReader::new(pipe), prefix.as_bytes().to_vec());
    let start = line.len();
    std::thread::Builder::new().spawn(move || {
        while (&mut pipe).take(LINE_BYTES_MAX).read_until(b'\n', &mut line).is_ok_and(|n| n > 0) {
            // A full disk or a closed console must not block the worker.
            let _ = log.write_all(&line[start..]);
            let _ = console.write_all(&line).and_then(|()| console.flush());
            line.truncate(start);
        }
    })
}
