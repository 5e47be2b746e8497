//! The link inside someone else's program. It has no heartbeats, and never ends the job.
//!
//! All ranks call each method here together.

use hetrun_core::{Error, Join};
use mpi::ffi::MPI_Comm;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame::Packet;
use super::heartbeat::Heartbeat;
use super::launcher;
use super::link::Link;
use super::operation::toggle_order;
use super::world::World;
use crate::os::codec::{decode, encode};
use crate::os::halt::into_error;

/// The most bytes that one step of a gather moves, unless there are very many ranks.
const GATHER_BYTES: usize = 16 << 20;

impl<Up: Packet, Down: Packet> Link<Up, Down> {
    /// On a duplicate of `communicator`, or of the world. Without MPI or a launcher, on nothing.
    pub fn for_library(communicator: Option<MPI_Comm>) -> Result<Self, Error> {
        let is_started = World::is_started()?;
        if !is_started && !launcher::needs_mpi() {
            return launcher::mismatch(1).map_or(Ok(Self::new(None, Heartbeat::silent(1))), Err);
        }
        if !is_started {
            World::start_until_exit();
        }
        let world = World::duplicate(communicator.filter(|_| is_started))?;
        let size = world.size();
        match launcher::mismatch(size).filter(|_| !is_started) {
            Some(error) => Err(error),
            None => Ok(Self::new(Some(world), Heartbeat::silent(size))),
        }
    }

    /// Joins the `values` of all ranks, which have the same length.
    pub fn all_reduce(&mut self, mut values: Vec<f64>, join: Join) -> Result<Vec<f64>, Error> {
        let Some(world) = &self.world else {
            return Ok(values);
        };
        toggle_order(&mut values, join);
        let joined = vec![0.0; values.len()];
        let pending = world.reduce([values, joined], join, true);
        let [_, mut joined] = self.complete(pending).map_err(into_error)?;
        toggle_order(&mut joined, join);
        Ok(joined)
    }

    /// Puts each rank's `own` bytes, which have these `lengths`, one after the other into `all`.
    pub fn all_gather(
        &mut self,
        own: &[u8],
        lengths: &[usize],
        mut all: Option<&mut [u8]>,
    ) -> Result<(), Error> {
        let step =
            (GATHER_BYTES / lengths.iter().filter(|length| **length > 0).count().max(1)).max(4096);
        for done in (0..lengths.iter().copied().max().unwrap_or(0)).step_by(step) {
            let counts: Vec<usize> =
                lengths.iter().map(|length| length.saturating_sub(done).min(step)).collect();
            let mut received = own[done.min(own.len())..][..counts[self.rank]].to_vec();
            if let Some(world) = &self.world {
                let (pending, _layout) = world.all_gather(received, &counts);
                [_, received] = self.complete(pending).map_err(into_error)?;
            }
            let (mut from, mut start) = (0, 0);
            for (count, length) in counts.iter().zip(lengths) {
                if let Some(all) = all.as_deref_mut().filter(|_| *count > 0) {
                    all[start + done..][..*count].copy_from_slice(&received[from..][..*count]);
                }
                (from, start) = (from + count, start + length);
            }
        }
        Ok(())
    }

    /// The bytes of each rank, which may be none.
    fn exchange_bytes(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let mut lengths = vec![0.0; self.size];
        lengths[self.rank] = own.len() as f64;
        let lengths: Vec<usize> = self
            .all_reduce(lengths, Join::AddFloats)?
            .iter()
            .map(|length| *length as usize)
            .collect();
        let mut all = vec![0; lengths.iter().sum()];
        self.all_gather(own, &lengths, Some(&mut all))?;
        let mut rest = &all[..];
        Ok(lengths
            .iter()
            .map(|length| rest.split_off(..*length).unwrap_or_default().into())
            .collect())
    }

    /// Every rank's value.
    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<Vec<T>, Error> {
        self.exchange_bytes(&encode(own))?.iter().map(|bytes| read(bytes)).collect()
    }

    /// The value of the first rank that has one, which some rank must.
    pub fn announce<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Option<T>,
    ) -> Result<T, Error> {
        let all = self.exchange_bytes(&own.as_ref().map_or(Vec::new(), encode))?;
        read(all.iter().find(|bytes| !bytes.is_empty()).expect("one rank has a value"))
    }

    /// This rank's own `outcome` if all have succeeded, and else the first rank's error.
    pub fn agree<T>(&mut self, outcome: Result<T, Error>) -> Result<T, Error> {
        let failures = self.all_reduce(vec![outcome.is_err().into()], Join::AddFloats)?[0];
        if failures == 0.0 {
            return outcome;
        }
        let is_everywhere = failures == self.size as f64;
        let own =
            outcome.err().map(|error| if is_everywhere { error } else { error.at(self.place()) });
        Err(self.announce(own)?)
    }
}

fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    decode(bytes).map_err(|cause| {
        Error::input(format!("the ranks have different versions of hetrun ({cause})"))
    })
}
