//! Chooses the first centres, in rounds of the job that see every row.
//!
//! As in k-means‖ (Bahmani and others, 2012), a round draws about k rows as further candidates, each
//! with a chance in proportion to its squared distance from the candidates so far. A round also
//! sums each candidate's rows, and the master merges the candidates down to k by [Ward's
//! method](super::ward). So no round has much more than 2k centres.
//!
//! Seeding is over once a draw has gained little, although its rate was high enough for the inertia
//! that is left: any cluster that would lower that inertia by much has most likely had a row drawn.
//!
//! For a large input the master first runs the same rounds on a small sample, which leaves the
//! devices little to correct.

use hetrun::Tile;
use rayon::prelude::*;

use super::cpu::Plan;
use super::lloyd::Clusters;
use super::metric::{distance, random};
use super::rows::{Rows, Values};
use super::sampler::Sampler;
use super::state::{Seeding, State, Step};
use super::statistics::Statistics;
use super::sums::{LABEL_BITS, Sums};
use super::ward::Means;
use crate::ranges::cut;
use crate::simd::Isa;

/// One round to draw, and one to weigh what was drawn.
pub const USUAL_ROUNDS: u32 = 2;
/// Far clusters at many different scales take further rounds, up to so many in all.
const ROUNDS_MAX: u32 = 16;
/// A round draws about k rows, but at least so many, and no more than have so many values.
const DRAWS_MIN: usize = 32;
const DRAWN_VALUES_MAX: usize = 1 << 23;
/// The last draw must have had this share of the rate that suits the inertia that is left.
const RATE_SHARE_MIN: f64 = 0.7;
/// The last round must have left this share of the inertia. A greater gain shows that the draw was
/// made among poor candidates, one of which may have kept a far cluster from being drawn.
const INERTIA_SHARE_MIN: f64 = 0.85;
/// A round's rate comes from the inertia of so many random rows.
const PROBE_ROWS: usize = 512;
/// The master's sample is at most this part of the rows, so many rows, and so many values.
const SAMPLE_PART: usize = 8;
const SAMPLE_ROWS_MAX: usize = 1 << 15;
const SAMPLE_VALUES_MAX: usize = 1 << 24;
/// The sample is summed in at most so many pieces, which do not depend on the threads.
const SAMPLE_PIECES_MAX: usize = 32;
/// A mean whose squared distance from its candidate is this small beside the candidate's square
/// differs from it by rounding alone.
const ROUNDING: f64 = 1e-20;

/// How many rows a round is to draw.
fn draws(clusters: usize, width: usize) -> usize {
    clusters.max(DRAWS_MIN).min(DRAWN_VALUES_MAX / width)
}

/// The most rows that a round takes from its draw. The rate is an estimate, and the draw is random.
fn slots(clusters: usize, width: usize) -> usize {
    let draws = draws(clusters, width);
    (draws + draws / 4 + 4 * draws.isqrt()).min((1 << LABEL_BITS) - clusters)
}

/// The most outputs of any round, for a job whose final centres have these `sums`.
pub fn outputs(sums: &Sums) -> usize {
    let sampler = Sampler { slots: slots(sums.clusters, sums.width), ..Sampler::default() };
    Sums { clusters: sums.clusters + sampler.slots, ..*sums }.outputs() + sampler.outputs(sums)
}

/// The first round of seeding, for a `state` that lacks only its centres.
pub fn begin(state: State, rows: &Rows, stats: &Statistics, seed: u64, isa: Isa) -> State {
    let Sums { clusters, width, .. } = state.sums;
    let [first_seed, sample_seed, sample_salt, salt] = [1, 2, 3, 4].map(|i| random(seed, i));
    let count = clusters + draws(clusters, width).min(slots(clusters, width));
    let first = spread_rows(rows, stats, count.min(stats.kept), first_seed);
    let mut centres = first.iter().flat_map(|&row| rows.centred(row, &state.origin)).collect();

    let size = (stats.kept / SAMPLE_PART).min(SAMPLE_ROWS_MAX).min(SAMPLE_VALUES_MAX / width);
    if size >= count {
        let mut values = vec![0.0; size * width];
        let sampled = spread_rows(rows, stats, size, sample_seed);
        let places = values.par_chunks_mut(width).zip(sampled);
        places.for_each(|(values, row)| rows.read(row..row + 1, values));
        let sample = Rows { count: size, width, values: Values::F64(&values) };
        let sums = Sums::new(size, clusters, width, false);
        let start = first_round(State { sums, centres, ..state.clone() }, &sample, sample_salt);
        centres = seed_on_master(start, &sample, isa);
    }
    first_round(State { centres, ..state }, rows, salt)
}

