//! Tells whether a checkpoint's sums came from the present callback of a library's caller.
//!
//! hetrun can see neither a kernel's code nor what the kernel reads through its captures. So a
//! checkpoint holds a probe: a digest of what the kernel gave for some items, each computed alone. A
//! later call computes the same items again, and continues only if it gets the same within rounding.
//!
//! The items are taken in a fixed order that spreads any number of them evenly, until the probe's
//! time is up. Cheap items are thus probed by the thousand, and a very costly one alone.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use hetrun_core::Reduction;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::json::{self, VERSION};
use super::names::PROBE;

/// A probe may always take this long on its one thread.
const SHORT_S: f64 = 0.5;
/// It may take longer, up to this part of the sum's time on all threads, or of the walltime.
const LONG_PART: f64 = 0.02;
/// It never has more items than this.
const ITEMS_MAX: usize = 65_535;
/// While the kernel has given nothing but zeros, so many items are tried whatever they cost.
const BLANK_ITEMS: usize = 3;
/// Of a tiled sum, each item is probed at so many consecutive outputs.
const TILE_OUTPUTS: usize = 1024;
/// A large value hides the small ones in its bin. So the outputs are cut into so many runs, and each
/// run is dealt out to so many bins. That parts blocks of unlike values, and interleaved ones too.
const RUNS: usize = 16;
const RUN_BINS: usize = 60;
/// Larger numbers could overflow a bin, so they are compared exactly.
const MAGNITUDE_MAX: f64 = 1e290;

/// A caller's kernel, as a probe needs it.
pub trait Probed: Sync {
    /// The bits of one item's terms for `outputs`, and then of its own outputs. None if it fails.
    fn values(&self, item: usize, outputs: Range<usize>) -> Option<Vec<u64>>;
    /// The relative difference that another CPU, compiler or math library may cause. None for integers.
    fn tolerance(&self) -> Option<f64>;
}

/// The contents of `probe.json`. The order of the items and the digests belong to the format.
#[derive(Serialize, Deserialize)]
pub struct Probe {
    version: u32,
    /// How many items were probed. None are, where only GPU source has computed the sums.
    items: usize,
    /// Of the first item, the next two, the next four, and so on. A small group shows a small change
    /// to all items, and a large group shows a change to few.
    groups: Vec<Digest>,
}

#[derive(Default, Serialize, Deserialize)]
struct Digest {
    /// The sum of the hashes of the integers, infinities and NaNs.
    exact: u64,
    /// For each bin, the sums of the other values and of their magnitudes. Each has a weight that
    /// depends on its item and its output, so that values which trade places show.
    bins: BTreeMap<usize, [f64; 2]>,
}

/// A number below `count`. Steps of the golden ratio spread any run of places evenly, and twice
/// `count` places reach every number.
fn scattered(place: usize, count: usize) -> usize {
    let fraction = (place as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((u128::from(fraction) * count as u128) >> 64) as usize
}

/// The parts of a call that a probe's thread may use.
#[derive(Clone, Copy)]
pub struct ProbeSubject<'a> {
    pub kernel: &'a dyn Probed,
    pub items: usize,
    pub outputs: usize,
    pub is_tiled: bool,
    pub reduction: Reduction,
    pub cpu_threads: usize,
}

impl ProbeSubject<'_> {
    fn items_max(&self) -> usize {
        if self.cpu_threads == 0 { 0 } else { self.items.saturating_mul(2).min(ITEMS_MAX) }
    }
}

impl Probe {
    fn empty() -> Self {
        Self { version: VERSION, items: 0, groups: Vec::new() }
    }

    pub fn read(folder: &Path) -> io::Result<Self> {
        Self::parse(&json::read_small(&folder.join(PROBE))?)
    }

    /// The JSON of a probe for a sum that is finished, with as many items as `allowed_s` has room for.
    pub fn take(subject: ProbeSubject<'_>, allowed_s: f64) -> io::Result<Vec<u8>> {
        let (mut probe, started) = (Self::empty(), Instant::now());
        while probe.items < subject.items_max() && probe.extend(subject).is_some() {
            let next_s = started.elapsed().as_secs_f64() * (1.0 + 1.0 / probe.items as f64);
            if next_s > allowed_s && !(probe.is_blank() && probe.items < BLANK_ITEMS) {
                break;
            }
        }
        match probe.covers(subject) {
            true => Ok(serde_json::to_vec(&probe)?),
            false => Err(io::Error::other("the kernel failed")),
        }
    }

