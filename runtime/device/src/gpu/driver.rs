//! The table of operations that CUDA and OpenCL each fill in.

use std::ops::DerefMut;

use hetrun_core::Error;

use super::launch::{LaunchGrid, LaunchLimits};
use super::precision::{Precision, lacks_tf32};

/// A queue of work that runs in order. The streams overlap, and only events order them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    /// For uploads that are to overlap the computing.
    Copy,
    /// For downloads that are to overlap both.
    Download,
    /// For launches and all else.
    Compute,
}

/// The value of one parameter of a kernel.
pub(crate) enum LaunchArgument<'a, D: Driver> {
    Buffer(&'a D::Buffer),
    /// So many bytes of a buffer, from this offset on, which the kernel only reads.
    Part(&'a D::Buffer, usize, usize),
    /// An `i64`.
    Count(usize),
    /// A `float`.
    Number(f32),
}

/// A matrix of `f32` in a buffer, stored by rows without gaps.
pub(crate) struct Operand<'a, D: Driver> {
    pub(crate) buffer: &'a D::Buffer,
    pub(crate) offset_bytes: usize,
    /// Whether the product uses the transpose of what is stored.
    pub(crate) is_transposed: bool,
}

/// `result = left × right`, or that added to it, for `left` of `m × k` and `right` of `k × n`.
pub(crate) struct Gemm<'a, D: Driver> {
    /// Never transposed.
    pub(crate) result: Operand<'a, D>,
    pub(crate) left: Operand<'a, D>,
    pub(crate) right: Operand<'a, D>,
    pub(crate) m: usize,
    pub(crate) n: usize,
    pub(crate) k: usize,
    pub(crate) adds: bool,
}

/// A context on one GPU. Calls that take effect on the GPU only queue their work, and only
/// [`Self::wait`] blocks.
///
/// Each resource is freed when it is dropped, and keeps the context alive until then. A thread calls
/// [`Self::enter`] before it uses or drops any. Freeing may stall all streams.
pub(crate) trait Driver: Send + Sized + 'static {
    /// Device memory.
    type Buffer: Send;
    /// Page-locked host memory, aligned for any number. Use it through `Staging`.
    type Pinned: Send + DerefMut<Target = [u8]>;
    /// A point in a stream. It may be recorded again, which does not change earlier waits for it.
    type Event: Send;
    /// A compiled source.
    type Module: Send;
    /// One kernel of a module.
    type Function: Send;

    /// Whether one stream may write a part of a buffer while the other reads another part.
    const SHARES_BUFFERS: bool;

    /// Opens the API's device `ordinal`. Events cost more if they `have_timers`, which
    /// [`Self::elapsed_s`] needs.
    fn open(ordinal: usize, have_timers: bool) -> Result<Self, Error>;
    /// Lets the calling thread use the context.
    fn enter(&self) -> Result<(), Error>;

    /// The free memory, or all of it where the API does not tell.
    fn free_bytes(&self) -> Result<usize, Error>;
    /// A buffer that may hold anything. It may be empty.
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer, Error>;
    /// Host memory of one byte at least.
    fn pin(&self, bytes: usize) -> Result<Self::Pinned, Error>;
    /// Zeroes the first `bytes` of `buffer`, a multiple of 8, on the compute stream.
    fn zero(&self, buffer: &mut Self::Buffer, bytes: usize) -> Result<(), Error>;
    /// Copies `from` into a buffer, and records `done` behind the copy.
    ///
    /// # Safety
    ///
    /// `from` must be pinned, and be neither changed nor freed until the copy is over.
    unsafe fn upload(
        &self,
        stream: Stream,
        from: &[u8],
        to: &mut Self::Buffer,
        offset_bytes: usize,
        done: &mut Self::Event,
    ) -> Result<(), Error>;
    /// Fills `to` from a buffer, and records `done` behind the copy.
    ///
    /// # Safety
    ///
    /// `to` must be pinned, and be neither used nor freed by the host until the copy is over.
    unsafe fn download(
        &self,
        stream: Stream,
        to: &mut [u8],
        from: &Self::Buffer,
        offset_bytes: usize,
        done: &mut Self::Event,
    ) -> Result<(), Error>;

    /// An event that counts as reached until it is recorded.
    fn event(&self) -> Result<Self::Event, Error>;
    /// Puts `event` behind all that `stream` has been given.
    fn record(&self, stream: Stream, event: &mut Self::Event) -> Result<(), Error>;
    /// Makes all that `stream` gets from now on wait for `event`.
    fn stream_wait(&self, stream: Stream, event: &Self::Event) -> Result<(), Error>;
    /// Sleeps, and does not spin, until `event` is reached. A kernel's fault surfaces here.
    fn wait(event: &Self::Event) -> Result<(), Error>;
    /// The time between two events that have been reached, or zero if the driver does not tell.
    fn elapsed_s(start: &Self::Event, end: &Self::Event) -> f64;

    /// Compiles `source`, or takes it from the cache on disk, and loads it.
    fn load(&self, source: &str) -> Result<Self::Module, Error>;
    /// The kernel `name`, and what the device allows it.
    fn function(
        &self,
        module: &Self::Module,
        name: &str,
    ) -> Result<(Self::Function, LaunchLimits), Error>;
    /// Runs a kernel on the compute stream.
    fn launch(
        &self,
        function: &Self::Function,
        grid: LaunchGrid,
        arguments: &[LaunchArgument<'_, Self>],
    ) -> Result<(), Error>;

    /// Whether the device's memory is the host's, as with an integrated GPU.
    fn has_host_memory(&self) -> bool;

    /// Whether kernels have `double`, keep subnormal `float`s, and divide and take roots as a CPU does.
    fn has_ieee_floats(&self) -> bool {
        true
    }

    /// Loads the vendor's library for [`Self::multiply`], if there is one. It takes device memory.
    fn load_blas(&mut self) {}

    /// Sets the precision of [`Self::multiply`], or refuses one that the device lacks.
    fn set_precision(&mut self, precision: Precision) -> Result<(), Error> {
        match precision {
            Precision::F32 => Ok(()),
            Precision::Tf32 => Err(lacks_tf32("that needs CUDA, and not OpenCL")),
        }
    }

    /// Queues a product on the compute stream, and tells whether the vendor's library has taken it.
    fn multiply(&self, _: &Gemm<'_, Self>) -> Result<bool, Error> {
        Ok(false)
    }

    /// A new event behind all that `stream` has been given.
    fn mark(&self, stream: Stream) -> Result<Self::Event, Error> {
        let mut event = self.event()?;
        self.record(stream, &mut event).map(|()| event)
    }
}
