//! Memory that an agent shares with its worker.
//!
//! It lives in `memfd` files: they need no room in `/dev/shm`, and vanish with their last user.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;

use hetrun_core::{Error, cannot};
use hetrun_device::{Progress, Workload};
use memmap2::{MmapMut, MmapRaw};
use rustix::fs::MemfdFlags;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use serde::{Deserialize, Serialize};

use super::files::off_stdio;

/// The size of a huge page on x86-64, and on ARM with 4 KiB pages.
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A file of zeros in memory. It takes none until it is written.
pub fn memory_file(name: &str, bytes: usize) -> io::Result<File> {
    let file = File::from(off_stdio(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?)?);
    file.set_len(bytes as u64)?;
    Ok(file)
}

/// A file of zeros in memory, or on disk if it has `disk_bytes` to reserve there.
pub(crate) fn large_file(
    name: &str,
    bytes: usize,
    disk_bytes: Option<usize>,
) -> Result<File, Error> {
    match disk_bytes {
        Some(reserved) => hetrun_device::scratch_file(name, bytes, reserved),
        None => memory_file(name, bytes).map_err(cannot("create shared memory")),
    }
}

/// How another process of the same node can find an open file that has no name any more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileLink {
    path: String,
    name: String,
}

impl FileLink {
    /// `name` is the one that `file` was made with, which no other has.
    pub(crate) fn to(file: &File, name: &str) -> Self {
        Self {
            path: format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()),
            name: name.into(),
        }
    }

    /// For a file that was made with a random name.
    pub(crate) fn to_temporary(file: &File) -> Self {
        let link = Self::to(file, "");
        let target = std::fs::read_link(&link.path).unwrap_or_else(|_| link.path.clone().into());
        Self { name: target.to_string_lossy().into(), ..link }
    }

    /// Fails on another node, or in another container, where the path leads elsewhere.
    pub(crate) fn open(&self) -> Option<File> {
        let target = std::fs::read_link(&self.path).ok()?;
        target.to_string_lossy().contains(&self.name).then(|| File::open(&self.path))?.ok()
    }
}

/// Private zeros for `count` sums, in huge pages where the system has them.
pub(crate) fn private_sums(count: usize) -> io::Result<MmapMut> {
    let map = MmapMut::map_anon(count * size_of::<f64>())?;
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

/// What a worker shows its agent while it computes.
#[repr(C)]
pub struct WorkerStatus {
    pub progress: Progress,
    /// Whether the signal that the worker is dying of was sent by another process.
    pub(crate) was_signalled: AtomicBool,
    /// Whether its kernel is a model, which could offload.
    pub(crate) has_layers: AtomicBool,
}

/// A mapping of [`WorkerStatus`].
pub struct SharedStatus(MmapRaw);

impl SharedStatus {
    pub(crate) fn create() -> io::Result<(Self, File)> {
        let file = memory_file("hetrun-status", size_of::<WorkerStatus>())?;
        Ok((Self::map(&file)?, file))
    }

    pub(crate) fn map(file: &File) -> io::Result<Self> {
        memmap2::MmapOptions::new().len(size_of::<WorkerStatus>()).map_raw(file).map(Self)
    }
}

impl std::ops::Deref for SharedStatus {
    type Target = WorkerStatus;

    fn deref(&self) -> &WorkerStatus {
        // SAFETY: the mapping is aligned, large enough and lives as long as `self`. Any bytes
        // that either writes are valid atomics, and both processes reach them through atomic operations only.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// A file mapped at an address where huge pages can back it. It starts out read-only.
pub struct AlignedMap {
    /// The address range that holds the mapping, and unmaps it when dropped.
    reserved: MmapMut,
    offset: usize,
}

impl AlignedMap {
    pub(crate) fn new(file: &File) -> io::Result<Self> {
        let bytes = file.metadata()?.len() as usize;
        let mut options = memmap2::MmapOptions::new();
        let mut reserved = options.len(bytes + HUGE_PAGE_BYTES).no_reserve_swap().map_anon()?;
        let offset = reserved.as_ptr().align_offset(HUGE_PAGE_BYTES);
        let start = reserved[offset..].as_mut_ptr().cast();
        // SAFETY: this replaces pages of `reserved`, which nothing else refers to.
        unsafe {
            mm::mmap(start, bytes, ProtFlags::READ, MapFlags::SHARED | MapFlags::FIXED, file, 0)
        }?;
        Ok(Self { reserved, offset })
    }

    /// The address of the file's byte `at`.
    pub(crate) fn address(&self, at: usize) -> *mut u8 {
        self.reserved.as_ptr().wrapping_add(self.offset + at).cast_mut()
    }

    /// Allows or forbids writing to `bytes` of the file, which start on a page boundary.
    pub(crate) fn set_writable(&mut self, bytes: Range<usize>, writable: bool) -> io::Result<()> {
        assert!(self.offset + bytes.end <= self.reserved.len());
        let write = if writable { MprotectFlags::WRITE } else { MprotectFlags::empty() };
        let start = self.address(bytes.start).cast();
        // SAFETY: the range lies in this mapping, and `&mut self` shows that none of it is in use.
        Ok(unsafe { mm::mprotect(start, bytes.len(), MprotectFlags::READ | write) }?)
    }

    /// Backs the whole huge pages within `bytes` by huge pages, on the threads of `device`.
    ///
    /// Most systems give shared memory small pages unless asked in this way, and faulting those
    /// in takes four times as long. Before Linux 6.1 the request fails, which harms nothing.
    pub(crate) fn prefer_huge_pages(&self, bytes: Range<usize>, workload: &Workload<'_>) {
        const MADV_COLLAPSE: i32 = 25;
        let collapse = |page: usize| {
            let start = self.address(page * HUGE_PAGE_BYTES).cast();
            // SAFETY: the page lies in this mapping, and neither request changes its contents.
            unsafe {
                // A range with no page at all cannot be collapsed.
                libc::madvise(start, 1, libc::MADV_POPULATE_READ);
                libc::madvise(start, HUGE_PAGE_BYTES, MADV_COLLAPSE) == 0
            }
        };
        let pages = bytes.start.div_ceil(HUGE_PAGE_BYTES)..bytes.end / HUGE_PAGE_BYTES;
        if !pages.is_empty() {
            workload.on_each_thread(&|thread, threads| {
                pages.clone().skip(thread).step_by(threads).all(collapse);
            });
        }
    }
}
