//! Lazy streams: work runs only when a wait needs it, in an order that exposes missing waits.

use std::collections::{BTreeMap, VecDeque};

use crate::status::{Outcome, Status};

/// The legacy default stream.
pub const DEFAULT: usize = 0;

/// Reached when the first `count` entries of a stream have run.
#[derive(Clone, Copy)]
pub struct Point {
    pub stream: usize,
    count: usize,
}

enum Entry<W> {
    Work(W),
    After(Point),
}

struct Stream<W> {
    queue: VecDeque<Entry<W>>,
    done: usize,
    /// Whether it is ordered with the default stream.
    is_blocking: bool,
    /// Its queue lives on, as the work of a destroyed stream still completes.
    is_destroyed: bool,
}

pub struct Streams<W>(BTreeMap<usize, Stream<W>>);

impl<W> Streams<W> {
    pub fn new() -> Self {
        let mut streams = Self(BTreeMap::new());
        streams.create(DEFAULT, true);
        streams
    }

    pub fn create(&mut self, handle: usize, is_blocking: bool) {
        let stream = Stream { queue: VecDeque::new(), done: 0, is_blocking, is_destroyed: false };
        self.0.insert(handle, stream);
    }

    pub fn destroy(&mut self, handle: usize) -> Outcome {
        if handle == DEFAULT {
            return Err(Status::InvalidHandle);
        }
        self.open(handle).map(|stream| stream.is_destroyed = true)
    }

    fn open(&mut self, handle: usize) -> Outcome<&mut Stream<W>> {
        self.0.get_mut(&handle).filter(|stream| !stream.is_destroyed).ok_or_else(|| {
            Status::InvalidHandle.because(format!("the current context has no stream {handle}"))
        })
    }

    /// The end of each stream that has work left.
    pub fn ends(&self) -> Vec<Point> {
        let busy = self.0.iter().filter(|(_, stream)| !stream.queue.is_empty());
        busy.map(|(&stream, it)| Point { stream, count: it.done + it.queue.len() }).collect()
    }

    /// The end of a stream, after what the default stream's rules put before new work in it.
    pub fn end(&mut self, handle: usize) -> Outcome<Point> {
        let mut before = if self.open(handle)?.is_blocking { self.ends() } else { Vec::new() };
        before.retain(|end| {
            (handle == DEFAULT) != (end.stream == DEFAULT) && self.0[&end.stream].is_blocking
        });
        let stream = self.open(handle)?;
        stream.queue.extend(before.into_iter().map(Entry::After));
        Ok(Point { stream: handle, count: stream.done + stream.queue.len() })
    }

    fn append(&mut self, handle: usize, entry: Entry<W>) -> Outcome<Point> {
        let end = self.end(handle)?;
        self.open(handle)?.queue.push_back(entry);
        Ok(Point { count: end.count + 1, ..end })
    }

    pub fn push(&mut self, handle: usize, work: W) -> Outcome<Point> {
        self.append(handle, Entry::Work(work))
    }

    pub fn push_wait(&mut self, handle: usize, point: Point) -> Outcome {
        self.append(handle, Entry::After(point)).map(drop)
    }

    pub fn has_reached(&self, point: Point) -> bool {
        self.0[&point.stream].done >= point.count
    }

    /// Runs what `point` needs and no more. What it needs from other streams runs as early as it
    /// may, so an upload that forgot to wait for a kernel overwrites that kernel's input.
    pub fn reach(&mut self, point: Point, run: &mut impl FnMut(W) -> Outcome) -> Outcome {
        let stream = &self.0[&point.stream];
        let needed = stream.queue.iter().take(point.count.saturating_sub(stream.done));
        let others = needed.filter_map(|entry| match entry {
            Entry::After(other) => Some(*other),
            Entry::Work(_) => None,
        });
        for other in others.collect::<Vec<_>>() {
            self.reach(other, run)?;
        }
        let stream = self.0.get_mut(&point.stream).expect("streams are never removed");
        while stream.done < point.count {
            stream.done += 1;
            if let Some(Entry::Work(work)) = stream.queue.pop_front() {
                run(work)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn streams(are_blocking: bool) -> Streams<char> {
        let mut streams = Streams::new();
        (1..=2).for_each(|handle| streams.create(handle, are_blocking));
        streams
    }

    fn ran(streams: &mut Streams<char>, point: Point) -> String {
        let mut order = String::new();
        let mut run = |work| {
            order.push(work);
            Ok(())
        };
        streams.reach(point, &mut run).unwrap();
        order
    }

    #[test]
    fn a_wait_runs_only_what_it_needs_and_other_streams_first() {
        let mut streams = streams(false);
        let (a, b) = (streams.push(1, 'a').unwrap(), streams.push(1, 'b').unwrap());
        streams.push(2, 'x').unwrap();
        streams.push_wait(2, a).unwrap();
        let (y, _) = (streams.push(2, 'y').unwrap(), streams.push(2, 'z').unwrap());
        assert_eq!([y, y, b].map(|point| ran(&mut streams, point)), ["axy", "", "b"]);
    }

    #[test]
    fn streams_that_wait_for_each_other_take_turns() {
        let mut streams = streams(false);
        let mut last = streams.push(1, 'a').unwrap();
        for (stream, work) in [(2, 'b'), (1, 'c'), (2, 'd')] {
            streams.push_wait(stream, last).unwrap();
            last = streams.push(stream, work).unwrap();
        }
        assert_eq!(ran(&mut streams, last), "abcd");
    }

    #[test]
    fn only_blocking_streams_are_ordered_with_the_default_stream() {
        for (are_blocking, expected) in [(true, "abc"), (false, "c")] {
            let mut streams = streams(are_blocking);
            streams.push(1, 'a').unwrap();
            streams.push(DEFAULT, 'b').unwrap();
            let c = streams.push(2, 'c').unwrap();
            assert_eq!(ran(&mut streams, c), expected);
        }
    }
}
