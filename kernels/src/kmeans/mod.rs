//! `hetrun kmeans`: a few rounds of seeding, then Lloyd's algorithm with one round for each
//! iteration. Items are rows.

mod counter;
mod cpu;
mod gpu;
mod input;
mod lloyd;
mod metric;
mod rows;
mod sampler;
mod screen;
mod seeding;
mod state;
mod statistics;
mod sums;
mod ward;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use hetrun::{App, Error, GpuKernel, ItemCosts, Job, Kernel, Round, RoundResult, RunOptions, Tile};
use serde_json::{Value, json};

use self::cpu::Plan;
use self::input::Input;
use self::lloyd::Lloyd;
use self::rows::Rows;
use self::state::{State, Step};
use self::statistics::{MAGNITUDE_MAX, Statistics};
use self::sums::{LABEL_BITS, SUM_BITS, Sums};
use crate::formats::table::{Dialect, InitDialect, Selection, count};
use crate::formats::{Number, Output, file_of};
use crate::simd::Isa;

/// The most values in all centres, which every device gets anew in each round.
const CENTRE_VALUES_MAX: usize = 1 << 26;
/// Whole panels of a CPU and whole groups of a GPU. Very wide rows come in smaller blocks.
const BLOCK_ROWS: usize = 256;
const WIDE_BLOCK_ROWS: usize = 32;
const WIDE_COLUMNS: usize = 2048;

/// Clusters the rows of a table with Lloyd's algorithm
#[derive(Debug, clap::Args)]
pub struct Kmeans {
    /// The rows; a .npy file may be larger than memory
    #[arg(value_name = "IN.csv|IN.npy")]
    input: PathBuf,

    /// The number of clusters [default: the rows of --init]
    #[arg(short = 'k', value_name = "K", required_unless_present = "init")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..1 << LABEL_BITS))]
    #[arg(allow_negative_numbers = true)]
    clusters: Option<u32>,

    /// The centres, one in each row
    #[arg(short, long, value_name = "CENTRES.csv|.npy")]
    output: PathBuf,

    /// The centres to start from [default: chosen from all rows, by --seed]
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,

    /// The seed of the random choice of the first centres
    #[arg(long, default_value = "0", value_name = "N", allow_negative_numbers = true)]
    seed: u64,

    /// The most iterations; 0 only assigns the rows to the first centres
    #[arg(long, default_value = "300", value_name = "N", allow_negative_numbers = true)]
    iterations: u32,

    /// Stop once the centres' squared moves add up to at most T times the columns' mean variance
    #[arg(long, default_value = "1e-4", value_name = "T")]
    #[arg(value_parser = tolerance, allow_negative_numbers = true)]
    tolerance: f64,

    /// Write each row's cluster, from 0, or -1 for a dropped row
    #[arg(long, value_name = "FILE.csv|.npy")]
    labels: Option<PathBuf>,

    /// The columns to use, by name, or by number from 1 as in 2,5-9 [default: the numeric ones]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    columns: Option<Vec<String>>,

    /// Leave out rows with a missing value, which are otherwise an error
    #[arg(long)]
    drop_missing: bool,

    /// The columns of --init, in the order of the input's [default: those of the same names]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', requires = "init")]
    init_columns: Option<Vec<String>>,

    #[command(flatten)]
    dialect: Dialect,

    #[command(flatten)]
    init_dialect: InitDialect,
}

fn tolerance(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or("expected a number that is 0 or more".into())
}

/// What the master needs between rounds, and to write the result.
pub struct Fit {
    input: Input,
    lloyd: Lloyd,
    centres_file: Output,
    labels_file: Option<Output>,
    /// The state of the last round, once that is over.
    last: Option<State>,
}

