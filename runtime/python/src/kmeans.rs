//! One call of `kmeans`: the command's app, on rows that Python has copied into a file.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use hetrun::{Error, Job, Round, RoundResult, RunOptions};
use hetrun_engine::master::guest::{GuestApp, GuestSteps};
use hetrun_engine::os::spool::{cannot_spool, temporary_file};
use hetrun_kernels::kmeans::{
    Fitting, Isa, MAGNITUDE_MAX, Refusal, Rows, Settings, WORKER_ARGUMENTS,
};
use numpy::{IntoPyArray, PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::errors::to_exception;
use crate::runtime::Runtime;

/// A message lists no more columns than this.
const LISTED_MAX: usize = 24;

/// Rank 0's copy of the rows, as a `.npy` file without a name.
#[pyclass(frozen, module = "hetrun._native")]
pub(crate) struct RowsFile(Arc<File>);

#[pymethods]
impl RowsFile {
    /// An empty file, with room for about so many `bytes`.
    #[new]
    fn new(bytes: u64) -> PyResult<Self> {
        temporary_file(bytes).map(|file| Self(file.into())).map_err(to_exception)
    }

    fn append(&self, py: Python<'_>, bytes: PyReadonlyArray1<'_, u8>) -> PyResult<()> {
        let bytes = bytes.as_slice()?;
        py.detach(|| (&*self.0).write_all(bytes)).map_err(|cause| to_exception(cannot_spool(cause)))
    }
}

/// What the call was given, after Python's checks.
#[derive(FromPyObject)]
pub(crate) struct Request {
    k: usize,
    seed: u64,
    iterations: u32,
    tolerance: f64,
    drop_missing: bool,
    shape: (usize, usize),
    /// Each column's label as Python writes it, if the columns have labels.
    column_labels: Option<Vec<String>>,
    /// The same as plain text, if a column that counts the rows is to be refused.
    unchosen_columns: Option<Vec<String>>,
}

/// Only rank 0 has the `file`, and only its `init` counts. Returns the labels, the centres, the sizes,
/// the inertia, the iterations and whether they have converged, one after the other.
#[pyfunction]
pub(crate) fn run_kmeans<'py>(
    runtime: &Bound<'py, Runtime>,
    progress: Py<PyAny>,
    request: Request,
    file: Option<Bound<'py, RowsFile>>,
    init: Option<PyReadonlyArray1<'py, f64>>,
) -> PyResult<Bound<'py, PyArray1<f64>>> {
    let init = init.map(|it| it.to_vec()).transpose()?;
    let app = file.map(|file| App { request, file: Arc::clone(&file.get().0), init });
    let result = runtime.get().call(runtime.py(), progress, |runtime| {
        runtime.run_app(app.as_ref().map(|app| app as &dyn GuestApp), &WORKER_ARGUMENTS)
    })?;
    Ok(result.into_pyarray(runtime.py()))
}

struct App {
    request: Request,
    file: Arc<File>,
    init: Option<Vec<f64>>,
}

impl GuestApp for App {
    fn name(&self) -> &'static str {
        "kmeans"
    }

    fn input(&self) -> &Arc<File> {
        &self.file
    }

    fn result_values(&self) -> usize {
        let Request { k, shape: (rows, columns), .. } = self.request;
        rows + k * (columns + 1) + 3
    }

    fn prepare<'a>(
        &'a self,
        input: &'a [u8],
        options: &RunOptions,
    ) -> Result<(Job, Box<dyn GuestSteps + 'a>), Error> {
        let Request { k, seed, iterations, tolerance, drop_missing, .. } = self.request;
        let rows = Rows::of_npy(input).map_err(|error| error.at("rows"))?;
        let is_wild = |value: &f64| value.is_nan() || value.abs() > MAGNITUDE_MAX;
        if let Some(place) = self.init.iter().flatten().position(is_wild) {
            let (row, column) = (place / rows.width, place % rows.width);
            return Err(Error::input(format!(
                "init[{row}, {column}] must be a number within ±{MAGNITUDE_MAX:e}"
            )));
        }
        let settings = Settings {
            clusters: k,
            init: self.init.clone(),
            seed,
            iterations,
            tolerance,
            drop_missing,
            has_labels: true,
            is_reproducible: options.is_reproducible(),
            unchosen_columns: self.request.unchosen_columns.clone(),
        };
        let fitting = Fitting::begin(&rows, settings, Isa::choose()?)
            .map_err(|refusal| Error::input(self.request.explain(refusal)))?;
        let mut job = fitting.job(&rows, |items, outputs| Job::new(items, outputs, Vec::new()));
        if let Some(distinct) = fitting.too_few_distinct {
            job = job.warning(format!(
                "k is {k}, but the number of distinct rows is {distinct}, so some clusters are empty"
            ));
        }
        Ok((job, Box::new(Steps { rows, fitting, labels: Vec::new() })))
    }
}

