//! The C interface. `include/hetrun.h` is generated from this crate, comments and all.

#![allow(non_camel_case_types)]

mod abort;
mod array;
mod pointers;
mod reduction;
mod run_time;
mod status;
mod sum;

use std::ffi::{CString, c_char, c_int};
use std::ptr::{null, null_mut};

use hetrun::mpi::ffi::{self, MPI_Comm};
use hetrun::{Error, Runtime};

use self::pointers::{read_pairs, text};

pub use self::abort::*;
pub use self::array::*;
pub use self::reduction::*;
pub use self::status::*;
pub use self::sum::*;

/// The devices of a communicator's ranks, with their threads, compiled kernels and measured rates.
pub struct hetrun_runtime {
    inner: Runtime,
    warnings: Vec<CString>,
}

fn mpi_is_running() -> bool {
    let (mut is_started, mut is_over) = (0, 0);
    // SAFETY: both may be asked at any time, and write one number.
    unsafe {
        ffi::MPI_Initialized(&raw mut is_started);
        ffi::MPI_Finalized(&raw mut is_over);
    }
    is_started != 0 && is_over == 0
}

/// # Safety
///
/// As for `hetrun_open`.
unsafe fn open(
    communicator: Option<MPI_Comm>,
    options: *const *const c_char,
    runtime: *mut *mut hetrun_runtime,
) -> c_int {
    // SAFETY: as the caller promises.
    guard(|| unsafe {
        let options = match runtime.as_mut() {
            Some(runtime) => {
                *runtime = null_mut();
                read_pairs(options)
            }
            None => Err(Error::input("the place for the runtime is a null pointer")),
        };
        let inner = Runtime::on_raw(communicator, options.as_deref().map_err(Error::clone))?;
        *runtime = Box::into_raw(Box::new(hetrun_runtime { inner, warnings: Vec::new() }));
        Ok(())
    })
}

/// Opens the devices of all ranks of `communicator`. All of them call this, and the other functions
/// that take a runtime, together and on the thread that started MPI.
///
/// `options` is null, or a list such as `{"devices=cpu", "checkpoint=saved", NULL}`. If MPI has not
/// been started, pass `MPI_COMM_WORLD`: hetrun then starts it, and finalises it at exit.
///
/// # Safety
///
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetrun_open(
    communicator: MPI_Comm,
    options: *const *const c_char,
    runtime: *mut *mut hetrun_runtime,
) -> c_int {
    // SAFETY: as the caller promises.
    unsafe { open(Some(communicator), options, runtime) }
}

/// As `hetrun_open`, with Fortran's handle of the communicator, or null for the world.
///
/// # Safety
///
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetrun_open_fortran(
    communicator: *const c_int,
    options: *const *const c_char,
    runtime: *mut *mut hetrun_runtime,
) -> c_int {
    // SAFETY: as the caller promises. A handle is converted only while MPI runs.
    unsafe {
        let handle = communicator.as_ref().filter(|_| mpi_is_running());
        open(handle.map(|handle| ffi::RSMPI_Comm_f2c(*handle)), options, runtime)
    }
}

/// Computes `sum`. All ranks get the same code, and the runtime stays usable after an error.
/// The results are written only on success.
///
/// # Safety
///
/// Each pointer, here and in `sum`, is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetrun_run(runtime: *mut hetrun_runtime, sum: *const hetrun_sum) -> c_int {
    // SAFETY: as the caller promises.
    guard(|| unsafe {
        let runtime =
            &mut runtime.as_mut().ok_or(Error::input("the runtime is a null pointer"))?.inner;
        sum::read(sum).map_err(|error| runtime.refuse(error))?.run(runtime)
    })
}

/// For the Fortran module, in place of `hetrun_run` on a rank whose sum is wrong for this `cause`.
///
/// # Safety
///
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetrun_refuse_fortran(
    runtime: *mut hetrun_runtime,
    cause: *const c_char,
) -> c_int {
    // SAFETY: as the caller promises.
    guard(|| unsafe {
        let runtime = runtime.as_mut().ok_or(Error::input("the runtime is a null pointer"))?;
        Err(runtime.inner.refuse(Error::input(text(cause).ok().flatten().unwrap_or_default())))
    })
}

/// Ends the runtime's threads and worker processes, and frees it. Call it before `MPI_Finalize`.
/// Null is passed over.
///
/// # Safety
///
/// `runtime` is null, or open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetrun_close(runtime: *mut hetrun_runtime) {
    guard(|| {
        // SAFETY: `open` made it with a box, and the caller gives it up.
        drop((!runtime.is_null()).then(|| unsafe { Box::from_raw(runtime) }));
        Ok(())
    });
}

/// The warning with this `index`, from 0, or null after the last: a GPU that was left out, say.
/// hetrun prints none of them. It is valid until the runtime is closed. Any rank may call this alone.
///
/// # Safety
///
/// `runtime` is null, or open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetrun_warning(
    runtime: *mut hetrun_runtime,
    index: c_int,
) -> *const c_char {
    // SAFETY: as the caller promises.
    let Some(hetrun_runtime { inner, warnings }) = (unsafe { runtime.as_mut() }) else {
        return null();
    };
    warnings.extend(inner.warnings().iter().skip(warnings.len()).map(|warning| to_c(warning)));
    usize::try_from(index)
        .ok()
        .and_then(|index| warnings.get(index))
        .map_or(null(), |warning| warning.as_ptr())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    #[test]
    fn the_header_is_that_of_this_source() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
        let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
        let (builder, mut text) = (cbindgen::Builder::new().with_config(config), Vec::new());
        builder.with_src(folder.join("src/lib.rs")).generate().unwrap().write(&mut text);
        let header = folder.join("include/hetrun.h");
        if std::env::var_os("HETRUN_WRITE_HEADER").is_some() {
            std::fs::write(&header, &text).unwrap();
        }
        assert!(std::fs::read(header).unwrap() == text, "write it anew: see its first lines");
    }
}
