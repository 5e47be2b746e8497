//! Measures for how long the compute stream waits for the host and for the bus, with no wait of its own.
//!
//! The stream gets a stamp, which is a timed event, wherever the kind of thing that it is given changes:
//!
//! ```text
//! queued    stream wait      launch, launch, event         launch
//! stamps   |    Bus     | Host |    Computing     |  Host  |
//! ```
//!
//! The GPU reaches a stamp when the work before it is over and the host has queued the stamp. So a
//! `Host` span is empty if the host was in time. A stamp is read once the host has waited for a later
//! event anyway. Gaps between launches with no event between them go unseen: a stamp at each launch
//! would slow short kernels down.

use std::collections::VecDeque;

/// What the stream does from one stamp to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Computing,
    /// It copies, or waits for another stream's copy.
    Bus,
    /// It has been given nothing.
    Host,
}

/// A moment of the worker, and how much of its time has gone into chunks.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostTime {
    /// All the time so far in which it had no chunk.
    between_chunks_s: f64,
    /// The age of its chunk, if it has one.
    in_chunk_s: Option<f64>,
}

#[derive(Default)]
pub(super) struct ChunkClock {
    is_in_chunk: bool,
    changed_s: f64,
    between_chunks_s: f64,
}

impl ChunkClock {
    pub(super) fn set(&mut self, now_s: f64, is_in_chunk: bool) {
        let between_chunks_s = self.read(now_s).between_chunks_s;
        *self = Self { is_in_chunk, changed_s: now_s, between_chunks_s };
    }

    pub(super) fn read(&self, now_s: f64) -> HostTime {
        let age_s = now_s - self.changed_s;
        HostTime {
            between_chunks_s: self.between_chunks_s + if self.is_in_chunk { 0.0 } else { age_s },
            in_chunk_s: self.is_in_chunk.then_some(age_s),
        }
    }
}

struct Stamp<E> {
    event: E,
    /// What follows the stamp.
    phase: Phase,
    queued: HostTime,
}

/// The waits within chunks, in seconds.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Stalls {
    pub(super) host_s: f64,
    pub(super) bus_s: f64,
}

/// The stamps of one stream, whose events have the type `E`.
pub(super) struct Stamps<E> {
    /// The last that was read, and all later ones.
    open: VecDeque<Stamp<E>>,
    /// How many came before those.
    closed: usize,
    spare_events: Vec<E>,
}

impl<E> Stamps<E> {
    pub(super) fn new() -> Self {
        Self { open: VecDeque::new(), closed: 0, spare_events: Vec::new() }
    }

    /// How many stamps the stream has had.
    pub(super) fn count(&self) -> usize {
        self.closed + self.open.len()
    }

    /// Goes on to `phase`. If that is a change, `record` puts a spare event or a new one in the stream.
    pub(super) fn enter<Failure>(
        &mut self,
        phase: Phase,
        now: HostTime,
        record: impl FnOnce(Option<E>) -> Result<E, Failure>,
    ) -> Result<(), Failure> {
        if self.open.back().is_none_or(|last| last.phase != phase) {
            let event = record(self.spare_events.pop())?;
            self.open.push_back(Stamp { event, phase, queued: now });
        }
        Ok(())
    }

    /// The stalls that have not been read yet, up to the first `count` stamps, which have been reached.
    pub(super) fn read(&mut self, count: usize, elapsed_s: impl Fn(&E, &E) -> f64) -> Stalls {
        let mut stalls = Stalls::default();
        while self.closed + 1 < count
            && let Some(start) = self.open.pop_front()
        {
            let end = &self.open[0];
            match start.phase {
                Phase::Host => {
                    // The gap ended when `end` was queued. It began either before the last chunk
                    // ended, or so late that only the current one counts.
                    let gap_s = elapsed_s(&start.event, &end.event);
                    let excused_s = end.queued.between_chunks_s - start.queued.between_chunks_s;
                    let in_current_s = gap_s.min(end.queued.in_chunk_s.unwrap_or(0.0));
                    stalls.host_s += (gap_s - excused_s).max(in_current_s);
                }
                Phase::Bus if start.queued.in_chunk_s.is_some() => {
                    stalls.bus_s += elapsed_s(&start.event, &end.event);
                }
                Phase::Bus | Phase::Computing => {}
            }
            self.closed += 1;
            self.spare_events.push(start.event);
        }
        stalls
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A host and a stream on a made-up clock. An event is the time at which the stream reaches it.
    struct Model {
        now_s: f64,
        stream_free_s: f64,
        chunks: ChunkClock,
        stamps: Stamps<f64>,
    }

    impl Model {
        fn new() -> Self {
            let (chunks, stamps) = (ChunkClock::default(), Stamps::new());
            Self { now_s: 0.0, stream_free_s: 0.0, chunks, stamps }
        }

        fn chunk_at(&mut self, now_s: f64, is_in_chunk: bool) {
            self.now_s = now_s;
            self.chunks.set(now_s, is_in_chunk);
        }

        /// At `now_s`, queues something that takes `length_s`, and an event behind it.
        fn queue_at(&mut self, now_s: f64, phase: Phase, length_s: f64) {
            self.now_s = now_s;
            for (phase, length_s) in [(phase, length_s), (Phase::Host, 0.0)] {
                let reached_s = self.stream_free_s.max(now_s);
                let record = |_| Ok::<_, ()>(reached_s);
                self.stamps.enter(phase, self.chunks.read(now_s), record).unwrap();
                self.stream_free_s = reached_s + length_s;
            }
        }

        fn stalls(&mut self) -> Stalls {
            self.stamps.read(self.stamps.count(), |start, end| end - start)
        }
    }

    #[test]
    fn a_host_that_runs_ahead_costs_nothing_and_a_late_one_its_delay() {
        let mut model = Model::new();
        model.chunk_at(0.0, true);
        model.queue_at(0.0, Phase::Computing, 10.0);
        model.queue_at(9.0, Phase::Computing, 10.0);
        assert_eq!(model.stalls(), Stalls::default());
        model.queue_at(23.0, Phase::Bus, 4.0);
        model.queue_at(24.0, Phase::Computing, 10.0);
        assert_eq!(model.stalls(), Stalls { host_s: 3.0, bus_s: 4.0 });
        assert_eq!(model.stalls(), Stalls::default());
    }

    #[test]
    fn the_time_between_chunks_is_no_stall() {
        let mut model = Model::new();
        model.chunk_at(0.0, true);
        model.queue_at(0.0, Phase::Computing, 10.0);
        // The stream is idle for the last 2 s of this chunk, and for the first 5 s of the next.
        model.chunk_at(12.0, false);
        model.chunk_at(100.0, true);
        model.queue_at(105.0, Phase::Computing, 10.0);
        assert_eq!(model.stalls().host_s, 7.0);
        // This launch outlasts its chunk, and ends at 115 s.
        model.chunk_at(106.0, false);
        model.chunk_at(120.0, true);
        model.queue_at(121.0, Phase::Computing, 1.0);
        model.chunk_at(122.0, false);
        // A hand-over.
        model.queue_at(130.0, Phase::Bus, 50.0);
        assert_eq!(model.stalls(), Stalls { host_s: 1.0, bus_s: 0.0 });
    }
}
