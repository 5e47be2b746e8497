//! A program that repeats library sums, and changes their arrays in between. It checks each result
//! against a plain loop, and before each call appends the call's name to the file `log`.
//!
//! Usage: `hetrun-test-resident [late-gpu] [NAME=VALUE]...`

use std::fs::File;
use std::io::Write;

use hetrun::{Array, Chunk, Input, Runtime, Sum};

const ITEMS: usize = 3000;
const TARGETS: usize = 2;
/// A target is wide, so that few make many bytes.
const TARGET_COLUMNS: usize = 3000;
const PRODUCT: &str =
    "real term(const real *a, const real *b) { return a[0] * b[2999] + S * a[2]; }";
const COLUMN_SUMS: &str = "real term(const real *item, long j) { return item[j]; }";
const TWIN: &str = "typedef struct { double x[3]; } Item; typedef struct { double scale; } State;
    FUNCTION term_t term(GLOBAL const State *state, GLOBAL const Item *item, i64 i, i64 j) {
        return state->scale * item->x[j];
    }";

fn table(values: usize, seed: usize) -> Vec<f64> {
    (0..values).map(|n| ((n + seed) * 7919 % 101) as f64).collect()
}

fn announce(name: &str) {
    let mut log = File::options().append(true).create(true).open("log").unwrap();
    log.write_all(format!("- - call {name}\n").as_bytes()).unwrap();
}

/// `values` are those of the items and of the targets.
fn product(
    runtime: &mut Runtime,
    name: &str,
    inputs: [Input<'_, f64>; 2],
    values: [&[f64]; 2],
    s: f64,
) {
    announce(name);
    let [items, targets] = inputs;
    let sum = Sum::from_source(items, TARGETS, PRODUCT).targets(targets).set("S", s);
    let total = |b: &[f64]| values[0].chunks(3).map(|a| a[0] * b[2999] + s * a[2]).sum::<f64>();
    let expected: Vec<f64> = values[1].chunks(TARGET_COLUMNS).map(total).collect();
    assert_eq!(runtime.run(&sum).unwrap().outputs, expected, "{name}");
}

fn column_sums(values: &[f64]) -> Vec<f64> {
    (0..3).map(|column| values.iter().skip(column).step_by(3).sum()).collect()
}

fn registered(runtime: &mut Runtime) {
    let mut items = Array::everywhere(table(3 * ITEMS, 0)).width(3);
    let mut targets = Array::everywhere(table(TARGETS * TARGET_COLUMNS, 1)).width(TARGET_COLUMNS);
    let mut call = |name, items: &Array<f64>, targets: &Array<f64>, s| {
        let values = [items.values(), targets.values()];
        product(runtime, name, [items.input(), targets.input()], values, s);
    };
    call("first", &items, &targets, 1.0);
    call("same", &items, &targets, 1.0);
    call("setting", &items, &targets, 2.0);
    items.values_mut()[3 * 1234] += 1.0;
    call("one-item", &items, &targets, 2.0);
    targets.values_mut()[TARGET_COLUMNS - 1] += 1.0;
    call("one-target", &items, &targets, 2.0);
    *items.values_mut() = table(3 * ITEMS, 5);
    call("all-items", &items, &targets, 2.0);
    let others = Array::everywhere(table(TARGETS * TARGET_COLUMNS, 2)).width(TARGET_COLUMNS);
    call("other-targets", &items, &others, 2.0);
    call("first-targets", &items, &targets, 2.0);
    items.values_mut().truncate(3 * ITEMS - 3);
    call("fewer-items", &items, &targets, 2.0);
    announce("other-source");
    let found = runtime.run(&Sum::from_source(items.input(), 3, COLUMN_SUMS)).unwrap();
    assert_eq!(found.outputs, column_sums(items.values()));
}

fn plain(runtime: &mut Runtime) {
    let (mut items, targets) = (table(3 * ITEMS, 7), table(TARGETS * TARGET_COLUMNS, 8));
    for name in ["plain-first", "plain-same", "plain-one-item"] {
        items[3 * ITEMS - 3] = f64::from(name == "plain-one-item");
        let inputs =
            [Input::everywhere(&items).width(3), Input::everywhere(&targets).width(TARGET_COLUMNS)];
        product(runtime, name, inputs, [&items, &targets], 1.0);
    }
}

fn callback(runtime: &mut Runtime) {
    let mut items = table(3 * ITEMS, 9);
    for (name, scale) in [("twin-first", 1.0), ("twin-state", 2.0), ("twin-one-item", 2.0)] {
        items[1] = f64::from(name == "twin-one-item");
        announce(name);
        let add = |chunk: &mut Chunk<f64, f64>| {
            let sums = column_sums(chunk.input);
            chunk.sums.iter_mut().zip(sums).for_each(|(to, sum)| *to += scale * sum);
        };
        let state = [scale];
        let sum = Sum::new(Input::everywhere(&items).width(3), 3, add).state(&state).gpu_term(TWIN);
        let expected: Vec<f64> = column_sums(&items).iter().map(|sum| scale * sum).collect();
        assert_eq!(runtime.run(&sum).unwrap().outputs, expected, "{name}");
    }
}

/// Short sums while the GPU's context is held back, and then until the GPU has had a part of one.
fn late_gpu(runtime: &mut Runtime) {
    let items = Array::everywhere(table(3 * ITEMS, 0)).width(3);
    let mut call = || {
        let found = runtime.run(&Sum::from_source(items.input(), 3, COLUMN_SUMS)).unwrap();
        assert_eq!(found.outputs, column_sums(items.values()));
    };
    (0..100).for_each(|_| call());
    // The file that releases the GPU keeps the events until then.
    std::fs::copy("events.jsonl", "go").unwrap();
    while !std::fs::read_to_string("log").unwrap().contains("cuLaunchKernel") {
        call();
    }
}

fn main() {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let options: Vec<_> = words.iter().filter_map(|word| word.split_once('=')).collect();
    let mut runtime = Runtime::new(&options).unwrap();
    if words[0] == "late-gpu" {
        return late_gpu(&mut runtime);
    }
    registered(&mut runtime);
    plain(&mut runtime);
    callback(&mut runtime);
}
