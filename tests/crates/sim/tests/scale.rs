//! One master, whose messages take time, and very many devices.

use hetrun_core::Fault;
use hetrun_sim::{Device, Faults, Injection, Round, Scenario};

/// Above what `bench/run.sh scale` measures.
const MESSAGE_S: f64 = 2e-5;

/// A look at a worker is no message. Having fewer of them only makes the simulation quick.
fn run(mut scenario: Scenario) -> Round {
    scenario.supervision.monitor_interval_s = 1.0;
    Scenario { message_s: MESSAGE_S, ..scenario }.run().remove(0)
}

#[test]
fn ten_thousand_devices_stay_busy_while_workers_fail() {
    let round = run(Scenario::large(1, 10_000, 120.0, Some(2.0)));
    assert!(round.failures.iter().sum::<u64>() >= 60);
    assert!(round.efficiency > 0.95, "{}", round.efficiency);
    let load = round.messages as f64 * MESSAGE_S / round.time_s;
    assert!(load < 0.6, "{load}");
}

#[test]
fn a_master_that_is_too_slow_holds_the_devices_up() {
    let job = Scenario::large(1, 50, 60.0, None);
    let efficiency = |message_s| Scenario { message_s, ..job.clone() }.run()[0].efficiency;
    assert!(efficiency(1e-5) > 0.95);
    assert!(efficiency(3e-3) < 0.8);
}

#[test]
fn a_chunk_that_a_fast_worker_died_of_does_not_go_whole_to_a_slow_one() {
    let mut devices = vec![Device::steady(1e3); 200];
    devices[199] = Device::steady(1e5);
    for failure_s in [9.5, 9.6, 9.7, 9.8] {
        let injections = vec![(failure_s, Injection::WorkerDies(199, Fault::Own))];
        let faults = Faults { injections, ..Faults::default() };
        let round = run(Scenario { faults, ..Scenario::new(2_990_000, devices.clone()) });
        assert!(round.time_s < 10.5 && round.recalls == 0, "{} s", round.time_s);
    }
}
