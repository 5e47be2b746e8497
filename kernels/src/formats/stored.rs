//! Bytes that can be read in any order: a part of a user's file, or a copy of a stream.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use hetrun::{Error, Extent, cannot_spool, spool_file};

use super::text::describe;

/// More than this is kept on the disk.
const MEMORY_BYTES_MAX: usize = 8 << 20;
const PIECE_BYTES: u64 = 1 << 20;

enum Place {
    Memory(Vec<u8>),
    /// A user's file has a name.
    Disk(Arc<File>, Option<PathBuf>),
}

/// As a reader, each clone has its own position.
#[derive(Clone)]
pub struct Stored {
    place: Arc<Place>,
    bytes: Range<usize>,
    position: usize,
}

impl Stored {
    /// The first `bytes` of a regular file.
    pub fn of_file(file: File, path: Option<PathBuf>, bytes: usize) -> Self {
        Self { place: Arc::new(Place::Disk(file.into(), path)), bytes: 0..bytes, position: 0 }
    }

    /// All that is left of `stream`.
    pub fn copy_of(mut stream: impl Read) -> Result<Self, Error> {
        let (mut spool, mut piece) = (Spool::default(), Vec::new());
        while stream.by_ref().take(PIECE_BYTES).read_to_end(&mut piece).map_err(describe)? > 0 {
            spool.add(&piece)?;
            piece.clear();
        }
        Ok(spool.finish())
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// So many `bytes` from `start` on, or as many as there are.
    pub fn part(&self, start: usize, bytes: usize) -> Self {
        let start = self.bytes.start + start.min(self.len());
        let bytes = start..start + bytes.min(self.bytes.end - start);
        Self { place: Arc::clone(&self.place), bytes, position: 0 }
    }

    pub fn read_at(&self, start: usize, buffer: &mut [u8]) -> io::Result<()> {
        let part = self.part(start, buffer.len()).bytes;
        match &*self.place {
            _ if part.len() < buffer.len() => Err(io::Error::other("it is cut off")),
            Place::Disk(file, _) => file.read_exact_at(buffer, part.start as u64),
            Place::Memory(bytes) => {
                buffer.copy_from_slice(&bytes[part]);
                Ok(())
            }
        }
    }

    /// Where the bytes are on the disk, if they are many and can be mapped as numbers.
    pub fn extent(&self) -> Option<Extent> {
        let Place::Disk(file, path) = &*self.place else { return None };
        let is_aligned = self.bytes.start.is_multiple_of(align_of::<f64>());
        let extent =
            Extent { file: Arc::clone(file), path: path.clone(), bytes: self.bytes.clone() };
        Some(extent).filter(|_| is_aligned && self.len() > MEMORY_BYTES_MAX)
    }
}

impl Read for Stored {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.part(self.position, buffer.len()).len();
        self.read_at(self.position, &mut buffer[..length])?;
        self.position += length;
        Ok(length)
    }
}

impl Seek for Stored {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position as usize),
            SeekFrom::Current(step) => self.position.checked_add_signed(step as isize),
            SeekFrom::End(step) => self.len().checked_add_signed(step as isize),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position as u64)
    }
}

/// Gathers bytes in memory, and in a temporary file once they are many.
#[derive(Default)]
pub struct Spool {
    memory: Vec<u8>,
    file: Option<File>,
    bytes: usize,
}

impl Spool {
    pub fn add(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.bytes += bytes.len();
        if self.bytes <= MEMORY_BYTES_MAX {
            self.memory.extend(bytes);
            return Ok(());
        }
        let file = self.file.take().map_or_else(spool_file, Ok).map_err(cannot_spool)?;
        let (file, earlier) = (self.file.insert(file), std::mem::take(&mut self.memory));
        file.write_all(&earlier).and_then(|()| file.write_all(bytes)).map_err(cannot_spool)
    }

    pub fn finish(self) -> Stored {
        let place =
            self.file.map_or(Place::Memory(self.memory), |file| Place::Disk(file.into(), None));
        Stored { place: Arc::new(place), bytes: 0..self.bytes, position: 0 }
    }
}
