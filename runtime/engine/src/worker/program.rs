//! Finds the program that a library call starts as its workers.
//!
//! A shared `libhetrun` has a small program beside it. Where hetrun is linked into the caller's own
//! executable, as in Rust, nothing need be installed: that executable is started again, and becomes
//! a worker before any of the caller's code has run.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use hetrun_core::Error;

use super::sources::serve_if_worker;
use crate::os::proc;

/// The places of the small program, from the library's folder: as installed, and as built.
const PLACES: [&str; 2] = ["hetrun/hetrun-worker", "hetrun-worker"];

/// The loader calls this before `main`, and before the constructors of C++, whose priorities begin at 101.
#[used]
// SAFETY: the section holds pointers to functions, which may ignore their arguments. In any process
// but a worker, this one only reads a variable.
#[unsafe(link_section = ".init_array.00100")]
static BEFORE_MAIN: extern "C" fn() = serve_if_worker;

/// The program, held open, so that a job keeps its version when a new one is installed.
pub struct WorkerProgram(File);

impl WorkerProgram {
    pub fn find() -> Result<Self, Error> {
        // This use of the static also makes a linker take it from an archive.
        let code = *std::hint::black_box(&BEFORE_MAIN) as usize;
        // SAFETY: this only reads a number that the kernel gave the process.
        let entry = unsafe { libc::getauxval(libc::AT_ENTRY) } as usize;
        let [holder, executable] = [code, entry].map(|at| proc::file_mapped_at(at, "r-xp"));
        let library = holder.filter(|name| Some(name) != executable.as_ref()).map(PathBuf::from);
        let places = match library.as_deref().and_then(Path::parent) {
            Some(folder) => PLACES.map(|place| folder.join(place)).to_vec(),
            None => vec!["/proc/self/exe".into()],
        };
        let found = places.iter().find(|path| path.exists()).unwrap_or(&places[0]);
        File::open(found).map(Self).map_err(|cause| {
            Error::failure(format!(
                "a sum from source needs the program {}, which is installed with libhetrun: {cause}",
                found.display()
            ))
        })
    }

    pub(super) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}
