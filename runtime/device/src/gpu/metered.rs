//! A driver that tells the meter what another driver is asked to do.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hetrun_core::Error;

use super::driver::{Driver, Gemm, LaunchArgument, Operand, Stream};
use super::launch::{LaunchGrid, LaunchLimits};
use super::meter::{self, count};
use super::precision::Precision;
use super::stalls::{Phase, Stamps};

type SharedStamps<D> = Arc<Mutex<Stamps<<D as Driver>::Event>>>;

pub(crate) struct Metered<D: Driver> {
    /// Those of the compute stream, if stalls are timed.
    stamps: Option<SharedStamps<D>>,
    driver: D,
}

pub(crate) struct MeteredEvent<D: Driver> {
    event: D::Event,
    /// If it was last recorded in the compute stream: how many stamps lie before it.
    stamps_before: Option<(SharedStamps<D>, usize)>,
}

fn lock<E>(stamps: &Mutex<Stamps<E>>) -> MutexGuard<'_, Stamps<E>> {
    stamps.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<D: Driver> Metered<D> {
    fn stamps_of(&self, stream: Stream) -> Option<&SharedStamps<D>> {
        self.stamps.as_ref().filter(|_| stream == Stream::Compute)
    }

    /// Notes what `stream` gets from now on.
    fn enter_phase(&self, stream: Stream, phase: Phase) -> Result<(), Error> {
        let Some((stamps, now)) = self.stamps_of(stream).zip(meter::host_time()) else {
            return Ok(());
        };
        lock(stamps).enter(phase, now, |spare| {
            let mut event = spare.map_or_else(|| self.driver.event(), Ok)?;
            self.driver.record(stream, &mut event).map(|()| event)
        })
    }

    /// Call it when `event` has just been recorded in `stream`.
    fn note_place(&self, stream: Stream, event: &mut MeteredEvent<D>) {
        event.stamps_before = self.stamps_of(stream).map(|it| (Arc::clone(it), lock(it).count()));
    }

    fn copy(
        &self,
        stream: Stream,
        done: &mut MeteredEvent<D>,
        queue: impl FnOnce(&mut D::Event) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.enter_phase(stream, Phase::Bus)?;
        queue(&mut done.event)?;
        self.note_place(stream, done);
        self.enter_phase(stream, Phase::Host)
    }
}

// A method that is left out here would hide the inner driver's behind the table's default.
#[deny(clippy::missing_trait_methods)]
impl<D: Driver> Driver for Metered<D> {
    type Buffer = D::Buffer;
    type Pinned = D::Pinned;
    type Event = MeteredEvent<D>;
    type Module = D::Module;
    type Function = D::Function;

    const SHARES_BUFFERS: bool = D::SHARES_BUFFERS;

    fn open(ordinal: usize, have_timers: bool) -> Result<Self, Error> {
        let stamps = meter::host_time().map(|_| Arc::new(Mutex::new(Stamps::new())));
        let own = Self { driver: D::open(ordinal, have_timers || stamps.is_some())?, stamps };
        own.enter_phase(Stream::Compute, Phase::Host).map(|()| own)
    }

    fn enter(&self) -> Result<(), Error> {
        self.driver.enter()
    }