/// The round after one of `seeding`, which gave `sum`. After the last of them comes the step `then`.
pub fn advance(state: State, seeding: Seeding, sum: &[f64], rows: &Rows, then: Step) -> State {
    let (Seeding { clusters, sampler, .. }, width) = (seeding, rows.width);
    let (mut means, gain) = means(&state, sum);
    let round_inertia = state.inertia(sum);
    let inertia = (round_inertia - gain).max(0.0) + means.merge_down_to(clusters, sampler.salt);
    let (mut centres, best_inertia) = match inertia < seeding.best_inertia {
        true => (means.values, inertia),
        false => (state.centres[..seeding.best_count * width].to_vec(), seeding.best_inertia),
    };

    let (draws, rounds) = (draws(clusters, width) as f64, seeding.rounds + 1);
    let is_settled = seeding.drawn_rate * best_inertia >= RATE_SHARE_MIN * draws
        && best_inertia >= INERTIA_SHARE_MIN * seeding.best_inertia;
    if is_settled || round_inertia == 0.0 || rounds >= ROUNDS_MAX {
        // A copy of a centre gets no rows. It stays empty unless an iteration finds a row for it.
        while centres.len() < clusters * width {
            centres.extend_from_within(..width);
        }
        return State { step: then, sums: Sums { clusters, ..state.sums }, centres, ..state };
    }

    let best_count = centres.len() / width;
    let (drawn, is_all) = sampler.drawn(&state.sums, &sum[state.sums.outputs()..]);
    let mut drawn: Vec<_> = drawn.iter().map(|&row| rows.centred(row, &state.origin)).collect();
    // Equal candidates would tie for every row near them, and a tie is slow to settle.
    drawn.sort_by(|a, b| a.partial_cmp(b).expect("a row with a NaN is never drawn"));
    drawn.dedup();
    centres.extend(drawn.concat());

    let (state, salt) = (State { centres, ..state }, random(sampler.salt, rows.count));
    // The probe may miss a few far rows, and too high a rate then overfills the sampler's table.
    let expected = if is_all { probe(&state, rows, salt).min(best_inertia) } else { best_inertia };
    let drawn_rate = if is_all { sampler.rate } else { 0.0 };
    let sampler = Sampler { rate: draws / expected, salt, ..sampler };
    round(state, Seeding { clusters, rounds, best_count, best_inertia, drawn_rate, sampler })
}

/// `state` has the sums of the final centres, and any number of candidates.
fn first_round(state: State, rows: &Rows, salt: u64) -> State {
    let Sums { clusters, width, .. } = state.sums;
    let rate = draws(clusters, width) as f64 / probe(&state, rows, salt);
    let sampler = Sampler { rate, salt, slots: slots(clusters, width) };
    let best_inertia = f64::INFINITY;
    round(
        state,
        Seeding { clusters, rounds: 0, best_count: 0, best_inertia, drawn_rate: 0.0, sampler },
    )
}

fn round(state: State, seeding: Seeding) -> State {
    let sums = Sums { clusters: state.centres.len() / state.sums.width, ..state.sums };
    State { step: Step::Seed(seeding), sums, ..state }
}

