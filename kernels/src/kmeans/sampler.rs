//! Draws rows at random on the devices, and tells the master which, through sums alone.
//!
//! A row's chance is its squared distance from the nearest centre, times a rate. Its random number
//! comes from its row number, so the draw is the same on any devices and in any chunks.
//!
//! The drawn rows go into an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011): each
//! adds 1 and its row number to one slot in each of three parts. A slot that counts 1 names its row.
//! Taking that row out of its other slots uncovers further rows, and so on. The table's size
//! therefore depends on the number of rows drawn, and not on the size of the input.

use serde::{Deserialize, Serialize};

use super::metric::{mix, random};
use super::sums::{SUM_BITS, Sums};

/// A drawn row is entered so many times.
pub const PARTS: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sampler {
    /// A row's chance for each unit of its squared distance.
    pub rate: f64,
    /// The seed of the rows' random numbers.
    pub salt: u64,
    /// The slots in each part of the table, and the most rows that are taken from it.
    pub slots: usize,
}

/// A row's number is split into so many digits, whose sums over all rows are exact.
pub fn row_digits(sums: &Sums) -> usize {
    (SUM_BITS - sums.digit_bits).div_ceil(sums.digit_bits) as usize
}

impl Sampler {
    /// The length of the table.
    pub fn outputs(&self, sums: &Sums) -> usize {
        PARTS * self.slots * (1 + row_digits(sums))
    }

    #[inline(always)]
    pub fn is_drawn(&self, row: usize, distance: f64) -> bool {
        ((random(self.salt, row) >> 11) as f64 / (1_u64 << 53) as f64) < distance * self.rate
    }

    pub fn enter(&self, row: usize, sums: &Sums, table: &mut [f64]) {
        self.add(row, 1.0, sums, table);
    }

    /// The drawn rows in their order, and whether those are all.
    pub fn drawn(&self, sums: &Sums, table: &[f64]) -> (Vec<usize>, bool) {
        let (mut table, slot_length) = (table[..self.outputs(sums)].to_vec(), 1 + row_digits(sums));
        let (mut rows, mut unread): (_, Vec<_>) = (Vec::new(), (0..PARTS * self.slots).collect());
        while let Some(slot) = unread.pop().filter(|_| rows.len() < self.slots) {
            if let [1.0, digits @ ..] = &table[slot * slot_length..][..slot_length] {
                let row = digits.iter().rfold(0, |row, &d| row << sums.digit_bits | d as usize);
                self.add(row, -1.0, sums, &mut table);
                unread.extend(self.slots_of(row));
                rows.push(row);
            }
        }
        rows.sort_unstable();
        (rows, table.iter().all(|&value| value == 0.0))
    }

    fn slots_of(&self, row: usize) -> [usize; PARTS] {
        std::array::from_fn(|part| {
            let fraction = mix(random(self.salt, row).wrapping_add(part as u64)) >> 32;
            part * self.slots + ((fraction * self.slots as u64) >> 32) as usize
        })
    }

    fn add(&self, row: usize, sign: f64, sums: &Sums, table: &mut [f64]) {
        let (slot_length, mask) = (1 + row_digits(sums), (1 << sums.digit_bits) - 1);
        for slot in self.slots_of(row) {
            let (count, digits) = table[slot * slot_length..][..slot_length].split_at_mut(1);
            count[0] += sign;
            for (place, digit) in (0..).zip(digits) {
                *digit += sign * ((row >> (place * sums.digit_bits)) & mask) as f64;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_back(rows: &[usize], row_count: usize, salt: u64) -> (Vec<usize>, bool) {
        let (sums, sampler) =
            (Sums::new(row_count, 1, 1, true), Sampler { rate: 0.0, salt, slots: 200 });
        let mut table = vec![0.0; sampler.outputs(&sums)];
        rows.iter().for_each(|&row| sampler.enter(row, &sums, &mut table));
        sampler.drawn(&sums, &table)
    }

    #[test]
    fn the_table_gives_back_row_numbers_of_any_size() {
        for (salt, row_count) in (0..).zip([200, 1 << 25, (1 << 25) + 1, 1 << 34, 1 << 40]) {
            let rows: Vec<_> = (0..200).map(|index| index * (row_count - 1) / 199).collect();
            assert_eq!(read_back(&rows, row_count, salt), (rows, true));
        }
    }

    #[test]
    fn a_table_with_too_many_rows_says_so_and_invents_none() {
        for count in [201, 400, 600, 5000] {
            let rows: Vec<_> = (0..count).map(|index| 7 * index + 3).collect();
            let (found, is_all) = read_back(&rows, 50_000, 1);
            assert!(!is_all && found.len() <= 200 && found.iter().all(|row| rows.contains(row)));
        }
    }
}
