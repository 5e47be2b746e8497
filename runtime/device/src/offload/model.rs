//! What an app gives a device to take through layers.

use std::ops::Range;

use super::blueprint::Blueprint;
use super::files::SlowTier;
use super::pass::Pass;
use super::room::Room;
use super::tensor::Tensor;

/// Computes a job's terms by taking items through layers, which need not fit the device.
///
/// `examples/layers.rs` is a whole one. Give it to hetrun through [`layered`](crate::layered).
pub trait Model: Sync {
    /// Takes in a round's state, as [`Kernel::start_round`](crate::Kernel::start_round) does.
    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        let _ = state;
        Ok(())
    }

    /// Lets the model choose a faster blueprint, such as one with a longer pass, from those that
    /// `room` allows. Called after [`Self::start_round`], which makes the least blueprint, and again
    /// with less room if the device's memory then runs out.
    fn fit(&mut self, room: &Room<'_>) {
        let _ = room;
    }

    /// The files that hold the weights, if the job's input or store does not. Asked once, at the start.
    fn slow_tier(&self) -> Option<SlowTier> {
        None
    }

    /// The layers and tensors of this round. The device keeps its buffers while these stay the same.
    fn blueprint(&self) -> &Blueprint;

    /// Takes `items` through the layers together, and adds their terms. In a reproducible job they
    /// start at a multiple of the job's block, and each block's terms must be added on their own.
    fn pass(&self, items: Range<usize>, pass: &mut Pass<'_>) -> Result<(), String>;

    /// Lets a GPU on which a trained model fits sum its gradient, and take its steps.
    ///
    /// The weights must lie in the job's store, and the job's first outputs must be their gradient, in
    /// the same order. The model adds to those only by [`Pass::add_tensor`] and [`Pass::add_rows`].
    fn optimiser(&self) -> Option<&dyn Optimiser> {
        None
    }
}

/// The step of `App::next_round`, for a GPU that keeps the job's store.
pub trait Optimiser: Sync {
    /// Its kernels. They declare the gradient as `TENSOR(g)`, and begin with `OPEN_GRADIENT(g);`.
    fn gpu_source(&self) -> String;

    /// Changes the `store` by the `gradient` of the round before the one with this `state`. The store
    /// comes in parts as long as its weights. In a reproducible job the step must give the host's bits.
    fn step(
        &self,
        state: &[u8],
        pass: &mut Pass<'_>,
        gradient: Tensor,
        store: &[Tensor],
    ) -> Result<(), String>;
}
