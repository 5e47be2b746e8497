//! Rows on the host, and what the device's copy of them holds.

use std::borrow::Cow;
use std::ops::Range;

use crate::sum::kernel::Contents;

/// A copy is kept track of in about so many pages, within these sizes. A page fits a core's cache.
const PAGES: usize = 1024;
const PAGE_BYTES_MIN: usize = 1 << 10;
const PAGE_BYTES_MAX: usize = 256 << 10;

/// Gives the bytes of any rows, on any thread.
pub(super) type Pack<'a> = Box<dyn Fn(Range<usize>) -> Cow<'a, [u8]> + Sync + 'a>;

/// Rows of one size.
pub(super) struct Rows<'a> {
    pub(super) row_bytes: usize,
    pub(super) pack: Pack<'a>,
}

impl<'a> Rows<'a> {
    /// Each byte is a row.
    pub(super) fn of_bytes(bytes: &'a [u8]) -> Self {
        Self { row_bytes: 1, pack: Box::new(|range| bytes[range].into()) }
    }
}

/// What the device holds of one page.
#[derive(Clone, Copy, Default)]
pub(super) struct Page {
    /// Whether it is known to be the same as on the host.
    pub(super) is_current: bool,
    /// The hash of the bytes that were uploaded last, if the host's may change.
    pub(super) hash: Option<u128>,
}

/// The state of a copy of some consecutive rows.
pub(super) struct Pages {
    pub(super) rows: Range<usize>,
    /// Where the copy starts in its buffer.
    pub(super) offset_bytes: usize,
    pub(super) page_rows: usize,
    pub(super) pages: Vec<Page>,
    contents: Contents,
}

impl Pages {
    /// A copy that holds nothing yet.
    pub(super) fn new(rows: Range<usize>, row_bytes: usize, contents: Contents) -> Self {
        let page_bytes = (rows.len() * row_bytes / PAGES).clamp(PAGE_BYTES_MIN, PAGE_BYTES_MAX);
        let page_rows = page_bytes.div_ceil(row_bytes);
        let pages = vec![Page::default(); rows.len().div_ceil(page_rows)];
        Self { rows, offset_bytes: 0, page_rows, pages, contents }
    }

    /// The host's rows have these `contents` from now on.
    pub(super) fn renew(&mut self, contents: Contents) {
        if std::mem::replace(&mut self.contents, contents) != contents
            || contents == Contents::Unknown
        {
            self.pages.iter_mut().for_each(|page| page.is_current = false);
        }
    }

    pub(super) fn needs_hashes(&self) -> bool {
        self.contents != Contents::Fixed
    }

    /// The page of a row.
    pub(super) fn page_of(&self, row: usize) -> usize {
        (row - self.rows.start) / self.page_rows
    }

    /// The rows in some pages.
    pub(super) fn rows_of(&self, pages: Range<usize>) -> Range<usize> {
        let row = |page: usize| (self.rows.start + page * self.page_rows).min(self.rows.end);
        row(pages.start)..row(pages.end)
    }

    /// Where the rows from `first` on end, if no more than `stale_rows` of them are to need a look.
    pub(super) fn reach(&self, first: usize, stale_rows: usize) -> usize {
        let mut stale =
            (self.page_of(first)..self.pages.len()).filter(|page| !self.pages[*page].is_current);
        let end = stale.nth((stale_rows / self.page_rows).max(1));
        end.map_or(self.rows.end, |page| self.rows_of(page..page).start)
    }
}
