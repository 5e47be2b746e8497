//! Which MPI this program was built for.

pub(crate) fn is_built_for_open_mpi() -> bool {
    name().starts_with("Open MPI")
}

/// The name and version of the MPI library that this program uses.
pub(super) fn name() -> String {
    let text = mpi::environment::library_version().unwrap_or_default();
    let words = text.split(['\n', ',']).next().unwrap_or_default().split_whitespace();
    words.filter(|word| *word != "Version:").collect::<Vec<_>>().join(" ")
}
