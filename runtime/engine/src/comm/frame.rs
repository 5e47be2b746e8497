//! What travels between the master and another rank: a packet, or a word about the link itself.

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

/// Word that a rank of a library's caller has failed between two calls, and will make no more.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Departure {
    /// The calls that the rank has completed.
    pub(super) calls: u64,
    pub(super) cause: Error,
}

#[derive(Serialize, Deserialize)]
pub(super) enum UpFrame<P> {
    Packet(P),
    /// The job cannot go on.
    Failed(Error),
    /// The answer to [`DownFrame::Finish`], and the rank's last frame.
    Bye,
    Departed(Departure),
}

#[derive(Serialize, Deserialize)]
pub(super) enum DownFrame<P> {
    Packet(P),
    /// A rank is lost or has failed, so no collective can be relied on to end.
    Abandon,
    /// Exit with this status. The master's last frame.
    Finish(u8),
    Departed(Departure),
}
