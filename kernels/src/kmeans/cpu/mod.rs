//! One round on a CPU: screens a panel of rows at a time, and adds each row to its cluster.

// `zip` is not always inlined, and what is not inlined is not compiled for the instruction set.
#![allow(clippy::needless_range_loop)]

mod panel;
#[cfg(test)]
mod tests;

use std::ops::Range;

use hetrun::Tile;

use self::panel::{GROUP, OVERRUN, Panel, VECTORS, Value};
use super::metric::{distance, nearest};
use super::rows::{Rows, Values};
use super::screen::{Screen, suits_f32};
use super::state::{State, Step};
use super::sums::{INERTIA_DIGITS, Sums, split};
use crate::simd::{Isa, Lanes, Vectorised};

/// What is worked out once a round.
pub struct Plan {
    pub state: State,
    screen: Screen,
    factors: Vec<f64>,
    inertia_factor: f64,
}

impl Plan {
    pub fn new(state: State) -> Self {
        let (factors, inertia_factor) = (state.factors(), state.inertia_factor());
        Self { screen: Screen::new(&state, GROUP), factors, inertia_factor, state }
    }

    pub fn add(&self, isa: Isa, rows: &Rows, items: Range<usize>, tile: &mut Tile<'_>) {
        let (totals, centred) = (vec![0.0; self.state.outputs()], vec![0.0; self.state.sums.width]);
        let tally = Tally { plan: self, tile, totals, centred, checksum: 0 };
        isa.run(Pass { rows, items, tally });
    }
}

struct Pass<'a, 'b> {
    rows: &'a Rows<'a>,
    items: Range<usize>,
    tally: Tally<'a, 'b>,
}

impl Vectorised for Pass<'_, '_> {
    #[inline(always)]
    fn run<V: Lanes>(mut self) {
        let Plan { screen, state, .. } = self.tally.plan;
        match self.rows.values {
            Values::F32(values) if suits_f32(screen.scale) => self.in_place::<V, f32>(values),
            Values::F64(values) => self.in_place::<V, f64>(values),
            _ => {}
        }
        self.converted::<V>();
        let Tally { tile, mut totals, checksum, .. } = self.tally;
        totals[state.sums.checksum_at()] = checksum as f64;
        tile.add(0, &totals);
    }
}

impl Pass<'_, '_> {
    /// Takes all items but those near the end of `values`, beyond which a panel would read.
    #[inline(always)]
    fn in_place<V: Lanes, T: Value>(&mut self, values: &[T]) {
        let (plan, count, width) = (self.tally.plan, VECTORS * V::COUNT, self.rows.width);
        let mut panel = Panel::new(&plan.state.origin, &plan.screen, count);
        while !self.items.is_empty()
            && let Some(rows) = values[self.items.start * width..].get(..count * width + OVERRUN)
        {
            let items = self.take(count);
            let upcoming = values[items.end * width..].get(..count * width).unwrap_or_default();
            self.tally.add_panel::<V, T>(&mut panel, items, rows, bytemuck::cast_slice(upcoming));
        }
    }

    #[inline(always)]
    fn converted<V: Lanes>(&mut self) {
        if self.items.is_empty() {
            return;
        }
        let (plan, count, width) = (self.tally.plan, VECTORS * V::COUNT, self.rows.width);
        let mut panel = Panel::new(&plan.state.origin, &plan.screen, count);
        let mut rows = vec![0.0; count * width + OVERRUN];
        while !self.items.is_empty() {
            let items = self.take(count);
            self.rows.read(items.clone(), &mut rows[..items.len() * width]);
            self.tally.add_panel::<V, f64>(&mut panel, items, &rows, &[]);
        }
    }

    #[inline(always)]
    fn take(&mut self, most: usize) -> Range<usize> {
        let end = self.items.end.min(self.items.start + most);
        std::mem::replace(&mut self.items.start, end)..end
    }
}

/// The sums of one call of the kernel.
struct Tally<'a, 'b> {
    plan: &'a Plan,
    tile: &'a mut Tile<'b>,
    totals: Vec<f64>,
    checksum: u64,
    /// Room for one row.
    centred: Vec<f64>,
}

