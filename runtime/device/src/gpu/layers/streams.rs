//! What differs between CUDA and OpenCL, for a model.

use hetrun_core::Error;

use crate::gpu::launch::{Grid, Limits};
use crate::offload::engine::Product;
use crate::{Argument, Tensor};

#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) enum Stream {
    /// For the layers on their way to the device.
    Copy,
    Compute,
}

/// A context with two streams. Calls only queue their work, except for [`Self::wait`].
///
/// Every tensor lies within its buffer, and nothing is freed while queued work uses it.
/// `GpuEngine` sees to that.
pub(in crate::gpu) trait Streams: Send {
    /// A point in a stream.
    type Event: Send;
    /// Pinned host memory, which is freed with [`Self::allocate`].
    type Pinned: Send + Copy;

    /// Lets the calling thread use the device.
    fn enter(&mut self) -> Result<(), Error>;
    fn free_bytes(&mut self) -> Result<usize, Error>;
    fn load(&mut self, source: &str) -> Result<(), Error>;
    /// Frees all buffers and pinned memory, and makes buffers of so many values.
    fn allocate(&mut self, buffers: &[usize]) -> Result<(), Error>;
    fn pin(&mut self, values: usize) -> Result<Self::Pinned, Error>;
    /// No queued work may be using the memory.
    fn host(&mut self, pinned: Self::Pinned) -> &mut [f32];
    /// Copies from the start of `from`.
    fn upload(&mut self, stream: Stream, to: Tensor, from: Self::Pinned) -> Result<(), Error>;
    /// Copies to the start of `to`, on the compute stream.
    fn download(&mut self, to: Self::Pinned, from: Tensor) -> Result<(), Error>;
    fn limits(&mut self, kernel: &str) -> Result<Limits, Error>;
    fn launch(&mut self, kernel: &str, grid: Grid, arguments: &[Argument]) -> Result<(), Error>;
    /// Tells whether the vendor's library has taken the product.
    fn multiply(&mut self, product: Product) -> Result<bool, Error>;
    /// The point behind all that `stream` has been given.
    fn record(&mut self, stream: Stream) -> Result<Self::Event, Error>;
    /// What `stream` gets after this waits for `event`.
    fn order(&mut self, stream: Stream, event: &Self::Event) -> Result<(), Error>;
    /// Sleeps until `event` is reached.
    fn wait(&mut self, event: &Self::Event) -> Result<(), Error>;
    /// The time between two events that have been reached, or zero if the driver does not tell.
    fn elapsed_s(&mut self, span: [&Self::Event; 2]) -> f64;
}
