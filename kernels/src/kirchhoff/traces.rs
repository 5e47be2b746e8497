//! Turns the traces of a file into what the kernels read: a place, and a bank.

use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use hetrun::Error;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::operator::BankShape;
use super::segy::{Layout, Scan};
use super::survey::Placement;
use super::survey::plane::Frame;
use crate::simd::{LANES_MAX, Lanes};

/// A sample from here on is a mark for a missing value, and would overflow the sums.
const SAMPLE_MAX: f64 = 1e30;
/// A sample under this counts as zero, since subnormal numbers are slow on some CPUs.
const SAMPLE_MIN: f64 = 1e-30;
const CACHE_BYTES: usize = 32 << 20;
/// The vectors that the filter sums at once, to hide the latency of an addition.
const FILTER_VECTORS: usize = 8;

/// How to read a file's traces.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reader {
    pub layout: Layout,
    pub placement: Placement,
    /// The image's.
    pub frame: Frame,
    pub interval_s: f64,
    /// A power of two by which all samples are multiplied.
    pub gain: f64,
}

/// Where and when a trace was recorded, in the image's frame. `gpu/prepare.c` has the same fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct TraceGeometry {
    pub source: [f32; 2],
    pub receiver: [f32; 2],
    /// A time plus this is half a sample less than its index in a row of the bank.
    pub shift: f32,
    pub is_live: u32,
}

/// The greatest magnitude among `values`, which are those of `trace`.
fn peak(trace: usize, values: &[f64]) -> Result<f64, Error> {
    // Magnitudes sort as their bit patterns do, and there NaN is the greatest.
    let most = values.iter().fold(0, |most, value| value.abs().to_bits().max(most));
    if most < SAMPLE_MAX.to_bits() {
        return Ok(f64::from_bits(most));
    }
    let index = values.iter().position(|v| v.is_nan() || v.abs() >= SAMPLE_MAX).unwrap_or(0);
    Err(Error::input(format!(
        "trace {}, sample {} is {:e}; correct it, or mark the trace as dead with 2 in bytes 29-30",
        trace + 1,
        index + 1,
        values[index]
    )))
}

/// The greatest magnitude in the live traces, or the first sample that is no number.
pub fn check_samples(scan: &Scan, file: &[u8]) -> Result<f64, Error> {
    let live = (0..scan.headers.len()).into_par_iter().filter(|trace| scan.headers[*trace].is_live);
    let peaks = live.map_init(Vec::new, |values, trace| {
        scan.layout.samples(file, trace, values);
        peak(trace, values)
    });
    peaks.reduce(|| Ok(0.0), |first, second| Ok(first?.max(second?)))
}

/// The power of two that takes `peak` to just under 1, unless it is next to nothing.
pub fn gain_for(peak: f64) -> f64 {
    const EXPONENT_BITS: u64 = 0x7ff << 52;
    0.5 / f64::from_bits(peak.max(1e-200).to_bits() & EXPONENT_BITS)
}

/// A trace's index, and its samples after the filter.
type Filtered = (usize, Arc<[f32]>);

/// The traces of a mapped file, for any number of threads.
pub struct Traces<'a> {
    file: &'a [u8],
    reader: Reader,
    /// Each tile of the output needs the same traces again. Trace `n` has slot `n % len`.
    cache: Vec<Mutex<Option<Filtered>>>,
}

impl<'a> Traces<'a> {
    pub fn new(file: &'a [u8], reader: Reader, bank: BankShape) -> Self {
        let slots = (CACHE_BYTES / (bank.samples * size_of::<f32>() + 64)).max(1);
        Self { file, reader, cache: (0..slots).map(|_| Mutex::new(None)).collect() }
    }

    pub fn geometry(&self, trace: usize, bank: BankShape) -> TraceGeometry {
        let Reader { layout, placement, frame, interval_s, .. } = &self.reader;
        let header = layout.header(self.file, trace);
        if !header.is_live {
            return TraceGeometry::zeroed();
        }
        let [source, receiver] =
            placement.ends(trace, &header).map(|end| frame.local(end).map(|x| x as f32));
        let shift = (bank.margin() as f64 - 0.5 - header.delay_s / interval_s) as f32;
        TraceGeometry { source, receiver, shift, is_live: 1 }
    }

