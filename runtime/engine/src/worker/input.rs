//! The job's input in a worker: its files, mapped one after the other.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::Duration;

use memmap2::{Mmap, MmapOptions, UncheckedAdvice};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::job::extents::padded;
use crate::os::proc::ResidentBytes;

/// The part of a stated limit that a worker may have resident of the extents.
const RESIDENT_PART: u64 = 16;
/// In this time a core reads about 10 MB.
const LOOK_INTERVAL: Duration = Duration::from_millis(2);

/// Maps these ranges of files and then all of `last`, for the rest of the process's life.
pub(crate) fn map(
    files: &[File],
    extents: &[Range<usize>],
    last: &File,
    limit_bytes: Option<u64>,
) -> io::Result<&'static [u8]> {
    let extent_bytes: usize = extents.iter().map(padded).sum();
    let whole = 0..last.metadata()?.len() as usize;
    let zeros = File::open("/dev/zero")?;
    // Addresses that cannot be written count against no limit on committed memory.
    // SAFETY: this file has no contents that could change.
    let map =
        unsafe { MmapOptions::new().len(extent_bytes + whole.end).map_copy_read_only(&zeros) }?;
    let mut start = map.as_ptr().cast_mut();
    for (file, range) in files.iter().zip(extents).chain([(last, &whole)]) {
        if !range.is_empty() {
            let (flags, offset) = (MapFlags::SHARED | MapFlags::FIXED, range.start as u64);
            // SAFETY: this replaces pages of `map`, which nothing refers to yet. The rank wrote its
            // own files before it started this process, and never again. If a user's file changes,
            // the rank ends this process and uses nothing more that came from it.
            unsafe { mm::mmap(start.cast(), range.len(), ProtFlags::READ, flags, file, offset) }?;
        }
        start = start.wrapping_add(padded(range));
    }
    let map = &*Box::leak(Box::new(map));
    let allowed = limit_bytes.map(|limit| limit / RESIDENT_PART);
    if let Some(allowed) = allowed.filter(|allowed| extent_bytes as u64 > *allowed) {
        let thread = std::thread::Builder::new().name("hetrun-trim".into());
        thread.spawn(move || trim(map, extent_bytes, allowed))?;
    }
    Ok(map)
}

/// Unmaps the first `bytes` of `map` whenever more than `allowed` of them are resident.
///
/// The kernel would take such pages back when it needs them, and they stay in its cache. But a batch
/// system without cgroups counts them against the job's limit.
fn trim(map: &Mmap, bytes: usize, allowed: u64) {
    let resident = || ResidentBytes::of(std::process::id()).files;
    // The program and its libraries.
    let mut others = resident();
    loop {
        std::thread::sleep(LOOK_INTERVAL);
        if resident() > others + allowed {
            // SAFETY: these pages are never written, so the next read finds the same bytes.
            let _ = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, 0, bytes) };
            others = resident().min(others + allowed);
        }
    }
}
