//! How a rank leaves the job: in order if all ranks can, and else by force.

use super::backoff::Backoff;
use super::link::Comm;
use super::watchdog::{Watchdog, keep_awake_until_exit};
use super::world::{World, abort};
use crate::job::attempt::Attempt;
use crate::os::halt::{Halt, exit_now};
use crate::os::{stdio, unfinished};
use crate::protocol::{Down, Up};

/// `MPI_Finalize` gets twice the heartbeat timeout, and this many seconds at least.
const FINALISE_TIMEOUT_MIN_S: f64 = 10.0;

/// The exit status of a job that has lost a rank. Before the job has a `status.json`, only this
/// tells `hetrun launch` that another start may succeed.
pub(crate) fn status_after_loss() -> u8 {
    if Attempt::is_given() { 69 } else { 1 }
}

impl Comm {
    /// Waits for the master's last packet, and returns the status in it.
    pub(crate) fn await_finish(&mut self) -> u8 {
        loop {
            if let Err(Halt::Exit(code)) = self.wait(|_| None::<()>) {
                return code;
            }
        }
    }

    /// Leaves the job. The master tells every rank `code`, and waits until each has heard it: a
    /// packet still in flight would make MPI complain.
    pub(crate) fn finish(&mut self, code: u8) {
        if self.world.is_none() {
            return;
        }
        self.abort_if_broken(code);
        keep_awake_until_exit();
        let (timeout_s, is_master) =
            (FINALISE_TIMEOUT_MIN_S.max(2.0 * self.pulse.timeout_s), self.is_master());
        // The master explains before another rank's exit has it killed.
        let _watchdog = Watchdog::start(timeout_s + if is_master { 0.0 } else { 2.0 }, move || {
            if is_master {
                stdio::warning(&format!(
                    "the job is over, but MPI has not shut down in {timeout_s} s; a rank does not answer"
                ));
            }
            code
        });
        if is_master {
            (1..self.size).for_each(|rank| self.send_down(rank, Down::Finish(code)));
        } else {
            self.send_up(Up::Bye);
        }
        self.is_leaving = true;
        let backoff = Backoff::new();
        while self.pulse.peers().next().is_some() || !self.world.as_mut().is_none_or(World::flush) {
            backoff.sleep();
            // Only the first cause counts, and that has been reported.
            let _ = self.pump();
            self.abort_if_broken(code);
        }
        self.world.take().into_iter().for_each(World::finish);
    }

    fn abort_if_broken(&self, code: u8) {
        match (&self.loss, code) {
            (Some(loss), 0) => {
                stdio::warning(&format!("{loss}, but its part of the work was done"));
                abort(0)
            }
            (Some(_), 1) => abort(status_after_loss()),
            _ if self.is_broken => abort(code),
            _ => {}
        }
    }

    /// Ends the job from the master, without waiting for a thread that still runs the app's code.
    pub(crate) fn exit(&mut self, outcome: Result<(), Halt>) -> ! {
        unfinished::remove_unfinished();
        let code = outcome.map_or_else(Halt::report, |()| 0);
        self.finish(code);
        exit_now(code)
    }
}
