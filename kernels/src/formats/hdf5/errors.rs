//! Puts the HDF5 crate's errors in the user's terms.

use std::fmt::Display;

use hdf5_pure::FormatError;
use hetrun::Error;

pub fn unreadable(cause: impl Display) -> Error {
    let cause = cause.to_string().replace("HDF5 format error: ", "");
    Error::input(format!("this HDF5 file is damaged, cut off or of an unusual kind ({cause})"))
}

pub fn explain(cause: hdf5_pure::Error) -> Error {
    match cause {
        hdf5_pure::Error::FileMarkedInUse(_) => Error::input(
            "a program is writing it, or has ended without closing it; once none is, run h5clear -s on it",
        ),
        hdf5_pure::Error::Format(FormatError::InvalidLayoutVersion(5)) => Error::input(
            "the dataset is compressed in the layout that is new in HDF5 2.0, which hetrun does not \
             read; write it without libver=\"latest\", or with libver=(\"v114\", \"v114\")",
        ),
        hdf5_pure::Error::Format(FormatError::UnsupportedFilter(number)) => Error::input(format!(
            "the dataset is compressed with filter {number}, which hetrun does not know; write it with gzip"
        )),
        cause => unreadable(cause),
    }
}
