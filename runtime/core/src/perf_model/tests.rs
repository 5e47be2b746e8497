//! The model against a made-up machine whose laws are known.

use super::*;

/// The same in every run of the tests. About normal, with a deviation of 1.
struct Noise(u64);

impl Noise {
    fn next(&mut self) -> f64 {
        let mut uniform = || {
            self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (self.0 >> 11) as f64 / (1_u64 << 53) as f64
        };
        (0..12).map(|_| uniform()).sum::<f64>() - 6.0
    }
}

/// A thread takes 1 ns for a pair and 20 µs for an item, and a GPU is as fast as 40 threads.
fn run(size: Size, on: Allocation, mut luck: impl FnMut() -> f64) -> Sample {
    let round_s = 1e-9 * size.pairs() + 2e-5 * size.items;
    let speed =
        |processor| if let Processor::Cpu(threads) = processor { threads as f64 } else { 40.0 };
    let total: f64 = on.processors().iter().map(|(p, count)| speed(*p) * *count as f64).sum();
    let busy_s = size.rounds * round_s / total * luck();
    let timing = |(processor, _)| Timing {
        processor,
        rounds: size.rounds * speed(processor) / total,
        busy_s,
        weight: 1.0,
    };
    Sample {
        size,
        allocation: on,
        weight: 1.0,
        timings: on.processors().into_iter().map(timing).collect(),
        start_s: Some((0.5 + 0.3 * (on.nodes as f64).log2() + 2e-6 * size.items) * luck()),
        reduce_s: Some(size.rounds * (1e-3 + 2e-9 * size.outputs) * luck()),
        finish_s: Some(4e-7 * size.outputs * luck()),
        memory_bytes: Some(3e7 + 16.0 * size.outputs * on.devices() as f64 + 200.0 * size.items),
    }
}

fn wall_s(sample: &Sample) -> f64 {
    sample.work_s()
        + [sample.start_s, sample.reduce_s, sample.finish_s].iter().flatten().sum::<f64>()
}

const FIVE: [(f64, f64); 5] = [(2e4, 1e5), (4e4, 1e6), (1e5, 3e4), (1e5, 5e5), (6e4, 2e6)];
const NODE: Allocation = Allocation { nodes: 1, cpu_threads: 8, cpu_devices: 1, gpus: 0, ranks: 2 };

fn five_runs(mut luck: impl FnMut() -> f64) -> Vec<Sample> {
    FIVE.map(|(items, outputs)| run(Size::new(items, outputs), NODE, &mut luck)).into()
}

fn error(predicted: f64, actual: f64) -> f64 {
    (predicted / actual - 1.0).abs()
}

#[test]
fn five_exact_runs_give_the_laws() {
    let model = Model::fit(&five_runs(|| 1.0));
    for size in [Size::new(4e5, 5e5), Size::new(6e4, 8e6), Size::new(4e5, 3e4)] {
        let (got, truth) = (model.predict(&size, &NODE).unwrap(), run(size, NODE, || 1.0));
        assert!(error(got.wall_s.value, wall_s(&truth)) < 0.03, "{got:?} {truth:?}");
        assert!(error(got.memory_bytes.value, truth.memory_bytes.unwrap()) < 0.03, "{got:?}");
    }
}

#[test]
fn noisy_runs_predict_four_times_larger_ones_and_the_bars_hold() {
    let (mut noise, mut errors, mut inside, mut widths) = (Noise(1), Vec::new(), 0, 0.0);
    for _ in 0..100 {
        let mut luck = || 1.0 + 0.05 * noise.next();
        let model = Model::fit(&five_runs(&mut luck));
        for size in [Size::new(4e5, 5e5), Size::new(6e4, 8e6)] {
            let (got, actual) = (model.predict(&size, &NODE).unwrap(), run(size, NODE, &mut luck));
            errors.push(error(got.wall_s.value, wall_s(&actual)));
            inside += usize::from((got.wall_s.low()..got.wall_s.high()).contains(&wall_s(&actual)));
            widths += error(got.wall_s.high(), got.wall_s.value) / 200.0;
        }
    }
    errors.sort_by(f64::total_cmp);
    assert!(errors[100] < 0.06, "the median error is {}", errors[100]);
    assert!(inside >= 180 && widths < 0.25, "{inside} of 200 are inside bars of {widths}");
}

