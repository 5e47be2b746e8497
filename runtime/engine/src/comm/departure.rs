//! Keeps the ranks of a library's caller from waiting for a rank that will make no more calls.
//!
//! A rank that departs tells the master how many calls it has completed, and waits for no answer. No
//! later call can be completed without the master, which then fails it, and tells the others.
//!
//! MPI may give a frame that nobody has received to the next communicator with the same ID, and UCX
//! complains of one at exit. So the master waits a moment for the others' frames, sends its own only
//! to ranks that are still there, and never frees the communicator if it has had to.

use std::time::{Duration, Instant};

use hetrun_core::Error;

use super::backoff::Backoff;
use super::frame::{Departure, DownFrame, Packet, UpFrame};
use super::link::Link;
use super::world::World;
use crate::os::codec::encode;

/// How long a master that departs waits for the other ranks to do so too.
const LINGER: Duration = Duration::from_millis(200);

impl<Up: Packet, Down: Packet> Link<Up, Down> {
    /// Begins a library's call with this `number`, from 1. Fails if the call cannot be made.
    pub fn begin_call(&mut self, number: u64) -> Result<(), Error> {
        (self.departures.call, self.signal) = (number, None);
        if self.world.is_some() {
            World::is_started()?;
            World::check_thread()?;
        }
        self.check_departures()
    }

    /// Has any call of the other ranks after the first so many `calls` fail with this `cause`.
    pub fn depart(&mut self, calls: u64, cause: Error) {
        if self.size == 1 || World::is_started().and_then(|_| World::check_thread()).is_err() {
            return;
        }
        let own = Departure { calls, cause: cause.at(self.place()) };
        let _ = self.pump();
        if self.is_master() {
            self.departures.note(0, own);
            let (started, backoff) = (Instant::now(), Backoff::new());
            while self.departures.informed.len() < self.size && started.elapsed() < LINGER {
                backoff.sleep();
                let _ = self.pump();
            }
            self.pass_departure_on();
        } else if self.departures.earliest.is_none() {
            self.tell_master(&UpFrame::Departed(own.clone()));
            self.departures.note(self.rank, own);
        }
    }

    /// Fails if a rank has departed before the call under way.
    pub(super) fn check_departures(&mut self) -> Result<(), Error> {
        let Some(cause) = self.departures.missed() else { return Ok(()) };
        if self.is_master() {
            self.pass_departure_on();
        }
        Err(cause)
    }

    fn pass_departure_on(&mut self) {
        let (Some(world), Some(departure)) = (&mut self.world, &self.departures.earliest) else {
            return;
        };
        for rank in (1..self.size).filter(|rank| self.departures.informed.insert(*rank)) {
            world.send(rank, encode(&DownFrame::<Down>::Departed(departure.clone())));
            world.keep_communicator();
        }
    }
}