    /// As [`Self::filter`], but keeps the result for the next tile.
    #[inline(always)]
    pub fn filter_once<V: Lanes>(&self, trace: usize, taps: &[f32]) -> Result<Arc<[f32]>, Error> {
        let slot = || self.cache[trace % self.cache.len()].lock().expect("a panic ends the chunk");
        if let Some((_, samples)) = slot().as_ref().filter(|(held, _)| *held == trace) {
            return Ok(samples.clone());
        }
        let samples: Arc<[f32]> = self.filter::<V>(trace, taps)?.into();
        *slot() = Some((trace, samples.clone()));
        Ok(samples)
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// A trace's samples as the file has them.
    pub fn sample_bytes(&self, trace: usize) -> &'a [u8] {
        self.reader.layout.parts(self.file, trace).1
    }

    /// Begins `samples` with those of a trace, times the gain. `values` is room to work in.
    #[inline(always)]
    pub fn read(
        &self,
        trace: usize,
        values: &mut Vec<f64>,
        samples: &mut [f32],
    ) -> Result<(), Error> {
        self.reader.layout.samples(self.file, trace, values);
        peak(trace, values)?;
        for (sample, value) in samples.iter_mut().zip(&*values) {
            let value = value * self.reader.gain;
            *sample = if value.abs() < SAMPLE_MIN { 0.0 } else { value as f32 };
        }
        Ok(())
    }

    /// A trace after the derivative filter. Nothing is fused, so every `V` gives the same bits.
    #[inline(always)]
    fn filter<V: Lanes>(&self, trace: usize, taps: &[f32]) -> Result<Vec<f32>, Error> {
        let count = self.reader.layout.sample_count(trace);
        let length = count.next_multiple_of(FILTER_VECTORS * LANES_MAX);
        let mut padded = vec![0.0; length + taps.len()];
        self.read(trace, &mut Vec::new(), &mut padded[taps.len() / 2..])?;
        let (mut filtered, width) = (vec![0.0; length], FILTER_VECTORS * V::COUNT);
        for (index, part) in filtered.chunks_exact_mut(width).enumerate() {
            let mut sums = [V::splat(0.0); FILTER_VECTORS];
            for (ahead, tap) in taps.iter().enumerate() {
                let window = &padded[index * width + ahead..][..width];
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.add(V::load(&window[vector * V::COUNT..]).mul(V::splat(*tap)));
                }
            }
            for (vector, sum) in sums.iter().enumerate() {
                sum.store(&mut part[vector * V::COUNT..]);
            }
        }
        filtered.truncate(count);
        Ok(filtered)
    }
}

/// Fills `bank`, whose margins must be zero or those of another trace.
///
/// A triangle convolved with `1/4, 1/2, 1/4` at steps of its half-width is the triangle of twice
/// that width. The usual way, differences of a twice integrated trace, cancels most digits of an
/// `f32`.
#[inline(always)]
pub fn fill_bank(shape: BankShape, filtered: &[f32], bank: &mut [f32]) {
    let (margin, stride) = (shape.margin(), shape.stride());
    bank[margin..][..filtered.len()].copy_from_slice(filtered);
    bank[margin + filtered.len()..margin + shape.samples].fill(0.0);
    for level in 0..shape.levels as usize {
        let (narrow, wide) = bank[level * stride..].split_at_mut(stride);
        let (step, first) = (1 << level, margin - (2 << level));
        let wide = &mut wide[first..margin + shape.samples + 2 * step];
        let neighbours = narrow[first - step..].iter().zip(&narrow[first + step..]);
        for ((value, middle), (before, after)) in
            wide.iter_mut().zip(&narrow[first..]).zip(neighbours)
        {
            *value = 0.5 * middle + 0.25 * (before + after);
        }
    }
}
