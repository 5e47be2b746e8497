//! Each form of `hetrun kernel` on the GPUs, against plain loops here.

use std::fs;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;

use crate::machine::Machine;
use crate::npy;
use crate::outcome::{Outcome, difference};

/// Put before each source.
const SQUARE: &str = "#define SQUARE real s = 0; \
    for (int c = 0; c < TARGET_COLUMNS; c++) s += (a[c] - t[c]) * (a[c] - t[c]);\n";
const CUTOFF: f64 = 0.25;
const BINS: usize = 20;

/// An item is a position and a weight, and a target is a position.
pub struct Form {
    pub name: &'static str,
    source: &'static str,
    options: &'static str,
    dimensions: usize,
    /// What all items give for one target. A form with `--outputs` adds those of all targets.
    expected: fn(&[Pair]) -> Vec<f64>,
}

/// An item as one target sees it.
struct Pair {
    weight: f64,
    offset: Vec<f64>,
    square: f64,
    dot: f64,
}

impl Pair {
    fn new(item: &[f32], target: &[f32], is_periodic: bool) -> Self {
        let columns = || item.iter().zip(target).map(|(a, t)| (f64::from(*a), f64::from(*t)));
        let image = |step: f64| if is_periodic { step - step.round() } else { step };
        let offset: Vec<f64> = columns().map(|(a, t)| image(a - t)).collect();
        let square = offset.iter().map(|step| step * step).sum();
        let dot = columns().map(|(a, t)| a * t).sum();
        Self { weight: item[target.len()].into(), offset, square, dot }
    }
}

fn sum(pairs: &[Pair], term: impl Fn(&Pair) -> f64) -> f64 {
    pairs.iter().map(term).sum()
}

fn histogram(pairs: &[Pair], reach: f64, value: fn(&Pair) -> f64) -> Vec<f64> {
    let mut bins = vec![0.0; BINS];
    for pair in pairs.iter().filter(|pair| pair.square.sqrt() < reach) {
        bins[(pair.square.sqrt() / reach * BINS as f64) as usize] += value(pair);
    }
    bins
}

fn nearest(pairs: &[Pair]) -> Vec<f64> {
    let mut squares: Vec<f64> = pairs.iter().map(|pair| pair.square).collect();
    squares.sort_by(f64::total_cmp);
    squares[..10].into()
}

/// The forms that `keops.py` has too, under the same names.
pub const RACED: [Form; 5] = [
    Form {
        name: "gaussian",
        source: "real term(const real *a, const real *t) { SQUARE return a[3] * exp(-s); }",
        options: "--precision f32",
        dimensions: 3,
        expected: |pairs| vec![sum(pairs, |pair| pair.weight * (-pair.square).exp())],
    },
    Form {
        name: "fourier",
        source: "real term(const real *a, const real *t) {
            return a[3] * cos(a[0] * t[0] + a[1] * t[1] + a[2] * t[2]);
        }",
        options: "--precision f32",
        dimensions: 3,
        expected: |pairs| vec![sum(pairs, |pair| pair.weight * pair.dot.cos())],
    },
    Form {
        name: "forces",
        source: "void term(const real *a, const real *t, real *out) {
            SQUARE
            real near = rsqrt(s + SOFT), pull = a[3] * near * near * near;
            for (int c = 0; c < 3; c++) out[c] = pull * (a[c] - t[c]);
        }",
        options: "--precision f32 --values 3 --set SOFT=0.01",
        dimensions: 3,
        expected: |pairs| {
            let force =
                |c: usize| sum(pairs, |p| p.weight * p.offset[c] / (p.square + 0.01).powf(1.5));
            (0..3).map(force).collect()
        },
    },
    Form {
        name: "log-sum-exp",
        source: "real term(const real *a, const real *t) { SQUARE return a[3] - s; }",
        options: "--precision f32 --reduce logsumexp",
        dimensions: 3,
        expected: |pairs| vec![sum(pairs, |pair| (pair.weight - pair.square).exp()).ln()],
    },
    Form {
        name: "nearest",
        source: "real term(const real *a, const real *t) { SQUARE return s; }",
        options: "--precision f32 --reduce smallest:10 --indices rows.npy",
        dimensions: 3,
        expected: nearest,
    },
];

