//! One call of a `Kernel`.

use hetrun::{Input, Real, Reduction, Sum};
use numpy::{Element, IntoPyArray, PyArray1, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::runtime::Runtime;

/// What `Kernel(...)` was given, after Python's checks.
#[derive(FromPyObject)]
pub(crate) struct Definition {
    source: String,
    reduction: String,
    values: Option<usize>,
    math: String,
    cutoff: Option<f64>,
    periods: Vec<f64>,
    dimensions: Option<usize>,
    bound: Option<f64>,
    parameters: Vec<(String, String)>,
}

/// What one call was given. Each table is its rows and the number of their columns.
#[derive(FromPyObject)]
pub(crate) struct Arguments<'py> {
    items: (Bound<'py, Buffer>, usize),
    targets: Option<(Bound<'py, Buffer>, usize)>,
    is_single: bool,
    outputs: Option<usize>,
    indices: bool,
    settings: Vec<(String, f64)>,
    arrays: Vec<(String, Bound<'py, PyAny>)>,
}

/// The values, the indices, and how many calls of `add` missed the outputs.
type Results<'py> = (Bound<'py, PyAny>, Bound<'py, PyArray1<i64>>, u64);

fn parse_reduction(text: &str) -> PyResult<Reduction> {
    let refuse = |cause| PyValueError::new_err(format!("reduce is {text:?}; {cause}"));
    text.parse().map_err(refuse)
}

/// The `K` of the reduction that `text` names, if it has one. Refuses any other text.
#[pyfunction]
pub(crate) fn kept_terms(text: &str) -> PyResult<Option<usize>> {
    Ok(match parse_reduction(text)? {
        Reduction::Smallest(count) | Reduction::Largest(count) => Some(count),
        _ => None,
    })
}

#[pyfunction]
pub(crate) fn run_sum<'py>(
    runtime: &Bound<'py, Runtime>,
    progress: Py<PyAny>,
    definition: Definition,
    arguments: Arguments<'py>,
) -> PyResult<Results<'py>> {
    match arguments.is_single {
        true => run::<f32>(runtime, progress, &definition, arguments),
        false => run::<f64>(runtime, progress, &definition, arguments),
    }
}

fn run<'py, T: Real + Element>(
    runtime: &Bound<'py, Runtime>,
    progress: Py<PyAny>,
    definition: &Definition,
    Arguments { items, targets, outputs, indices, settings, arrays, .. }: Arguments<'py>,
) -> PyResult<Results<'py>> {
    let py = runtime.py();
    let share = |(buffer, columns): (Bound<'_, Buffer>, usize)| (buffer.get().share(), columns);
    let (items, targets) = (share(items), targets.map(share));
    let borrow = |(name, array): (String, Bound<'py, PyAny>)| Ok((name, array.extract()?));
    let arrays: Vec<(String, PyReadonlyArray2<'_, T>)> =
        arrays.into_iter().map(borrow).collect::<PyResult<_>>()?;
    let arrays = arrays.iter().map(|(name, array)| Ok((name, array.as_slice()?, array.shape()[1])));
    let arrays: Vec<_> = arrays.collect::<PyResult<_>>()?;
    let reduction = parse_reduction(&definition.reduction)?;
    let totals = runtime.get().call(py, progress, |runtime| {
        let input = Input::shared(&items.0).width(items.1);
        let mut sum = Sum::<T, T>::from_source(input, outputs.unwrap_or(0), &definition.source);
        sum = definition.apply(sum.from_python().name("kernel").reduction(reduction));
        sum = targets
            .iter()
            .fold(sum, |sum, (rows, columns)| sum.targets(Input::shared(rows).width(*columns)));
        sum = settings.iter().fold(sum, |sum, (name, value)| sum.set(name, *value));
        sum = arrays
            .iter()
            .fold(sum, |sum, (name, values, columns)| sum.array(name, values, *columns));
        runtime.run(&if indices { sum.indices() } else { sum })
    })?;
    Ok((
        totals.outputs.into_pyarray(py).into_any(),
        totals.indices.into_pyarray(py),
        totals.outside,
    ))
}

impl Definition {
    fn apply<'a, T: Real>(&self, mut sum: Sum<'a, T, T>) -> Sum<'a, T, T> {
        sum = self.values.into_iter().fold(sum, Sum::values);
        sum = self.cutoff.into_iter().fold(sum, Sum::cutoff);
        sum = self.dimensions.into_iter().fold(sum, Sum::dimensions);
        sum = self.bound.into_iter().fold(sum, Sum::bound);
        sum = self.parameters.iter().fold(sum, |sum, (name, value)| sum.parameter(name, value));
        match &*self.math {
            "strict" => sum.strict_math(),
            "fast" => sum.fast_math(),
            _ => sum,
        }
        .periodic(&self.periods)
    }
}
