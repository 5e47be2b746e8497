//! How a rank waits. Its child processes can wake it, but MPI cannot, so it must look from time to time.

use std::time::Duration;

use hetrun_engine::comm::backoff::SLEEP_MAX;
use hetrun_engine::protocol::Comm;
use hetrun_engine::worker::handle::Handle;
use hetrun_engine::worker::process::Process;
use rustix::event::{PollFd, PollFlags, Timespec};

const MASTER_SLEEP_MIN: Duration = Duration::from_millis(1);
const RANK_SLEEP_MIN: Duration = Duration::from_micros(100);

/// How long the master may sleep when the ranks have been `quiet` for so long. A free slot then
/// waits for under a hundredth of the time that its task took.
pub(super) fn for_master(comm: &Comm, quiet: Duration) -> Duration {
    if comm.size() > 1 { (quiet / 64).clamp(MASTER_SLEEP_MIN, SLEEP_MAX) } else { SLEEP_MAX }
}

/// The same for another rank, which looks often if a free slot has `waited` for the master.
pub(super) fn for_rank(waited: Option<Duration>) -> Duration {
    waited.map_or(SLEEP_MAX, |waited| (waited / 8).clamp(RANK_SLEEP_MIN, SLEEP_MAX))
}

/// Sleeps until one of the `children` has news, or for `timeout`. Tells for each whether it has.
pub(super) fn until_news<'a>(
    comm: &Comm,
    children: impl Iterator<Item = &'a Process>,
    timeout: Duration,
) -> Vec<bool> {
    let timeout = Timespec::try_from(if comm.has_packets() { Duration::ZERO } else { timeout });
    let mut watched: Vec<_> =
        children.map(|child| PollFd::from_borrowed_fd(child.socket(), PollFlags::IN)).collect();
    let _ = rustix::event::poll(&mut watched, timeout.ok().as_ref());
    watched.iter().map(|socket| !socket.revents().is_empty()).collect()
}
