//! Bytes that a rank writes and its lasting workers read, or the reverse.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapMut;
use rustix::fs::FallocateFlags;
use serde::{Deserialize, Serialize};

use super::shared_memory::memory_file;

/// A file in memory, mapped. Its contents start on a page boundary.
#[derive(Debug)]
pub struct SharedBuffer {
    info: BufferInfo,
    file: File,
    map: MmapMut,
    /// The process that made it. A child that the caller has forked shares the file.
    owner: u32,
}

/// What a worker is told of a buffer, whose file comes with this.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BufferInfo {
    /// No other buffer of the rank has this number, so a worker that has mapped it need not again.
    pub(crate) id: u64,
    /// How much of the file is in use.
    pub(crate) bytes: usize,
    /// The same for as long as the contents are, if the rank has [sealed](SharedBuffer::seal) them.
    pub(crate) version: Option<u64>,
}

/// Gives each buffer, and each version, a number of its own.
fn next_number() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    COUNT.fetch_add(1, Relaxed)
}

impl SharedBuffer {
    /// So many zeros, with room to grow by a quarter. Pages take no memory until they are written.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let file = memory_file("hetrun-buffer", bytes.saturating_add(bytes / 4).max(4096))?;
        // SAFETY: the file has no name. A worker writes to it only while it carries out an order,
        // and the rank reads what it wrote only after the answer.
        let map = unsafe { MmapMut::map_mut(&file) }?;
        Ok(Self {
            info: BufferInfo { id: next_number(), bytes, version: None },
            file,
            map,
            owner: std::process::id(),
        })
    }

    /// Changes the length, if the file has the room. Tells whether it had.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        let has_room = bytes <= self.map.len();
        if has_room {
            (self.info.bytes, self.info.version) = (bytes, None);
        }
        has_room
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map[..self.info.bytes]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.info.version = None;
        &mut self.map[..self.info.bytes]
    }

    /// Lets a GPU trust its copy of the contents, until they are next borrowed to be changed.
    pub fn seal(&mut self) {
        self.info.version = Some(next_number());
    }

    pub(crate) fn info(&self) -> BufferInfo {
        self.info
    }
}

impl AsFd for SharedBuffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for SharedBuffer {
    /// Frees the memory now, though an idle worker may keep its mapping for a while.
    fn drop(&mut self) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if self.owner == std::process::id() {
            let _ = rustix::fs::fallocate(&self.file, flags, 0, self.map.len() as u64);
        }
    }
}