    fn free_bytes(&self) -> Result<usize, Error> {
        self.driver.free_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<D::Buffer, Error> {
        self.driver.allocate(bytes)
    }

    fn pin(&self, bytes: usize) -> Result<D::Pinned, Error> {
        self.driver.pin(bytes)
    }

    fn zero(&self, buffer: &mut D::Buffer, bytes: usize) -> Result<(), Error> {
        // This is too short to end a wait for the host, which may pack its items only afterwards.
        self.driver.zero(buffer, bytes)
    }

    unsafe fn upload(
        &self,
        stream: Stream,
        from: &[u8],
        to: &mut D::Buffer,
        offset_bytes: usize,
        done: &mut Self::Event,
    ) -> Result<(), Error> {
        self.copy(stream, done, |done| {
            // SAFETY: the caller's promises are those that the inner driver needs.
            unsafe { self.driver.upload(stream, from, to, offset_bytes, done) }
                .map(|()| count(|it| &it.uploaded_bytes, from.len() as u64))
        })
    }

    unsafe fn download(
        &self,
        stream: Stream,
        to: &mut [u8],
        from: &D::Buffer,
        offset_bytes: usize,
        done: &mut Self::Event,
    ) -> Result<(), Error> {
        self.copy(stream, done, |done| {
            // SAFETY: the caller's promises are those that the inner driver needs.
            unsafe { self.driver.download(stream, to, from, offset_bytes, done) }
                .map(|()| count(|it| &it.downloaded_bytes, to.len() as u64))
        })
    }

    fn event(&self) -> Result<Self::Event, Error> {
        Ok(MeteredEvent { event: self.driver.event()?, stamps_before: None })
    }

    fn record(&self, stream: Stream, event: &mut Self::Event) -> Result<(), Error> {
        self.enter_phase(stream, Phase::Host)?;
        self.driver.record(stream, &mut event.event).map(|()| self.note_place(stream, event))
    }

    // The stand-in for CUDA's driver tells waits apart by their nearest callers, so the two kinds of
    // wait add no frame to the stack.
    #[inline(always)]
    fn stream_wait(&self, stream: Stream, event: &Self::Event) -> Result<(), Error> {
        self.enter_phase(stream, Phase::Bus)?;
        self.driver.stream_wait(stream, &event.event)?;
        self.enter_phase(stream, Phase::Host)
    }

    #[inline(always)]
    fn wait(event: &Self::Event) -> Result<(), Error> {
        count(|it| &it.waits, 1);
        D::wait(&event.event)?;
        if let Some((stamps, reached)) = &event.stamps_before {
            let stalls = lock(stamps).read(*reached, D::elapsed_s);
            count(|it| &it.host_wait_ns, (1e9 * stalls.host_s) as u64);
            count(|it| &it.bus_wait_ns, (1e9 * stalls.bus_s) as u64);
        }
        Ok(())
    }

    fn elapsed_s(start: &Self::Event, end: &Self::Event) -> f64 {
        D::elapsed_s(&start.event, &end.event)
    }

    fn load(&self, source: &str) -> Result<D::Module, Error> {
        self.driver.load(source)
    }

    fn function(
        &self,
        module: &D::Module,
        name: &str,
    ) -> Result<(D::Function, LaunchLimits), Error> {
        self.driver.function(module, name)
    }

    fn launch(
        &self,
        function: &D::Function,
        grid: LaunchGrid,
        arguments: &[LaunchArgument<'_, Self>],
    ) -> Result<(), Error> {
        let inner = arguments.iter().map(|argument| match *argument {
            LaunchArgument::Buffer(buffer) => LaunchArgument::Buffer(buffer),
            LaunchArgument::Part(buffer, at, bytes) => LaunchArgument::Part(buffer, at, bytes),
            LaunchArgument::Count(count) => LaunchArgument::Count(count),
            LaunchArgument::Number(number) => LaunchArgument::Number(number),
        });
        self.enter_phase(Stream::Compute, Phase::Computing)?;
        self.driver.launch(function, grid, &inner.collect::<Vec<_>>())?;
        count(|it| &it.launches, 1);
        Ok(())
    }

    fn has_host_memory(&self) -> bool {
        self.driver.has_host_memory()
    }

    fn has_ieee_floats(&self) -> bool {
        self.driver.has_ieee_floats()
    }

    fn load_blas(&mut self) {
        self.driver.load_blas();
    }

    fn set_precision(&mut self, precision: Precision) -> Result<(), Error> {
        self.driver.set_precision(precision)
    }

    fn multiply(&self, gemm: &Gemm<'_, Self>) -> Result<bool, Error> {
        let [result, left, right] = [&gemm.result, &gemm.left, &gemm.right].map(
            |&Operand { buffer, offset_bytes, is_transposed }| Operand::<D> {
                buffer,
                offset_bytes,
                is_transposed,
            },
        );
        let &Gemm { m, n, k, adds, .. } = gemm;
        self.enter_phase(Stream::Compute, Phase::Computing)?;
        let is_taken = self.driver.multiply(&Gemm { result, left, right, m, n, k, adds })?;
        count(|it| &it.launches, is_taken.into());
        Ok(is_taken)
    }

    fn mark(&self, stream: Stream) -> Result<Self::Event, Error> {
        let mut event = self.event()?;
        self.record(stream, &mut event).map(|()| event)
    }
}