struct Steps<'a> {
    rows: Rows<'a>,
    fitting: Fitting,
    labels: Vec<f64>,
}

impl GuestSteps for Steps<'_> {
    fn next_round(&mut self, result: RoundResult<'_>) -> Result<Option<Round>, Error> {
        let next = self.fitting.next_round(&self.rows, result)?;
        if next.is_none() {
            self.labels = result.item_outputs.to_vec();
        }
        Ok(next)
    }

    fn finish(self: Box<Self>, sum: &[f64]) -> (serde_json::Value, Vec<f64>) {
        let (found, mut result) = (self.fitting.finish(sum), self.labels);
        result.extend(&found.centres);
        result.extend(found.sizes.iter().map(|&size| size as f64));
        result.extend([found.inertia, found.iterations.into(), found.has_converged.into()]);
        (found.summary(), result)
    }
}

impl Request {
    fn explain(&self, refusal: Refusal) -> String {
        let place = |row: usize, column: usize| match &self.column_labels {
            Some(labels) => {
                format!("the value at position {row} in the column {} of rows", labels[column])
            }
            None => format!("rows[{row}, {column}]"),
        };
        match refusal {
            Refusal::TooFewRows { usable, clusters } => {
                let which = if usable < self.shape.0 { " without a missing value" } else { "" };
                format!("k is {clusters}, but the number of rows{which} is only {usable}")
            }
            Refusal::TooManyCentres { clusters, width, most } => {
                format!("k is {clusters}, but the most for rows of {width} columns is {most}")
            }
            Refusal::Missing { row, column } => {
                format!(
                    "{} is missing (NaN); drop_missing=True leaves such rows out",
                    place(row, column)
                )
            }
            Refusal::AllMissing => "every row of rows has a missing value (NaN)".into(),
            Refusal::TooLarge { row, column, value, most } => {
                format!("{} is {value:e}, and must be within ±{most:e}", place(row, column))
            }
            Refusal::TooClose { least } => {
                format!("the rows differ by less than {least:e}; scale them up")
            }
            Refusal::Counters(counters) => {
                let labels = self.column_labels.as_deref().unwrap_or_default();
                let list = |is_listed: &dyn Fn(&usize) -> bool| {
                    let listed = (0..labels.len()).filter(is_listed).map(|column| &*labels[column]);
                    let more = if labels.len() > LISTED_MAX { ", ..." } else { "" };
                    format!("[{}{more}]", listed.take(LISTED_MAX).collect::<Vec<_>>().join(", "))
                };
                format!(
                    "the column {} of rows counts the rows, so they would be clustered by their numbers; \
                     leave it out with columns={}, or keep it with columns={}",
                    labels[counters[0]],
                    list(&|column| !counters.contains(column)),
                    list(&|_| true)
                )
            }
            Refusal::Outlier { row, column, reach, spread } => format!(
                "{} is {reach:.1e} from the others, which differ by about {spread:.1e}, so \
                 reproducible=True would round them away; correct it, or leave that option out",
                place(row, column)
            ),
        }
    }
}
