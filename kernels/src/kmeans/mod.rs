//! `hetrun kmeans`: a few rounds of seeding, then Lloyd's algorithm with one round for each
//! iteration. Items are rows.

mod counter;
mod cpu;
mod fitting;
mod gpu;
mod input;
mod lloyd;
mod metric;
mod refusal;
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

use hetrun::{App, Error, GpuKernel, Job, Kernel, Round, RoundResult, RunOptions, Tile};
use serde_json::Value;

use self::cpu::Plan;
pub use self::fitting::{Clustering, Fitting, Settings};
use self::input::Input;
pub use self::refusal::Refusal;
pub use self::rows::Rows;
use self::state::State;
pub use self::statistics::MAGNITUDE_MAX;
use self::sums::LABEL_BITS;
use crate::formats::table::{Column, Dialect, InitDialect, Selection, count, spell};
use crate::formats::{Number, Output, file_of};
pub use crate::simd::Isa;

/// The arguments with which `hetrun` is a worker for a job whose input is [`Rows::of_npy`]. A worker
/// opens no file, and takes the centres from each round's state.
pub const WORKER_ARGUMENTS: [&str; 4] = ["kmeans", "rows.npy", "-k=1", "-o=centres.npy"];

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
    fitting: Fitting,
    centres_file: Output,
    labels_file: Option<Output>,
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

    fn settings(&self, input: &mut Input, options: &RunOptions) -> Result<Settings, Error> {
        let init = self.given_centres(input)?;
        let clusters = init.as_ref().map(|centres| centres.len() / input.columns.len());
        let names = || input.columns.iter().map(|column| column.name.clone()).collect();
        Ok(Settings {
            clusters: clusters.or(self.clusters.map(|k| k as usize)).unwrap_or(1),
            init,
            seed: self.seed,
            iterations: self.iterations,
            tolerance: self.tolerance,
            drop_missing: self.drop_missing,
            has_labels: self.labels.is_some(),
            is_reproducible: options.is_reproducible(),
            unchosen_columns: self.columns.is_none().then(names),
        })
    }

    fn explain(&self, refusal: Refusal, columns: &[Column]) -> Error {
        let place =
            |row: usize, column: usize| format!("row {}, column {}", row + 1, columns[column]);
        self.in_input(Error::input(match refusal {
            Refusal::TooFewRows { usable, clusters } => {
                format!("it has {}, too few for {clusters} clusters", count(usable, "usable row"))
            }
            Refusal::TooManyCentres { clusters, width, most } => {
                return Error::input(format!(
                    "{clusters} centres of {} are too many; the most is {most}",
                    count(width, "column")
                ));
            }
            Refusal::Missing { row, column } => {
                format!("{}: the value is missing (NaN)", place(row, column))
            }
            Refusal::AllMissing => "every row has a missing value".into(),
            Refusal::TooLarge { row, column, value, most } => {
                format!("{}: {value:e} is beyond ±{most:e}", place(row, column))
            }
            Refusal::TooClose { least } => {
                format!("its rows differ by less than {least:e}; scale them up")
            }
            Refusal::Counters(counters) => {
                let others = (0..columns.len()).filter(|it| counters.binary_search(it).is_err());
                let others: Vec<_> = others.map(|column| columns[column].clone()).collect();
                format!(
                    "column {} counts the rows, so they would be clustered by their numbers; leave \
                     it out with --columns {}, or keep it with --columns {}",
                    columns[counters[0]],
                    spell(columns, &others),
                    spell(columns, columns)
                )
            }
            Refusal::Outlier { row, column, reach, spread } => format!(
                "{}: this value is {reach:.1e} from the others, which differ by about {spread:.1e}, \
                 so --reproducible would round them away; correct it, or leave out --reproducible",
                place(row, column)
            ),
        }))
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
        let settings = self.settings(&mut input, options)?;
        let (name, clusters) = (self.input.display(), settings.clusters);
        let rows = self.rows(input.bytes())?;
        let fitting = Fitting::begin(&rows, settings, isa)
            .map_err(|refusal| self.explain(refusal, &input.columns))?;

        let mut job = fitting.job(&rows, |items, outputs| input.job(&self.input, items, outputs));
        // A job that was begun without --columns may need the option to keep the same columns.
        let began_without =
            options.saved_parameters().is_some_and(|p| !p.contains_key("--columns"));
        if self.columns.is_some() && !(began_without && input.implies_columns()) {
            let columns: Vec<_> = input.columns.iter().map(|column| column.index + 1).collect();
            job = job.parameter("--columns", format!("{columns:?}"));
        }
        let files = self.inputs().into_iter().chain([&*self.output]).chain(self.labels.as_deref());
        job = input.notes.iter().fold(files.fold(job, Job::file), Job::note);
        if let Some(distinct) = fitting.too_few_distinct {
            job = job.warning(format!(
                "{name} has only {}, so {} of the {clusters} clusters will be empty; give a smaller -k",
                count(distinct, "distinct row"),
                clusters - distinct
            ));
        }
        let kept = fitting.usable_rows;
        if input.is_mapped() && kept < rows.count {
            let dropped = count(rows.count - kept, "row");
            job = job.note(format!("{name}: dropped {dropped} with missing values"));
        }
        job =
            job.note(format!("{name}: {} of {}", count(kept, "row"), count(rows.width, "column")));
        Ok((job, Fit { input, fitting, centres_file, labels_file }))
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
        let next = fit.fitting.next_round(&self.rows(fit.input.bytes())?, result)?;
        if let Some(file) = fit.labels_file.as_ref().filter(|_| next.is_none()) {
            file.write(&[result.item_outputs.len()], result.item_outputs, Number::I32)?;
        }
        Ok(next)
    }

    fn finish(&self, fit: Fit, sum: &[f64]) -> Result<Value, Error> {
        let found = fit.fitting.finish(sum);
        let names: Vec<_> = fit.input.columns.iter().map(|column| column.name.as_str()).collect();
        let shape = [found.sizes.len(), names.len()];
        fit.centres_file.write_with_names(&names, &shape, &found.centres, Number::F64)?;
        Ok(found.summary())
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
