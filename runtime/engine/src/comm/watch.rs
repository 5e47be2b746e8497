//! Heartbeats for the length of one library sum, in a program that `hetrun launch` can start again.
//!
//! Only the master judges. The launch hears of a silent master from the master's own node.

use super::backoff::Backoff;
use super::frame::{Packet, UpFrame};
use super::heartbeat::Heartbeat;
use super::link::Link;

impl<Up: Packet, Down: Packet> Link<Up, Down> {
    /// All ranks call this together. `hosts` has the name of each rank's host.
    pub fn begin_heartbeats(&mut self, timeout_s: f64, hosts: Vec<String>) {
        self.heartbeat = Heartbeat::for_one_sum(self.rank, self.size, timeout_s);
        self.hosts = hosts;
    }

    /// The master calls this straight after its last packet, and each other rank on taking that.
    /// No beat is then left in flight, of which MPI would complain when it is finalised.
    pub fn end_heartbeats(&mut self) {
        if self.is_master() {
            let backoff = Backoff::new();
            self.is_leaving = true;
            while self.loss.is_none() && self.heartbeat.peers().next().is_some() {
                // A loss is recorded, and nothing else can go wrong here.
                let _ = self.pump();
                backoff.sleep();
            }
            self.is_leaving = false;
        } else {
            self.tell_master(&UpFrame::Bye);
        }
        self.heartbeat = Heartbeat::silent(self.size);
    }

    /// On the master: what to say of the ranks that have gone silent, and their hosts.
    pub fn silence(&self) -> Option<(String, Vec<String>)> {
        let hosts = self.lost().iter().map(|rank| self.hosts[*rank].clone());
        Some((self.loss.clone()?, hosts.collect()))
    }
}
