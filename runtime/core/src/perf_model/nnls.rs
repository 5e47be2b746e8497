//! Non-negative least squares for a few unknowns, by Lawson and Hanson's active-set method on the
//! normal equations.

/// A column is taken to depend on the others if they leave less than this part of its square.
const DEPENDENT: f64 = 1e-13;

/// The rows of a problem `A x ≈ b`, kept as `AᵀA` and `Aᵀb`.
#[derive(Clone, Debug)]
pub struct Problem<const N: usize> {
    gram: [[f64; N]; N],
    moments: [f64; N],
}

impl<const N: usize> Problem<N> {
    /// With no rows yet.
    pub fn new() -> Self {
        Self { gram: [[0.0; N]; N], moments: [0.0; N] }
    }

    /// Adds the equation `row · x ≈ target`, whose squared error counts `weight` times.
    pub fn add(&mut self, row: &[f64; N], target: f64, weight: f64) {
        for (i, own) in row.iter().enumerate() {
            self.moments[i] += weight * own * target;
            self.gram[i].iter_mut().zip(row).for_each(|(sum, other)| *sum += weight * own * other);
        }
    }

    /// The `x ≥ 0` with the least squared error.
    pub fn solve(&self) -> [f64; N] {
        let (mut x, mut is_free, mut is_barred) = ([0.0; N], [false; N], [false; N]);
        // Each pass lowers the error, so the bound matters only if rounding makes a cycle.
        for _ in 0..10 * N {
            let gain = |k: &usize| {
                let slope = self.moments[*k] - dot(&self.gram[*k], &x);
                if slope > 1e-12 * self.moments[*k].abs() {
                    slope / self.gram[*k][*k].sqrt()
                } else {
                    0.0
                }
            };
            let bound = (0..N).filter(|k| !is_free[*k] && !is_barred[*k] && gain(k) > 0.0);
            let Some(next) = bound.max_by(|a, b| gain(a).total_cmp(&gain(b))) else { break };
            is_free[next] = true;
            match self.eliminate(&is_free, self.moments).filter(|best| best[next] > 0.0) {
                Some(best) => {
                    self.approach(best, &mut x, &mut is_free);
                    is_barred = [false; N];
                }
                None => (is_free[next], is_barred[next]) = (false, true),
            }
        }
        x
    }

    /// `rowᵀ (AᵀA)⁻¹ row`: the variance of `row · x`, if each weight is one over its row's variance.
    pub fn variance(&self, row: &[f64; N]) -> f64 {
        self.eliminate(&[true; N], *row).map_or(0.0, |solution| dot(row, &solution).max(0.0))
    }

    /// Moves `x` to the `best` for the free unknowns, binding each that reaches zero on the way.
    fn approach(&self, mut best: [f64; N], x: &mut [f64; N], is_free: &mut [bool; N]) {
        loop {
            let blocked = (0..N).filter(|k| is_free[*k] && best[*k] <= 0.0);
            let steps = blocked.map(|k| (k, x[k] / (x[k] - best[k]).max(f64::MIN_POSITIVE)));
            let Some((first, step)) = steps.min_by(|a, b| a.1.total_cmp(&b.1)) else {
                return *x = best;
            };
            x.iter_mut().zip(best).for_each(|(x, best)| *x = (*x + step * (best - *x)).max(0.0));
            (x[first], is_free[first]) = (0.0, false);
            best = self.eliminate(is_free, self.moments).unwrap_or(*x);
        }
    }

    /// Solves `AᵀA x = right` for the free unknowns, with the others zero. The matrix is positive
    /// definite unless columns depend on each other, so it needs no pivoting.
    fn eliminate(&self, is_free: &[bool; N], mut right: [f64; N]) -> Option<[f64; N]> {
        let (mut matrix, free) = (self.gram, || (0..N).filter(|k| is_free[*k]));
        for k in free() {
            let pivot = matrix[k];
            if pivot[k] <= DEPENDENT * self.gram[k][k] {
                return None;
            }
            for below in free().filter(|below| *below > k) {
                let factor = matrix[below][k] / pivot[k];
                matrix[below].iter_mut().zip(pivot).for_each(|(own, pivot)| *own -= factor * pivot);
                right[below] -= factor * right[k];
            }
        }
        let mut x = [0.0; N];
        for k in free().rev() {
            x[k] = (right[k] - dot(&matrix[k], &x)) / matrix[k][k];
        }
        Some(x)
    }
}

pub fn dot<const N: usize>(a: &[f64; N], b: &[f64; N]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn solve<const N: usize>(rows: &[([f64; N], f64)]) -> [f64; N] {
        let mut problem = Problem::new();
        rows.iter().for_each(|(row, target)| problem.add(row, *target, 1.0));
        problem.solve()
    }

    #[test]
    fn the_solutions_are_those_of_scipy() {
        let text = include_str!("../../../../tests/fixtures/nnls-scipy.txt");
        let cases: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        assert_eq!(cases.len(), 40);
        for case in cases {
            let numbers: Vec<f64> = case.split(' ').map(|word| word.parse().unwrap()).collect();
            let (expected, rows) = numbers.split_at(5);
            let rows: Vec<([f64; 5], f64)> =
                rows.chunks(6).map(|row| (row[..5].try_into().unwrap(), row[5])).collect();
            for (got, expected) in solve(&rows).iter().zip(expected) {
                assert!((got - expected).abs() <= 1e-7 * expected, "{got} for {expected}: {case}");
            }
        }
    }

    proptest! {
        /// Small integers make repeated and empty columns common, as are fewer rows than columns.
        #[test]
        fn no_feasible_step_lowers_the_error(
            rows in prop::collection::vec((prop::array::uniform4(-2..3_i8), -9..10_i8), 0..9),
        ) {
            let rows: Vec<_> = rows.iter().map(|(a, b)| (a.map(f64::from), f64::from(*b))).collect();
            let x = solve(&rows);
            for k in 0..4 {
                let slope: f64 = rows.iter().map(|(a, b)| a[k] * (b - dot(a, &x))).sum();
                prop_assert!(x[k] >= 0.0 && slope < 1e-7 && (slope * x[k]).abs() < 1e-6, "{x:?}");
            }
        }
    }
}
