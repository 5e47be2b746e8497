//! A queue of items that a CPU device's threads work through, while its worker takes orders.
//!
//! No thread waits for another. Each sums one slice at a time by itself and then joins that to the
//! finished sums. So what is finished can be handed over at any moment, and what has not been
//! begun can be given back, even while one item takes an hour.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hetrun_core::{Error, Layout, Unfinished, cut};
use rayon::{Scope, ThreadPool};

use super::pacer::Pacer;
use crate::partial::Partial;
use crate::progress::Progress;
use crate::sum::kernel::Kernel;
use crate::sum::tile::Tile;

/// When the queue has run dry, the other threads get one in so many parts of the order's time to
/// finish, and `GRACE_MIN` at least. Even items then leave nothing under way.
const GRACE_PARTS: u32 = 200;
const GRACE_MIN: Duration = Duration::from_micros(500);
/// Slices under a block are multiples of this where they can be, so that they fill vectors.
const VECTOR_ITEMS: usize = 16;

/// The worker's end of the queue.
pub struct Queue<'a, 'scope> {
    scope: &'a Scope<'scope>,
    shared: &'scope Shared<'scope>,
}

struct Shared<'a> {
    kernel: &'a dyn Kernel,
    layout: Layout,
    progress: &'a Progress,
    threads: usize,
    state: Mutex<State>,
}

struct State {
    /// The items that no thread has begun, and how many their chunk had.
    waiting: Range<usize>,
    chunk_items: usize,
    /// The slice of each thread that is at work.
    under_way: Vec<Range<usize>>,
    /// When the number of those last changed.
    changed: Instant,
    /// What has been finished since the last hand-over.
    sums: Vec<f64>,
    item_outputs: Vec<(usize, Vec<f64>)>,
    /// Whether a slice has been finished since the last reply.
    has_news: bool,
    /// The first failure, and the slices of all. They count as under way until an order reports it.
    failure: Option<Failure>,
    failed: Vec<Range<usize>>,
    pacer: Pacer,
}

enum Failure {
    Reported(Error),
    Panic(Box<dyn Any + Send>),
}

/// Every slice is a multiple of this, but for the last of a chunk.
fn step_items(layout: &Layout) -> usize {
    layout.least_slice_items().min(layout.fixed_chunk_items().unwrap_or(usize::MAX))
}

impl Queue<'_, '_> {
    /// Gives `serve` an empty queue for one round. Afterwards, waits for the slices under way.
    pub(crate) fn open<T>(
        pool: &ThreadPool,
        kernel: &dyn Kernel,
        layout: Layout,
        is_first_round: bool,
        progress: &Progress,
        serve: impl FnOnce(&Queue<'_, '_>) -> T,
    ) -> T {
        let (threads, outputs) = (pool.current_num_threads(), layout.shape.outputs);
        let steps = layout.shape.items.div_ceil(step_items(&layout));
        let state = Mutex::new(State {
            waiting: 0..0,
            chunk_items: 0,
            under_way: Vec::new(),
            changed: Instant::now(),
            sums: vec![0.0; outputs],
            item_outputs: Vec::new(),
            has_news: false,
            failure: None,
            failed: Vec::new(),
            pacer: Pacer::new(threads, outputs, is_first_round.then_some(steps)),
        });
        let shared = &Shared { kernel, layout, progress, threads, state };
        pool.in_place_scope(|scope| serve(&Queue { scope, shared }))
    }

    /// Has the threads compute `units`, which may be none. Returns when a thread could begin more,
    /// or when the agent ends the order. If the order `is_exclusive`, nothing is under way by then.
    pub fn compute(&self, units: Range<u64>, is_exclusive: bool) -> Result<Unfinished, Error> {
        let (shared, progress, started) = (self.shared, self.shared.progress, Instant::now());
        let mut state = shared.lock();
        if !units.is_empty() && state.failure.is_none() {
            state.waiting = shared.layout.span(units.clone()).items;
            state.chunk_items = state.waiting.len();
        }
        shared.count_idle_time(&mut state);
        while state.under_way.len() < shared.threads
            && let Some(slice) = shared.take(&mut state)
        {
            self.scope.spawn(move |_| shared.work(slice));
        }
        drop(state);
        let (mut returned, mut deadline) = (0..0, None);
        let mut state = progress.wait_until(|| {
            let mut state = shared.lock();
            let is_cancelled = progress.is_cancelled.load(Relaxed);
            let is_ending = progress.should_end();
            if (is_ending || is_cancelled) && !state.waiting.is_empty() {
                let items = std::mem::take(&mut state.waiting);
                returned = (items.start / shared.layout.item_alignment()) as u64..units.end;
            }
            let has_room = state.under_way.len() < shared.threads;
            if state.under_way.is_empty() {
                Ok(state)
            } else if is_exclusive || is_cancelled || state.failure.is_some() {
                Err(None)
            } else if is_ending {
                Ok(state)
            } else if has_room && (state.has_news || !units.is_empty()) {
                let now = Instant::now();
                let grace = ((now - started) / GRACE_PARTS).max(GRACE_MIN);
                let deadline = *deadline.get_or_insert(now + grace);
                if now < deadline { Err(Some(deadline - now)) } else { Ok(state) }
            } else {
                Err(None)
            }
        });
        match state.failure.take() {
            Some(Failure::Reported(error)) => Err(error),
            Some(Failure::Panic(payload)) => panic::resume_unwind(payload),
            None => Ok(Unfinished { returned, ..shared.reply(&mut state) }),
        }
    }

