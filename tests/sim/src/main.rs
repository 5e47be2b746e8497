//! Prints the figures of a simulated campaign for `bench/brain.py`, one `name: value` a line.

use hetrun_core::brain::scaling::Reason;
use hetrun_sim::campaign::{
    Fate, Spread, Strategy, follow_deadline, quantile, submit_all, workload,
};

const JOBS: usize = 1000;

fn main() {
    let seed = std::env::args().nth(1).map_or(0, |word| word.parse().expect("a seed"));
    for spread in [Spread::Uniform, Spread::LogUniform] {
        let jobs = workload(seed, JOBS, spread);
        for strategy in [Strategy::Static, Strategy::Dynamic, Strategy::Rescue, Strategy::Brain] {
            let show = |name: &str, value: f64| println!("{spread:?} {strategy:?} {name}: {value}");
            let fates = submit_all(&jobs, strategy);
            let ratios = || fates.iter().zip(&jobs).map(|(fate, job)| fate.time_s / job.oracle_s());
            let count = |holds: fn(&Fate) -> bool| fates.iter().filter(|f| holds(f)).count() as f64;
            show("median", quantile(ratios(), 0.5));
            show("p90", quantile(ratios(), 0.9));
            show("p99", quantile(ratios(), 0.99));
            let unhindered =
                fates.iter().zip(&jobs).map(|(f, job)| f.unhindered_s / job.oracle_s());
            show("median unhindered", quantile(unhindered, 0.5));
            show("lost to walltime", count(|fate| fate.is_lost_to_walltime));
            show("lost to memory", count(|fate| fate.is_lost_to_memory));
            show("submitted again", count(|fate| fate.resubmissions > 0));
            show("time asked", quantile(fates.iter().map(|fate| fate.time_asked), 0.5));
            show("memory asked", quantile(fates.iter().map(|fate| fate.memory_asked), 0.5));
        }
        let show = |name: &str, value: f64| println!("{spread:?} Pool {name}: {value}");
        let journeys: Vec<_> = jobs.iter().map(follow_deadline).collect();
        let changes = || journeys.iter().map(|journey| journey.changes.len() as f64);
        let reverses = |changes: &[Reason]| {
            changes.windows(2).any(|pair| pair == [Reason::Release, Reason::Grow])
        };
        show("late", journeys.iter().filter(|journey| journey.time_part > 1.0).count() as f64);
        show("latest", quantile(journeys.iter().map(|journey| journey.time_part), 1.0));
        show("median end", quantile(journeys.iter().map(|journey| journey.time_part), 0.5));
        show("node time", quantile(journeys.iter().map(|journey| journey.node_time), 0.5));
        show("median changes", quantile(changes(), 0.5));
        show("most changes", quantile(changes(), 1.0));
        show(
            "took a release back",
            journeys.iter().filter(|j| reverses(&j.changes)).count() as f64,
        );
    }
}
