//! What differs between CUDA and OpenCL.

use hetrun_core::Error;

use super::launch::{Grid, Limits};

/// The name of the kernel in every GPU source.
pub(super) const ENTRY: &str = "add_items";

/// Work alternates between two *lanes*, so that the host fills one while the device uses the other.
/// Each has pinned host memory, buffers for items and their outputs, and a mark.
pub(super) const LANES: usize = 2;

/// A piece of device memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Buffer {
    Sums,
    Params,
    /// Of this lane.
    Items(usize),
    /// Of this lane.
    ItemOutputs(usize),
}

impl Buffer {
    pub(super) const COUNT: usize = 2 + 2 * LANES;

    pub(super) fn index(self) -> usize {
        match self {
            Self::Sums => 0,
            Self::Params => 1,
            Self::Items(lane) => 2 + lane,
            Self::ItemOutputs(lane) => 2 + LANES + lane,
        }
    }
}

/// One argument of the kernel.
#[derive(Clone, Copy, Debug)]
pub(super) enum Argument {
    Memory(Buffer),
    Count(usize),
}

/// A context with two streams. Uploads go on the *copy* stream, and all else, in order, on the
/// *compute* stream. Calls only queue their work, except for [`Self::wait`].
///
/// Nothing may be reserved, and no lane's host memory touched, while queued work still uses it.
/// `Pipeline` sees to that.
pub(super) trait Backend: Send {
    /// Lets the calling thread use the device.
    fn enter(&mut self) -> Result<(), Error>;
    /// The most memory that one buffer can have now.
    fn room_bytes(&mut self) -> Result<usize, Error>;
    /// Compiles the kernel that later launches run.
    fn load(&mut self, source: &str) -> Result<Limits, Error>;
    /// Makes the buffer this long at least, and never empty. Its contents may be lost.
    fn reserve(&mut self, buffer: Buffer, bytes: usize) -> Result<(), Error>;
    /// The first `bytes` of the lane's host memory, aligned for any number. If it has to grow, its
    /// contents are lost.
    fn host_memory(&mut self, lane: usize, bytes: usize) -> Result<&mut [u8], Error>;
    /// Copies from the lane's host memory. What the compute stream gets after this waits for it.
    fn upload(&mut self, lane: usize, to: Buffer, offset: usize, bytes: usize)
    -> Result<(), Error>;
    /// Copies to the lane's host memory.
    fn download(
        &mut self,
        lane: usize,
        from: Buffer,
        offset: usize,
        bytes: usize,
    ) -> Result<(), Error>;
    /// Zeroes the start of the sums.
    fn clear_sums(&mut self, bytes: usize) -> Result<(), Error>;
    /// Runs the kernel, with as many of the arguments as it declares.
    fn launch(&mut self, grid: Grid, arguments: &[Argument]) -> Result<(), Error>;
    /// Puts the lane's mark behind all that the compute stream has been given.
    fn mark(&mut self, lane: usize) -> Result<(), Error>;
    /// Sleeps until the compute stream has reached the lane's mark.
    fn wait(&mut self, lane: usize) -> Result<(), Error>;
}
