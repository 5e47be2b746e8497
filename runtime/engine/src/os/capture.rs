//! Keeps what a command prints.
//!
//! The text goes to files in memory. A daemon that the command leaves behind, as OpenPBS's `qsub`
//! does, could hold a pipe open.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};

pub struct Capture {
    stdout: File,
    stderr: File,
}

impl Capture {
    pub fn attach(command: &mut Command) -> io::Result<Self> {
        let create = || memfd_create("answer", MemfdFlags::CLOEXEC).map(File::from);
        let own = Self { stdout: create()?, stderr: create()? };
        command.stdout(own.stdout.try_clone()?).stderr(own.stderr.try_clone()?);
        Ok(own)
    }

    /// The command's stdout and stderr, each cut off after `bytes_max`.
    pub fn read(self, bytes_max: u64) -> io::Result<(String, String)> {
        let text = |mut file: File| {
            let mut bytes = Vec::new();
            file.rewind()?;
            file.take(bytes_max).read_to_end(&mut bytes)?;
            Ok::<_, io::Error>(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok((text(self.stdout)?, text(self.stderr)?))
    }
}
