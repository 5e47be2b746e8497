//! What differs between a CPU and a GPU, for a model.

use hetrun_core::{Error, Layout};

use super::accumulator::Accumulator;
use super::blueprint::Weights;
use super::tensor::{Argument, Matrix, Tensor};
use crate::gpu::launch::Launch;
use crate::gpu::precision::Precision;

/// `result = left × right`, or that added to it. The shapes agree, and the result overlaps neither factor.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub(super) result: Tensor,
    pub(super) left: Matrix,
    pub(super) right: Matrix,
    pub(super) adds: bool,
}

/// Where a tensor goes when it leaves the device.
#[derive(Clone, Copy)]
pub(super) enum SendTarget {
    /// It is added to the sums, from this output on.
    Sums(usize),
    /// The same for a tensor whose values, in pairs, are `f64` sums of terms that are rounded already.
    ExactSums(usize),
    /// It is kept in the slow tier, from this value of the saved activations on.
    Saved(usize),
}

/// How long the copies of layers took, and how long the computing waited for them.
#[derive(Clone, Copy, Default)]
pub(super) struct CopyTimes {
    pub(super) copy_s: f64,
    pub(super) stall_s: f64,
}

/// Buffers, a queue of copies into them, and a queue of computing. Calls may only queue their work,
/// but all except the copies take effect in order.
pub(super) trait Executor: Send {
    /// Lets the calling thread use the device.
    fn enter(&mut self) -> Result<(), Error>;
    /// The memory that it has free.
    fn free_bytes(&mut self) -> Result<usize, Error>;
    /// Compiles the kernels that later launches name.
    fn load(&mut self, source: &str, layout: &Layout) -> Result<(), Error>;
    /// Sets the precision of later products, or refuses one that the device lacks.
    fn set_precision(&mut self, precision: Precision) -> Result<(), Error>;
    /// Replaces all buffers by ones of so many values, and makes room in the slow tier for saved
    /// activations.
    fn allocate(&mut self, buffers: &[usize], saved_values: usize) -> Result<(), Error>;
    /// The weights in the slow tier have changed.
    fn forget_weights(&mut self);

    /// Queues the copy of a layer into `buffer`, after the uses that have been released. A layer that
    /// `comes_again` may be kept nearer to the device.
    fn fetch(
        &mut self,
        layer: usize,
        pieces: &[Weights],
        buffer: usize,
        comes_again: bool,
    ) -> Result<(), Error>;
    /// Has the computing wait for the latest copy into `buffer`.
    fn acquire(&mut self, buffer: usize) -> Result<(), Error>;
    /// No computing that is queued after this uses the weights in `buffer`, until they are acquired.
    fn release(&mut self, buffer: usize) -> Result<(), Error>;

    fn write(&mut self, to: Tensor, values: &[f32]) -> Result<(), Error>;
    /// Copies weights from the slow tier to a GPU, in order with the computing.
    fn upload(&mut self, _: Tensor, _: &[Weights]) -> Result<(), Error> {
        Err(Error::failure("only a GPU holds a model's tables"))
    }
    fn read(
        &mut self,
        from: Tensor,
        values: &mut [f32],
        sums: &mut Accumulator<'_>,
    ) -> Result<(), Error>;
    fn send(
        &mut self,
        from: Tensor,
        to: SendTarget,
        sums: &mut Accumulator<'_>,
    ) -> Result<(), Error>;
    /// The reverse of sending to [`SendTarget::Saved`].
    fn restore(
        &mut self,
        to: Tensor,
        start: usize,
        sums: &mut Accumulator<'_>,
    ) -> Result<(), Error>;
    /// Zeroes `to`, or copies into it from a tensor of its length that does not overlap it.
    fn set(&mut self, to: Tensor, from: Option<Tensor>) -> Result<(), Error>;
    fn multiply(&mut self, product: Product) -> Result<(), Error>;
    fn launch(&mut self, name: &str, launch: Launch, arguments: &[Argument]) -> Result<(), Error>;
    /// The address of a tensor's values on a CPU device, where no copy is writing them. It is valid
    /// until the next call of another method.
    fn address(&mut self, tensor: Tensor) -> Result<*mut f32, Error>;
    fn is_gpu(&self) -> bool;
    /// Whether its buffers lie in the host's memory, as a CPU's and an integrated GPU's do.
    fn has_host_memory(&self) -> bool {
        true
    }
    /// Whether it is a GPU that can sum a gradient and take a step as the host does.
    fn can_train(&self) -> bool {
        false
    }

    /// Waits for all computing, and returns the times since the last call.
    fn finish(&mut self, sums: &mut Accumulator<'_>) -> Result<CopyTimes, Error>;
}
