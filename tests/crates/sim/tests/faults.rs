//! What the master, the agents and the recovery must survive, on simulated devices.

use hetrun_core::{Fault, Schedule, Supervision};
use hetrun_sim::{Device, Faults, Injection, Round, Scenario};

/// Ten seconds of work for so many equal devices.
fn job(devices: usize, faults: Faults) -> Scenario {
    Scenario {
        faults,
        ..Scenario::new(10_000 * devices as u64, vec![Device::steady(1e3); devices])
    }
}

fn injections(list: &[(f64, Injection)]) -> Faults {
    Faults { injections: list.into(), ..Faults::default() }
}

fn first_round(scenario: Scenario) -> Round {
    scenario.run().remove(0)
}

#[test]
fn workers_that_are_renewed_amid_faults_count_each_unit_once() {
    for mut scenario in Scenario::seeds(0..1000).map(Scenario::random_with_faults) {
        let renew = |(turn, (time_s, _)): (usize, &(f64, Injection))| {
            let most_units = scenario.units / (3 + 7 * turn as u64);
            (0.999 * time_s, Injection::WorkerIsRenewed(turn / 2, most_units, turn % 3 == 0))
        };
        let renewals: Vec<_> = scenario.faults.injections.iter().enumerate().map(renew).collect();
        scenario.faults.injections.extend(renewals);
        assert_eq!(scenario.run().last().unwrap().poison, scenario.faults.poison);
    }
}

#[test]
fn a_renewal_loses_no_work_and_uses_no_restart() {
    let renewals: Vec<_> =
        (1..10).map(|s| (s.into(), Injection::WorkerIsRenewed(0, 100, false))).collect();
    // Like a GPU, it would otherwise keep its partial for 5 s.
    let devices = vec![Device { hand_over_s: 0.1, ..Device::steady(1e3) }];
    let supervision = Supervision { max_restarts: 0, ..Supervision::default() };
    let round = first_round(Scenario { devices, supervision, ..job(1, injections(&renewals)) });
    assert_eq!((round.failures[0], round.give_ups, round.partials[0]), (0, 0, 10));
    assert!(round.time_s < 10.0 + 10.0 * 0.1 + 0.1 && round.chunks[0] >= 100, "{round:?}");
}

/// `HETRUN_SIM_SEEDS=FIRST..END` picks other seeds, or replays one. The simulation itself checks
/// each sum, that no saved work is lost, and that the job ends.
#[test]
fn random_fault_histories_count_each_unit_once_and_end() {
    let seeds = Scenario::seeds(0..5000);
    let mut seen = [0; 7];
    for scenario in seeds.clone().map(Scenario::random_with_faults) {
        let rounds = scenario.run();
        assert_eq!(rounds.last().unwrap().poison, scenario.faults.poison, "seed {}", scenario.seed);
        for r in rounds {
            let (failures, poisons) = (r.failures.iter().sum(), r.poison.iter().count() as u64);
            let counts = [
                failures,
                r.recalls,
                r.inherited,
                r.late_writes,
                r.late_replies,
                r.give_ups,
                poisons,
            ];
            seen.iter_mut().zip(counts).for_each(|(rounds, count)| *rounds += count.min(1));
        }
    }
    println!(
        "rounds with failures, recalls, resumes, late writes, late replies, give-ups, poison: {seen:?}"
    );
    assert!(seen.iter().all(|rounds| *rounds >= (seeds.end - seeds.start) / 100), "{seen:?}");
}

#[test]
fn a_killed_worker_costs_one_chunk() {
    for schedule in [Schedule::Dynamic, Schedule::Static { weights: vec![1.0; 2] }] {
        let scenario = job(2, injections(&[(4.0, Injection::WorkerDies(1, Fault::Outside))]));
        let round = first_round(Scenario { schedule, ..scenario });
        assert!(round.time_s < 10.35 && round.units[1].abs_diff(10_000) < 200, "{round:?}");
    }
}

#[test]
fn a_frozen_worker_never_holds_up_the_end() {
    let frozen = |at_s| job(3, injections(&[(at_s, Injection::WorkerFreezes(0, 1e6))]));
    let round = first_round(frozen(9.8));
    assert!(round.recalls == 1 && round.time_s < 10.6, "{round:?}");
    let schedule = Schedule::Static { weights: vec![1.0; 3] };
    let round = first_round(Scenario { schedule, ..frozen(6.0) });
    assert!(round.time_s < 12.6, "{round:?}");
}

#[test]
fn a_device_that_slows_to_a_crawl_keeps_its_finished_work_unless_it_cannot_end_early() {
    for shows_progress in [true, false] {
        let mut scenario = job(2, Faults::default());
        scenario.devices[0] =
            Device { drift: vec![(9.0, 1.0)], shows_progress, ..Device::steady(1e3) };
        let round = first_round(scenario);
        assert!(round.recalls == u64::from(!shows_progress) && round.time_s < 11.5, "{round:?}");
    }
}

/// The recall is granted to another device, the round ends, and only then does the worker reply.
#[test]
fn a_partial_from_an_earlier_round_is_dropped() {
    let scenario = job(2, injections(&[(9.9, Injection::WorkerFreezes(0, 3.0))]));
    let rounds = Scenario { rounds: 2, ..scenario }.run();
    assert!(rounds[1].late_replies == 1 && rounds[1].units[0] > 5000, "{rounds:?}");
}

#[test]
fn a_long_chunk_is_not_a_hang_but_a_stall_is() {
    let supervision = Supervision { stall_timeout_s: Some(1.0), ..Supervision::default() };
    let one_chunk = |faults| Scenario { supervision, step_units: 10_000, ..job(1, faults) };
    assert_eq!(first_round(one_chunk(Faults::default())).failures, [0]);
    let round = first_round(one_chunk(injections(&[(2.0, Injection::WorkerFreezes(0, 1e6))])));
    assert!(round.failures == [1] && round.time_s < 13.3, "{round:?}");
}

#[test]
fn a_broken_device_is_retired_and_blames_no_unit() {
    let round = first_round(job(3, Faults { broken_device: Some(1), ..Faults::default() }));
    assert_eq!((round.failures, round.give_ups, round.units[1]), (vec![0, 4, 0], 0, 0));
}

#[test]
fn a_poison_unit_is_found_without_using_up_the_restarts() {
    for devices in [1, 2, 50] {
        let round = first_round(job(devices, Faults { poison: Some(7777), ..Faults::default() }));
        assert_eq!((round.poison, round.give_ups), (Some(7777), 0));
        assert!(round.failures.iter().sum::<u64>() <= 12, "{round:?}");
    }
}

#[test]
fn chunks_shrink_until_they_fit_the_memory() {
    let round = first_round(job(1, Faults { memory_units: Some(20), ..Faults::default() }));
    assert!(round.failures[0] <= 4 && round.give_ups == 0 && round.time_s < 10.3, "{round:?}");
}

/// Here the healthy device's trials once went to a broken one for ever, at no cost in restarts.
#[test]
fn a_broken_device_cannot_fail_trials_for_ever() {
    let scenario = Scenario::random_with_faults(54_098);
    assert!(scenario.faults.broken_device.is_some() && scenario.faults.poison.is_some());
    assert_eq!(scenario.run()[0].poison, scenario.faults.poison);
}
