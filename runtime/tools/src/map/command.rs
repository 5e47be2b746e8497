//! Whether a task's command can be started at all.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use hetrun_core::Error;
use hetrun_engine::os::files::find_program;
use hetrun_engine::os::proc;
use rustix::fs::Access;

/// Linux takes no longer argument, and a command of this length fits one message to a runner.
const BYTES_MAX: usize = 128 << 10;

pub(super) fn check_length(words: &[OsString]) -> Result<(), Error> {
    match words.iter().map(|word| word.len() + 1).sum::<usize>() {
        ..=BYTES_MAX => Ok(()),
        bytes => Err(Error::input(format!(
            "the command has {bytes} bytes, and may have {BYTES_MAX}; pass long text in a file"
        ))),
    }
}

/// Refuses a program that this node does not have.
pub(super) fn check_program(program: &OsStr) -> Result<(), Error> {
    let name = Path::new(program);
    let cause = match find_program(name, &["PATH"]) {
        None if name.is_file() => format!("it is not on the PATH; write ./{}", name.display()),
        None if program.as_encoded_bytes().contains(&b' ') => {
            "it is not on the PATH; no shell splits the command, so do not quote it as a whole"
                .into()
        }
        None => "it is not on the PATH".into(),
        Some(path) if path.is_dir() => "it is a folder".into(),
        Some(path) => match rustix::fs::access(&path, Access::EXEC_OK) {
            Ok(()) => return Ok(()),
            Err(cause) => cause.to_string(),
        },
    };
    Err(Error::input(format!("cannot start {program:?} on {}: {cause}", proc::host())))
}
