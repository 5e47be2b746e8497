//! The job's input in a worker: its files, mapped one after the other.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapOptions;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::job::extents::PAGE_BYTES_MAX;
use crate::os::trim::Trimmer;

/// Maps these ranges of files and then all of `last`, for the rest of the process's life.
pub(crate) fn map(
    files: &[File],
    extents: &[Range<usize>],
    last: &File,
    limit_bytes: Option<u64>,
) -> io::Result<&'static [u8]> {
    let padded = |range: &Range<usize>| range.len().next_multiple_of(PAGE_BYTES_MAX);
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
    let map = &*Box::leak(Box::new(Arc::new(map)));
    std::mem::forget(Trimmer::start(map, extent_bytes, limit_bytes));
    Ok(map)
}
