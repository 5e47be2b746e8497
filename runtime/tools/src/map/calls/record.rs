//! What has become of tasks, as bytes that pass unchanged from a worker to all ranks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use hetrun_core::Error;
use hetrun_engine::protocol::Comm;
use serde::{Deserialize, Serialize};

/// The row, the kind, the seconds and the length.
const HEADER_BYTES: usize = 4 + 1 + 4 + 8;

/// How a task has ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// The bytes are its result.
    Returned,
    /// The bytes are its exception.
    Raised,
    /// It has ended its process, or has tried to. The bytes are a text that says how.
    Died,
    /// The same, after it has run for too long.
    TimedOut,
}

impl Kind {
    /// In the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Returned, Self::Raised, Self::Died, Self::TimedOut];
}

/// The end of one task.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record<'a> {
    /// The task's number.
    pub row: u32,
    /// How it has ended.
    pub kind: Kind,
    /// How long it ran.
    pub seconds: f32,
    /// See [`Kind`].
    pub bytes: &'a [u8],
}

impl<'a> Record<'a> {
    /// What goes before its bytes.
    pub(super) fn header(&self) -> [u8; HEADER_BYTES] {
        let mut header = [self.kind as u8; HEADER_BYTES];
        header[..4].copy_from_slice(&self.row.to_le_bytes());
        header[5..9].copy_from_slice(&self.seconds.to_le_bytes());
        header[9..].copy_from_slice(&(self.bytes.len() as u64).to_le_bytes());
        header
    }

    fn split_off(rest: &mut &'a [u8]) -> Option<Self> {
        let header = rest.split_off(..HEADER_BYTES)?;
        Some(Self {
            row: u32::from_le_bytes(*header.first_chunk()?),
            kind: *Kind::ALL.get(usize::from(header[4]))?,
            seconds: f32::from_le_bytes(*header[5..].first_chunk()?),
            bytes: rest.split_off(..u64::from_le_bytes(*header.last_chunk()?) as usize)?,
        })
    }
}

/// Records, one after the other.
#[derive(Default)]
pub struct Records(Vec<u8>);

impl Records {
    /// In the order in which they were added.
    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        Self::parse(&self.0)
    }

    fn parse(mut bytes: &[u8]) -> impl Iterator<Item = Record<'_>> {
        std::iter::from_fn(move || Record::split_off(&mut bytes))
    }

    pub(super) fn push(&mut self, record: Record<'_>) {
        self.0.extend_from_slice(&record.header());
        self.0.extend_from_slice(record.bytes);
    }

    /// Adds those in this `part` of a worker's file, and returns them.
    pub(super) fn read(
        &mut self,
        file: &File,
        part: Range<u64>,
    ) -> io::Result<impl Iterator<Item = Record<'_>>> {
        let (start, bytes) = (self.0.len(), (part.end - part.start) as usize);
        self.0.try_reserve(bytes)?;
        self.0.resize(start + bytes, 0);
        file.read_exact_at(&mut self.0[start..], part.start)?;
        Ok(Self::parse(&self.0[start..]))
    }

    pub(super) fn join_those_of_all_ranks(self, comm: &mut Comm) -> Result<Self, Error> {
        if comm.size() == 1 {
            return Ok(self);
        }
        let lengths = comm.exchange(&self.0.len())?;
        let (mut all, bytes) = (Vec::new(), lengths.iter().sum());
        let room = all.try_reserve_exact(bytes);
        comm.agree(room.map_err(hetrun_core::cannot("hold the results of all tasks")))?;
        all.resize(bytes, 0);
        comm.all_gather(&self.0, &lengths, Some(&mut all)).map(|()| Self(all))
    }
}
