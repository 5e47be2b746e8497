//! Jobs that begin with the rates and chunks of an earlier one.

use hetrun_core::{PriorRate, Schedule};
use hetrun_sim::{Device, Scenario};
use proptest::prelude::*;

/// A job of `length_s` at best, whose devices are believed to have their rates times `errors`.
fn job(schedule: Schedule, rates: &[f64], errors: &[f64], length_s: f64) -> Scenario {
    let known = |(rate, error): (&f64, &f64)| {
        Some(PriorRate { rate: rate * error, chunk_units: (0.25 * rate * error) as u64 })
    };
    let units = (length_s * rates.iter().sum::<f64>()) as u64;
    Scenario {
        schedule,
        history: rates.iter().zip(errors).map(known).collect(),
        ..Scenario::new(units, rates.iter().copied().map(Device::steady).collect())
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    /// Efficiency is against the split that follows the true rates.
    #[test]
    fn learned_is_within_five_percent_of_its_best_split_in_the_first_round(
        devices in prop::collection::vec((1e3..5e5_f64, 0.8..1.25_f64), 2..8),
        seed: u64,
    ) {
        let (rates, errors): (Vec<f64>, Vec<f64>) = devices.into_iter().unzip();
        let round = &Scenario { seed, ..job(Schedule::Learned, &rates, &errors, 2.0) }.run()[0];
        prop_assert!(round.efficiency > 0.95, "{round:?}");
    }

    #[test]
    fn measurement_overrides_a_history_that_is_wrong(
        devices in prop::collection::vec((1e4..1e5_f64, -3.0..3.0_f64), 2..8),
        schedule in prop::sample::select(&[Schedule::Dynamic, Schedule::Learned]),
    ) {
        let (rates, errors): (Vec<f64>, Vec<f64>) =
            devices.into_iter().map(|(rate, error)| (rate, error.exp2())).unzip();
        let round = &job(schedule, &rates, &errors, 10.0).run()[0];
        prop_assert!(round.efficiency > 0.97, "{round:?}");
    }
}

#[test]
fn a_cold_start_loses_what_a_warm_one_keeps() {
    // Equal work to time them on holds up the fast device, and small chunks cost it dear.
    let mut warm = job(Schedule::Learned, &[1e3, 2e5], &[1.0, 1.0], 1.0);
    warm.devices[1].chunk_s = 1e-3;
    let cold = Scenario { history: Vec::new(), ..warm.clone() };
    let [warm, cold] = [warm, cold].map(|job| job.run().remove(0));
    assert!(warm.efficiency > 0.95 && cold.efficiency < 0.9, "{warm:?} {cold:?}");
}

#[test]
fn a_device_is_not_dismissed_beside_one_that_is_only_believed_to_be_fast() {
    for schedule in [Schedule::Dynamic, Schedule::Learned] {
        let mut job = job(schedule, &[200.0, 200.0], &[10.0, 0.1], 0.75);
        job.devices[0].shows_progress = false;
        assert!(job.run()[0].efficiency > 0.9, "{:?}", job.run());
    }
}

#[test]
fn chunks_begin_at_their_earlier_size() {
    let warm = job(Schedule::Dynamic, &[1e6], &[1.0], 2.0);
    let cold = Scenario { history: Vec::new(), ..warm.clone() };
    let [warm, cold] = [warm, cold].map(|job| job.run()[0].chunks[0]);
    assert!(warm <= 9 && cold >= 12, "{warm} and {cold} chunks");
}

#[test]
fn a_device_that_the_history_lacks_still_gets_its_part() {
    for schedule in [Schedule::Dynamic, Schedule::Learned] {
        let mut job = job(schedule, &[1e4, 4e4], &[1.0, 1.0], 10.0);
        job.history[1] = None;
        assert!(job.run()[0].efficiency > 0.98);
    }
}

#[test]
fn any_history_leaves_each_unit_counted_once() {
    for seed in Scenario::seeds(0..300) {
        for mut job in [Scenario::random(seed), Scenario::random_with_faults(seed)] {
            let known = |device: u64| {
                let draw = (seed + 1) * (device + 3) % 23;
                (draw > 0).then(|| PriorRate {
                    rate: 10_f64.powi(draw as i32 - 8),
                    chunk_units: 1 << (2 * draw),
                })
            };
            job.history = (0..job.devices.len() as u64).map(known).collect();
            // The simulator checks every round's sum.
            assert!(!job.run().is_empty());
        }
    }
}