#[test]
fn a_run_that_shared_its_node_is_passed_over() {
    let mut runs = five_runs(|| 1.0);
    runs.push(run(Size::new(1e5, 1e6), NODE, || 2.5));
    let size = Size::new(2e5, 2e6);
    let got = Model::fit(&runs).predict(&size, &NODE).unwrap();
    assert!(error(got.wall_s.value, wall_s(&run(size, NODE, || 1.0))) < 0.04, "{got:?}");
}

#[test]
fn one_run_scales_with_the_work_and_the_sums() {
    let model = Model::fit(&[run(Size::new(1e4, 1e6), NODE, || 1.0)]);
    let size = Size::new(4e4, 1e8);
    let (got, truth) = (model.predict(&size, &NODE).unwrap(), run(size, NODE, || 1.0));
    assert!(error(got.wall_s.value, wall_s(&truth)) < 0.05, "{got:?}");
    assert!(error(got.memory_bytes.value, truth.memory_bytes.unwrap()) < 0.05, "{got:?}");
}

#[test]
fn gpus_and_nodes_add_their_rates() {
    let mut runs = five_runs(|| 1.0);
    let (size, large) = (Size::new(1e7, 2e6), Allocation::new(4, 6, 2));
    assert_eq!(Model::fit(&runs).predict(&size, &large), None);
    runs.push(run(Size::new(1e6, 2e6), Allocation::new(2, 7, 1), || 1.0));
    let got = Model::fit(&runs).predict(&size, &large).unwrap();
    assert!(error(got.wall_s.value, wall_s(&run(size, large, || 1.0))) < 0.04, "{got:?}");
}

#[test]
fn far_from_the_history_the_bar_is_wider_and_the_model_says_so() {
    let model = Model::fit(&five_runs(|| 1.0));
    let [near, far] = [4.0, 1000.0].map(|factor| Size::new(6e4 * factor, 2e6));
    assert!(!model.extrapolation(&near, &NODE).is_far());
    let extrapolation = model.extrapolation(&far, &NODE);
    assert!(
        extrapolation.is_far()
            && extrapolation.dimension == "work"
            && error(extrapolation.factor, 1e3) < 1e-9
    );
    assert_eq!(model.extrapolation(&near, &Allocation::new(64, 8, 0)).dimension, "nodes");
    let [near, far] = [near, far].map(|size| model.predict(&size, &NODE).unwrap().wall_s);
    assert!(far.high() / far.value > 1.2 * near.high() / near.value);
}

#[test]
fn the_choice_is_the_cheapest_in_time() {
    let offer = |nodes, threads, value: f64| {
        let wall_s = Estimate { value, deviation: 0.05 * value };
        Offer::new(
            Allocation::new(nodes, threads, 0),
            Prediction { wall_s, ..Default::default() },
            0.0,
        )
    };
    let offers = [
        offer(1, 1, 800.0),
        offer(1, 8, 110.0),
        offer(1, 16, 100.0),
        offer(2, 8, 60.0),
        offer(4, 8, 40.0),
    ];
    let chosen = |deadline_s| offers.iter().position(|o| Some(o) == choose(&offers, deadline_s));
    // At 115 s the second would be on time only with luck, and the third costs more than the fourth.
    let deadlines = [Some(1e3), Some(200.0), Some(115.0), Some(50.0), Some(5.0), None];
    assert_eq!(deadlines.map(chosen), [0, 1, 3, 4, 4, 1].map(Some));
    assert_eq!(offers[0].walltime_s(), 18.0 * 60.0);
}
