//! A wait for all ranks of a library's caller, which an interrupt can end.
//!
//! A collective cannot be cancelled, so none is begun until all ranks are known to be in the call.
//! The master says that it is here, the others answer, and the master gives the verdict. A rank that
//! has not answered may leave at any time, since the master cannot go on without its answer. One
//! that has answered knows that the master is listening, and waits for the verdict.

use hetrun_core::Error;

use super::backoff::Backoff;
use super::frame::{DownFrame, Packet, UpFrame, Word};
use super::link::Link;
use super::world::World;
use crate::os::caller;
use crate::os::halt::into_error;

impl<Up: Packet, Down: Packet> Link<Up, Down> {
    /// Waits until all ranks are here. Fails on all if one is interrupted first, and the link stays usable.
    ///
    /// `place` tells the calls of a program apart. An interrupt may also reach a slow rank, in its
    /// own code, and make it skip the call in which the others were interrupted. So a rank that
    /// comes from another place than they did goes on to their next meeting.
    pub fn meet(&mut self, place: u64) -> Result<(), Error> {
        if self.size == 1 {
            return Ok(());
        }
        loop {
            let verdict = if self.is_master() { self.lead(place) } else { self.follow(place) };
            self.meetings.close();
            if verdict != Ok(Word::Go) {
                // Some word may never be received.
                self.world.iter_mut().for_each(World::keep_communicator);
            }
            match verdict? {
                Word::Cancel(at) if caller::is_interrupted() || at == place => {
                    return Err(caller::interruption());
                }
                Word::Cancel(_) => {}
                Word::Here | Word::Go => return Ok(()),
            }
        }
    }

    fn lead(&mut self, place: u64) -> Result<Word, Error> {
        let (number, backoff) = (self.meetings.number, Backoff::new());
        self.tell_others(&DownFrame::Meeting(number, Word::Here));
        let verdict = loop {
            let pumped = self.pump();
            if let Some(cancellation) = self.meetings.cancellation() {
                break cancellation;
            } else if caller::is_interrupted() {
                break Word::Cancel(place);
            }
            pumped.map_err(into_error)?;
            if self.meetings.count(&Word::Here) == self.size - 1 {
                break Word::Go;
            }
            backoff.sleep();
        };
        self.tell_others(&DownFrame::Meeting(number, verdict.clone()));
        Ok(verdict)
    }

    fn follow(&mut self, place: u64) -> Result<Word, Error> {
        let (number, backoff) = (self.meetings.number, Backoff::new());
        let (mut has_answered, mut has_cancelled) = (false, false);
        loop {
            let pumped = self.pump();
            if let Some(cancellation) = self.meetings.cancellation() {
                return Ok(cancellation);
            }
            pumped.map_err(into_error)?;
            if self.meetings.count(&Word::Go) > 0 {
                return Ok(Word::Go);
            } else if !has_cancelled && caller::is_interrupted() {
                let cancellation = Word::Cancel(place);
                self.tell_master(&UpFrame::Meeting(number, cancellation.clone()));
                if !has_answered {
                    return Ok(cancellation);
                }
                has_cancelled = true;
            } else if !has_answered && self.meetings.count(&Word::Here) > 0 {
                self.tell_master(&UpFrame::Meeting(number, Word::Here));
                has_answered = true;
            }
            backoff.sleep();
        }
    }
}
