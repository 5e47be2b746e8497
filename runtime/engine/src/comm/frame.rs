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

#[derive(Serialize, Deserialize)]
pub(super) enum UpFrame<P> {
    Packet(P),
    /// The job cannot go on.
    Failed(Error),
    /// The answer to [`DownFrame::Finish`], and the rank's last frame.
    Bye,
}

#[derive(Serialize, Deserialize)]
pub(super) enum DownFrame<P> {
    Packet(P),
    /// A rank is lost or has failed, so no collective can be relied on to end.
    Abandon,
    /// Exit with this status. The master's last frame.
    Finish(u8),
}