impl Kmeans {
    fn selection(&self) -> Selection<'_> {
        Selection {
            columns: self.columns.as_deref(),
            drop_missing: self.drop_missing,
            dialect: self.dialect.clone(),
            has_result_per_row: self.labels.is_some(),
            ..Selection::default()
        }
    }

    fn with_hint(&self, error: Error) -> Error {
        match error.to_string().contains("the value is missing") && !self.drop_missing {
            true => Error::input(format!("{error}; --drop-missing leaves such rows out")),
            false => error,
        }
    }

    /// Names the input in an error about it.
    fn in_input(&self, error: Error) -> Error {
        self.with_hint(error.at(self.input.display()))
    }

    fn rows<'a>(&self, input: &'a [u8]) -> Result<Rows<'a>, Error> {
        Rows::new(input, &self.selection()).map_err(|error| self.in_input(error))
    }

    fn inputs(&self) -> Vec<&Path> {
        [&self.input].into_iter().chain(&self.init).map(|table| file_of(table)).collect()
    }

    fn open_outputs(&self) -> Result<(Output, Option<Output>), Error> {
        let open = |path: &PathBuf| Output::new(path, &self.inputs());
        let (centres, labels) = (open(&self.output)?, self.labels.as_ref().map(open).transpose()?);
        if labels.as_ref().is_some_and(|labels| labels.is_same_as(&centres)) {
            return Err(Error::input("--labels and --output name the same file"));
        }
        Ok((centres, labels))
    }

    /// The centres of `--init`.
    fn given_centres(&self, input: &mut Input) -> Result<Option<Vec<f64>>, Error> {
        let Some(path) = &self.init else { return Ok(None) };
        let selection = Selection {
            columns: self.init_columns.as_deref(),
            dialect: self.init_dialect.dialect(),
            ..Selection::default()
        };
        let centres = input.read_centres(path, &selection)?;
        let name = path.display();
        if let Some(clusters) = self.clusters.filter(|&k| k as usize != centres.rows) {
            let rows = count(centres.rows, "row");
            return Err(Error::input(format!("{name} has {rows}, but -k is {clusters}")));
        }
        if let Some(place) = centres.values.iter().position(|value| value.abs() > MAGNITUDE_MAX) {
            let row = place / centres.columns + 1;
            return Err(Error::input(format!("{name}: row {row} is beyond ±{MAGNITUDE_MAX:e}")));
        }
        input.notes.extend(centres.notes);
        Ok(Some(centres.values))
    }

    fn first_state(
        &self,
        input: &mut Input,
        options: &RunOptions,
        isa: Isa,
    ) -> Result<(State, Statistics), Error> {
        let given = self.given_centres(input)?;
        let rows = self.rows(input.bytes())?;
        let clusters = given.as_ref().map(|centres| centres.len() / rows.width);
        let clusters = clusters.or(self.clusters.map(|k| k as usize)).unwrap_or(1);
        let moves_centres = self.iterations > 0 || given.is_none();
        let check_rows = |kept: usize| match kept < clusters && moves_centres {
            true => Err(Error::input(format!(
                "it has {}, too few for {clusters} clusters",
                count(kept, "usable row")
            ))),
            false => Ok(()),
        };
        check_rows(rows.count).map_err(|error| self.in_input(error))?;
        let most = (CENTRE_VALUES_MAX / rows.width).min((1 << LABEL_BITS) - 1);
        if clusters > most {
            return Err(Error::input(format!(
                "{clusters} centres of {} are too many; the most is {most}",
                count(rows.width, "column")
            )));
        }
        let stats = Statistics::new(&rows, &input.columns, self.drop_missing)
            .and_then(|stats| check_rows(stats.kept).map(|()| stats))
            .map_err(|error| self.in_input(error))?;
        if self.columns.is_none() {
            counter::refuse(&rows, &stats, &input.columns).map_err(|error| self.in_input(error))?;
        }
        let sums = Sums::new(rows.count, clusters, rows.width, options.is_reproducible());
        if sums.is_exact && moves_centres {
            stats
                .check_digits(&rows, &input.columns, &sums)
                .map_err(|error| self.in_input(error))?;
        }
        let centres = given.iter().flatten().zip(stats.origin.iter().cycle());
        let state = State {
            step: self.step_after_seeding(),
            iterations: 0,
            has_converged: false,
            checksum: None,
            sums,
            origin: stats.origin.clone(),
            reach: stats.reach.clone(),
            centres: centres.map(|(centre, origin)| centre - origin).collect(),
        };
        let state = match given {
            Some(_) => state,
            None => seeding::begin(state, &rows, &stats, self.seed, isa),
        };
        let distinct = moves_centres.then(|| statistics::count_distinct(&rows, clusters));
        if let Some(distinct) = distinct.filter(|&distinct| distinct < clusters) {
            input.warnings.push(format!(
                "{} has only {}, so {} of the {clusters} clusters will be empty; give a smaller -k",
                self.input.display(),
                count(distinct, "distinct row"),
                clusters - distinct
            ));
        }
        Ok((state, stats))
    }

    fn step_after_seeding(&self) -> Step {
        if self.iterations == 0 { Step::Finish } else { Step::Update }
    }

    fn round(&self, state: &State) -> Round {
        let has_item_outputs = match state.step {
            Step::Update | Step::Seed(_) => false,
            Step::Refill => true,
            Step::Finish => self.labels.is_some(),
        };
        let round = Round::new(state.to_bytes()).item_outputs(has_item_outputs.into());
        if state.step == Step::Finish { round.last() } else { round }
    }
}

impl App for Kmeans {
    const NAME: &'static str = "kmeans";

    type Context = Fit;