    pub fn parse(text: &[u8]) -> io::Result<Self> {
        let probe: Self = json::parse_versioned(text)?;
        let groups = (usize::BITS - probe.items.leading_zeros()) as usize;
        let is_sound = probe.items <= ITEMS_MAX && probe.groups.len() == groups;
        is_sound.then_some(probe).ok_or(io::Error::other("it is corrupt"))
    }

    /// Whether the probe will do for the sums that `subject` is about to add to the checkpoint.
    pub fn covers(&self, subject: ProbeSubject<'_>) -> bool {
        self.items > 0 || subject.cpu_threads == 0
    }

    /// Adds the next item, unless the kernel fails on it.
    fn extend(&mut self, subject: ProbeSubject<'_>) -> Option<()> {
        let item = scattered(self.items, subject.items);
        let mut outputs = 0..subject.outputs;
        if subject.is_tiled && subject.outputs > TILE_OUTPUTS {
            let first = scattered(self.items, subject.outputs - TILE_OUTPUTS + 1);
            outputs = first..first + TILE_OUTPUTS;
        }
        let values = subject.kernel.values(item, outputs.clone())?;
        let all = subject.outputs + values.len().saturating_sub(outputs.len());
        self.items += 1;
        self.groups.resize_with(self.items.ilog2() as usize + 1, Digest::default);
        let (digest, is_float) = (self.groups.last_mut()?, subject.kernel.tolerance().is_some());
        for (place, bits) in values.into_iter().enumerate().filter(|(_, bits)| *bits != 0) {
            let key = xxh3_64_with_seed(&(place as u64).to_le_bytes(), item as u64);
            // A minimum or maximum is decided by its small terms too, which a huge one must not hide.
            let number = f64::from_bits(bits);
            let number = if subject.reduction == Reduction::Sum { number } else { number.asinh() };
            if is_float && number.abs() < MAGNITUDE_MAX {
                let weighted = number * (1.0 + key as f64 / u64::MAX as f64);
                let output = match place.checked_sub(outputs.len()) {
                    Some(own) => subject.outputs + own,
                    None => outputs.start + place,
                };
                let bin = output * RUNS / all * RUN_BINS + output % RUN_BINS;
                let [sum, magnitude] = digest.bins.entry(bin).or_default();
                (*sum, *magnitude) = (*sum + weighted, *magnitude + weighted.abs());
            } else {
                // CPUs differ in the bits of a NaN.
                let bits = if is_float && number.is_nan() { u64::MAX } else { bits };
                let hash = xxh3_64_with_seed(&bits.to_le_bytes(), key);
                digest.exact = digest.exact.wrapping_add(hash);
            }
        }
        Some(())
    }

    fn is_blank(&self) -> bool {
        self.groups.iter().all(|digest| digest.exact == 0 && digest.bins.is_empty())
    }

    /// Computes the probed items again, and stops at the first group that differs.
    pub fn matches(&self, subject: ProbeSubject<'_>) -> bool {
        let (mut fresh, tolerance) = (Self::empty(), subject.kernel.tolerance().unwrap_or(0.0));
        self.groups.iter().enumerate().all(|(group, saved)| {
            let count = (1 << group).min(self.items - fresh.items);
            if !(0..count).all(|_| fresh.extend(subject).is_some()) {
                return false;
            }
            let found = &fresh.groups[group];
            let is_near = |bin: &usize| {
                let of = |digest: &Digest| digest.bins.get(bin).copied().unwrap_or_default();
                // An item whose term cancels to nearly zero is all rounding, so the usual size counts too.
                let all: f64 = self.groups.iter().map(|digest| of(digest)[1]).sum();
                let size = of(saved)[1] + all / self.items as f64;
                (of(found)[0] - of(saved)[0]).abs() <= tolerance * size
            };
            found.exact == saved.exact && saved.bins.keys().chain(found.bins.keys()).all(is_near)
        })
    }
}

