//! Times a GPU's copies for the journal, by the GPU's own clock.
//!
//! A copy is only queued, so the host cannot see when it runs. An event on either side of it can.
//! One more event, at a known time of the host, places them on the host's clock.

use hetrun_core::Error;
use hetrun_core::timeline::{Activity, Span};

use super::driver::{Driver, Stream};
use crate::journal;

/// What is being timed.
#[derive(Clone, Copy)]
pub(crate) struct Lap {
    activity: Activity,
    stream: Stream,
    bytes: usize,
    layer: Option<usize>,
}

impl Lap {
    pub(crate) fn new(activity: Activity, stream: Stream, bytes: usize) -> Self {
        Self { activity, stream, bytes, layer: None }
    }

    pub(crate) fn of_layer(self, layer: usize) -> Self {
        Self { layer: Some(layer), ..self }
    }
}

/// Does nothing unless the journal is open.
pub(crate) struct Stopwatch<D: Driver> {
    /// An event, and the host's time when it was reached.
    anchor: Option<(D::Event, f64)>,
    laps: Vec<(Lap, [D::Event; 2])>,
}

impl<D: Driver> Stopwatch<D> {
    pub(crate) fn new() -> Self {
        Self { anchor: None, laps: Vec::new() }
    }

    /// Sets the GPU's clock against the host's. Call it while the copy stream is idle. Times come out
    /// early by the microseconds that an event takes to reach the GPU.
    pub(crate) fn start(&mut self, driver: &D) -> Result<(), Error> {
        if let Some(now_s) = journal::now_s() {
            let anchor = driver.mark(Stream::Copy)?;
            D::wait(&anchor)?;
            (self.anchor, self.laps) = (Some((anchor, now_s)), Vec::new());
        }
        Ok(())
    }

    /// Calls `queue`, and times what that gives to the lap's stream.
    pub(crate) fn time(
        &mut self,
        driver: &D,
        lap: Lap,
        queue: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.anchor.is_none() {
            return queue();
        }
        let start = driver.mark(lap.stream)?;
        queue()?;
        self.laps.push((lap, [start, driver.mark(lap.stream)?]));
        Ok(())
    }

    /// Waits for the end of all laps, and moves them to the journal.
    pub(crate) fn finish(&mut self) -> Result<(), Error> {
        let Some((anchor, anchor_s)) = &self.anchor else {
            return Ok(());
        };
        for (lap, [start, end]) in self.laps.drain(..) {
            D::wait(&end)?;
            let start_s = anchor_s + D::elapsed_s(anchor, &start);
            let span = Span::new(start_s, start_s + D::elapsed_s(&start, &end), lap.bytes as f64);
            let range = lap.layer.map_or([0; 2], journal::layer);
            journal::record(lap.activity, Span { range, ..span });
        }
        Ok(())
    }
}
