//! Which MPI this program was built for.

use std::path::PathBuf;

use hetrun_device::mappings::file_of_code;

pub(crate) fn is_built_for_open_mpi() -> bool {
    name().starts_with("Open MPI")
}

/// The name and version of the MPI library that this program uses.
pub(super) fn name() -> String {
    let text = mpi::environment::library_version().unwrap_or_default();
    let words = text.split(['\n', ',']).next().unwrap_or_default().split_whitespace();
    words.filter(|word| *word != "Version:").collect::<Vec<_>>().join(" ")
}

/// The `mpirun` that was installed with that library, where the two lie in `PREFIX/bin` and `PREFIX/lib`.
pub fn own_mpirun() -> Option<PathBuf> {
    let library = file_of_code(mpi::ffi::MPI_Init as *const ())?;
    Some(library.ancestors().nth(2)?.join("bin/mpirun")).filter(|path| path.is_file())
}
