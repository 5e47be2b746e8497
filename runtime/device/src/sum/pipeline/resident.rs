//! The arrays that stay in device memory between rounds, and between a library's calls.
//!
//! Items are kept as they arrive, until the room is used up, and the rest are streamed. In rounds
//! over all items, the one that was used least recently is the one that is needed next. So an item makes
//! way for another of the same table only if a whole round has passed without it.

use std::collections::BTreeMap;

use hetrun_core::{Error, ErrorKind, Shape};

use super::bus::Bus;
use super::memory::{Budget, GrowingBuffer};
use super::rows::{Pages, Rows};
use crate::gpu::driver::{Driver, Stream};
use crate::sum::kernel::{Contents, GpuKernel, Identity};

/// So many tables of items are kept, and as many of parameters.
const TABLES_MAX: usize = 8;
/// A segment takes no more than this part of the memory that is still free, in case others have taken some.
const FREE_PART: f64 = 0.75;

/// In each list the last is the current round's, and the first was used least recently.
pub(super) struct Resident<D: Driver> {
    items: Vec<ItemTable<D>>,
    /// Whether the current round's items may be resident.
    has_items: bool,
    params: Vec<ParamTable<D>>,
    /// The most bytes in all tables.
    room_bytes: usize,
}

struct ItemTable<D: Driver> {
    id: u64,
    contents: Contents,
    items: usize,
    item_bytes: usize,
    segment_items: usize,
    /// Those that have memory, by their number.
    segments: BTreeMap<usize, Segment<D>>,
    /// Counts the rounds on this table.
    round: u64,
    /// Whether the device has lacked the memory for a further segment in this round.
    is_full: bool,
}

/// Consecutive items in one buffer. No launch takes items of two segments.
pub(super) struct Segment<D: Driver> {
    pub(super) buffer: GrowingBuffer<D>,
    pub(super) pages: Pages,
    /// The latest round that has used it.
    round: u64,
}

/// A kernel's parameters, and then its targets.
struct ParamTable<D: Driver> {
    /// The targets' identity, and where they start.
    key: (u64, usize),
    buffer: GrowingBuffer<D>,
    parts: [Pages; 2],
}

impl<D: Driver> ItemTable<D> {
    fn bytes(&self) -> usize {
        self.segments.values().map(|segment| segment.buffer.bytes()).sum()
    }
}

/// Takes the table that `is_wanted` out of `tables`, or else makes room for a new one.
fn take<T>(tables: &mut Vec<T>, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
    let found = tables.iter().position(is_wanted).map(|place| tables.remove(place));
    tables.drain(..(tables.len() + 1).saturating_sub(TABLES_MAX));
    found
}

impl<D: Driver> Resident<D> {
    pub(super) fn new() -> Self {
        Self { items: Vec::new(), has_items: false, params: Vec::new(), room_bytes: 0 }
    }

    fn bytes(&self) -> usize {
        let params = self.params.iter().map(|table| table.buffer.bytes());
        params.chain(self.items.iter().map(ItemTable::bytes)).sum()
    }

    /// Keeps all tables to so many bytes from now on. The latest parameters stay in any case.
    pub(super) fn keep_within(&mut self, room_bytes: usize) {
        self.room_bytes = room_bytes;
        self.make_room(0);
    }

    fn make_room(&mut self, bytes: usize) {
        while self.bytes() + bytes > self.room_bytes
            && (self.free_another() || self.free_a_segment())
        {}
    }

    /// Brings the device's copy of the kernel's parameters and targets up to date.
    pub(super) fn upload_params(
        &mut self,
        driver: &D,
        bus: &mut Bus<D>,
        kernel: &dyn GpuKernel,
    ) -> Result<(), Error> {
        let ([_, identity], params, targets) =
            (kernel.identities(), kernel.params(), kernel.targets());
        let key = (identity.id, if targets.is_empty() { 0 } else { params.len() });
        let parts = [(params, Contents::Unknown, 0), (targets, identity.contents, params.len())];
        let empty = || {
            parts.map(|(bytes, contents, offset_bytes)| {
                let mut pages = Pages::new(0..bytes.len(), 1, contents);
                pages.offset_bytes = offset_bytes;
                pages
            })
        };
        let mut table = take(&mut self.params, |table| table.key == key).unwrap_or_else(|| {
            ParamTable { key, buffer: GrowingBuffer::default(), parts: empty() }
        });
        if table.parts.iter().zip(parts).any(|(pages, part)| pages.rows.len() != part.0.len()) {
            table.parts = empty();
        }
        let bytes = params.len() + targets.len();
        self.make_room(bytes.max(table.buffer.bytes()));
        let buffer = table.buffer.reserve(driver, bytes)?;
        for (copy, (bytes, contents, _)) in table.parts.iter_mut().zip(parts) {
            copy.renew(contents);
            let from = (&Rows::of_bytes(bytes), 0..bytes.len());
            bus.upload(driver, Stream::Copy, from, (buffer, copy))?;
        }
        self.params.push(table);
        Ok(())
    }