    /// Adds to `partial` all that is finished.
    pub fn hand_over(&self, partial: &mut Partial<'_>) -> Unfinished {
        let shape = self.shared.layout.shape;
        let sums = partial.section(0..shape.outputs).open();
        let mut state = self.shared.lock();
        shape.fold.join().apply(sums, &state.sums);
        state.sums.fill(0.0);
        let item_outputs = std::mem::take(&mut state.item_outputs);
        let unfinished = self.shared.reply(&mut state);
        drop(state);
        for (item, values) in item_outputs {
            partial.item_outputs[item * shape.item_outputs..][..values.len()]
                .copy_from_slice(&values);
        }
        unfinished
    }

    /// Forgets all that has not been handed over, once no slice is under way.
    pub fn discard(&self) {
        let mut state = self.shared.progress.wait_until(|| {
            Some(self.shared.lock()).filter(|state| state.under_way.is_empty()).ok_or(None)
        });
        state.sums.fill(0.0);
        (state.item_outputs, state.failure, state.failed) = Default::default();
    }
}

impl Shared<'_> {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call it before the number of threads at work changes.
    fn count_idle_time(&self, state: &mut State) {
        let now = Instant::now();
        let time = now - std::mem::replace(&mut state.changed, now);
        if !state.under_way.is_empty() {
            self.progress.add_idle_time(time * (self.threads - state.under_way.len()) as u32);
        }
    }

    fn reply(&self, state: &mut State) -> Unfinished {
        state.has_news = false;
        let units = |items: &Range<usize>| {
            let unit = self.layout.item_alignment();
            (items.start / unit) as u64..items.end.div_ceil(unit) as u64
        };
        let under_way = state.under_way.iter().chain(&state.failed).map(units).collect();
        Unfinished { returned: 0..0, under_way, is_full: state.under_way.len() == self.threads }
    }

    fn take(&self, state: &mut State) -> Option<Range<usize>> {
        let State { waiting, chunk_items, pacer, under_way, .. } = state;
        if Range::is_empty(waiting) {
            return None;
        }
        let (step, block) = (step_items(&self.layout), self.layout.shape.block_items);
        let wanted = step * pacer.next(chunk_items.div_ceil(step), waiting.len().div_ceil(step));
        let multiples = [block, VECTOR_ITEMS].into_iter().filter(|it| *it > 1 && it % step == 0);
        let multiple = multiples.filter(|it| *it <= wanted).max().unwrap_or(step);
        let end = waiting.end.min(waiting.start + wanted / multiple * multiple);
        let slice = std::mem::replace(&mut waiting.start, end)..end;
        under_way.push(slice.clone());
        Some(slice)
    }

    /// Computes `slice`, and then others until none is waiting.
    fn work(&self, mut slice: Range<usize>) {
        let shape = self.layout.shape;
        let mut sums = vec![0.0; shape.outputs];
        loop {
            let started = Instant::now();
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.add(&slice, &mut sums)));
            let time_s = started.elapsed().as_secs_f64();
            let mut state = self.lock();
            match outcome.map_err(Failure::Panic).and_then(|it| it.map_err(Failure::Reported)) {
                Ok(values) => {
                    shape.fold.join().apply(&mut state.sums, &sums);
                    state
                        .item_outputs
                        .extend((!values.is_empty()).then_some((slice.start, values)));
                    state.pacer.record(slice.len().div_ceil(step_items(&self.layout)), time_s);
                    state.has_news = true;
                    let pairs = (slice.len() as u64).saturating_mul(shape.outputs as u64);
                    self.progress.pairs_done.fetch_add(pairs, Relaxed);
                }
                Err(failure) => {
                    state.failure.get_or_insert(failure);
                    state.failed.push(slice.clone());
                    state.waiting = 0..0;
                }
            }
            if state.waiting.is_empty() {
                self.count_idle_time(&mut state);
            }
            state.under_way.retain(|other| *other != slice);
            match self.take(&mut state) {
                Some(next) => slice = next,
                None => break,
            }
        }
        self.progress.wake();
    }

    /// Makes `sums` those of `slice` alone, and returns its item outputs.
    fn add(&self, slice: &Range<usize>, sums: &mut [f64]) -> Result<Vec<f64>, Error> {
        let per_item = self.layout.shape.item_outputs;
        let mut values = vec![0.0; slice.len() * per_item];
        sums.fill(0.0);
        let mut tile =
            Tile::of_job(&self.layout, 0, sums).with_items(slice.start, per_item, &mut values);
        for items in cut(slice.clone(), self.layout.fixed_chunk_items().unwrap_or(slice.len())) {
            self.kernel.add(items, &mut tile);
            tile.check()?;
        }
        Ok(values)
    }
}
