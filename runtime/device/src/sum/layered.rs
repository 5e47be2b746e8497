//! Lets `App::kernel`, which returns a kernel, return a model.

use std::ops::Range;

use super::kernel::Kernel;
use super::tile::Tile;
use crate::offload::model::Model;

/// Makes a kernel of `model`, for a job with a whole output. Its weights lie in the job's store if
/// it has one, and else in its input, unless the model has a [`Model::slow_tier`].
pub fn layered<M: Model>(model: M) -> impl Kernel {
    Layered(model)
}

/// A worker takes the model out at once, so only an app that calls this kernel itself reaches `add`.
struct Layered<M>(M);

impl<M: Model> Kernel for Layered<M> {
    fn add(&self, _: Range<usize>, tile: &mut Tile<'_>) {
        tile.fail("a model runs only in a job's worker");
    }

    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        self.0.start_round(state)
    }

    fn as_model(&mut self) -> Option<&mut dyn Model> {
        Some(&mut self.0)
    }
}
