//! A program that hands hetrun sums from source, for the whole-program tests. Each scenario checks
//! itself on every rank against plain loops, whose sums are exact.
//!
//! Usage: `hetrun-test-source SCENARIO [NAME=VALUE]...`

use std::fmt::Debug;
use std::process::ExitCode;

use hetrun::{Array, Chunk, Error, Input, Real, Runtime, Sum};

const ITEMS: usize = 700;
const TARGETS: usize = 9;
const COLUMN_SUMS: &str = "real term(const real *item, long j) { return item[j]; }";
const PRODUCT: &str = "real term(const real *a, const real *b) { return a[0] * b[2] + a[1]; }";

fn table(rows: usize, columns: usize) -> Vec<i32> {
    (0..(rows * columns) as i32).map(|n| n * 7919 % 11).collect()
}

/// The values of this rank's rows. Rank 1 has none, and the others have unequal parts.
fn own_part<'a, T>(runtime: &Runtime, all: &'a [T], columns: usize) -> &'a [T] {
    let rows = all.len() / columns;
    let start =
        |rank: usize| if rank >= runtime.size() { rows } else { [0, 3, 3, 8][rank] * rows / 9 };
    &all[columns * start(runtime.rank())..columns * start(runtime.rank() + 1)]
}

/// Each form, for each place of the rows. A sum runs under a master the first time, and is split after that.
fn check_forms<T: Real + PartialEq + Debug>(runtime: &mut Runtime, real: fn(i32) -> T) {
    type Term = fn(&[i32], &[i32], i32) -> i32;
    let forms: [(&str, bool, usize, Term); 5] = [
        ("real term(const real *a, long j) { return a[1] * j + K; }", false, 4, |a, _, j| {
            a[1] * j + 3
        }),
        (
            "real term(const real *a, const real *b) { return a[0] * b[2] + K; }",
            true,
            TARGETS,
            |a, b, _| a[0] * b[2] + 3,
        ),
        (
            "real term(const real *a, const real *b, long j) { return a[0] + b[1] * j * K; }",
            true,
            TARGETS,
            |a, b, j| a[0] + b[1] * j * 3,
        ),
        ("void scatter(const real *a, Sums s) { add(s, a[0], K); }", false, 8, |a, _, j| {
            3 * i32::from(a[0] == j)
        }),
        (
            "void scatter(const real *a, const real *b, Sums s) { add(s, a[0] + b[0], K); }",
            true,
            8,
            |a, b, j| 3 * i32::from(a[0] + b[0] == j),
        ),
    ];
    let (items, targets) = (table(ITEMS, 2), table(TARGETS, 3));
    let reals = [&items, &targets].map(|all| all.iter().copied().map(real).collect::<Vec<_>>());
    let is_root = runtime.rank() == 0;
    let input = |runtime: &Runtime, which: usize, place: usize| {
        let (all, columns) = (&reals[which][..], 2 + which);
        let places = [
            Input::everywhere(all),
            Input::on_root(if is_root { all } else { &[] }),
            Input::spread(own_part(runtime, all, columns)),
        ];
        places[place % 3].width(columns)
    };
    for (form, (source, has_targets, outputs, term)) in forms.into_iter().enumerate() {
        let paired = |j: usize| match form {
            1 => &targets[3 * j..][..3],
            _ => &targets[..if has_targets { targets.len() } else { 3 }],
        };
        let total = |j: usize| -> i32 {
            items
                .chunks(2)
                .flat_map(|a| paired(j).chunks(3).map(move |b| term(a, b, j as i32)))
                .sum()
        };
        let outside = if form >= 3 { (outputs..22).map(total).sum::<i32>() / 3 } else { 0 };
        for call in 0..9 {
            let mut sum =
                Sum::from_source(input(runtime, 0, call / 3), outputs, source).parameter("K", 3);
            sum = if has_targets { sum.targets(input(runtime, 1, call / 3 + 1)) } else { sum };
            sum = if call / 3 == 1 { sum.to_root() } else { sum };
            let found = runtime.run(&sum.bound(1e7)).unwrap();
            let is_given = is_root || call / 3 != 1;
            let expected = (0..outputs).filter(|_| is_given).map(|j| real(total(j))).collect();
            let outside = if is_given { outside as u64 } else { 0 };
            assert_eq!(
                (found.outputs, found.outside),
                (expected, outside),
                "{source}, call {call}"
            );
        }
    }
}

fn column_sums(runtime: &mut Runtime, input: Input<'_, f64>) -> Vec<f64> {
    runtime.run(&Sum::from_source(input, 2, COLUMN_SUMS)).unwrap().outputs
}

