//! The adapter that makes a caller's closure a [`Kernel`].

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use hetrun_compiler::GpuFunction;
use hetrun_core::{Error, Number, cut};
use hetrun_device::{GpuKernel, Kernel, Tile};
use hetrun_engine::checkpoint::probe::Probed;

use crate::call::settings::Settings;
use crate::chunk::{Callback, Chunk, Value};

/// A sum in `f32` loses digits with each term, so it joins the `f64` output after this many items.
const NARROW_ITEMS: usize = 4096;
/// A buffer of more sums than this is kept for the next call, since new pages cost more than the sums.
const KEPT_OUTPUTS: usize = 1 << 16;

/// A callback, with all of its items at hand.
pub(crate) struct Adapter<'a, I, T> {
    pub(crate) add: &'a Callback<'a, I, T>,
    pub(crate) settings: &'a Settings<'a>,
    pub(crate) values: &'a [I],
    pub(crate) gpu: Option<GpuFunction<'a>>,
    /// The items in each call, where the result's bits must not depend on the chunks.
    pub(crate) block_items: Option<usize>,
    /// Large buffers of sums that no call is using.
    pub(crate) spare_sums: Mutex<Vec<Vec<T>>>,
}

/// Makes `values` so many copies of `value`. The caller's own code may have taken the memory for them.
fn refill<T: Copy>(values: &mut Vec<T>, count: usize, value: T) -> Result<(), Error> {
    values.clear();
    values
        .try_reserve_exact(count)
        .map_err(|_| Error::failure("no memory is left for a chunk's outputs"))?;
    values.resize(count, value);
    Ok(())
}

impl<I: Pod + Sync, T: Value> Adapter<'_, I, T> {
    /// Calls the caller's kernel once. `sums` and the items' `own` outputs may hold anything before.
    fn call(
        &self,
        items: Range<usize>,
        outputs: Range<usize>,
        sums: &mut Vec<T>,
        own: &mut Vec<T>,
    ) -> Result<(), Error> {
        let settings = self.settings;
        let width = if settings.items.indices.is_some() { 0 } else { settings.items.width };
        refill(sums, outputs.len(), T::from_wide(settings.fold.decode(0.0)))?;
        refill(own, items.len() * settings.item_outputs, T::zeroed())?;
        let input = &self.values[items.start * width..items.end * width];
        let mut chunk = Chunk { items, input, outputs, sums, item_outputs: own, failure: None };
        (self.add)(&mut chunk);
        chunk.failure.map_or(Ok(()), |cause| Err(Error::failure(cause)))
    }
}

impl<I: Pod + Sync, T: Value> Probed for Adapter<'_, I, T> {
    fn values(&self, item: usize, outputs: Range<usize>) -> Option<Vec<u64>> {
        let (mut sums, mut own) = (Vec::new(), Vec::new());
        let call = || self.call(item..item + 1, outputs, &mut sums, &mut own);
        panic::catch_unwind(AssertUnwindSafe(call)).ok()?.ok()?;
        Some(sums.into_iter().chain(own).map(T::to_wide).collect())
    }

    fn tolerance(&self) -> Option<f64> {
        (T::NUMBER == Number::Float).then_some(if T::IS_NARROW { 1e-5 } else { 1e-9 })
    }
}

impl<I: Pod + Sync, T: Value> Kernel for Adapter<'_, I, T> {
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        let settings = self.settings;
        // A sum without outputs runs as one with a single output that nobody sees.
        let outputs = tile.outputs().start..tile.outputs().end.min(settings.outputs);
        let usual = if T::IS_NARROW {
            NARROW_ITEMS.max(if settings.is_tiled { 0 } else { outputs.len() })
        } else {
            items.len()
        };
        let spare = (outputs.len() > KEPT_OUTPUTS).then_some(&self.spare_sums);
        let lock_spare = || spare.map(|it| it.lock().unwrap_or_else(PoisonError::into_inner));
        let mut sums = lock_spare().and_then(|mut spare| spare.pop()).unwrap_or_default();
        let (mut own, mut wide) = (Vec::new(), Vec::new());
        for items in cut(items, self.block_items.unwrap_or(usual).max(1)) {
            let first = items.start;
            let called = self.call(items, outputs.clone(), &mut sums, &mut own);
            if let Err(cause) = called.and_then(|()| refill(&mut wide, own.len(), 0.0)) {
                return tile.fail(cause.to_string());
            }
            tile.add_bits(outputs.start, &sums, T::to_wide);
            wide.iter_mut().zip(&own).for_each(|(to, own)| *to = f64::from_bits(own.to_wide()));
            tile.set_item(first, &wide);
        }
        if let Some(mut spare) = lock_spare() {
            spare.push(sums);
        }
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        self.gpu.as_ref().map(|gpu| gpu as &dyn GpuKernel)
    }
}
