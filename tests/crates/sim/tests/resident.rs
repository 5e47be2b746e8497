//! What the master must achieve with simulated GPUs that keep their items.

use hetrun_sim::{Device, Round, Scenario};

const UNITS: u64 = 10_000_000;
/// As for rows of 128 bytes over a bus of 10 GB/s.
const UPLOAD_RATE: f64 = 8e7;

/// A GPU that takes this long for all units once it holds them.
fn gpu(round_s: f64) -> Device {
    Device::steady(UNITS as f64 / round_s).into_gpu(UPLOAD_RATE)
}

fn rounds(count: usize, seed: u64, devices: Vec<Device>) -> Vec<Round> {
    let job = Scenario::new(UNITS, devices);
    Scenario { seed, rounds: count, grain_units: 512, delay_max_s: 5e-5, ..job }.run()
}

fn uploaded_tables(rounds: &[Round]) -> f64 {
    rounds.iter().map(|round| round.uploads).sum::<u64>() as f64 / UNITS as f64
}

/// The mean time of the last ten.
fn late_s(rounds: &[Round]) -> f64 {
    rounds.iter().rev().take(10).map(|round| round.time_s).sum::<f64>() / 10.0
}

#[test]
fn equal_gpus_upload_the_table_about_once_and_share_every_round() {
    for (count, round_s, seed) in [(2, 0.01, 1), (2, 2.0, 2), (8, 0.04, 3), (8, 8.0, 4)] {
        let rounds = rounds(30, seed, vec![gpu(round_s); count]);
        let (tables, time_s) = (uploaded_tables(&rounds), late_s(&rounds));
        assert!(tables < 1.05, "{count} GPUs, {round_s} s: {tables} tables");
        assert!(
            time_s < 1.1 * round_s / count as f64 + 5e-4,
            "{count} GPUs, {round_s} s: {time_s} s"
        );
    }
}

#[test]
fn unequal_gpus_come_to_share_by_their_speed_and_not_by_the_bus() {
    for round_s in [0.02, 2.0] {
        let rounds = rounds(60, 0, vec![gpu(round_s), gpu(round_s / 3.0)]);
        let (tables, time_s) = (uploaded_tables(&rounds), late_s(&rounds));
        assert!(tables < 1.4 && time_s < 1.1 * round_s / 4.0 + 5e-4, "{tables} tables, {time_s} s");
    }
}

#[test]
fn a_gpu_that_starts_late_gets_its_share() {
    for round_s in [0.02, 1.0] {
        let late = Device { start_s: 2.0 * round_s + 0.2, ..gpu(round_s) };
        let rounds = rounds(60, 0, vec![gpu(round_s), late]);
        let (tables, time_s) = (uploaded_tables(&rounds), late_s(&rounds));
        assert!(tables < 1.6 && time_s < 0.55 * round_s + 5e-4, "{tables} tables, {time_s} s");
    }
}

#[test]
fn a_gpu_that_slows_down_is_helped_within_the_round() {
    let slowing = Device { drift: vec![(4.2, UNITS as f64 / 40.0)], ..gpu(4.0) };
    let longest_s = rounds(4, 0, vec![gpu(4.0), slowing]).iter().fold(0.0, |s, r| r.time_s.max(s));
    // Left alone with its half, it would take 20 s.
    assert!(longest_s < 4.5, "{longest_s} s");
}

#[test]
fn a_cpu_beside_a_gpu_never_slows_a_round() {
    for round_s in [0.001, 0.01, 0.1, 2.0] {
        let alone_s = late_s(&rounds(30, 0, vec![gpu(round_s)]));
        for slowness in [2.0, 10.0, 100.0] {
            let rate = UNITS as f64 / round_s / slowness;
            let cpu = Device { chunk_s: 3e-4, hand_over_s: 2e-4, ..Device::steady(rate) };
            let both_s = late_s(&rounds(30, 0, vec![cpu, gpu(round_s)]));
            let ideal_s = alone_s * slowness / (slowness + 1.0);
            let most_s = (1.02 * alone_s).min(1.1 * ideal_s + 0.001);
            assert!(both_s < most_s, "{slowness}: {both_s} s, and {alone_s} s alone");
        }
    }
}

#[test]
fn a_gpu_does_not_pause_between_chunks() {
    let busy = Device { chunk_s: 0.02, hand_over_s: 0.1, ..gpu(10.0) };
    let round = rounds(2, 0, vec![busy]).remove(1);
    assert!(round.chunks[0] > 30 && round.time_s < 10.45, "{round:?}");
}

/// `HETRUN_SIM_SEEDS=FIRST..END` picks other seeds, or replays one. The simulation itself checks each
/// sum, and that the job ends.
#[test]
fn random_jobs_with_gpus_count_each_unit_once_and_end() {
    for seed in Scenario::seeds(0..150) {
        for scenario in [Scenario::random(seed), Scenario::random_with_faults(seed)] {
            let rounds = scenario.clone().with_gpus().run();
            assert_eq!(rounds.last().unwrap().poison, scenario.faults.poison, "seed {seed}");
        }
    }
}
