//! The planner over a simulated campaign. `bench/campaign.py` prints all the figures.

use hetrun_core::Schedule;
use hetrun_sim::Scenario;
use hetrun_sim::campaign::{
    Outcome, Spread, Strategy, follow_deadline, quantile, submit_all, workload,
};

#[test]
fn the_planner_is_near_the_oracle_and_loses_no_job() {
    let jobs = workload(0, 1000, Spread::Uniform);
    let judge = |strategy| {
        let outcomes = submit_all(&jobs, strategy);
        let ratios =
            || outcomes.iter().zip(&jobs).map(|(outcome, job)| outcome.time_s / job.oracle_s());
        assert!(quantile(ratios(), 0.0) >= 1.0, "{strategy:?} has beaten the oracle");
        let is_lost = |outcome: &&Outcome| outcome.is_lost_to_walltime || outcome.is_lost_to_memory;
        (quantile(ratios(), 0.5), outcomes.iter().filter(is_lost).count())
    };
    let (median, lost) = judge(Strategy::Planner);
    assert!(median <= 1.1 && lost == 0, "{median} {lost}");
    // Each of the user's two requests is too small for every other job.
    assert!((700..800).contains(&judge(Strategy::Dynamic).1));
}

#[test]
fn the_scaler_meets_deadlines_with_few_changes() {
    let runs: Vec<_> = workload(1, 200, Spread::LogUniform).iter().map(follow_deadline).collect();
    assert!(quantile(runs.iter().map(|run| run.time_part), 0.98) <= 1.0);
    assert!(quantile(runs.iter().map(|run| run.changes.len() as f64), 0.9) <= 6.0);
}

#[test]
fn flowing_work_takes_as_long_as_the_real_master_and_agents() {
    let jobs = workload(2, 30, Spread::Uniform);
    let short: Vec<_> = jobs.iter().filter(|job| job.work_s < 1200.0).collect();
    assert!(short.iter().any(|job| job.static_s() > 1.5 * job.dynamic_s()), "no node slows down");
    for job in short {
        let dynamic = job.scenario();
        let weights = dynamic.devices.iter().map(|device| device.rate).collect();
        let split = Scenario { schedule: Schedule::Static { weights }, ..job.scenario() };
        for (scenario, flowing_s) in [(dynamic, job.dynamic_s()), (split, job.static_s())] {
            let time_s = scenario.run()[0].time_s;
            assert!((time_s / flowing_s - 1.0).abs() < 0.02, "{time_s} s, not {flowing_s} s");
        }
    }
}