/// Writes a probe into `folder` while the sum runs.
///
/// Most sums end before their first save, so this waits for `delay` first. A message on `done` says
/// that the sum has ended and needs no probe. A closed channel says that it has stopped.
pub fn record(
    subject: ProbeSubject<'_>,
    folder: &Path,
    delay: Duration,
    walltime_s: f64,
    done: &Receiver<()>,
) -> io::Result<()> {
    if done.recv_timeout(delay).is_ok() {
        return Ok(());
    }
    let (mut probe, started, mut written_s) = (Probe::empty(), Instant::now(), 0.0);
    let write = |probe: &Probe| json::write_json(&folder.join(PROBE), probe);
    if subject.cpu_threads == 0 {
        return write(&probe);
    }
    while probe.items < subject.items_max() && probe.extend(subject).is_some() {
        let spent_s = started.elapsed().as_secs_f64();
        let item_s = spent_s / probe.items as f64;
        let sum_s = item_s * subject.items as f64 / subject.cpu_threads as f64;
        let allowed_s = match done.try_recv() {
            Ok(()) => return Ok(()),
            Err(TryRecvError::Disconnected) => SHORT_S,
            Err(TryRecvError::Empty) if probe.is_blank() && probe.items < BLANK_ITEMS => f64::MAX,
            Err(TryRecvError::Empty) => SHORT_S.max(LONG_PART * sum_s.min(walltime_s)),
        };
        if spent_s + item_s > allowed_s {
            break;
        } else if spent_s > 2.0 * written_s + SHORT_S {
            write(&probe)?;
            written_s = spent_s;
        }
    }
    if probe.items == 0 { Err(io::Error::other("the kernel failed")) } else { write(&probe) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    struct Terms<F>(F);

    impl<F: Fn(f64, f64) -> f64 + Sync> Probed for Terms<F> {
        fn values(&self, item: usize, outputs: Range<usize>) -> Option<Vec<u64>> {
            Some(outputs.map(|output| self.0(item as f64, output as f64).to_bits()).collect())
        }

        fn tolerance(&self) -> Option<f64> {
            Some(1e-9)
        }
    }

    fn continues(
        reduction: Reduction,
        then: impl Fn(f64, f64) -> f64 + Sync,
        now: impl Fn(f64, f64) -> f64 + Sync,
    ) -> bool {
        let (folder, then, now) = (tempfile::tempdir().unwrap(), Terms(then), Terms(now));
        let [then, now] = [&then as &dyn Probed, &now].map(|kernel| ProbeSubject {
            kernel,
            items: 1000,
            outputs: 40,
            is_tiled: false,
            reduction,
            cpu_threads: 1,
        });
        let stopped = std::sync::mpsc::channel().1;
        record(then, folder.path(), Duration::ZERO, f64::MAX, &stopped).unwrap();
        Probe::read(folder.path()).unwrap().matches(now)
    }

    #[test]
    fn rounding_is_allowed_and_a_change_is_not() {
        let term = |i: f64, j: f64| (i + j).sin();
        let with = |now: &(dyn Fn(f64, f64) -> f64 + Sync)| continues(Reduction::Sum, term, now);
        assert!(with(&|i, j| i.sin() * j.cos() + i.cos() * j.sin()));
        assert!(!with(&|i, j| term(i, j) * 1.000_001));
        assert!(!with(&|i, j| if (100.0..140.0).contains(&i) { 0.0 } else { term(i, j) }));
        assert!(!with(&|i, j| if j == 39.0 { f64::NAN } else { term(i, j) }));
        assert!(!with(&|i, j| term(i, (j + 32.0) % 40.0)));
        assert!(!with(&|i, j| if i == 617.0 { 0.0 } else { term(i, j) }));
        let unlike = |factor: f64| move |i: f64, j| if j < 32.0 { 1e12 } else { factor * i };
        assert!(!continues(Reduction::Sum, unlike(1.0), unlike(1.01)));
        assert!(continues(Reduction::Sum, |_, _| f64::NAN, |_, _| -f64::NAN));
        let sparse = |factor: f64| move |i, _| if i % 9.0 == 0.0 { factor * i } else { 1e30 };
        assert!(!continues(Reduction::Min, sparse(1.0), sparse(1.01)));
    }

    #[test]
    fn the_order_reaches_every_item() {
        for count in 1..200 {
            let all: BTreeSet<usize> =
                (0..2 * count).map(|place| scattered(place, count)).collect();
            assert!(all.into_iter().eq(0..count));
        }
    }
}
