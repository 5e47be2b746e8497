//! Lets the tiles of one chunk agree on where it ends early.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

/// Every tile must get the same items. So a chunk can end at the furthest item that any has begun.
pub(super) struct Frontier {
    first_item: usize,
    /// The items that no tile has begun, and that are still part of the chunk.
    ahead: Mutex<Range<usize>>,
}

impl Frontier {
    pub(super) fn new(items: Range<usize>) -> Self {
        Self { first_item: items.start, ahead: Mutex::new(items) }
    }

    /// How far a tile may go that wants to go on to item `wanted`. If the chunk `should_end`, that
    /// is no further than another tile has gone, though never to no item at all.
    pub(super) fn advance(&self, wanted: usize, should_end: bool) -> usize {
        let mut ahead = self.ahead.lock().unwrap_or_else(PoisonError::into_inner);
        if should_end && ahead.start > self.first_item {
            ahead.end = ahead.start;
        }
        let end = wanted.min(ahead.end);
        ahead.start = ahead.start.max(end);
        end
    }

    /// The items that all tiles have got.
    pub(super) fn into_items(self) -> Range<usize> {
        self.first_item..self.ahead.into_inner().unwrap_or_else(PoisonError::into_inner).end
    }
}