    /// Finds the table of the kernel's items, if they `are_reused`.
    pub(super) fn begin_items(
        &mut self,
        kernel: &dyn GpuKernel,
        shape: &Shape,
        budget: Budget,
        are_reused: bool,
    ) {
        let item_bytes = kernel.resident_item_bytes().filter(|bytes| *bytes > 0 && are_reused);
        self.has_items = item_bytes.is_some();
        let Some(item_bytes) = item_bytes else { return };
        let ([Identity { id, contents }, _], &Shape { items, block_items, .. }) =
            (kernel.identities(), shape);
        // No block may lie in two segments.
        let suits = |table: &ItemTable<D>| {
            (table.items, table.item_bytes) == (items, item_bytes)
                && (table.segment_items >= items || table.segment_items.is_multiple_of(block_items))
        };
        let (segment_items, mut segments, round) =
            match take(&mut self.items, |it| it.id == id).filter(suits) {
                Some(earlier) => (earlier.segment_items, earlier.segments, earlier.round + 1),
                None => {
                    let blocks = (budget.segment_bytes() / item_bytes / block_items).max(1);
                    (blocks * block_items, BTreeMap::new(), 0)
                }
            };
        segments.values_mut().for_each(|segment| segment.pages.renew(contents));
        let is_full = false;
        self.items.push(ItemTable {
            id,
            contents,
            items,
            item_bytes,
            segment_items,
            segments,
            round,
            is_full,
        });
    }

    /// Frees the oldest table that this round does not use. Tells whether there was one.
    fn free_another(&mut self) -> bool {
        if self.items.len() > self.has_items.into() {
            self.items.remove(0);
        } else if self.params.len() > 1 {
            self.params.remove(0);
        } else {
            return false;
        }
        true
    }

    /// Frees a segment whose items have gone to another device. Tells whether there was one.
    fn free_an_unused_segment(&mut self) -> bool {
        let Some(ItemTable { segments, round, .. }) = self.items.last_mut() else { return false };
        let unused = segments.iter().find(|(_, segment)| segment.round + 1 < *round);
        unused.map(|(number, _)| *number).is_some_and(|number| segments.remove(&number).is_some())
    }

    fn free_a_segment(&mut self) -> bool {
        self.items.iter_mut().any(|table| table.segments.pop_last().is_some())
    }

    /// Gives the segment of `item` its memory, if there is room. Tells where the segment ends, and what
    /// the device holds of it if it is resident. None if the round's items are all streamed.
    pub(super) fn admit(
        &mut self,
        driver: &D,
        item: usize,
    ) -> Result<Option<(usize, Option<&Pages>)>, Error> {
        let Some(table) = self.items.last().filter(|_| self.has_items) else { return Ok(None) };
        let number = item / table.segment_items;
        let items =
            number * table.segment_items..((number + 1) * table.segment_items).min(table.items);
        let (end, bytes) = (items.end, items.len() * table.item_bytes);
        let is_new = !table.is_full && !table.segments.contains_key(&number);
        let buffer = if is_new { self.allocate(driver, bytes)? } else { None };
        let table = self.items.last_mut().expect("the current table is never freed");
        table.is_full |= is_new && buffer.is_none();
        if let Some(buffer) = buffer {
            let pages = Pages::new(items, table.item_bytes, table.contents);
            table.segments.insert(number, Segment { buffer, pages, round: table.round });
        }
        let Some(segment) = table.segments.get_mut(&number) else { return Ok(Some((end, None))) };
        segment.round = table.round;
        Ok(Some((end, Some(&segment.pages))))
    }

    /// Memory for a segment, if need be in place of what this round has no use for.
    fn allocate(&mut self, driver: &D, bytes: usize) -> Result<Option<GrowingBuffer<D>>, Error> {
        let mut buffer = GrowingBuffer::default();
        loop {
            let fits = self.bytes() + bytes <= self.room_bytes
                && bytes as f64 <= FREE_PART * driver.free_bytes()? as f64;
            match fits.then(|| buffer.reserve(driver, bytes).map(drop)) {
                Some(Ok(())) => return Ok(Some(buffer)),
                Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                _ if self.free_another() || self.free_an_unused_segment() => {}
                _ => return Ok(None),
            }
        }
    }

    /// The segment of `item` in the current round's table, and the round's parameters.
    pub(super) fn segment(&mut self, item: usize) -> (&mut Segment<D>, &D::Buffer) {
        let table = self.items.last_mut().expect("the round's items may be resident");
        let params = self.params.last_mut().expect("a round has begun").buffer.get();
        let segment = table.segments.get_mut(&(item / table.segment_items));
        (segment.expect("the item is resident"), params)
    }

    /// The current round's parameters.
    pub(super) fn params(&mut self) -> &D::Buffer {
        self.params.last_mut().expect("a round has begun").buffer.get()
    }
}
