//! What travels between the master and another rank: a packet, or a word about the link itself.

use std::collections::BTreeSet;

use hetrun_core::Error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A message that a link carries. The link notes two things in passing, for its own use.
pub trait Packet: Serialize + DeserializeOwned {
    /// The sender's host, if the packet names it.
    fn host(&self) -> Option<&str> {
        None
    }

    /// The stop signal that the sender has got, if the packet tells of one.
    fn signal(&self) -> Option<&str> {
        None
    }
}

/// Word that a rank of a library's caller will make no more calls.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Departure {
    /// The calls that the rank has completed.
    pub(super) calls: u64,
    pub(super) cause: Error,
}

/// What one rank has heard of them.
#[derive(Default)]
pub(super) struct Departures {
    /// The number of the call under way, from 1, if the caller counts its calls.
    pub(super) call: u64,
    pub(super) earliest: Option<Departure>,
    /// On the master, the ranks that have departed or been told.
    pub(super) informed: BTreeSet<usize>,
}

impl Departures {
    pub(super) fn note(&mut self, sender: usize, departure: Departure) {
        self.informed.insert(sender);
        self.earliest.take_if(|earliest| departure.calls < earliest.calls);
        self.earliest.get_or_insert(departure);
    }

    /// Why the call under way cannot be completed, if it cannot.
    pub(super) fn missed(&self) -> Option<Error> {
        self.earliest.as_ref().filter(|it| it.calls < self.call).map(|it| it.cause.clone())
    }
}

/// What a rank says while the ranks meet for a library call.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Word {
    Here,
    /// From the master: all are here.
    Go,
    /// A rank was interrupted at this place in its program.
    Cancel(u64),
}

/// What one rank has heard at those meetings.
#[derive(Default)]
pub(super) struct Meetings {
    /// That of the meeting under way, or of the next.
    pub(super) number: u64,
    /// Words for that meeting and for later ones, each with its meeting's number.
    heard: Vec<(u64, Word)>,
}

impl Meetings {
    pub(super) fn note(&mut self, number: u64, word: Word) {
        self.heard.push((number, word));
    }

    fn words(&self) -> impl Iterator<Item = &Word> {
        self.heard.iter().filter(|(number, _)| *number == self.number).map(|(_, word)| word)
    }

    pub(super) fn count(&self, wanted: &Word) -> usize {
        self.words().filter(|word| *word == wanted).count()
    }

    pub(super) fn cancellation(&self) -> Option<Word> {
        self.words().find(|word| matches!(word, Word::Cancel(_))).cloned()
    }

    pub(super) fn close(&mut self) {
        self.number += 1;
        self.heard.retain(|(number, _)| *number >= self.number);
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum UpFrame<P> {
    Packet(P),
    /// The job cannot go on.
    Failed(Error),
    /// The answer to [`DownFrame::Finish`], and the rank's last frame.
    Bye,
    Departed(Departure),
    /// For the meeting with this number.
    Meeting(u64, Word),
}

#[derive(Serialize, Deserialize)]
pub(super) enum DownFrame<P> {
    Packet(P),
    /// A rank is lost or has failed, so no collective can be relied on to end.
    Abandon,
    /// Exit with this status. The master's last frame.
    Finish(u8),
    Departed(Departure),
    Meeting(u64, Word),
}