    fn prepare(&self, options: &RunOptions) -> Result<(Job, Fit), Error> {
        let isa = Isa::choose()?;
        let (centres_file, labels_file) = self.open_outputs()?;
        let mut input =
            Input::open(&self.input, &self.selection()).map_err(|error| self.with_hint(error))?;
        let (state, stats) = self.first_state(&mut input, options, isa)?;

        let sums = Sums { clusters: state.final_clusters(), ..state.sums };
        let Sums { clusters, width, .. } = sums;
        let (name, rows) = (self.input.display(), self.rows(input.bytes())?.count);
        let columns: Vec<_> = input.columns.iter().map(|column| column.index + 1).collect();
        let mut job = input
            .job(&self.input, rows, sums.outputs())
            .whole_output()
            .block(if width > WIDE_COLUMNS { WIDE_BLOCK_ROWS } else { BLOCK_ROWS })
            .costs(ItemCosts::Even)
            .rounds(self.iterations.saturating_add(1))
            .describe_output(format!("{clusters} centres of {}", count(width, "column")))
            .variant(self.rows(input.bytes())?.number_name())
            .parameter("-k", clusters)
            .parameter("--iterations", self.iterations)
            .parameter("--tolerance", self.tolerance)
            .parameter("--labels", if self.labels.is_some() { "given" } else { "not given" });
        // A job that was begun without --columns may need the option to keep the same columns.
        let began_without =
            options.saved_parameters().is_some_and(|p| !p.contains_key("--columns"));
        if self.columns.is_some() && !(began_without && input.implies_columns()) {
            job = job.parameter("--columns", format!("{columns:?}"));
        }
        job = match self.init {
            Some(_) => job.first_round(self.round(&state)),
            None => job
                .new_start(self.round(&state), seeding::outputs(&sums), seeding::USUAL_ROUNDS)
                .variant("seeded")
                .parameter("--seed", self.seed),
        };
        if state.sums.is_exact {
            job = job.bound((1_u64 << SUM_BITS) as f64);
        }
        let files = self.inputs().into_iter().chain([&*self.output]).chain(self.labels.as_deref());
        job = input.notes.iter().fold(files.fold(job, Job::file), Job::note);
        job = input.warnings.iter().fold(job, Job::warning);
        if input.is_mapped() && stats.kept < rows {
            let dropped = count(rows - stats.kept, "row");
            job = job.note(format!("{name}: dropped {dropped} with missing values"));
        }
        job =
            job.note(format!("{name}: {} of {}", count(stats.kept, "row"), count(width, "column")));

        let shift_max = self.tolerance * stats.variance;
        let lloyd = Lloyd { iterations_max: self.iterations, shift_max };
        Ok((job, Fit { input, lloyd, centres_file, labels_file, last: None }))
    }

    fn kernel<'a>(&'a self, input: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        let (rows, isa) = (self.rows(input)?, Isa::choose()?);
        Ok(Assignment {
            rows,
            isa,
            state: None,
            cpu_plan: OnceLock::new(),
            gpu_params: OnceLock::new(),
        })
    }

    fn next_round(&self, fit: &mut Fit, result: RoundResult<'_>) -> Result<Option<Round>, Error> {
        let state = State::from_bytes(result.state)?;
        if state.step != Step::Finish {
            let rows = self.rows(fit.input.bytes())?;
            let next = match state.step {
                Step::Seed(seeding) => {
                    seeding::advance(state, seeding, result.sum, &rows, self.step_after_seeding())
                }
                _ => fit.lloyd.advance(state, result.sum, result.item_outputs, &rows),
            };
            return Ok(Some(self.round(&next)));
        }
        if let Some(file) = &fit.labels_file {
            file.write(&[result.item_outputs.len()], result.item_outputs, Number::I32)?;
        }
        fit.last = Some(state);
        Ok(None)
    }

    fn finish(&self, fit: Fit, sum: &[f64]) -> Result<Value, Error> {
        let state = fit.last.ok_or(Error::failure("the job ended before its last round"))?;
        let (sums, origin) = (state.sums, state.origin.iter().cycle());
        let centres: Vec<_> =
            state.centres.iter().zip(origin).map(|(c, origin)| c + origin).collect();
        let names: Vec<_> = fit.input.columns.iter().map(|column| column.name.as_str()).collect();
        let shape = [sums.clusters, sums.width];
        fit.centres_file.write_with_names(&names, &shape, &centres, Number::F64)?;
        let sizes = sum[sums.sizes_at()..][..sums.clusters].iter().map(|&size| size as u64);
        Ok(json!({
            "inertia": state.inertia(sum),
            "iterations": state.iterations,
            "converged": state.has_converged,
            "sizes": sizes.collect::<Vec<_>>(),
        }))
    }
}

/// Assigns rows to a round's centres.
struct Assignment<'a> {
    rows: Rows<'a>,
    isa: Isa,
    state: Option<State>,
    /// A device works out only its own of these two, at its first need in a round.
    cpu_plan: OnceLock<Plan>,
    gpu_params: OnceLock<Vec<u8>>,
}

impl Assignment<'_> {
    fn state(&self) -> &State {
        self.state.as_ref().expect("a round has started")
    }
}

impl Kernel for Assignment<'_> {
    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        self.state = Some(State::from_bytes(state).map_err(|error| error.to_string())?);
        self.cpu_plan.take();
        self.gpu_params.take();
        Ok(())
    }

    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        let plan = self.cpu_plan.get_or_init(|| Plan::new(self.state().clone()));
        plan.add(self.isa, &self.rows, items, tile);
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        Some(self)
    }
}
