//! One device's part of a short sum, which it computes in one go and without an agent.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use hetrun_core::{Error, Layout, Partition};
use hetrun_device::{Device, GpuKernel, Kernel, Partial, Progress, Tile, add_on_this_thread};
use serde::{Deserialize, Serialize};

/// Less work than this is done sooner than a pool is woken.
const INLINE_S: f64 = 1e-4;
/// Such work is tried on one in so many of its units first, and the pool takes over if that is slow.
const SAMPLE_PARTS: u64 = 32;
const SLOW_SAMPLE: Duration = Duration::from_millis(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub layout: Layout,
    pub units: Range<u64>,
}

impl Part {
    /// Puts the part's sums, and then its item outputs, into `result`, which must be all zeros.
    /// On a CPU, `pair_s` is the time that one thread took for a pair the last time.
    pub fn compute(
        &self,
        device: &mut dyn Device,
        kernel: &dyn Kernel,
        pair_s: Option<f64>,
        result: &mut [f64],
    ) -> Result<(), Error> {
        let (layout, mut units) = (&self.layout, self.units.clone());
        let (sums, item_outputs) = result.split_at_mut(layout.shape.outputs);
        let mut partial = Partial::new(sums, None).with_item_outputs(item_outputs);
        let pairs = layout.span(units.clone()).pairs() as f64;
        if layout.partition != Partition::Output && pair_s.is_some_and(|s| s * pairs < INLINE_S) {
            let mut add =
                |units| add_on_this_thread(kernel, layout, layout.span(units).items, &mut partial);
            let (started, first) = (Instant::now(), units.start);
            units.start += (units.end - first).div_ceil(SAMPLE_PARTS);
            add(first..units.start)?;
            if units.is_empty() {
                return Ok(());
            } else if started.elapsed() < SLOW_SAMPLE {
                return add(units);
            }
        }
        device.begin(kernel, *layout)?;
        let progress = &Progress::default();
        device.add_ahead(kernel, &layout.span(units), &mut partial, progress)?;
        device.finish_and_hand_over(kernel, &mut partial, progress)
    }
}

/// The time that a kernel has taken on this process's threads, and for how many pairs.
#[derive(Default)]
pub struct Usage {
    nanoseconds: AtomicU64,
    pairs: AtomicU64,
    deadline: RwLock<Option<Instant>>,
}

impl Usage {
    /// After the `deadline`, the kernel fails in place of computing. A thread has no other way to end.
    pub fn set_deadline(&self, deadline: Option<Instant>) {
        *self.deadline.write().unwrap_or_else(PoisonError::into_inner) = deadline;
    }

    /// None unless a CPU has computed something.
    pub fn pair_s(&self) -> Option<f64> {
        let pairs = Some(self.pairs.load(Relaxed)).filter(|pairs| *pairs > 0)?;
        Some(1e-9 * self.nanoseconds.load(Relaxed) as f64 / pairs as f64)
    }
}

/// A kernel that has no rounds, and whose time is counted. Several devices may share the kernel.
#[derive(Clone, Copy)]
pub struct Timed<'a> {
    pub kernel: &'a dyn Kernel,
    pub usage: &'a Usage,
}

impl Kernel for Timed<'_> {
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        let started = Instant::now();
        if self.usage.deadline.read().is_ok_and(|end| end.is_some_and(|end| started > end)) {
            return tile.fail("its time is up");
        }
        let pairs = items.len() as u64 * tile.outputs().len() as u64;
        self.kernel.add(items, tile);
        self.usage.nanoseconds.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        self.usage.pairs.fetch_add(pairs, Relaxed);
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        self.kernel.gpu()
    }

    fn prepare_cpu(&self) -> Result<(), String> {
        self.kernel.prepare_cpu()
    }
}
