//! Device memory, with exact bounds and addresses that the host cannot follow.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::status::{Outcome, Status};

/// Fills fresh memory. It reads as a huge number of any type, so it spoils any sum.
pub const POISON: u8 = 0x7f;
/// The lowest device address. No 64-bit host can map it.
pub const FIRST_ADDRESS: u64 = 0x40ff << 48;
const OFFSET_BITS: u32 = 36;

pub struct Memory {
    pub free_bytes: usize,
    /// In a dry run, memory stays zero and untouched, and so takes none of the host's.
    pub is_dry: bool,
    allocations: BTreeMap<u64, Vec<u8>>,
}

/// The start of the allocation that an address would lie in, and the offset from there.
#[inline]
pub fn split(address: u64) -> (u64, usize) {
    (address >> OFFSET_BITS << OFFSET_BITS, (address % (1 << OFFSET_BITS)) as usize)
}

pub fn poisoned(bytes: usize) -> Outcome<Vec<u8>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(bytes).map_err(|_| Status::OutOfMemory)?;
    buffer.resize(bytes, POISON);
    Ok(buffer)
}

impl Memory {
    pub fn new(free_bytes: usize) -> Self {
        Self { free_bytes, is_dry: false, allocations: BTreeMap::new() }
    }

    /// No address is used twice in a process, so a stale or foreign pointer is always caught.
    pub fn allocate(&mut self, bytes: usize) -> Outcome<u64> {
        static NEXT: AtomicU64 = AtomicU64::new(FIRST_ADDRESS);
        if bytes > self.free_bytes.min(1 << OFFSET_BITS) {
            return Err(Status::OutOfMemory);
        }
        let address = NEXT.fetch_add(1 << OFFSET_BITS, Ordering::Relaxed);
        let buffer = if self.is_dry { vec![0; bytes] } else { poisoned(bytes)? };
        self.allocations.insert(address, buffer);
        self.free_bytes -= bytes;
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Outcome {
        let unknown = || Status::InvalidValue.because(format!("{address:#x} is not allocated"));
        self.free_bytes += self.allocations.remove(&address).ok_or_else(unknown)?.len();
        Ok(())
    }

    pub fn allocation(&mut self, start: u64) -> Option<&mut [u8]> {
        self.allocations.get_mut(&start).map(Vec::as_mut_slice)
    }

    pub fn range(&mut self, address: u64, bytes: usize) -> Outcome<&mut [u8]> {
        let (start, offset) = split(address);
        self.allocation(start).and_then(|all| all.get_mut(offset..)?.get_mut(..bytes)).ok_or_else(
            || {
                let cause = format!(
                    "{bytes} bytes at {address:#x} are not in one of this context's allocations"
                );
                Status::InvalidValue.because(cause)
            },
        )
    }
}
