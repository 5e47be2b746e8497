//! Finds the program that a library call starts as its workers.
//!
//! A shared `libhetrun` has a small program beside it. Where hetrun is linked into the caller's own
//! executable, as in Rust, nothing need be installed: that executable is started again, and becomes
//! a worker before any of the caller's code has run.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use hetrun_core::{Error, cannot};
use hetrun_device::mappings::file_mapped_at;

use super::sources::serve_if_worker;
use crate::os::files::off_stdio;

/// The places of the small program, from the library's folder: as installed, and as built.
const PLACES: [&str; 2] = ["hetrun/hetrun-worker", "hetrun-worker"];

/// The loader calls this before `main`, and before the constructors of C++, whose priorities begin at 101.
#[used]
// SAFETY: the section holds pointers to functions, which may ignore their arguments. In any process
// but a worker, this one only reads a variable.
#[unsafe(link_section = ".init_array.00100")]
static BEFORE_MAIN: extern "C" fn() = serve_if_worker;

/// The program, held open, so that a job keeps its version when a new one is installed.
pub struct WorkerProgram(OwnedFd);

impl WorkerProgram {
    pub fn find() -> Result<Self, Error> {
        // This use of the static also makes a linker take it from an archive.
        let code = *std::hint::black_box(&BEFORE_MAIN) as usize;
        // SAFETY: this only reads a number that the kernel gave the process.
        let entry = unsafe { libc::getauxval(libc::AT_ENTRY) } as usize;
        let [holder, executable] = [code, entry].map(|at| file_mapped_at(at, "r-xp"));
        let path = match holder.filter(|name| Some(name) != executable.as_ref()) {
            Some(library) => beside(Path::new(&library))?,
            // `/proc/self/exe` outlasts the file, but leads to the loader if a user has started that by name.
            None => executable
                .filter(|name| !name.ends_with(" (deleted)"))
                .unwrap_or("/proc/self/exe".into())
                .into(),
        };
        Self::open(&path)
    }

    /// The `hetrun` command beside this library, whose workers run the built-in apps.
    pub fn command() -> Result<&'static Self, Error> {
        static FOUND: OnceLock<WorkerProgram> = OnceLock::new();
        if let Some(found) = FOUND.get() {
            return Ok(found);
        }
        let library = file_mapped_at(BEFORE_MAIN as usize, "r-xp").unwrap_or_default();
        let found = Self::open(&Path::new(&library).with_file_name("hetrun"))?;
        Ok(FOUND.get_or_init(|| found))
    }

    fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).and_then(|file| off_stdio(file.into()));
        file.map(Self).map_err(cannot(&format!("open {}", path.display())))
    }

    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

fn beside(library: &Path) -> Result<PathBuf, Error> {
    let places = PLACES.map(|place| library.with_file_name(place));
    places.iter().find(|path| path.exists()).cloned().ok_or_else(|| {
        Error::failure(format!(
            "a sum from source needs the program {}, which is missing; copy it from the folder lib/hetrun of an installed hetrun",
            places[0].display()
        ))
    })
}
