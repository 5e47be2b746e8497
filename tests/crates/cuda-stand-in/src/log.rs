//! The log of notable calls, and the numbering of the places that wait.

use std::ffi::c_void;
use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::status::{Outcome, Status};

/// Enough to tell apart the callers of a helper that wraps a binding.
const SITE_FRAMES: usize = 4;

pub struct Log {
    file: Option<File>,
    sites: Vec<Vec<usize>>,
}

impl Log {
    pub fn open(path: Option<&Path>) -> Outcome<Self> {
        let file = path.map(|path| File::options().create(true).append(true).open(path));
        let failed = |error| Status::InvalidValue.because(format!("STAND_IN_LOG: {error}"));
        Ok(Self { file: file.transpose().map_err(failed)?, sites: Vec::new() })
    }

    pub fn line(&self, gpu: usize, text: Arguments) {
        if let Some(mut file) = self.file.as_ref() {
            // One write, so that the lines of several processes do not mix.
            let line = format!("{} {gpu} {text}\n", std::process::id());
            file.write_all(line.as_bytes()).expect("STAND_IN_LOG cannot be written");
        }
    }

    /// Numbers the caller's call stack, in order of first appearance.
    pub fn site(&mut self) -> usize {
        let mut frames = [std::ptr::null_mut(); 32];
        // SAFETY: the length is that of the buffer.
        let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
        let own = library_of(library_of as *const c_void);
        let frames = &frames[..count as usize];
        let depth = frames.iter().take_while(|&&at| library_of(at) == own).count() + SITE_FRAMES;
        let site: Vec<usize> = frames.iter().take(depth).map(|at| at.addr()).collect();
        self.sites.iter().position(|known| *known == site).unwrap_or_else(|| {
            self.sites.push(site);
            self.sites.len() - 1
        })
    }
}

fn library_of(address: *const c_void) -> usize {
    // SAFETY: zeros are a valid `Dl_info`, and `dladdr` does not read through the address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        info.dli_fbase.addr()
    }
}
