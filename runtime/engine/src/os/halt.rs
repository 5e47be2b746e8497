//! Why a process leaves its job early.

use std::any::Any;

use hetrun_core::Error;

use super::stdio;

/// Why a rank leaves the job early.
#[derive(Debug)]
pub enum Halt {
    /// The user has been told all there is to tell, and every rank exits with this status.
    Exit(u8),
    /// The master has yet to report this.
    Error(Error),
}

impl Halt {
    /// Prints the cause, if there is one, and returns the exit status.
    pub(crate) fn report(self) -> u8 {
        match self {
            Self::Exit(code) => code,
            Self::Error(error) => {
                stdio::error(&error.to_string());
                error.code()
            }
        }
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// A panic as one line.
pub(crate) fn describe_panic(panic: &std::panic::PanicHookInfo<'_>) -> String {
    let place = panic.location().map_or(String::new(), |place| format!(" at {place}"));
    format!("panicked{place}: {}", describe_payload(panic.payload()))
}

/// The error for a panic in hetrun's own code, which has been caught with this `payload`.
pub fn defect(payload: Box<dyn Any + Send>) -> Error {
    Error::failure(format!("hetrun has a defect: {}", describe_payload(&*payload)))
}

pub(crate) fn describe_payload(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// Ends this process without running exit handlers, which could wait for other ranks.
pub fn exit_now(code: u8) -> ! {
    // SAFETY: nothing runs after this.
    unsafe { libc::_exit(code.into()) }
}

/// The master never hears an exit status from another rank, so any halt there is an error.
pub fn into_error(halt: Halt) -> Error {
    match halt {
        Halt::Error(error) => error,
        Halt::Exit(code) => Error::failure(format!("a rank exited with {code}")),
    }
}
