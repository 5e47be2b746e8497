//! `hetrun-sim uniform|log-uniform`: the figures of a simulated campaign, for `bench/brain.py`.

use hetrun_core::brain::scaling::Reason;
use hetrun_sim::campaign::{
    Fate, Job, Spread, Strategy, follow_deadline, quantile, submit_all, workload,
};

const JOBS: usize = 1000;
const SEED: u64 = 0;

fn main() {
    let spread = match std::env::args().nth(1).as_deref() {
        Some("uniform") => Spread::Uniform,
        Some("log-uniform") => Spread::LogUniform,
        _ => {
            eprintln!("usage: hetrun-sim uniform|log-uniform");
            std::process::exit(2);
        }
    };
    let jobs = workload(SEED, JOBS, spread);
    for strategy in [Strategy::Static, Strategy::Dynamic, Strategy::Rescue, Strategy::Brain] {
        show_batch(&jobs, strategy);
    }
    show_pool(&jobs);
}

fn show_batch(jobs: &[Job], strategy: Strategy) {
    let show = |name: &str, value: f64| println!("{strategy:?}, {name}: {value}");
    let fates = submit_all(jobs, strategy);
    let over_oracle = |time_s: fn(&Fate) -> f64, part| {
        quantile(fates.iter().zip(jobs).map(|(fate, job)| time_s(fate) / job.oracle_s()), part)
    };
    let count = |holds: fn(&Fate) -> bool| fates.iter().filter(|fate| holds(fate)).count() as f64;
    show("median time over the oracle's", over_oracle(|fate| fate.time_s, 0.5));
    show("90th percentile", over_oracle(|fate| fate.time_s, 0.9));
    show("99th percentile", over_oracle(|fate| fate.time_s, 0.99));
    show("median, had the requests been enough", over_oracle(|fate| fate.unhindered_s, 0.5));
    show("lost to walltime", count(|fate| fate.is_lost_to_walltime));
    show("lost to memory", count(|fate| fate.is_lost_to_memory));
    show("submitted again", count(|fate| fate.resubmissions > 0));
    show("first asked for too little memory", count(|fate| fate.memory_asked < 1.0));
    show("median time asked, over the oracle's", quantile(fates.iter().map(|f| f.time_asked), 0.5));
    show("median memory asked, over the peak", quantile(fates.iter().map(|f| f.memory_asked), 0.5));
}

fn show_pool(jobs: &[Job]) {
    let show = |name: &str, value: f64| println!("Pool, {name}: {value}");
    let journeys: Vec<_> = jobs.iter().map(follow_deadline).collect();
    let ends = || journeys.iter().map(|journey| journey.time_part);
    let changes = || journeys.iter().map(|journey| journey.changes.len() as f64);
    let reverses =
        |changes: &[Reason]| changes.windows(2).any(|pair| pair == [Reason::Release, Reason::Grow]);
    show("late", ends().filter(|part| *part > 1.0).count() as f64);
    show("latest end, over the deadline", quantile(ends(), 1.0));
    show("median end", quantile(ends(), 0.5));
    show("median node time, over the work", quantile(journeys.iter().map(|j| j.node_time), 0.5));
    show("median changes", quantile(changes(), 0.5));
    show("most changes", quantile(changes(), 1.0));
    show("took a release back", journeys.iter().filter(|j| reverses(&j.changes)).count() as f64);
}
