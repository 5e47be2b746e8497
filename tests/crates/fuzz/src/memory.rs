//! The allocator of every test program that links this crate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// No file of a few kilobytes justifies a larger block.
const BLOCK_BYTES_MAX: usize = 160 << 20;

thread_local! {
    static REPORT: Cell<Option<&'static AtomicUsize>> = const { Cell::new(None) };
}

/// If this thread asks for a huge block from now on, it writes the size there and stops for good.
/// An allocator must not unwind.
pub(crate) fn watch(report: &'static AtomicUsize) {
    REPORT.set(Some(report));
}

fn check(bytes: usize) {
    if bytes > BLOCK_BYTES_MAX
        && let Some(report) = REPORT.get()
    {
        report.store(bytes, Relaxed);
        std::thread::sleep(std::time::Duration::MAX);
    }
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        check(layout.size());
        // SAFETY: the caller keeps to the same rules.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        check(layout.size());
        // SAFETY: likewise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        check(bytes);
        // SAFETY: likewise, and the block is the system's.
        unsafe { System.realloc(block, layout, bytes) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: likewise.
        unsafe { System.dealloc(block, layout) }
    }
}
