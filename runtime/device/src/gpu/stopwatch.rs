//! Times a GPU's copies for the journal, by the GPU's own clock.
//!
//! A copy is only queued, so the host cannot see when it runs. An event on either side of it can.
//! One more event, at a known time of the host, places them on the host's clock.

use hetrun_core::Error;
use hetrun_core::timeline::{Activity, Span};

use super::backend::{Argument, Backend, Buffer};
use super::launch::{Grid, Limits};
use super::layers::streams::{Stream, Streams};
use crate::journal;

/// The part of [`Streams`] that tells the time, under names that a [`Backend`] does not have.
pub(super) trait Stamps {
    type Stamp: Send;

    fn stamp(&mut self, stream: Stream) -> Result<Self::Stamp, Error>;
    fn await_stamp(&mut self, stamp: &Self::Stamp) -> Result<(), Error>;
    fn between_s(&mut self, stamps: [&Self::Stamp; 2]) -> f64;
}

impl<S: Streams> Stamps for S {
    type Stamp = S::Event;

    fn stamp(&mut self, stream: Stream) -> Result<S::Event, Error> {
        self.record(stream)
    }

    fn await_stamp(&mut self, stamp: &S::Event) -> Result<(), Error> {
        self.wait(stamp)
    }

    fn between_s(&mut self, stamps: [&S::Event; 2]) -> f64 {
        self.elapsed_s(stamps)
    }
}

/// What is being timed.
#[derive(Clone, Copy)]
pub(super) struct Lap {
    activity: Activity,
    stream: Stream,
    bytes: usize,
    layer: Option<usize>,
    lane: Option<usize>,
}

impl Lap {
    pub(super) fn new(activity: Activity, stream: Stream, bytes: usize) -> Self {
        Self { activity, stream, bytes, layer: None, lane: None }
    }

    pub(super) fn of_layer(self, layer: usize) -> Self {
        Self { layer: Some(layer), ..self }
    }
}

/// Does nothing unless the journal is open.
pub(super) struct Stopwatch<S: Stamps> {
    anchor: Option<(S::Stamp, f64)>,
    laps: Vec<(Lap, [S::Stamp; 2])>,
}

impl<S: Stamps> Stopwatch<S> {
    pub(super) fn new() -> Self {
        Self { anchor: None, laps: Vec::new() }
    }

    /// Call it while the streams are idle. Times come out early by the microseconds that an event
    /// takes to reach the GPU.
    pub(super) fn set(&mut self, gpu: &mut S) -> Result<(), Error> {
        if let Some(now_s) = journal::now_s() {
            let stamp = gpu.stamp(Stream::Copy)?;
            gpu.await_stamp(&stamp)?;
            (self.anchor, self.laps) = (Some((stamp, now_s)), Vec::new());
        }
        Ok(())
    }

    pub(super) fn time(
        &mut self,
        gpu: &mut S,
        lap: Lap,
        queue: impl FnOnce(&mut S) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.anchor.is_none() {
            return queue(gpu);
        }
        let start = gpu.stamp(lap.stream)?;
        queue(gpu)?;
        self.laps.push((lap, [start, gpu.stamp(lap.stream)?]));
        Ok(())
    }

    /// Moves the laps of that lane, or of none, to the journal. Their copies must be over.
    pub(super) fn read(&mut self, gpu: &mut S, lane: Option<usize>) -> Result<(), Error> {
        let Some((anchor, anchor_s)) = &self.anchor else {
            return Ok(());
        };
        for (lap, [start, end]) in self.laps.extract_if(.., |(lap, _)| lap.lane == lane) {
            gpu.await_stamp(&end)?;
            let start_s = anchor_s + gpu.between_s([anchor, &start]);
            let span =
                Span::new(start_s, start_s + gpu.between_s([&start, &end]), lap.bytes as f64);
            let range = lap.layer.map_or([0; 2], journal::layer);
            journal::record(lap.activity, Span { range, ..span });
        }
        Ok(())
    }
}

/// `backend`, with its copies timed if the journal is open.
pub(super) fn timed<B: Backend + Stamps + 'static>(backend: B) -> Box<dyn Backend> {
    match journal::now_s() {
        Some(_) => Box::new(Timed { stopwatch: Stopwatch::new(), backend }),
        None => Box::new(backend),
    }
}

struct Timed<B: Stamps> {
    /// Dropped before the context of its events.
    stopwatch: Stopwatch<B>,
    backend: B,
}

impl<B: Backend + Stamps> Backend for Timed<B> {
    fn enter(&mut self) -> Result<(), Error> {
        self.backend.enter()?;
        self.stopwatch.set(&mut self.backend)
    }

    fn upload(&mut self, lane: usize, to: Buffer, at: usize, bytes: usize) -> Result<(), Error> {
        let lap = Lap { lane: Some(lane), ..Lap::new(Activity::Upload, Stream::Copy, bytes) };
        self.stopwatch.time(&mut self.backend, lap, |gpu| gpu.upload(lane, to, at, bytes))
    }

    fn download(&mut self, lane: usize, of: Buffer, at: usize, bytes: usize) -> Result<(), Error> {
        let lap = Lap { lane: Some(lane), ..Lap::new(Activity::Download, Stream::Compute, bytes) };
        self.stopwatch.time(&mut self.backend, lap, |gpu| gpu.download(lane, of, at, bytes))
    }

    fn wait(&mut self, lane: usize) -> Result<(), Error> {
        self.backend.wait(lane)?;
        self.stopwatch.read(&mut self.backend, Some(lane))
    }

    fn room_bytes(&mut self) -> Result<usize, Error> {
        self.backend.room_bytes()
    }

    fn load(&mut self, source: &str) -> Result<Limits, Error> {
        self.backend.load(source)
    }

    fn reserve(&mut self, buffer: Buffer, bytes: usize) -> Result<(), Error> {
        self.backend.reserve(buffer, bytes)
    }

    fn host_memory(&mut self, lane: usize, bytes: usize) -> Result<&mut [u8], Error> {
        self.backend.host_memory(lane, bytes)
    }

    fn clear_sums(&mut self, bytes: usize) -> Result<(), Error> {
        self.backend.clear_sums(bytes)
    }

    fn launch(&mut self, grid: Grid, arguments: &[Argument]) -> Result<(), Error> {
        self.backend.launch(grid, arguments)
    }

    fn mark(&mut self, lane: usize) -> Result<(), Error> {
        self.backend.mark(lane)
    }
}
