//! The device under test, and the plain loops that its results are compared with.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use hetrun_core::{Chunk, Layout, Number, Partition, Reduction, Shape, cut};
use hetrun_device::{
    CpuDevice, CpuSchedule, Device, Gpu, GpuAllowance, Partial, Progress, open_gpu, start_pool,
};

use super::probe::Probe;
use crate::outcome::Outcome;

/// The device under test. It stays open from case to case, as in a library's time-step loop.
pub(super) struct Subject {
    pub(super) gpu: Option<Gpu>,
    pub(super) device: Box<dyn Device>,
    pub(super) progress: Progress,
}

pub(super) fn open(gpu: Option<&Gpu>) -> Outcome<Box<dyn Device>> {
    Ok(match gpu {
        Some(gpu) => open_gpu(gpu, GpuAllowance { packing_threads: 3, memory_bytes: None })?,
        None => Box::new(CpuDevice::new(CpuSchedule::Guided, start_pool(3, 1 << 20, |_| {})?)),
    })
}

pub(super) fn layout(shape: Shape, partition: Partition) -> Layout {
    Layout { shape, partition, reproducible: false, chunk_items: None }
}

/// The result's bits for `items`, with the outputs of all items after the sums.
pub(super) fn expected(probe: &Probe, shape: &Shape, items: Range<usize>) -> Vec<u64> {
    let output = |output: usize| {
        let terms = || items.clone().map(|item| probe.term(item, output));
        let (floats, signed) = (terms().map(f64::from_bits), terms().map(|bits| bits as i64));
        match (shape.fold.reduction, shape.fold.number) {
            (Reduction::Min, Number::Float) => floats.fold(f64::INFINITY, f64::min).to_bits(),
            (Reduction::Max, Number::Float) => floats.fold(f64::NEG_INFINITY, f64::max).to_bits(),
            (Reduction::Min, Number::Signed) => signed.fold(i64::MAX, i64::min) as u64,
            (Reduction::Max, Number::Signed) => signed.fold(i64::MIN, i64::max) as u64,
            (Reduction::Min, Number::Unsigned) => terms().fold(u64::MAX, u64::min),
            (Reduction::Max, Number::Unsigned) => terms().fold(0, u64::max),
            (_, Number::Float) => floats.fold(0.0, |sum, term| sum + term).to_bits(),
            _ => terms().fold(0, u64::wrapping_add),
        }
    };
    let of_items =
        (0..shape.items).flat_map(|item| (0..shape.item_outputs).map(move |k| probe.term(item, k)));
    (0..shape.outputs).map(output).chain(of_items).collect()
}

pub(super) fn compare(shape: &Shape, stored: &[f64], expected: &[u64]) -> Outcome {
    let bits = |(index, value): (usize, &f64)| {
        if index < shape.outputs { shape.fold.decode(*value) } else { value.to_bits() }
    };
    match stored
        .iter()
        .enumerate()
        .map(bits)
        .zip(expected)
        .enumerate()
        .find(|(_, (found, wanted))| found != *wanted)
    {
        Some((index, (found, wanted))) => {
            Err(format!("value {index} is {found:#x}, not {wanted:#x}, in {shape:?}").into())
        }
        None => Ok(()),
    }
}

impl Subject {
    pub(super) fn begin(&mut self, probe: &Probe, layout: Layout) -> Outcome {
        Ok(self.device.begin(probe, layout)?)
    }

    /// One partial of `chunks`, in memory that starts out as rubbish.
    pub(super) fn partial(
        &mut self,
        probe: &Probe,
        shape: &Shape,
        base: Option<&[f64]>,
        chunks: impl IntoIterator<Item = Chunk>,
    ) -> Outcome<Vec<f64>> {
        let mut values = vec![-1e99; shape.values()];
        let (sums, item_outputs) = values.split_at_mut(shape.outputs);
        let mut partial = Partial::new(sums, base).with_item_outputs(item_outputs);
        for chunk in chunks {
            self.progress.pairs_done.store(0, Relaxed);
            self.device.add(probe, &chunk, &mut partial, &self.progress)?;
            if self.progress.pairs_done.load(Relaxed) != chunk.pairs() {
                return Err(
                    format!("the progress of {chunk:?} is {:?}", self.progress.pairs_done).into()
                );
            }
        }
        self.device.hand_over(&mut partial)?;
        // A second hand-over has nothing to add.
        self.device.hand_over(&mut partial)?;
        Ok(values)
    }

    /// A whole round in about so many chunks, the last of them first.
    pub(super) fn round(
        &mut self,
        probe: &Probe,
        layout: Layout,
        chunks: usize,
    ) -> Outcome<Vec<f64>> {
        self.begin(probe, layout)?;
        let units = layout.units() as usize;
        let ranges: Vec<_> = cut(0..units, units.div_ceil(chunks)).collect();
        let chunks =
            ranges.iter().rev().map(|units| layout.span(units.start as u64..units.end as u64));
        self.partial(probe, &layout.shape, None, chunks)
    }

    pub(super) fn check_round(&mut self, probe: &Probe, layout: Layout, chunks: usize) -> Outcome {
        let (found, shape) = (self.round(probe, layout, chunks)?, &layout.shape);
        let checked = compare(shape, &found, &expected(probe, shape, 0..shape.items));
        Ok(checked
            .map_err(|cause| format!("{cause}, {:?}, {:?}", layout.partition, probe.style))?)
    }
}
