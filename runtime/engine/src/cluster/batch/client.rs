//! Runs a batch system's own commands.

use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::os::capture::Capture;
use crate::os::files::find_program;

/// A job can do without the answer to a question, so it does not wait long for a busy server.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(10);
const OUTPUT_BYTES_MAX: u64 = 16 << 20;

pub struct Answer {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Finds a command. A PBS job has a `PATH` of its own, so that of its submitter is tried next.
pub fn find(name: &str) -> Option<PathBuf> {
    find_program(name.as_ref(), &["PATH", "PBS_O_PATH"])
}

/// Runs `command`, for `timeout` at most.
pub fn run(command: &mut Command, timeout: Duration) -> io::Result<Answer> {
    let capture = Capture::attach(command)?;
    let (mut child, started) = (command.stdin(Stdio::null()).spawn()?, Instant::now());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if started.elapsed() > timeout {
            let _ = child.kill().and_then(|()| child.wait());
            return Err(io::Error::other(format!("no answer in {} s", timeout.as_secs())));
        }
        thread::sleep(Duration::from_millis(2));
    };
    let (stdout, stderr) = capture.read(OUTPUT_BYTES_MAX)?;
    Ok(Answer { status, stdout, stderr })
}

/// What a command says, if it is there and succeeds.
pub fn ask(name: &str, arguments: &[&str]) -> Option<String> {
    let answer = run(Command::new(find(name)?).args(arguments), QUESTION_TIMEOUT).ok()?;
    answer.status.success().then(|| answer.stdout + &answer.stderr)
}
