//! What differs between a CPU and a GPU, for a model.

use hetrun_core::{Error, Layout};

use super::{Argument, Matrix, Sums, Tensor, Weights};
use crate::Launch;

/// `result = left × right`, or that added to it. The shapes agree, and the result is no factor.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub(crate) result: Tensor,
    pub(crate) left: Matrix,
    pub(crate) right: Matrix,
    pub(crate) adds: bool,
}

/// Where a tensor goes when it leaves the device.
#[derive(Clone, Copy)]
pub(crate) enum Destination {
    /// It is added to the sums, from this output on.
    Sums(usize),
    /// It is kept in the slow tier, from this value of the saved activations on.
    Saved(usize),
}

/// How long the copies of layers took, and how long the computing waited for them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    pub(crate) copy_s: f64,
    pub(crate) stall_s: f64,
}

/// Buffers, a queue of copies into them, and a queue of computing. Calls may only queue their work,
/// but all except the copies take effect in order.
pub(crate) trait Engine: Send {
    /// Lets the calling thread use the device.
    fn enter(&mut self) -> Result<(), Error>;
    /// The memory that it has free.
    fn free_bytes(&mut self) -> Result<usize, Error>;
    /// Compiles the kernels that later launches name.
    fn load(&mut self, source: &str, layout: &Layout) -> Result<(), Error>;
    /// Replaces all buffers by ones of so many values, and makes room in the slow tier for saved
    /// activations.
    fn allocate(&mut self, buffers: &[usize], saved_values: usize) -> Result<(), Error>;
    /// The weights in the slow tier have changed.
    fn forget_weights(&mut self);

    /// Queues the copy of a layer into `buffer`, after the uses that have been released. A layer that
    /// `comes_again` may be kept nearer to the device.
    fn fetch(
        &mut self,
        layer: (usize, &[Weights]),
        buffer: usize,
        comes_again: bool,
    ) -> Result<(), Error>;
    /// Has the computing wait for the latest copy into `buffer`.
    fn acquire(&mut self, buffer: usize) -> Result<(), Error>;
    /// No computing that is queued after this uses the weights in `buffer`, until they are acquired.
    fn release(&mut self, buffer: usize) -> Result<(), Error>;

    fn write(&mut self, to: Tensor, values: &[f32]) -> Result<(), Error>;
    fn read(&mut self, from: Tensor, values: &mut [f32], sums: &mut Sums<'_>) -> Result<(), Error>;
    fn send(&mut self, from: Tensor, to: Destination, sums: &mut Sums<'_>) -> Result<(), Error>;
    /// The reverse of sending to [`Destination::Saved`].
    fn restore(&mut self, to: Tensor, start: usize, sums: &mut Sums<'_>) -> Result<(), Error>;
    /// Zeroes `to`, or copies into it from a tensor of its length that does not overlap it.
    fn set(&mut self, to: Tensor, from: Option<Tensor>) -> Result<(), Error>;
    fn multiply(&mut self, product: Product) -> Result<(), Error>;
    fn launch(&mut self, name: &str, launch: Launch, arguments: &[Argument]) -> Result<(), Error>;
    /// The address of a tensor's values on a CPU device, where no copy is writing them. It is valid
    /// until the next call of another method.
    fn address(&mut self, tensor: Tensor) -> Result<*mut f32, Error>;
    fn is_gpu(&self) -> bool;

    /// Waits for all computing, and returns the times since the last call.
    fn finish(&mut self, sums: &mut Sums<'_>) -> Result<Timing, Error>;
}
