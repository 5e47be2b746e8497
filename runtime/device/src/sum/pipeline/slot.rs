//! The memory of one queued launch.

use hetrun_core::Error;
use hetrun_core::timeline::Activity;

use super::memory::GrowingBuffer;
use crate::gpu::driver::{Driver, Stream};
use crate::gpu::staging::Staging;
use crate::gpu::stopwatch::{Lap, Stopwatch};

pub(super) struct Slot<D: Driver> {
    /// Takes what the launch returns, and stays busy until the launch is over. It is freed first.
    staging: Option<Staging<D>>,
    /// The launch's items, unless they are resident.
    pub(super) items: GrowingBuffer<D>,
    /// The word in which the kernel reports a failure, if it has one, and then the items' outputs.
    pub(super) results: GrowingBuffer<D>,
    /// Whether `items` has been given its size for this round.
    pub(super) is_sized: bool,
}

impl<D: Driver> Slot<D> {
    pub(super) fn new() -> Self {
        let (items, results) = Default::default();
        Self { staging: None, items, results, is_sized: false }
    }

    /// Makes room for results of so many `bytes`. To grow later would stall both streams.
    pub(super) fn reserve_results(&mut self, driver: &D, bytes: usize) -> Result<(), Error> {
        if self.staging.as_ref().is_none_or(|staging| staging.bytes() < bytes) {
            self.staging = Some(Staging::new(driver, bytes)?);
        }
        self.results.reserve(driver, bytes).map(drop)
    }

    /// Queues the download of so many `bytes` of results, behind the launch.
    pub(super) fn close(
        &mut self,
        driver: &D,
        stopwatch: &mut Stopwatch<D>,
        bytes: usize,
    ) -> Result<(), Error> {
        let staging = self.staging.as_mut().expect("the results have their room");
        if bytes == 0 {
            return staging.fence(driver);
        }
        let lap = Lap::new(Activity::Download, Stream::Compute, bytes);
        stopwatch.time(driver, lap, || staging.download(driver, bytes, self.results.get(), 0))
    }

    /// As [`Staging::assume_done`].
    ///
    /// # Safety
    ///
    /// The host must have waited for something that the compute stream got after the slot's download.
    pub(super) unsafe fn assume_done(&mut self) {
        // SAFETY: that is the caller's promise.
        self.staging.iter_mut().for_each(|staging| unsafe { staging.assume_done() });
    }

    /// Sleeps until the launch is over, and returns its results.
    pub(super) fn wait(&mut self) -> Result<&[u8], Error> {
        self.staging.as_mut().map_or(Ok(&[]), |staging| staging.wait().map(|bytes| &*bytes))
    }
}
