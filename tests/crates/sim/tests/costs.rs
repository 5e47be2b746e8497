//! Jobs whose items differ in cost, on simulated CPUs that take them from a queue.

use hetrun_core::Fault;
use hetrun_sim::{CostPattern, Device, Faults, Injection, Scenario};

/// Devices on which an item of cost 1 takes a thread 1 s.
fn job(costs: Vec<f64>, devices: usize, threads: usize) -> Scenario {
    Scenario::with_costs(costs, vec![Device::queued(threads, 1.0); devices])
}

/// Any queue that hands out one item at a time ends within the ideal time plus its longest item.
#[test]
fn a_job_ends_within_the_ideal_time_plus_its_longest_item() {
    for seed in Scenario::seeds(0..500) {
        for pattern in CostPattern::ALL {
            let scenario = Scenario::random_with_costs(seed, pattern);
            let ideal_s = scenario.costs.iter().sum::<f64>()
                / scenario.devices.iter().map(|device| device.rate).sum::<f64>();
            let thread_rate = |it: &Device| it.rate / it.queue_threads.unwrap() as f64;
            let slowest = scenario.devices.iter().map(thread_rate).fold(f64::MAX, f64::min);
            let longest_s = scenario.costs.iter().fold(0.0, |a: f64, b| a.max(*b)) / slowest;
            let round = &scenario.run()[0];
            assert!(
                round.time_s < 1.03 * ideal_s + longest_s + 0.1 && round.recalls == 0,
                "seed {seed}, {pattern:?}: {ideal_s} s and {longest_s} s, but {round:?}"
            );
        }
    }
}

#[test]
fn eight_long_items_are_shared_by_four_devices_wherever_they_lie() {
    for first in 0..=56 {
        let mut costs = vec![1e-3; 64];
        costs[first..][..8].fill(1.0);
        let round = &job(costs, 4, 1).run()[0];
        assert!(round.time_s < 2.15, "from {first}: {round:?}");
    }
}

/// The ideal is 2 s, and a start that is out of step costs half an item.
#[test]
fn no_device_idles_while_another_holds_costly_items_that_it_took_for_free_ones() {
    let time_s = |first: usize| {
        let mut costs = vec![1e-7; 2080];
        costs[first..][..80].fill(0.05);
        Scenario { seed: first as u64, grain_units: 512, ..job(costs, 2, 1) }.run()[0].time_s
    };
    let mut times_s: Vec<f64> = (0..=2000).step_by(20).map(time_s).collect();
    times_s.sort_by(f64::total_cmp);
    assert!(times_s[times_s.len() / 2] < 2.055, "{times_s:?}");
}

#[test]
fn other_threads_go_on_and_commit_while_one_item_takes_an_hour() {
    let mut costs = vec![1.0; 3 * 3600];
    costs[5] = 3600.0;
    let round = &job(costs, 1, 4).run()[0];
    assert!(round.time_s < 1.01 * 3600.0, "{round:?}");
    assert!(round.partials[0] > 3000 && round.failures == [0], "{round:?}");
    assert_eq!(round.warnings, [5..6; 1]);
}

#[test]
fn a_stall_timeout_finds_the_one_thread_that_hangs() {
    let mut costs = vec![0.1; 4000];
    costs[77] = 1e9;
    let mut scenario = job(costs, 2, 4);
    scenario.supervision.stall_timeout_s = Some(2.0);
    scenario.hanging_unit = Some(77);
    assert_eq!(scenario.run()[0].poison, Some(77));
}

#[test]
fn an_item_that_was_under_way_when_a_long_chunk_began_is_no_hang() {
    let mut scenario = Scenario { step_units: 1000, ..job(vec![0.003; 1000], 1, 2) };
    scenario.supervision.stall_timeout_s = Some(0.5);
    assert_eq!(scenario.run()[0].failures, [0]);
}

#[test]
fn a_chance_crash_costs_little_more_than_the_items_under_way() {
    let unequal = (0..160).map(|item| 0.3 + 0.05 * f64::from(item * 5 % 9)).collect();
    let cliff = [vec![1e-7; 2000], vec![0.05; 200]].concat();
    for (scenario, ideal_s) in [(job(unequal, 1, 8), 10.0), (job(cliff, 4, 1), 2.5)] {
        for step in 1..100 {
            let injections =
                vec![(2e-4 * f64::from(step * step), Injection::WorkerDies(0, Fault::Own))];
            let faults = Faults { injections, ..Faults::default() };
            let round = &Scenario { faults, ..scenario.clone() }.run()[0];
            assert!(round.time_s < 1.2 * ideal_s + 0.1, "step {step}: {round:?}");
        }
    }
}

#[test]
fn fewer_threads_work_at_once_after_a_kill_for_memory() {
    let costs = (0..60).map(|item| 1.0 + 0.1 * f64::from(item % 7)).collect();
    let faults = Faults { memory_units: Some(2), ..Faults::default() };
    let round = &Scenario { faults, ..job(costs, 1, 8) }.run()[0];
    assert!(round.failures[0] <= 8 && round.give_ups == 0, "{round:?}");
}

#[test]
fn a_stopped_worker_loses_its_items_to_the_others() {
    let faults =
        Faults { injections: vec![(0.5, Injection::WorkerFreezes(0, 1e6))], ..Faults::default() };
    let round = &Scenario { faults, ..job(vec![0.01; 400], 2, 2) }.run()[0];
    assert!(round.time_s < 1.9 && round.recalls == 1, "{round:?}");
}

#[test]
fn uneven_jobs_with_faults_count_each_unit_once_or_name_their_poison() {
    for seed in Scenario::seeds(0..500) {
        let scenario = Scenario::random_with_costs_and_faults(seed);
        let rounds = scenario.run();
        assert_eq!(rounds.last().unwrap().poison, scenario.faults.poison, "seed {seed}");
    }
}
