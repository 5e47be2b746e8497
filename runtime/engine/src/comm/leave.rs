//! How a rank leaves the job: in order if all ranks can, and else by force.

use hetrun_core::Error;

use super::backoff::Backoff;
use super::frame::{DownFrame, Packet, UpFrame};
use super::link::Link;
use super::watchdog::{Watchdog, keep_awake_until_exit};
use super::world::{World, abort};
use crate::job::attempt::status_after_loss;
use crate::os::halt::{Halt, exit_now};
use crate::os::{stdio, tee, unfinished};

/// `MPI_Finalize` gets twice the heartbeat timeout, and this many seconds at least.
const FINALISE_TIMEOUT_MIN_S: f64 = 10.0;

impl<Up: Packet, Down: Packet> Link<Up, Down> {
    /// On a rank other than the master: ends the job with `error`, and returns the exit status.
    pub(crate) fn fail(&mut self, error: Error) -> u8 {
        self.tell_master(&UpFrame::Failed(error));
        self.await_finish()
    }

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
            (FINALISE_TIMEOUT_MIN_S.max(2.0 * self.heartbeat.timeout_s), self.is_master());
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
            self.tell_others(&DownFrame::Finish(code));
        } else {
            self.tell_master(&UpFrame::Bye);
        }
        self.is_leaving = true;
        let backoff = Backoff::new();
        while self.heartbeat.peers().next().is_some()
            || !self.world.as_mut().is_none_or(World::flush)
        {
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
        tee::finish(|| false);
        exit_now(code)
    }
}
