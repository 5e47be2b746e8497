//! What the schedules must achieve, on simulated devices.

use hetrun_core::Schedule;
use hetrun_sim::{Device, Scenario};
use proptest::prelude::*;

fn steady(rates: &[f64]) -> Vec<Device> {
    rates.iter().copied().map(Device::steady).collect()
}

/// `HETRUN_SIM_SEEDS=FIRST..END` picks other seeds, or replays one.
#[test]
fn random_jobs_count_each_unit_once_and_end() {
    for seed in Scenario::seeds(0..3000) {
        let scenario = Scenario::random(seed);
        for round in scenario.run() {
            assert_eq!(round.units.iter().sum::<u64>(), scenario.units, "seed {seed}");
        }
    }
}

#[test]
fn a_seed_replays_its_job() {
    let times = |seed| Scenario::random(seed).run().iter().map(|r| r.time_s).collect::<Vec<_>>();
    assert_eq!(times(7), times(7));
    assert_ne!(times(7), times(8));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn dynamic_and_learned_use_unequal_devices_fully(
        rates in prop::collection::vec(1e4..1e5_f64, 1..12),
        schedule in prop::sample::select(&[Schedule::Dynamic, Schedule::Learned]),
        seed: u64,
    ) {
        let units = (10.0 * rates.iter().sum::<f64>()) as u64;
        let round = &Scenario { schedule, seed, ..Scenario::new(units, steady(&rates)) }.run()[0];
        prop_assert!(round.efficiency > 0.985, "{round:?}");
    }

    #[test]
    fn dynamic_follows_devices_that_drift(
        drifts in prop::collection::vec((1e3..1e5_f64, 1.0..15.0_f64, 0.25..2.0_f64), 2..12),
        seed: u64,
    ) {
        let device = |&(rate, time_s, factor)| Device {
            drift: vec![(time_s, rate * factor)],
            ..Device::steady(rate)
        };
        let units = (40.0 * drifts.iter().map(|drift| drift.0).sum::<f64>()) as u64;
        let scenario = Scenario::new(units, drifts.iter().map(device).collect());
        let round = &Scenario { seed, ..scenario }.run()[0];
        prop_assert!(round.efficiency > 0.99, "{round:?}");
    }

    #[test]
    fn static_follows_the_weights_and_not_the_rates(
        devices in prop::collection::vec((1e3..1e5_f64, 1..9_u32), 1..8),
        units in 1..100_000_u64,
    ) {
        let (rates, weights): (Vec<f64>, Vec<f64>) =
            devices.iter().map(|&(rate, weight)| (rate, f64::from(weight))).unzip();
        let schedule = Schedule::Static { weights: weights.clone() };
        let round = &Scenario { schedule, ..Scenario::new(units, steady(&rates)) }.run()[0];
        let sum: f64 = weights.iter().sum();
        for (got, weight) in round.units.iter().zip(weights) {
            prop_assert!((*got as f64 - units as f64 * weight / sum).abs() <= 1.0);
        }
    }
}

#[test]
fn learned_corrects_its_split_in_the_round_after_a_change() {
    let mut devices = steady(&[1e4, 1e4]);
    devices[1].drift = vec![(2.0, 2.5e3)];
    let scenario = Scenario::new(100_000, devices);
    let rounds = Scenario { schedule: Schedule::Learned, rounds: 3, ..scenario }.run();
    assert!(rounds[0].efficiency < 0.7, "{rounds:?}");
    assert!(rounds[2].efficiency > 0.99, "{rounds:?}");
    assert!(rounds[2].units[1].abs_diff(20_000) < 100, "{rounds:?}");
}

#[test]
fn a_device_too_slow_to_help_gets_no_last_chunk() {
    // The slow device needs 2 s a unit, and the job is over 0.5 s after its first.
    let round = &Scenario::new(251, steady(&[100.0, 0.5])).run()[0];
    assert_eq!(round.units, [250, 1]);
    assert!(round.time_s < 2.55, "{round:?}");
}

#[test]
fn a_gpu_that_starts_late_and_hides_its_progress_is_kept_busy() {
    let gpu = Device {
        start_s: 1.0,
        chunk_s: 2e-4,
        hand_over_s: 0.03,
        shows_progress: false,
        ..Device::steady(1e6)
    };
    let round = &Scenario::new(10_000_000, vec![Device::steady(1e4), gpu]).run()[0];
    // Ideal: 1 s of the CPU alone, then both.
    let ideal_s = 1.0 + (1e7 - 1e4) / 1.01e6;
    assert!(round.time_s < 1.03 * ideal_s, "{round:?}");
    assert!(round.partials[1] < round.chunks[1] / 3, "{round:?}");
}

#[test]
fn an_expensive_partial_is_still_handed_over_every_ten_seconds() {
    let device = Device { hand_over_s: 2.0, ..Device::steady(1e4) };
    let round = &Scenario::new(1_000_000, vec![device]).run()[0];
    assert_eq!(round.partials, [10]);
}

#[test]
fn grants_arrive_before_the_worker_runs_dry() {
    let round = &Scenario { delay_max_s: 0.012, ..Scenario::new(200_000, steady(&[1e4])) }.run()[0];
    assert!(round.efficiency > 0.996, "{round:?}");
}

#[test]
fn a_short_job_absorbs_a_device_that_drops_to_a_quarter_in_mid_run() {
    for step in 0..80 {
        let at_s = 0.02 * f64::from(step);
        let mut devices = steady(&[1e3, 1e3]);
        devices[1].drift = vec![(at_s, 250.0)];
        let round = &Scenario::new(4000, devices).run()[0];
        let ideal_s = at_s + (4.0 - 2.0 * at_s) / 1.25;
        assert!(round.time_s < 1.03 * ideal_s, "at {at_s} s: {round:?}");
    }
}
