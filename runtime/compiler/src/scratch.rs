//! A temporary folder and a process group for the C compiler, neither of which outlives this process.
//!
//! A rank or a worker may end at any instant, by `_exit` or by SIGKILL to its whole process group. So
//! a shell in a group of its own makes the folder, and cleans up when its standard input closes.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Prints the folder's path, or why there is none. The compiler may add a file while `rm` runs, hence
/// the further tries. `command -p` works with any `PATH`.
const CLEANER: &str = r#"
trap '' HUP INT PIPE QUIT TERM USR1 USR2
folder=$(command -p mktemp -d "$1/hetrun-XXXXXXXXXX" 2>&1) || { printf 'error %s' "$folder"; exit; }
printf %s "$folder"
exec >&-
read -r _
kill -s TERM 0
for _ in 1 2 3; do command -p rm -rf "$folder" && break; command -p sleep 1; done
kill -s KILL 0
"#;

pub struct Scratch {
    cleaner: Child,
    folder: PathBuf,
}

impl Scratch {
    pub fn open() -> io::Result<Self> {
        let parent = Some(std::env::temp_dir()).filter(|path| !path.as_os_str().is_empty());
        let mut command = Command::new("/bin/sh");
        command.args(["-c", CLEANER, "hetrun-cleaner"]);
        command.arg(std::path::absolute(parent.unwrap_or("/tmp".into()))?);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut own = Self { cleaner: command.process_group(0).spawn()?, folder: PathBuf::new() };
        let mut answer = Vec::new();
        own.cleaner.stdout.take().expect("it is piped").read_to_end(&mut answer)?;
        if !answer.starts_with(b"/") {
            let cause = String::from_utf8_lossy(answer.strip_prefix(b"error ").unwrap_or(&answer));
            return Err(io::Error::other(format!("{cause}; set TMPDIR to a folder of your own")));
        }
        own.folder = OsString::from_vec(answer).into();
        Ok(own)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Has `command`, and all that it starts, keep their files in the folder and end with it.
    pub fn admit<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("TMPDIR", &self.folder).process_group(self.cleaner.id() as i32)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // `wait` first closes the cleaner's input, which tells it to clean up.
        let _ = self.cleaner.wait();
    }
}
