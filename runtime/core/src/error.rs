//! The one error type of all of hetrun's crates.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The exit status of a job that has saved its work and stopped: `EX_TEMPFAIL` of `sysexits.h`.
pub const STOPPED: u8 = 75;

/// What kind of thing went wrong, which decides what hetrun does about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The usage or the input was bad, so the same call would fail again.
    Input,
    /// A device can never run this kernel, as when the source does not compile for it.
    Unsupported,
    /// A device has too little free memory. The device itself is sound.
    OutOfMemory,
    /// A GPU's context is lost, as after an illegal address. Only a new process can use the GPU.
    DeviceFault,
    /// A round's result shows that its state was bad, as a loss of NaN does.
    Diverged,
    /// The work is saved, and the same call continues it.
    Stopped,
    /// Anything else. Another try may go better.
    Failure,
    /// The caller has interrupted a library call, as with Ctrl-C in Python.
    Interrupted,
}

/// A message for the user, and the kind of failure that it tells of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Bad usage or input, which exits with 2. Name the file, the line and the cause.
    pub fn input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    /// A job that failed through no fault of its input, which exits with 1.
    pub fn failure(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failure, message)
    }

    /// A failure from `App::next_round`, which shows that the round's state was bad, as a loss of
    /// NaN does. The checkpoint then keeps only an earlier state.
    pub fn diverged(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Diverged, message)
    }

    /// A device that can never run the kernel, and so is left out of the job.
    #[doc(hidden)]
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether a library call has saved its work and stopped, so that the same call continues it.
    pub fn is_stop(&self) -> bool {
        self.kind == ErrorKind::Stopped
    }

    /// Whether the usage or the input was bad, so that the same call would fail again.
    pub fn is_input(&self) -> bool {
        self.kind == ErrorKind::Input
    }

    /// The exit status of a job that ends with this error.
    #[doc(hidden)]
    pub fn code(&self) -> u8 {
        match self.kind {
            ErrorKind::Input => 2,
            ErrorKind::Stopped => STOPPED,
            _ => 1,
        }
    }

    /// Puts `place` and a colon before the message.
    #[doc(hidden)]
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// The same message, as another kind.
    #[doc(hidden)]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Turns an error of the system into a failure that says what could not be done.
pub fn cannot<E: fmt::Display>(action: &str) -> impl Fn(E) -> Error {
    move |cause| Error::failure(format!("cannot {action}: {cause}"))
}
