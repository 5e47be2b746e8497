//! Moves bytes between the host and the device, through two pinned buffers that take turns.

use std::ops::Range;

use hetrun_core::timeline::Activity;
use hetrun_core::{Error, cut};
use rayon::ThreadPool;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

use super::rows::{Page, Pages, Rows};
use crate::gpu::driver::{Driver, Stream};
use crate::gpu::staging::Staging;
use crate::gpu::stopwatch::{Lap, Stopwatch};

/// The most that one copy moves, unless a single row is larger.
pub(super) const TRANSFER_BYTES: usize = 8 << 20;
/// Fewer bytes are packed sooner than threads are woken.
const SHARED_BYTES_MIN: usize = 1 << 20;

pub(super) struct Bus<D: Driver> {
    /// Upload number `n` goes through staging `n % 2`.
    stagings: [Staging<D>; 2],
    /// The uploads so far.
    uploads: usize,
    /// The latest one that the compute stream has yet to wait for.
    unawaited: Option<usize>,
    /// The threads that pack, if the GPU has several.
    packers: Option<ThreadPool>,
    pub(super) stopwatch: Stopwatch<D>,
}

impl<D: Driver> Bus<D> {
    /// Pinning memory stalls the device, so both buffers get their usual size at once.
    pub(super) fn new(driver: &D, packers: Option<ThreadPool>) -> Result<Self, Error> {
        let staging = || Staging::new(driver, TRANSFER_BYTES);
        let stagings = [staging()?, staging()?];
        Ok(Self { stagings, uploads: 0, unawaited: None, packers, stopwatch: Stopwatch::new() })
    }

    /// Queues the uploads on `stream` that make the `wanted` rows current in `to`, whose state `copy` is.
    pub(super) fn upload(
        &mut self,
        driver: &D,
        stream: Stream,
        (from, wanted): (&Rows<'_>, Range<usize>),
        (to, copy): (&mut D::Buffer, &mut Pages),
    ) -> Result<(), Error> {
        if wanted.is_empty() {
            return Ok(());
        }
        let batch = (TRANSFER_BYTES / (copy.page_rows * from.row_bytes)).max(1);
        let pages = copy.page_of(wanted.start)..copy.page_of(wanted.end - 1) + 1;
        let stale = runs(pages.start, copy.pages[pages].iter().map(|page| !page.is_current));
        let mut batches = stale.into_iter().flat_map(|run| cut(run, batch));
        batches.try_for_each(|pages| self.upload_pages(driver, stream, from, pages, to, copy))
    }

    /// Packs `pages`, which fit one transfer, and uploads those that have changed.
    fn upload_pages(
        &mut self,
        driver: &D,
        stream: Stream,
        from: &Rows<'_>,
        pages: Range<usize>,
        to: &mut D::Buffer,
        copy: &mut Pages,
    ) -> Result<(), Error> {
        let (rows, staging) = (copy.rows_of(pages.clone()), &mut self.stagings[self.uploads % 2]);
        let bytes = rows.len() * from.row_bytes;
        if staging.bytes() < bytes {
            *staging = Staging::new(driver, bytes)?;
        }
        let (memory, page_bytes) = (&mut staging.wait()?[..bytes], copy.page_rows * from.row_bytes);
        let pack = |(index, memory): (usize, &mut [u8])| {
            let packed = (from.pack)(copy.rows_of(pages.start + index..pages.start + index + 1));
            if packed.len() != memory.len() {
                return Err(Error::unsupported(
                    "the GPU kernel's items are not of its stated size",
                ));
            }
            memory.copy_from_slice(&packed);
            // The hash is of the very bytes that travel, even if their owner changes them meanwhile.
            Ok(copy.needs_hashes().then(|| xxh3_128(memory)))
        };
        let hashes: Vec<_> = match self.packers.as_ref().filter(|_| bytes >= SHARED_BYTES_MIN) {
            Some(pool) => pool.install(|| {
                memory.par_chunks_mut(page_bytes).enumerate().map(pack).collect::<Result<_, _>>()
            }),
            None => memory.chunks_mut(page_bytes).enumerate().map(pack).collect(),
        }?;
        let held = &mut copy.pages[pages.clone()];
        let has_changed =
            hashes.iter().zip(&*held).map(|(new, old)| new.is_none() || *new != old.hash);
        let changed = runs(0, has_changed);
        // If an upload fails, nothing is known of these pages.
        held.fill(Page::default());
        let start_bytes = copy.offset_bytes + (rows.start - copy.rows.start) * from.row_bytes;
        for run in &changed {
            let part = run.start * page_bytes..(run.end * page_bytes).min(bytes);
            let lap = Lap::new(Activity::Upload, stream, part.len());
            self.stopwatch.time(driver, lap, || {
                staging.upload_part(driver, stream, part.clone(), to, start_bytes + part.start)
            })?;
        }
        held.iter_mut()
            .zip(hashes)
            .for_each(|(page, hash)| *page = Page { is_current: true, hash });
        if !changed.is_empty() {
            self.unawaited =
                if stream == Stream::Copy { Some(self.uploads) } else { self.unawaited };
            self.uploads += 1;
        }
        Ok(())
    }

    /// Makes the compute stream wait for the uploads so far, and returns their number.
    pub(super) fn precede_computing(&mut self, driver: &D) -> Result<usize, Error> {
        if let Some(latest) = self.unawaited.take() {
            self.stagings[latest % 2].precede(driver, Stream::Compute)?;
        }
        Ok(self.uploads)
    }

    /// Frees the stagings of the first so many `uploads` without a wait.
    ///
    /// # Safety
    ///
    /// The host must have waited for a launch that [`Self::precede_computing`] put behind them.
    pub(super) unsafe fn assume_done(&mut self, uploads: usize) {
        for number in self.uploads.saturating_sub(2)..uploads {
            // SAFETY: this upload is over, and is the latest of its staging. Downloads are never left queued.
            unsafe { self.stagings[number % 2].assume_done() };
        }
    }

    /// Gives `take` the first so many `bytes` of `from` in pieces, each with its start. One piece is
    /// taken while the next is on its way.
    pub(super) fn download(
        &mut self,
        driver: &D,
        (from, bytes): (&D::Buffer, usize),
        piece_bytes: usize,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<(), Error> {
        let pieces: Vec<_> = cut(0..bytes, piece_bytes).collect();
        // The compute stream has waited for the staging of the latest upload already.
        let latest = self.uploads + 1;
        for step in 0..=pieces.len() {
            if let Some(piece) = pieces.get(step) {
                let staging = &mut self.stagings[(latest + step) % 2];
                let lap = Lap::new(Activity::Download, Stream::Compute, piece.len());
                self.stopwatch.time(driver, lap, || {
                    staging.download(driver, piece.len(), from, piece.start)
                })?;
            }
            if let Some(arrived) = step.checked_sub(1) {
                let piece = &pieces[arrived];
                take(piece.start, &self.stagings[(latest + arrived) % 2].wait()?[..piece.len()]);
            }
        }
        Ok(())
    }
}

/// The ranges in which `flags`, which are numbered from `first`, are set.
fn runs(first: usize, flags: impl Iterator<Item = bool>) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (place, _) in (first..).zip(flags).filter(|(_, is_set)| *is_set) {
        match runs.last_mut().filter(|run| run.end == place) {
            Some(run) => run.end += 1,
            None => runs.push(place..place + 1),
        }
    }
    runs
}
