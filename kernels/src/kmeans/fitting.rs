//! The master's part of a job, from the rows to their clusters. It reads and writes no file.

use hetrun::{Error, ItemCosts, Job, Round, RoundResult};
use serde_json::{Value, json};

use super::lloyd::Lloyd;
use super::refusal::Refusal;
use super::rows::Rows;
use super::state::{State, Step};
use super::statistics::{self, Statistics};
use super::sums::{LABEL_BITS, SUM_BITS, Sums};
use super::{counter, seeding};
use crate::formats::table::count;
use crate::simd::Isa;

/// The most values in all centres, which every device gets anew in each round.
const CENTRE_VALUES_MAX: usize = 1 << 26;
/// Whole panels of a CPU and whole groups of a GPU. Very wide rows come in smaller blocks.
const BLOCK_ROWS: usize = 256;
const WIDE_BLOCK_ROWS: usize = 32;
const WIDE_COLUMNS: usize = 2048;

/// What the user has asked for.
pub struct Settings {
    /// One at least.
    pub clusters: usize,
    /// The first centres, one after the other. Without them, the job seeds its own.
    pub init: Option<Vec<f64>>,
    pub seed: u64,
    pub iterations: u32,
    pub tolerance: f64,
    pub drop_missing: bool,
    /// Whether the last round is to give each row's cluster, as its item outputs.
    pub has_labels: bool,
    pub is_reproducible: bool,
    /// The columns' names, if a column that counts the rows is to be refused.
    pub unchosen_columns: Option<Vec<String>>,
}

/// One job, from round to round.
pub struct Fitting {
    settings: Settings,
    lloyd: Lloyd,
    /// That of the first round, and once the last round is over, of that one.
    state: State,
    /// The rows without a missing value.
    pub usable_rows: usize,
    /// How many different rows there are, if they are fewer than the clusters.
    pub too_few_distinct: Option<usize>,
}

/// A job's result, apart from the labels.
pub struct Clustering {
    /// One after the other.
    pub centres: Vec<f64>,
    pub inertia: f64,
    pub iterations: u32,
    pub has_converged: bool,
    pub sizes: Vec<u64>,
}

impl Settings {
    fn step_after_seeding(&self) -> Step {
        if self.iterations == 0 { Step::Finish } else { Step::Update }
    }
}

impl Fitting {
    /// Checks the rows, and finds the state of the first round.
    pub fn begin(rows: &Rows, mut settings: Settings, isa: Isa) -> Result<Self, Refusal> {
        let (clusters, width) = (settings.clusters, rows.width);
        let moves_centres = settings.iterations > 0 || settings.init.is_none();
        let check_rows = |usable: usize| match usable < clusters && moves_centres {
            true => Err(Refusal::TooFewRows { usable, clusters }),
            false => Ok(()),
        };
        check_rows(rows.count)?;
        let most = (CENTRE_VALUES_MAX / width).min((1 << LABEL_BITS) - 1);
        if clusters > most {
            return Err(Refusal::TooManyCentres { clusters, width, most });
        }
        let stats = Statistics::new(rows, settings.drop_missing)?;
        check_rows(stats.kept)?;
        if let Some(names) = settings.unchosen_columns.take() {
            counter::refuse(rows, &stats, &names)?;
        }
        let sums = Sums::new(rows.count, clusters, width, settings.is_reproducible);
        if sums.is_exact && moves_centres {
            stats.check_digits(rows, &sums)?;
        }
        let centres = settings.init.iter().flatten().zip(stats.origin.iter().cycle());
        let mut state = State {
            step: settings.step_after_seeding(),
            iterations: 0,
            has_converged: false,
            checksum: None,
            sums,
            origin: stats.origin.clone(),
            reach: stats.reach.clone(),
            centres: centres.map(|(centre, origin)| centre - origin).collect(),
        };
        if settings.init.is_none() {
            state = seeding::begin(state, rows, &stats, settings.seed, isa);
        }
        let distinct = moves_centres.then(|| statistics::count_distinct(rows, clusters));
        let shift_max = settings.tolerance * stats.variance;
        Ok(Self {
            lloyd: Lloyd { iterations_max: settings.iterations, shift_max },
            settings,
            state,
            usable_rows: stats.kept,
            too_few_distinct: distinct.filter(|&distinct| distinct < clusters),
        })
    }

    /// Completes the job that `with_input` makes for so many items and outputs.
    pub fn job(&self, rows: &Rows, with_input: impl FnOnce(usize, usize) -> Job) -> Job {
        let Settings { clusters, iterations, tolerance, seed, has_labels, .. } = self.settings;
        let (sums, first) = (Sums { clusters, ..self.state.sums }, self.round(&self.state));
        let job = with_input(rows.count, sums.outputs())
            .whole_output()
            .block(if rows.width > WIDE_COLUMNS { WIDE_BLOCK_ROWS } else { BLOCK_ROWS })
            .costs(ItemCosts::Even)
            .rounds(iterations.saturating_add(1))
            .describe_output(format!("{clusters} centres of {}", count(rows.width, "column")))
            .variant(rows.number_name())
            .parameter("-k", clusters)
            .parameter("--iterations", iterations)
            .parameter("--tolerance", tolerance)
            .parameter("--labels", if has_labels { "given" } else { "not given" });
        let job = match self.settings.init {
            Some(_) => job.first_round(first),
            None => job
                .new_start(first, seeding::outputs(&sums), seeding::USUAL_ROUNDS)
                .variant("seeded")
                .parameter("--seed", seed),
        };
        if sums.is_exact { job.bound((1_u64 << SUM_BITS) as f64) } else { job }
    }

    fn round(&self, state: &State) -> Round {
        let has_item_outputs = match state.step {
            Step::Update | Step::Seed(_) => false,
            Step::Refill => true,
            Step::Finish => self.settings.has_labels,
        };
        let round = Round::new(state.to_bytes()).item_outputs(has_item_outputs.into());
        if state.step == Step::Finish { round.last() } else { round }
    }

    /// None after the last round, whose item outputs are the labels.
    pub fn next_round(&mut self, rows: &Rows, result: RoundResult) -> Result<Option<Round>, Error> {
        let state = State::from_bytes(result.state)?;
        let next = match state.step {
            Step::Finish => {
                self.state = state;
                return Ok(None);
            }
            Step::Seed(seeding) => {
                let then = self.settings.step_after_seeding();
                seeding::advance(state, seeding, result.sum, rows, then)
            }
            _ => self.lloyd.advance(state, result.sum, result.item_outputs, rows),
        };
        Ok(Some(self.round(&next)))
    }

    /// `sum` is that of the last round.
    pub fn finish(self, sum: &[f64]) -> Clustering {
        let State { sums, origin, centres, iterations, has_converged, .. } = &self.state;
        let sizes = sum[sums.sizes_at()..][..sums.clusters].iter().map(|&size| size as u64);
        Clustering {
            centres: centres.iter().zip(origin.iter().cycle()).map(|(c, at)| c + at).collect(),
            inertia: self.state.inertia(sum),
            iterations: *iterations,
            has_converged: *has_converged,
            sizes: sizes.collect(),
        }
    }
}

impl Clustering {
    /// The job's result, for stdout and the report.
    pub fn summary(&self) -> Value {
        json!({
            "inertia": self.inertia,
            "iterations": self.iterations,
            "converged": self.has_converged,
            "sizes": self.sizes,
        })
    }
}