/// The means of the candidates that have rows, and the inertia that moving there saves.
fn means(state: &State, sum: &[f64]) -> (Means, f64) {
    let (width, Clusters { totals, sizes }) = (state.sums.width, Clusters::new(state, sum));
    let (mut means, mut gain) = (Means { width, values: Vec::new(), sizes: Vec::new() }, 0.0);
    for (label, &size) in sizes.iter().enumerate().filter(|(_, size)| **size > 0.0) {
        let mean: Vec<_> = totals[label * width..][..width].iter().map(|t| t / size).collect();
        let (candidate, shift) = (state.centre(label), distance(&mean, state.centre(label)));
        // Equal rows keep their very value, so that their inertia is 0 and none is drawn again.
        if shift > ROUNDING * candidate.iter().map(|value| value * value).sum::<f64>() {
            means.values.extend(mean);
            gain += size * shift;
        } else {
            means.values.extend(candidate);
        }
        means.sizes.push(size);
    }
    (means, gain)
}

/// Estimates the inertia of the state's centres from a few rows.
fn probe(state: &State, rows: &Rows, salt: u64) -> f64 {
    let count = PROBE_ROWS.min(rows.count);
    let least_distance = |run: usize| {
        hetrun::cancellation_point();
        let row = rows.centred(one_in_run(run, count, rows.count, !salt), &state.origin);
        let distances = state.centres.chunks(rows.width).map(|centre| distance(&row, centre));
        // Only a row with a missing value has no distance.
        Some(distances.fold(f64::INFINITY, f64::min)).filter(|least| least.is_finite())
    };
    let distances: Vec<_> = (0..count).into_par_iter().filter_map(least_distance).collect();
    distances.iter().fold(0.0, |sum, distance| sum + distance) * rows.count as f64 / count as f64
}

/// Runs all rounds of seeding from `state` on this process's threads, and gives the centres.
fn seed_on_master(mut state: State, rows: &Rows, isa: Isa) -> Vec<f64> {
    while let Step::Seed(seeding) = state.step {
        let (outputs, plan) = (state.outputs(), Plan::new(state));
        let count = (SAMPLE_VALUES_MAX / outputs).clamp(1, SAMPLE_PIECES_MAX);
        let pieces: Vec<_> = cut(0..rows.count, rows.count.div_ceil(count).max(256)).collect();
        let add = |piece| {
            hetrun::cancellation_point();
            let mut sum = vec![0.0; outputs];
            plan.add(isa, rows, piece, &mut Tile::new(0, &mut sum));
            sum
        };
        let mut sum = vec![0.0; outputs];
        for part in pieces.into_par_iter().map(add).collect::<Vec<_>>() {
            sum.iter_mut().zip(part).for_each(|(sum, term)| *sum += term);
        }
        state = advance(plan.state, seeding, &sum, rows, Step::Update);
    }
    state.centres
}

/// Cuts the numbers below `end` into so many equal `runs`, and gives a random one of that `run`.
fn one_in_run(run: usize, runs: usize, end: usize, seed: u64) -> usize {
    let [start, end] =
        [run, run + 1].map(|run| (run as u128 * end as u128 / runs as u128) as usize);
    start + (random(seed, run) % (end - start) as u64) as usize
}

/// So many random rows without a missing value, spread evenly over all such rows.
fn spread_rows(rows: &Rows, stats: &Statistics, count: usize, seed: u64) -> Vec<usize> {
    let mut ranks = (0..count).map(|run| one_in_run(run, count, stats.kept, seed)).peekable();
    let (mut chosen, mut before) = (Vec::new(), 0);
    for (block, kept) in &stats.blocks {
        hetrun::cancellation_point();
        let is_whole = *kept == block.len();
        let is_kept = |&row: &usize| !rows.centred(row, &stats.origin).iter().any(|v| v.is_nan());
        let mut kept_rows = None;
        while let Some(rank) = ranks.next_if(|rank| *rank < before + kept) {
            let list = || block.clone().filter(is_kept).collect::<Vec<_>>();
            chosen.push(match is_whole {
                true => block.start + (rank - before),
                false => kept_rows.get_or_insert_with(list)[rank - before],
            });
        }
        before += kept;
    }
    chosen
}
