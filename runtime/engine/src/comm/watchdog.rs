//! Deadlines for `MPI_Init` and `MPI_Finalize`, which wait for every rank and send no heartbeats.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::os::clock::Clock;
use crate::os::halt::exit_now;

const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// Ends this process unless it is dropped in time. Time for which the job is suspended does not count.
pub(super) struct Watchdog {
    _alive: mpsc::Sender<()>,
}

impl Watchdog {
    /// After `timeout_s`, the process exits with the status that `explain` returns.
    pub(super) fn start(timeout_s: f64, explain: impl FnOnce() -> u8 + Send + 'static) -> Self {
        let (alive, dropped) = mpsc::channel();
        // A process that cannot start a thread has greater troubles, and will report those.
        let _ = std::thread::Builder::new().spawn(move || {
            let mut clock = Clock::start();
            while dropped.recv_timeout(LOOK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if clock.now_s() > timeout_s {
                    exit_now(explain());
                }
            }
        });
        Self { _alive: alive }
    }
}

/// Has the kernel send this process a SIGCONT once a second from now on.
///
/// A rank that is stopped after `MPI_Finalize` is watched by no other, yet `mpirun` waits for it.
pub(super) fn keep_awake_until_exit() {
    let second = libc::timespec { tv_sec: 1, tv_nsec: 0 };
    let times = libc::itimerspec { it_interval: second, it_value: second };
    // SAFETY: zeros are a valid `sigevent`. The calls only read and write these locals, and the timer
    // is set only if it was created.
    unsafe {
        let (mut event, mut timer) = (std::mem::zeroed::<libc::sigevent>(), std::ptr::null_mut());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
        if libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer) == 0 {
            libc::timer_settime(timer, 0, &raw const times, std::ptr::null_mut());
        }
    }
}
