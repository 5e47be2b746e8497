//! The job's input: read on the master, and unpacked in each worker.
//!
//! It holds the targets, the items and the constants, each aligned, then an [`Index`] and its length.
//! A large table stays on the disk, as an extent at the start.

use std::ops::Range;

use bincode::config::standard;
use hetrun::{Error, Extents, Job};
use hetrun_compiler::Program;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::reals::Reals;
use crate::formats::table::count;

/// What the master has read.
pub struct Input {
    pub items: Reals,
    pub targets: Option<Reals>,
    /// Has taken in the targets and then the items, as their files hold them.
    pub(super) hash: Xxh3,
}

/// What a worker gets. Each part is aligned for `f64`.
pub struct Unpacked<'a> {
    pub program: Program,
    pub items: &'a [u8],
    pub targets: &'a [u8],
    pub constants: &'a [u8],
}

#[derive(Serialize, Deserialize)]
struct Index<P> {
    program: P,
    /// The targets, the items and the constants.
    places: [Range<usize>; 3],
}

impl Input {
    /// The targets' reals, or nothing if there are none.
    pub fn target_bytes(&self) -> &[u8] {
        self.targets.as_ref().map_or(&[], Reals::bytes)
    }

    /// The `program`'s job with this input, its fingerprint, and the notes and warnings about its tables.
    ///
    /// The `constants` are no part of the fingerprint. If a cut-off has `sorted` the items and the
    /// targets, the workers get those in place of the tables.
    pub fn into_job(
        self,
        program: &Program,
        constants: &[u8],
        sorted: Option<[Vec<u8>; 2]>,
    ) -> Job {
        let (mut extents, tables) =
            (Extents::default(), [self.targets.as_ref(), Some(&self.items)]);
        let tables = tables.map(|table| table.filter(|_| sorted.is_none()));
        let mapped = tables.map(|table| Some(extents.push(table?.extent()?)));
        let [item_bytes, target_bytes] = match &sorted {
            Some([items, targets]) => [&items[..], targets],
            None => [self.items.bytes(), self.target_bytes()],
        };
        let mut bytes = Vec::new();
        let mut place = |mapped: Option<Range<usize>>, part: &[u8]| {
            mapped.unwrap_or_else(|| {
                let start = bytes.len().next_multiple_of(size_of::<f64>());
                bytes.resize(start, 0);
                bytes.extend(part);
                extents.bytes() + start..extents.bytes() + bytes.len()
            })
        };
        let [mapped_targets, mapped_items] = mapped;
        let places = [
            place(mapped_targets, target_bytes),
            place(mapped_items, item_bytes),
            place(None, constants),
        ];
        let index = bincode::serde::encode_to_vec(Index { program, places }, standard());
        let index = index.expect("it is plain data");
        bytes.extend(index.iter().chain(&index.len().to_ne_bytes()));

        let (rows, columns) = (count(self.items.rows, "item"), count(self.items.columns, "column"));
        let job = Job::new(self.items.rows, program.sums(), bytes)
            .for_program(program, constants)
            .after(extents)
            .fingerprint(&self.hash.digest128().to_le_bytes())
            .note(format!("{}: {rows} of {columns}", self.items.name));
        [&self.items].into_iter().chain(&self.targets).fold(job, |job, table| table.remark(job))
    }
}

impl<'a> Unpacked<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self, Error> {
        let unpack = || {
            let (rest, length) = bytes.split_last_chunk()?;
            let index = &rest[rest.len().checked_sub(usize::from_ne_bytes(*length))?..];
            let Index { program, places } =
                bincode::serde::decode_from_slice(index, standard()).ok()?.0;
            let [targets, items, constants] = places.map(|place| rest.get(place));
            Some(Self { program, items: items?, targets: targets?, constants: constants? })
        };
        unpack().ok_or_else(|| Error::failure("the job's input holds no kernel"))
    }
}
