//! Device memory, and how much of it a sum may take.

use hetrun_core::{Error, ErrorKind};

use crate::gpu::driver::Driver;
use crate::gpu::identity::Gpu;

/// The most items that one launch gets over the bus. So many fill the largest card, unless an item
/// is so large that many threads share it.
pub(super) const LAUNCH_BYTES_MAX: usize = 128 << 20;

/// Device memory that is replaced when it is too short.
pub(super) struct GrowingBuffer<D: Driver> {
    buffer: Option<D::Buffer>,
    bytes: usize,
}

impl<D: Driver> Default for GrowingBuffer<D> {
    fn default() -> Self {
        Self { buffer: None, bytes: 0 }
    }
}

impl<D: Driver> GrowingBuffer<D> {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes it this long at least, and never empty. If it grows, its contents are lost.
    pub(super) fn reserve(&mut self, driver: &D, bytes: usize) -> Result<&mut D::Buffer, Error> {
        let bytes = bytes.max(1);
        if self.bytes < bytes {
            // The old one is freed first, since there may not be room for both.
            *self = Self::default();
            *self = Self { buffer: Some(driver.allocate(bytes)?), bytes };
        }
        Ok(self.get())
    }

    /// Takes the `wanted` bytes, or as large a part as the device has, and `least` in any case.
    pub(super) fn reserve_up_to(
        &mut self,
        driver: &D,
        wanted: usize,
        least: usize,
    ) -> Result<(), Error> {
        let mut bytes = wanted.max(least);
        while let Err(error) = self.reserve(driver, bytes) {
            if bytes <= least.max(1) || error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            bytes = (bytes / 2).max(least);
        }
        Ok(())
    }

    pub(super) fn get(&mut self) -> &mut D::Buffer {
        self.buffer.as_mut().expect("the buffer has been reserved")
    }
}

/// Divides the memory that the pipeline may use.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// All of it.
    bytes: usize,
    /// The largest buffer that the device allows.
    buffer_bytes: usize,
    /// Whether its memory is the host's, which a second copy of a large table could use up.
    is_hosts: bool,
}

impl Budget {
    /// For a `gpu` whose free memory the user may have limited to so many `allowed_bytes`.
    pub(super) fn new(
        gpu: &Gpu,
        driver: &impl Driver,
        allowed_bytes: Option<usize>,
    ) -> Result<Self, Error> {
        // The rest is for the driver, and for displays.
        let bytes = (driver.free_bytes()? / 10 * 9).min(allowed_bytes.unwrap_or(usize::MAX));
        let is_hosts = driver.has_host_memory();
        Ok(Self { bytes, buffer_bytes: gpu.buffer_bytes as usize, is_hosts })
    }

    /// For the sums. The other half is left for items.
    pub(super) fn sum_bytes(self) -> usize {
        self.bytes.min(self.buffer_bytes) / 2
    }

    /// For the items of a launch that are not resident. Two launches are queued at once.
    pub(super) fn launch_bytes(self) -> usize {
        self.segment_bytes().min(LAUNCH_BYTES_MAX)
    }

    /// For the outputs of a launch's items, which need as much pinned memory.
    pub(super) fn result_bytes(self) -> usize {
        self.launch_bytes().min(32 << 20)
    }

    /// For a launch's items after `prepare_items`.
    pub(super) fn prepared_bytes(self) -> usize {
        (2 * self.segment_bytes()).min(self.buffer_bytes).min(2 << 30)
    }

    /// Resident items are allocated in parts of this size, as they arrive.
    pub(super) fn segment_bytes(self) -> usize {
        (self.bytes / 16).min(self.buffer_bytes).min(if self.is_hosts {
            8 << 20
        } else {
            usize::MAX
        })
    }

    /// For resident arrays, beside buffers of so many `working_bytes`.
    pub(super) fn resident_bytes(self, working_bytes: usize) -> usize {
        let left = self.bytes.saturating_sub(working_bytes + 2 * self.launch_bytes());
        left.min(if self.is_hosts { 4 * self.segment_bytes() } else { usize::MAX })
    }
}
