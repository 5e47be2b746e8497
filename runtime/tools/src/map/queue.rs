//! Which rank holds which rows. This does no I/O.
//!
//! Rows go out in the table's order, to free slots first. A rank whose tasks are short also gets a
//! backlog, which hides the round trip to the master, and returns what has waited there too long.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

struct Holder {
    slots: usize,
    backlog: usize,
    rows: HashSet<u32>,
}

pub(super) struct Queue {
    pending: BinaryHeap<Reverse<u32>>,
    ranks: Vec<Holder>,
    slots: usize,
    held: usize,
}

impl Queue {
    /// For these `rows`, and ranks with so many `slots` each.
    pub(super) fn new(rows: impl Iterator<Item = u32>, slots: &[usize]) -> Self {
        let holder = |&slots| Holder { slots, backlog: 0, rows: HashSet::new() };
        Self {
            pending: rows.map(Reverse).collect(),
            ranks: slots.iter().map(holder).collect(),
            slots: slots.iter().sum(),
            held: 0,
        }
    }

    /// Whether every row has its result.
    pub(super) fn is_done(&self) -> bool {
        self.pending.is_empty() && self.held == 0
    }

    /// A row has its result.
    pub(super) fn handle_result(&mut self, rank: usize, row: u32) {
        assert!(self.ranks[rank].rows.remove(&row), "rank {rank} does not hold row {row}");
        self.held -= 1;
    }

    /// A row has no result, and no process.
    pub(super) fn handle_return(&mut self, rank: usize, row: u32) {
        self.handle_result(rank, row);
        self.pending.push(Reverse(row));
    }

    /// No row from `first` on is to go out any more.
    pub(super) fn drop_pending_from(&mut self, first: u32) {
        self.pending.retain(|Reverse(row)| *row < first);
    }

    pub(super) fn set_backlog(&mut self, rank: usize, tasks: usize) {
        self.ranks[rank].backlog = tasks;
    }

    /// The rows to send now, by rank.
    pub(super) fn poll_grants(&mut self) -> Vec<Vec<u32>> {
        let mut grants = vec![Vec::new(); self.ranks.len()];
        self.deal(&mut grants, |holder| holder.slots);
        // Backlogs take half of what is left at most, so the last rows wait for no busy rank.
        let each = self.pending.len() / (2 * self.slots).max(1);
        self.deal(&mut grants, |holder| holder.slots + holder.backlog.min(each * holder.slots));
        grants
    }

    /// Gives the ranks one row each in turn, so that a short table is spread over all nodes.
    fn deal(&mut self, grants: &mut [Vec<u32>], wanted: impl Fn(&Holder) -> usize) {
        let mut takers: Vec<usize> = (0..self.ranks.len()).collect();
        while !takers.is_empty() {
            takers.retain(|&rank| {
                let holder = &mut self.ranks[rank];
                let next = (holder.rows.len() < wanted(holder)).then(|| self.pending.pop());
                let Some(Reverse(row)) = next.flatten() else { return false };
                holder.rows.insert(row);
                grants[rank].push(row);
                self.held += 1;
                true
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn free_slots_come_before_backlogs_and_returned_rows_before_new_ones() {
        let mut queue = Queue::new(0..100, &[0, 2, 1]);
        queue.set_backlog(1, 2);
        assert_eq!(queue.poll_grants(), [vec![], vec![0, 2, 3, 4], vec![1]]);
        queue.handle_return(1, 3);
        queue.handle_return(1, 4);
        queue.set_backlog(1, 0);
        queue.handle_result(2, 1);
        assert_eq!(queue.poll_grants(), [vec![], vec![], vec![3]]);
    }

    #[test]
    fn the_last_rows_go_to_no_backlog() {
        let mut queue = Queue::new(0..5, &[1, 1]);
        queue.set_backlog(0, 50);
        assert_eq!(queue.poll_grants(), [[0], [1]]);
    }

    proptest! {
        #[test]
        fn each_row_has_one_holder_and_one_result_and_no_slot_waits(
            rows in 0..200_u32,
            slots in prop::collection::vec(1..4_usize, 1..5),
            events in prop::collection::vec((0..5_usize, 0..20_usize, any::<bool>()), 0..400),
        ) {
            let mut queue = Queue::new(0..rows, &slots);
            let (mut held, mut finished) = (vec![Vec::new(); slots.len()], Vec::new());
            let mut events = events.into_iter().chain((0..).map(|rank| (rank, 0, false)));
            while !queue.is_done() {
                for (rank, granted) in queue.poll_grants().into_iter().enumerate() {
                    for row in granted {
                        prop_assert!(!held.concat().contains(&row) && !finished.contains(&row));
                        held[rank].push(row);
                    }
                }
                let are_all_out = held.concat().len() + finished.len() == rows as usize;
                prop_assert!(are_all_out || held.iter().zip(&slots).all(|(a, b)| a.len() >= *b));
                let (rank, backlog, is_returned) = events.next().unwrap();
                let rank = rank % slots.len();
                queue.set_backlog(rank, backlog);
                match held[rank].pop() {
                    Some(row) if is_returned => queue.handle_return(rank, row),
                    Some(row) => {
                        queue.handle_result(rank, row);
                        finished.push(row);
                    }
                    None => {}
                }
            }
            finished.sort_unstable();
            prop_assert_eq!(finished, Vec::from_iter(0..rows));
        }
    }
}