const OTHERS: [Form; 6] = [
    Form {
        name: "greatest",
        source: "real term(const real *a, const real *t) { SQUARE return s * a[3]; }",
        options: "--reduce max",
        dimensions: 3,
        expected: |pairs| vec![pairs.iter().map(|p| p.square * p.weight).fold(0.0, f64::max)],
    },
    Form {
        name: "softmax",
        source: "void term(const real *a, const real *t, real *out) {
            SQUARE out[0] = -30 * s; out[1] = a[3];
        }",
        options: "--values 2 --reduce softmax",
        dimensions: 3,
        expected: |pairs| {
            let share = |pair: &Pair| (-30.0 * pair.square).exp();
            vec![sum(pairs, |pair| share(pair) * pair.weight) / sum(pairs, share)]
        },
    },
    Form {
        name: "wide-rows",
        source: "real term(const real *a, const real *t) { SQUARE return a[M - 1] * s; }",
        options: "--precision f32",
        dimensions: 150,
        expected: |pairs| vec![sum(pairs, |pair| pair.weight * pair.square)],
    },
    Form {
        name: "histogram",
        source: "void scatter(const real *a, const real *t, Sums sums) {
            SQUARE add(sums, sqrt(s) * 20, a[3]);
        }",
        options: "--outputs 20",
        dimensions: 3,
        expected: |pairs| histogram(pairs, 1.0, |pair| pair.weight),
    },
    Form {
        name: "log-sum-exp-in-a-cutoff",
        source: "real term(const real *a, const real *t) { SQUARE return 1 - s; }",
        options: "--cutoff 0.25 --reduce logsumexp --periodic 1",
        dimensions: 2,
        expected: |pairs| {
            let near = pairs.iter().filter(|pair| pair.square.sqrt() < CUTOFF);
            vec![near.map(|pair| (1.0 - pair.square).exp()).sum::<f64>().ln()]
        },
    },
    Form {
        name: "periodic-pair-count",
        source: "void scatter(const real *a, const real *t, Sums sums) {
            SQUARE add(sums, sqrt(s) * 80, 1);
        }",
        options: "--outputs 20 --cutoff 0.25 --periodic 1",
        dimensions: 3,
        expected: |pairs| histogram(pairs, CUTOFF, |_| 1.0),
    },
];

impl Form {
    /// Writes the source, and random rows in the unit cube. Returns the items and the targets.
    pub fn write(&self, machine: &Machine, counts: [usize; 2]) -> Outcome<[Vec<f32>; 2]> {
        fs::write(machine.path("form.c"), format!("{SQUARE}{}\n", self.source))?;
        let mut random = SmallRng::seed_from_u64(3);
        let mut table = |name: &str, rows: usize, columns: usize| {
            let values: Vec<f32> = (0..rows * columns).map(|_| random.random()).collect();
            fs::write(machine.path(name), npy::table(&values, columns)).map(|()| values)
        };
        let items = table("items.npy", counts[0], self.dimensions + 1)?;
        Ok([items, table("targets.npy", counts[1], self.dimensions)?])
    }

    /// The arguments of the job on what [`Self::write`] has written, but for its devices.
    pub fn job(&self) -> String {
        let dimensions = match self.options.contains("--cutoff") {
            true => format!("--dimensions {}", self.dimensions),
            false => String::new(),
        };
        let tables = "--input items.npy --targets targets.npy -o out.npy";
        format!("kernel form.c {tables} {} {dimensions}", self.options)
    }

    /// Returns the report and the result.
    pub fn run(&self, machine: &Machine, options: &str) -> Outcome<(Value, Vec<f64>)> {
        let report = machine.job(&format!("hetrun {} {options}", self.job()))?;
        Ok((report, npy::values(&fs::read(machine.path("out.npy"))?)))
    }

    fn check(&self, machine: &Machine, gpu: &str, counts: [usize; 2]) -> Outcome<String> {
        let [items, targets] = self.write(machine, counts)?;
        let (_, found) = self.run(machine, &format!("--devices {gpu}"))?;
        let pairs = |target: &[f32]| -> Vec<Pair> {
            let pair = |item| Pair::new(item, target, self.options.contains("--periodic"));
            items.chunks(self.dimensions + 1).map(pair).collect()
        };
        let each = targets.chunks(self.dimensions).map(|target| (self.expected)(&pairs(target)));
        let add =
            |sums: Vec<f64>, own: Vec<f64>| sums.iter().zip(own).map(|(a, b)| a + b).collect();
        let expected = match self.options.contains("--outputs") {
            true => each.fold(vec![0.0; BINS], add),
            false => each.flatten().collect(),
        };
        if self.options.contains("--indices") {
            let rows = npy::values(&fs::read(machine.path("rows.npy"))?);
            let squares =
                targets.chunks(self.dimensions).zip(rows.chunks(10)).flat_map(|(t, rows)| {
                    let pairs = pairs(t);
                    rows.iter()
                        .map(move |row| pairs.get(*row as usize).map_or(f64::NAN, |p| p.square))
                });
            difference(&squares.collect::<Vec<_>>(), &expected, 1e-5)
                .map_err(|cause| format!("the rows are wrong: {cause}"))?;
        }
        difference(&found, &expected, if self.options.contains("f32") { 1e-5 } else { 1e-11 })
    }
}

pub fn all() -> impl Iterator<Item = &'static Form> {
    RACED.iter().chain(&OTHERS)
}

/// Many targets and few take different loops.
pub fn compare(machine: &mut Machine) {
    let sizes = machine.size(vec![[1500, 2500], [200_000, 3]], vec![[70, 530]]);
    for gpu in machine.one_of_each().iter().map(ToString::to_string) {
        for (form, counts) in all().flat_map(|form| sizes.iter().map(move |counts| (form, *counts)))
        {
            let name = format!("{}, {} targets, {gpu}", form.name, counts[1]);
            machine.check(&name, |machine| form.check(machine, &gpu, counts));
        }
    }
}
