//! Pinned host memory that the host cannot touch while a copy uses it.

use std::ops::Range;

use hetrun_core::Error;

use super::driver::{Driver, Stream};

/// The host's end of asynchronous copies.
///
/// One event stands behind every queued copy: a copy on one stream is first ordered after those on the
/// others. The memory is handed out, or freed, only after a wait for that event.
pub(crate) struct Staging<D: Driver> {
    memory: D::Pinned,
    bytes: usize,
    done: D::Event,
    /// The stream that comes after `done`, unless the host has waited for it.
    busy_in: Option<Stream>,
}

impl<D: Driver> Staging<D> {
    pub(crate) fn new(driver: &D, bytes: usize) -> Result<Self, Error> {
        Ok(Self { memory: driver.pin(bytes.max(1))?, bytes, done: driver.event()?, busy_in: None })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Sleeps until the queued work is done, and returns the memory.
    pub(crate) fn wait(&mut self) -> Result<&mut [u8], Error> {
        if self.busy_in.is_some() {
            D::wait(&self.done)?;
            self.busy_in = None;
        }
        Ok(&mut self.memory[..self.bytes])
    }

    /// Spares the next [`Self::wait`] its call of the driver.
    ///
    /// # Safety
    ///
    /// The host must have waited for something that comes after all the queued work.
    pub(crate) unsafe fn assume_done(&mut self) {
        self.busy_in = None;
    }

    /// Makes all that `stream` gets from now on wait for the queued copies.
    pub(crate) fn precede(&mut self, driver: &D, stream: Stream) -> Result<(), Error> {
        if self.busy_in.is_some_and(|busy_in| busy_in != stream) {
            driver.stream_wait(stream, &self.done)?;
            self.busy_in = Some(stream);
        }
        Ok(())
    }

    fn occupy(&mut self, driver: &D, stream: Stream) -> Result<(), Error> {
        self.precede(driver, stream).map(|()| self.busy_in = Some(stream))
    }

    /// Queues a copy of the first `bytes` into `to`.
    pub(crate) fn upload(
        &mut self,
        driver: &D,
        stream: Stream,
        bytes: usize,
        to: &mut D::Buffer,
        offset_bytes: usize,
    ) -> Result<(), Error> {
        self.upload_part(driver, stream, 0..bytes, to, offset_bytes)
    }

    /// The same for any `part`.
    pub(crate) fn upload_part(
        &mut self,
        driver: &D,
        stream: Stream,
        part: Range<usize>,
        to: &mut D::Buffer,
        offset_bytes: usize,
    ) -> Result<(), Error> {
        self.occupy(driver, stream)?;
        // SAFETY: the memory is pinned, and stays busy until the host has waited for `done`.
        unsafe { driver.upload(stream, &self.memory[part], to, offset_bytes, &mut self.done) }
    }

    /// Queues a copy from `from` into the first `bytes`, on the compute stream.
    pub(crate) fn download(
        &mut self,
        driver: &D,
        bytes: usize,
        from: &D::Buffer,
        offset_bytes: usize,
    ) -> Result<(), Error> {
        self.download_on(driver, Stream::Compute, bytes, from, offset_bytes)
    }

    /// The same on any stream.
    pub(crate) fn download_on(
        &mut self,
        driver: &D,
        stream: Stream,
        bytes: usize,
        from: &D::Buffer,
        offset_bytes: usize,
    ) -> Result<(), Error> {
        self.occupy(driver, stream)?;
        let to = &mut self.memory[..bytes];
        // SAFETY: the memory is pinned, and stays busy until the host has waited for `done`.
        unsafe { driver.download(stream, to, from, offset_bytes, &mut self.done) }
    }

    /// Makes [`Self::wait`] also wait for all that the compute stream has been given.
    pub(crate) fn fence(&mut self, driver: &D) -> Result<(), Error> {
        self.occupy(driver, Stream::Compute)?;
        driver.record(Stream::Compute, &mut self.done)
    }
}

impl<D: Driver> Drop for Staging<D> {
    fn drop(&mut self) {
        // A wait fails only if the context is lost, and then no copy runs any more.
        let _ = self.wait();
    }
}
