//! The two files that hold one worker's copies. They have no name, so they vanish with the rank.

use std::fs::File;
use std::sync::Arc;

use hetrun_core::{Error, cannot};
use hetrun_device::scratch_file;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::shared_memory::memory_file;
use rustix::fs::FallocateFlags;

use super::messages::Segment;

const NAME: &str = "hetrun-state";
/// Memory is taken in such pieces, since a worker cannot write to the file meanwhile.
const PIECE_BYTES: u64 = 8 << 20;

#[derive(Clone)]
pub(super) struct Slot {
    pub(super) file: Arc<File>,
    room_bytes: u64,
    is_in_memory: bool,
    pub(super) step: u64,
    pub(super) segments: Vec<Segment>,
}

pub(super) struct Slots<'a> {
    options: &'a RunOptions,
    /// How many workers share the node's memory.
    node_workers: u64,
    pub(super) both: [Option<Slot>; 2],
}

impl<'a> Slots<'a> {
    pub(super) fn new(options: &'a RunOptions, node_workers: usize) -> Self {
        Self { options, node_workers: node_workers as u64, both: [None, None] }
    }

    /// Makes room in memory for copies of so many `bytes`, unless the node's slots would then take
    /// more than half of its free memory. What the slots hold stays.
    pub(super) fn prepare(&mut self, bytes: u64) -> Result<(), Error> {
        let wanted_bytes = bytes.saturating_mul(2 * self.node_workers);
        let in_memory = self.both.iter().flatten().filter(|slot| slot.is_in_memory);
        let held_bytes = in_memory.map(|slot| slot.room_bytes).sum::<u64>() * self.node_workers;
        let needed_bytes = wanted_bytes.saturating_mul(2).saturating_sub(held_bytes);
        if self.options.check_memory(NAME, needed_bytes as usize).is_err() {
            return Ok(());
        }
        let mut added = Vec::new();
        for slot in &mut self.both {
            let slot = match slot {
                Some(slot) => slot,
                None => {
                    let file = memory_file(NAME, 0).map_err(cannot("create shared memory"))?;
                    slot.insert(Slot::new(file, 0, true))
                }
            };
            if slot.is_in_memory && slot.room_bytes < bytes {
                slot.file.set_len(bytes).map_err(cannot("create shared memory"))?;
                added.push((Arc::clone(&slot.file), slot.room_bytes..bytes));
                slot.room_bytes = bytes;
            }
        }
        // Fresh pages cost more than the copy itself, so they are taken while the worker computes.
        let take_pages = move || {
            for (file, range) in added {
                for start in range.clone().step_by(PIECE_BYTES as usize) {
                    let length = PIECE_BYTES.min(range.end - start);
                    let _ = rustix::fs::fallocate(&file, FallocateFlags::empty(), start, length);
                }
            }
        };
        let _ = std::thread::Builder::new().spawn(take_pages);
        Ok(())
    }

    /// The slot of this `index`, with room for so many `bytes`: on disk if memory is short.
    pub(super) fn open(&mut self, index: usize, bytes: u64) -> Result<&mut Slot, Error> {
        let fits = |slot: &Slot| slot.room_bytes >= bytes;
        // A state often grows a little with each step, as with a list of losses.
        let room_bytes = bytes.saturating_add(bytes / 64 + (1 << 16));
        if !self.both[index].as_ref().is_some_and(fits) {
            self.prepare(room_bytes)?;
        }
        let slot = match self.both[index].take().filter(fits) {
            Some(slot) => slot,
            None => {
                let file = scratch_file(NAME, room_bytes as usize, room_bytes as usize)?;
                Slot::new(file, room_bytes, false)
            }
        };
        Ok(self.both[index].insert(slot))
    }
}

impl Slot {
    fn new(file: File, room_bytes: u64, is_in_memory: bool) -> Self {
        Self { file: Arc::new(file), room_bytes, is_in_memory, step: 0, segments: Vec::new() }
    }
}
