//! Fits one quantity as a sum of terms with non-negative coefficients, and says how sure that is.
//!
//! A history is short, and its runs often differ in one respect only. So each coefficient also has
//! a row of its own, which pulls it gently to its usual value. What the runs determine follows the
//! runs; what they do not stays usual, and widens the error bar of a prediction that rests on it.

use super::Estimate;
use super::nnls::{Problem, dot};

/// Enough for the weights to settle.
const PASSES: usize = 8;
/// A run that is off by this many deviations counts half: it may have shared its node.
const OUTLIER: f64 = 2.5;
/// The usual noise counts as this many runs.
const NOISE_RUNS: f64 = 2.0;

/// What is believed of a coefficient before any run.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub usual: f64,
    /// How far it may well be from that, in its own unit.
    pub spread: f64,
    /// The same, as the part of an observed value that the term may well explain.
    pub part: f64,
}

impl Term {
    pub const fn part(part: f64) -> Self {
        Self { usual: 0.0, spread: 0.0, part }
    }

    pub const fn near(usual: f64, spread: f64) -> Self {
        Self { usual, spread, part: 0.0 }
    }

    pub const fn or_part(self, part: f64) -> Self {
        Self { part, ..self }
    }
}

/// One run's value, and what it had of each term.
#[derive(Clone, Copy, Debug)]
pub struct Observation<const N: usize> {
    pub amounts: [f64; N],
    pub value: f64,
    /// Errors count relative to the value plus this, which is positive.
    pub floor: f64,
    /// From 0 to 1.
    pub weight: f64,
}

#[derive(Clone, Debug)]
pub struct Fit<const N: usize> {
    /// The unit of each unknown in `problem`.
    units: [f64; N],
    problem: Problem<N>,
    coefficients: [f64; N],
    /// The relative deviation of one run from the next.
    noise: f64,
}

impl<const N: usize> Fit<N> {
    pub fn new(terms: &[Term; N], usual_noise: f64, runs: &[Observation<N>]) -> Self {
        let scale = |run: &Observation<N>| run.value + run.floor;
        let units: [f64; N] = std::array::from_fn(|k| {
            let with_term = runs.iter().filter(|run| run.amounts[k] > 0.0);
            let whole = with_term.map(|run| scale(run) / run.amounts[k]).reduce(f64::min);
            terms[k].spread.hypot(terms[k].part * whole.unwrap_or(0.0))
        });
        let usual: [f64; N] =
            std::array::from_fn(|k| if units[k] > 0.0 { terms[k].usual / units[k] } else { 0.0 });
        let rows: Vec<([f64; N], f64)> = runs
            .iter()
            .map(|run| {
                (product(&run.amounts, &units).map(|a| a / scale(run)), run.value / scale(run))
            })
            .collect();

        let (mut problem, mut x, mut noise) = (Problem::new(), usual, usual_noise);
        let mut weights: Vec<f64> = runs.iter().map(|run| run.weight).collect();
        for _ in 0..PASSES {
            problem = Problem::new();
            for ((row, target), weight) in rows.iter().zip(&weights) {
                problem.add(row, *target, weight / (noise * noise));
            }
            for k in 0..N {
                // The pull lets go of a coefficient that the runs have drawn far away.
                let own = std::array::from_fn(|other| f64::from(other == k));
                problem.add(&own, usual[k], 1.0 / (1.0 + (x[k] - usual[k]).powi(2)));
            }
            x = problem.solve();
            let (mut squares, mut freedom) = (NOISE_RUNS * usual_noise.powi(2), NOISE_RUNS);
            for (((row, target), weight), run) in rows.iter().zip(&mut weights).zip(runs) {
                let error = target - dot(row, &x);
                let leverage = *weight * problem.variance(row) / (noise * noise);
                *weight = run.weight / (1.0 + (error / (OUTLIER * noise)).powi(2));
                squares += *weight * error * error;
                freedom += *weight * (1.0 - leverage).max(0.0);
            }
            noise = (squares / freedom).sqrt();
        }
        Self { units, problem, coefficients: product(&x, &units), noise }
    }

    pub fn value(&self, amounts: &[f64; N]) -> f64 {
        dot(amounts, &self.coefficients)
    }

    pub fn predict(&self, amounts: &[f64; N]) -> Estimate {
        let value = self.value(amounts);
        let doubt = self.problem.variance(&product(amounts, &self.units)).sqrt();
        Estimate { value, deviation: doubt.hypot(self.noise * value) }
    }
}

fn product<const N: usize>(a: &[f64; N], b: &[f64; N]) -> [f64; N] {
    std::array::from_fn(|k| a[k] * b[k])
}
