//! A running worker as its rank sees it, whether it is a process or a thread.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::death::Death;
use super::orders::{Order, Reply};

/// A running worker, as its rank sees it.
pub trait Handle {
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
    fn kill_because(&mut self, death: Death);
    /// Kills the worker without waiting for it.
    fn kill(&self);
    /// Says whether a drop is to wait until the worker has gone, as it does at first.
    fn set_awaited(&mut self, _is_awaited: bool) {}
}

/// Sleeps until one of the workers' `sockets` has news, or for `timeout`. Tells which it was.
pub fn wait_for_any<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> bool {
    let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
    let mut sockets: Vec<PollFd<'_>> = sockets.into_iter().map(watch).collect();
    let timeout = Timespec::try_from(timeout).ok();
    rustix::event::poll(&mut sockets, timeout.as_ref()).is_ok_and(|ready| ready > 0)
}