/// A change on any one rank reaches all, for sources and callbacks alike.
fn arrays(runtime: &mut Runtime) {
    let (rank, size) = (runtime.rank(), runtime.size());
    let mut spread = Array::spread(vec![1.0; 2 * 500]).width(2);
    let mut on_root = Array::on_root(vec![2.0; if rank == 0 { 2 * 300 } else { 0 }]).width(2);
    let mut expected = [500.0 * size as f64; 2];
    for step in 0..12 {
        if step % size == rank {
            spread.values_mut()[0] += 1.0;
            // This outgrows the copy's room, and later the program's tuning.
            spread.values_mut().extend([0.0, 1.0].repeat(100 * step));
        }
        expected = [expected[0] + 1.0, expected[1] + 100.0 * step as f64];
        for _ in 0..2 {
            assert_eq!(column_sums(runtime, spread.input()), expected);
            assert_eq!(column_sums(runtime, on_root.input()), [600.0 + step as f64, 600.0]);
            let firsts = Sum::new(spread.input(), 1, |chunk: &mut Chunk<'_, f64, f64>| {
                chunk.sums[0] += chunk.input.iter().step_by(2).sum::<f64>()
            });
            assert_eq!(runtime.run(&firsts).unwrap().outputs, expected[..1]);
        }
        if rank == 0 {
            on_root.values_mut()[0] += 1.0;
        }
    }
    // The same values in rows of another width, and one array as both items and targets.
    let same = Array::everywhere(vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0]).width(3);
    for _ in 0..2 {
        assert_eq!(column_sums(runtime, same.input()), [5.0, 7.0]);
        assert_eq!(column_sums(runtime, same.input().width(2)), [9.0, 12.0]);
        let both =
            |width| Sum::from_source(same.input().width(width), 2, PRODUCT).targets(same.input());
        assert_eq!(runtime.run(&both(3)).unwrap().outputs, [22.0, 37.0]);
        assert_eq!(runtime.run(&both(2)).unwrap().outputs, [39.0, 66.0]);
    }
    // Fast math is tuned to targets on a grid, which the next call's are not.
    let mut targets: Vec<f64> = (0..64).flat_map(|n| [0.0, 0.0, f64::from(n)]).collect();
    let gap =
        "real term(const real *a, const real *b) { return a[0] * b[0] + a[0] * b[1] + b[2]; }";
    for _ in 0..3 {
        let sum = Sum::from_source(Input::everywhere(&[1.0; 100]), 64, gap).fast_math();
        let found = runtime.run(&sum.targets(Input::everywhere(&targets).width(3))).unwrap();
        assert!(
            found
                .outputs
                .iter()
                .copied()
                .eq(targets.chunks(3).map(|b| 100.0 * b.iter().sum::<f64>()))
        );
        targets.iter_mut().enumerate().for_each(|(n, value)| *value += (n * 5 % 7) as f64);
    }
    assert_eq!(column_sums(runtime, Input::spread(&[]).width(2)), [0.0; 2]);
    let no_targets =
        Sum::from_source(same.input(), 0, PRODUCT).targets(Input::spread(&[]).width(3));
    assert!(runtime.run(&no_targets).unwrap().outputs.is_empty());
}

fn expect_error(runtime: &mut Runtime, sum: Sum<'_, f64, f64>, words: &str) -> Error {
    let error = runtime.run(&sum).unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
    assert_eq!(column_sums(runtime, Input::everywhere(&[1.0, 2.0]).width(2)), [1.0, 2.0]);
    error
}

fn errors(runtime: &mut Runtime) {
    let input = Input::everywhere(&[1.0; 6]).width(2);
    let sum = |source| Sum::from_source(input, 2, source);
    let array = Array::everywhere(vec![1.0; 6]).width(2);
    let mut refused = vec![
        (sum("real term(const real *item, long j) {\n return nothing; }"), "the source:2"),
        (sum("real term(const real *item, long j) { return item[2]; }"), "the input has 2 columns"),
        (sum("real term(const real *item, long j) { return item[j + 1]; }"), "reads [2] of item"),
        (Sum::from_source(Input::everywhere(&[]), 2, "no C"), "defines neither"),
        (sum(PRODUCT).targets(Input::everywhere(&[]).width(3)), "0 targets in all"),
        (sum(""), "defines neither term nor scatter"),
        (sum(PRODUCT), "this must be real term(const real *item, long j)"),
        (sum(PRODUCT).targets(input.width(6)), "1 targets in all, but the sum has 2 outputs"),
        (sum(PRODUCT).targets(input.width(4)), "whole number of targets"),
        (sum(COLUMN_SUMS).parameter("K", f64::NAN), "parameter K=NaN"),
        (sum(COLUMN_SUMS).parameter("K", "1; }"), "parameter K=1; }"),
        (sum(COLUMN_SUMS).state(&[1.0]), "cannot have a state"),
        (sum(COLUMN_SUMS).fast_math().strict_math(), "cannot go with fast_math"),
        (Sum::new(input, 1, |_| {}).targets(input), "only a sum from source can have targets"),
    ];
    if runtime.size() > 1 {
        let is_root = runtime.rank() == 0;
        refused.extend([
            (sum(if is_root { COLUMN_SUMS } else { PRODUCT }), "hash of the source"),
            (
                sum(COLUMN_SUMS).parameter("K", runtime.rank()),
                "[K=0], but rank 1 has parameters: [K=1]",
            ),
            (
                Sum::from_source(if is_root { array.input() } else { input }, 2, COLUMN_SUMS),
                "registered input",
            ),
        ]);
    }
    for (sum, words) in refused {
        assert!(expect_error(runtime, sum, words).is_input());
    }
}

