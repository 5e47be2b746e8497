//! A program whose sums from source have values, reductions, run-time names and cut-offs. It checks
//! each on every rank against plain loops.
//!
//! Usage: `hetrun-test-reductions [NAME=VALUE]...`

use hetrun::{Input, Reduction, Runtime, Sum, Totals};

const TARGETS: usize = 21;
const PERIOD: f64 = 16.0;
const GAP: &str = "real term(const real *a, const real *b) {
    return SCALE * (fabs(a[0] - b[0]) + a[1]) + OFFSETS(TARGET_INDEX);
}";
const MEAN: &str = "void term(const real *a, const real *b, real *out) {
    out[0] = SCALE * (fabs(a[0] - b[0]) + a[1]) + OFFSETS(TARGET_INDEX);
    out[1] = ITEM_INDEX;
}";

/// The terms of one target with their rows, the least first.
type Terms = Vec<(f64, i64)>;

/// What changes from call to call, and compiles nothing.
struct Case {
    items: Vec<[f64; 2]>,
    targets: Vec<f64>,
    offsets: Vec<f64>,
    scale: f64,
    cutoff: Option<f64>,
    is_for_root: bool,
}

impl Case {
    fn new(call: usize, has_cutoff: bool) -> Self {
        let item = |n: usize| [(n * 7919 % 128) as f64 / 8.0, (n % 5) as f64];
        Self {
            items: (0..300 + 7 * call).map(item).collect(),
            targets: (0..TARGETS).map(|n| ((n * 31 + call) % 160) as f64 / 8.0 - 2.0).collect(),
            offsets: (0..TARGETS).map(|n| 1e4 * (n * call % 3) as f64).collect(),
            scale: call as f64 - 1.5,
            cutoff: has_cutoff.then_some(0.5 + call as f64),
            is_for_root: call == 2,
        }
    }

    fn sum<'a>(&'a self, source: &'a str) -> Sum<'a, f64, f64> {
        let sum = Sum::from_source(
            Input::everywhere(self.items.as_flattened()).width(2),
            TARGETS,
            source,
        )
        .targets(Input::everywhere(&self.targets))
        .set("SCALE", self.scale)
        .array("OFFSETS", &self.offsets, 1)
        .periodic(&[PERIOD])
        .dimensions(1);
        let sum = self.cutoff.into_iter().fold(sum, Sum::cutoff);
        if self.is_for_root { sum.to_root() } else { sum }
    }

    fn terms(&self) -> Vec<Terms> {
        let of_target = |(target, offset): (&f64, &f64)| {
            let term = |(row, [x, extra]): (i64, &[f64; 2])| {
                let gap = (x - target).rem_euclid(PERIOD).min((target - x).rem_euclid(PERIOD));
                self.cutoff
                    .is_none_or(|cutoff| gap < cutoff)
                    .then_some((self.scale * (gap + extra) + offset, row))
            };
            let mut terms: Vec<_> = (0..).zip(&self.items).filter_map(term).collect();
            terms.sort_by(|a, b| a.partial_cmp(b).unwrap());
            terms
        };
        self.targets.iter().zip(&self.offsets).map(of_target).collect()
    }

    fn check(&self, runtime: &mut Runtime) {
        let (all, is_given) = (self.terms(), !self.is_for_root || runtime.rank() == 0);
        let all = || all.iter().filter(|_| is_given);
        let mut run = |sum: Sum<'_, f64, f64>| runtime.run(&sum).unwrap();
        let check = |found: Totals<f64>, expected: &dyn Fn(&Terms) -> f64| {
            assert_eq!(found.outputs.len(), all().count());
            for (found, expected) in found.outputs.into_iter().zip(all().map(expected)) {
                assert!((found - expected).abs() < 1e-9, "{found} is not {expected}");
            }
        };
        let weighted = |terms: &Terms, power: i32| -> f64 {
            terms
                .iter()
                .map(|(term, row)| (term - terms[0].0).exp() * (*row as f64).powi(power))
                .sum()
        };

        let found = run(self.sum(GAP).reduction(Reduction::Smallest(3)).indices());
        assert_eq!(
            (found.outputs, found.indices),
            all().flat_map(|terms| &terms[..3]).copied().unzip()
        );
        check(run(self.sum(GAP).reduction(Reduction::Max)), &|terms| terms[terms.len() - 1].0);
        check(run(self.sum(GAP).reduction(Reduction::LogSumExp)), &|terms| {
            terms[0].0 + weighted(terms, 0).ln()
        });
        let mean = self.sum(MEAN).values(2).reduction(Reduction::Softmax);
        check(run(mean), &|terms| weighted(terms, 1) / weighted(terms, 0));
        let sums = |terms: &Terms| {
            [terms.iter().map(|it| it.0).sum::<f64>(), terms.iter().map(|it| it.1 as f64).sum()]
        };
        let expected: Vec<f64> = all().flat_map(sums).collect();
        assert_eq!(run(self.sum(MEAN).values(2).bound(1e8)).outputs, expected);
    }
}

fn check_refusals(runtime: &mut Runtime) {
    let case = Case::new(1, false);
    let no_items = Case { items: Vec::new(), ..Case::new(1, true) };
    let found = runtime.run(&no_items.sum(GAP).reduction(Reduction::Min).indices()).unwrap();
    assert_eq!((found.outputs, found.indices), (vec![f64::INFINITY; TARGETS], vec![-1; TARGETS]));
    let short = Case { offsets: vec![0.0; 3], ..Case::new(1, false) };
    let by_rank = Case { scale: runtime.rank() as f64, ..Case::new(1, false) };
    let callback = || Sum::new(Input::everywhere(&[1.0]), 1, |_| {});
    let mut refused = vec![
        (case.sum(MEAN), "to fill out, give values"),
        (case.sum(GAP).cutoff(8.5), "more than half the period"),
        (case.sum(GAP).reduction(Reduction::Largest(400)), "than the 307 items"),
        (case.sum(GAP).set("SCALE", 1.0), "setting SCALE is given twice"),
        (case.sum(GAP).set("A B", 1.0), "the name must be"),
        (case.sum(GAP).array("W", &[1.0; 5], 2), "5 values of array W are not whole rows of 2"),
        (short.sum(GAP), "an index lies outside array OFFSETS"),
        (callback().reduction(Reduction::LogSumExp), "only a sum from source"),
        (callback().cutoff(1.0), "only a sum from source"),
    ];
    refused.extend((runtime.size() > 1).then(|| (by_rank.sum(GAP), "values of the settings")));
    for (sum, words) in refused {
        let error = runtime.run(&sum.bound(1e8)).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

fn main() {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let options: Vec<_> = words.iter().filter_map(|word| word.split_once('=')).collect();
    let mut runtime = Runtime::new(&options).unwrap();
    for has_cutoff in [false, true] {
        // A sum runs under a master the first time, and is split after that.
        (0..4).for_each(|call| Case::new(call, has_cutoff).check(&mut runtime));
    }
    check_refusals(&mut runtime);
    Case::new(3, false).check(&mut runtime);
}