impl Tally<'_, '_> {
    #[inline(always)]
    fn add_panel<V: Lanes, T: Value>(
        &mut self,
        panel: &mut Panel<T>,
        items: Range<usize>,
        rows: &[T],
        upcoming: &[u8],
    ) {
        let Plan { state, screen, .. } = self.plan;
        let sums = state.sums;
        let is_plain = state.step == Step::Update && !sums.is_exact;
        panel.fill::<V>(rows);
        let verdicts = panel.judge::<V>(screen, upcoming);
        for index in 0..items.len() {
            let (item, row) = (items.start + index, &rows[index * sums.width..][..sums.width]);
            let label = match verdicts.label(index, screen) {
                Some(label) if is_plain => {
                    let totals = &mut self.totals[label * sums.width..][..sums.width];
                    add_centred(totals, row, &state.origin);
                    label
                }
                label => match self.add_with_care(item, row, label) {
                    Some(label) => label,
                    None => continue,
                },
            };
            self.totals[sums.sizes_at() + label] += 1.0;
            self.checksum += sums.tag(item, label);
        }
    }

    /// For a row whose label is in doubt, or a round that needs more than plain sums.
    #[inline(always)]
    fn add_with_care<T: Value>(
        &mut self,
        item: usize,
        row: &[T],
        label: Option<usize>,
    ) -> Option<usize> {
        let Plan { state, factors, inertia_factor, .. } = self.plan;
        let (sums, width) = (state.sums, row.len());
        let (centred, origin) = (&mut self.centred[..width], &state.origin[..width]);
        for column in 0..width {
            centred[column] = row[column].into() - origin[column];
        }
        let label = if label.is_some() { label } else { nearest(centred, &state.centres) };
        let Some(label) = label else {
            self.tile.set_item(item, &[-1.0]);
            return None;
        };
        match &state.step {
            Step::Update => {}
            Step::Refill => self.tile.set_item(item, &[distance(centred, state.centre(label))]),
            Step::Finish => {
                self.tile.set_item(item, &[label as f64]);
                let distance = distance(centred, state.centre(label));
                add_inertia(&mut self.totals, &sums, distance * inertia_factor);
                return Some(label);
            }
            Step::Seed(seeding) => {
                let distance = distance(centred, state.centre(label));
                add_inertia(&mut self.totals, &sums, distance * inertia_factor);
                if seeding.sampler.is_drawn(item, distance) {
                    seeding.sampler.enter(item, &sums, &mut self.totals[sums.outputs()..]);
                }
            }
        }
        let totals = &mut self.totals[label * sums.stride()..][..sums.stride()];
        let (firsts, seconds) = totals.split_at_mut(width);
        if sums.is_exact {
            add_digits(firsts, seconds, centred, factors, sums.base());
        } else {
            add_centred(firsts, row, origin);
        }
        Some(label)
    }
}

#[inline(always)]
fn add_inertia(totals: &mut [f64], sums: &Sums, mut rest: f64) {
    let totals = &mut totals[sums.inertia_at()..][..INERTIA_DIGITS];
    for total in &mut totals[..if sums.is_exact { INERTIA_DIGITS } else { 1 }] {
        let digit;
        (digit, rest) = if sums.is_exact { split(rest, sums.base()) } else { (rest, 0.0) };
        *total += digit;
    }
}

#[inline(always)]
fn add_centred<T: Value>(totals: &mut [f64], row: &[T], origin: &[f64]) {
    let (totals, origin) = (&mut totals[..row.len()], &origin[..row.len()]);
    for column in 0..row.len() {
        totals[column] += row[column].into() - origin[column];
    }
}

#[inline(always)]
fn add_digits(firsts: &mut [f64], seconds: &mut [f64], row: &[f64], factors: &[f64], base: f64) {
    let width = row.len();
    let (firsts, seconds, factors) =
        (&mut firsts[..width], &mut seconds[..width], &factors[..width]);
    for column in 0..width {
        let (digit, rest) = split(row[column] * factors[column], base);
        firsts[column] += digit;
        seconds[column] += split(rest, base).0;
    }
}