/// A term that crashes or hangs on one item, after earlier calls have shown the sum to be short.
fn bad_items(runtime: &mut Runtime) {
    for (deed, cause) in
        [("*(volatile int *)8 = 0;", "SIGSEGV"), ("for (volatile int i = 0;; i = 0);", "stalled")]
    {
        let source = format!(
            "real term(const real *item, long j) {{ if (item[0] < 0) {{ {deed} }} return item[0]; }}"
        );
        let mut items = [1.0; 8];
        for is_bad in [false, false, true, false] {
            items[5] = if is_bad { -1.0 } else { 1.0 };
            let sum = Sum::from_source(Input::everywhere(&items), 1, &source);
            match is_bad {
                false => assert_eq!(runtime.run(&sum).unwrap().outputs, [8.0]),
                true => assert!(expect_error(runtime, sum, "item 5 (").to_string().contains(cause)),
            }
        }
    }
}

/// The processes that this thread has started.
fn children() -> Vec<i32> {
    let list = std::fs::read_to_string("/proc/thread-self/children").unwrap();
    list.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

/// One worker serves many kernels, and one that is killed or frozen between calls is replaced.
fn lasting(runtime: &mut Runtime) {
    let compute = |runtime: &mut Runtime| {
        for call in 0..6 {
            let source = "real term(const real *item, long j) { return K * item[0]; }";
            let sum = Sum::from_source(Input::everywhere(&[1.0; 5000]), 1, source)
                .parameter("K", call % 2);
            assert_eq!(runtime.run(&sum).unwrap().outputs, [5000.0 * f64::from(call % 2)]);
        }
        children()
    };
    let mut workers = compute(runtime);
    assert_eq!((workers.len(), compute(runtime)), (1, workers.clone()));
    for signal in [libc::SIGKILL, libc::SIGSTOP] {
        // SAFETY: the process is this one's child, and has not been waited for.
        unsafe { libc::kill(workers[0], signal) };
        let earlier = std::mem::replace(&mut workers, compute(runtime));
        assert!(workers.len() == 1 && workers != earlier);
    }
    assert!(runtime.warnings().iter().any(|warning| warning.contains("SIGKILL")));
}

/// A sum of some seconds, whose second target is `TARGET` in the environment.
fn long_sum(runtime: &mut Runtime) -> Result<(), Error> {
    let source = "real term(const real *a, const real *b) {
        for (volatile int i = 0; i < 10000; i++);
        return a[0] * b[0];
    }";
    let target: f64 = std::env::var("TARGET").unwrap().parse().unwrap();
    let (items, targets) = (vec![1.0; 400_000], [1.0, target]);
    let sum =
        Sum::from_source(Input::everywhere(&items), 2, source).targets(Input::everywhere(&targets));
    runtime.run(&sum).map(|found| assert_eq!(found.outputs, [4e5, 4e5 * target]))
}

fn main() -> ExitCode {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let options: Vec<_> = words[1..].iter().filter_map(|word| word.split_once('=')).collect();
    let mut runtime = Runtime::new(&options).unwrap();
    match &*words[0] {
        "forms" => {
            check_forms(&mut runtime, f64::from);
            check_forms(&mut runtime, |n| n as f32);
            let warnings = runtime.warnings();
            assert!(warnings.iter().all(|warning| warning.starts_with("using ")), "{warnings:?}");
        }
        "arrays" => arrays(&mut runtime),
        "errors" => errors(&mut runtime),
        "bad-items" => bad_items(&mut runtime),
        "lasting" => lasting(&mut runtime),
        "long"
            if long_sum(&mut runtime).is_err_and(|error| error.is_stop() || panic!("{error}")) =>
        {
            return 75.into();
        }
        "long" => {}
        other => panic!("there is no scenario {other}"),
    }
    drop(runtime);
    assert!(children().is_empty());
    0.into()
}
