//! The worker: what does the risky work, so that its rank survives it.
//!
//! A rank starts the same program again with the same arguments. That child runs [`child`], and
//! the rank drives it through a [`Process`]. A short-lived child of the same kind asks the GPU
//! drivers what they have, so that no rank ever loads them.
//!
//! Linked into someone else's program, the worker is a thread, since its kernel lies in the caller's
//! memory. Both kinds run [`serve`], and both are a [`Handle`] to their agent.

pub(crate) mod channel;
pub(crate) mod child;
pub(crate) mod death;
pub(crate) mod family;
pub(crate) mod logs;
mod process;
pub(crate) mod serve;
pub(crate) mod stop_signals;
mod sums;
pub(crate) mod thread;

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use hetrun_core::Layout;
use hetrun_core::timeline::{Activity, Span};
use hetrun_device::{DeviceSpec, Inventory, Scope};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};

use self::death::Death;
pub(crate) use self::process::{Process, WorkerSpec};
use crate::exec::Program;
use crate::local_output::Slots;

/// A compiler's log is cut to this, so that it fits one message.
const CAUSE_CHARS_MAX: usize = 8000;

/// A running worker, as its rank sees it.
pub(crate) trait Handle {
    /// The process that it runs in.
    fn pid(&self) -> u32;
    /// Becomes readable when [`Self::poll`] has something to say.
    fn socket(&self) -> BorrowedFd<'_>;
    /// Sends an order. If the worker has gone, [`Self::poll`] will say why.
    fn order(&self, order: &Order, files: &[BorrowedFd<'_>]);
    /// The worker's reply if one has come, or why it has died. By then it has let go of its
    /// device and its memory, so that its successor may have them.
    fn poll(&mut self) -> Result<Option<Reply>, Death>;
    /// Kills the worker, and has [`Self::poll`] give this as the reason.
    fn condemn(&mut self, death: Death);
    /// Kills the worker without waiting for it.
    fn kill(&self);
}

/// Sleeps until one of the workers' `sockets` has news, or for `timeout`. Tells which it was.
pub(crate) fn wait_for_any<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> bool {
    let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
    let mut sockets: Vec<PollFd<'_>> = sockets.into_iter().map(watch).collect();
    let timeout = Timespec::try_from(timeout).ok();
    rustix::event::poll(&mut sockets, timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

/// Set in a child, to the process ID of its rank.
const PARENT_VARIABLE: &str = "HETRUN_WORKER_OF";

/// From a rank to its child, which answers each with one [`Reply`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// List the GPUs, and exit.
    Probe { scope: Scope, needs_compiler: bool },
    /// Open the device. The input, the gauges and any store come with this. The first round follows,
    /// and one answer serves for both.
    Start(Box<DeviceSpec>),
    /// Begin a round, whose state and sums come with this. Only the first is answered.
    Round(Layout),
    /// Add these units to the partial. With `slots`, drop that first and begin a new one there.
    Compute { units: Range<u64>, slots: Option<Slots> },
    /// Complete the partial in its target slot.
    HandOver,
    /// Start a user's program, as its keeper. This is answered twice: at its start and its end.
    Run(Box<Program>),
    /// End that program, if it still runs, and kill it after this long. This is not answered.
    EndProgram(std::time::Duration),
}

/// From a child to its rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Inventory(Inventory),
    Done,
    /// The same under `--trace`, with the chunks and copies of the order.
    Traced(Vec<(Activity, Span)>),
    /// The program runs, with this process ID.
    Running(u32),
    /// It could not be started, for this reason.
    Unstartable(String),
    /// It has ended, and so has all that it started. Unless it succeeded, this is why.
    Ended(Option<String>),
    /// The child's last words.
    Failed(String),
    /// The last words of one whose successor would fare no better.
    Unfit(String),
}

impl From<hetrun_core::Error> for Reply {
    fn from(error: hetrun_core::Error) -> Self {
        let cause = error.to_string().chars().take(CAUSE_CHARS_MAX).collect();
        match error.kind() {
            hetrun_core::ErrorKind::Unsupported => Self::Unfit(cause),
            _ => Self::Failed(cause),
        }
    }
}
