//! Prints simulated figures for `bench/campaign.py` and `bench/scale.py`, one `name: value` a line.

use hetrun_core::scaling::Reason;
use hetrun_sim::campaign::{
    Job, Outcome, Spread, Strategy, follow_deadline, quantile, submit_all, workload,
};
use hetrun_sim::{Device, Scenario};

const USAGE: &str = "\
usage: hetrun-sim uniform|log-uniform
       hetrun-sim large MESSAGE_S DEVICES LENGTH_S [FAILURE_INTERVAL_S]
       hetrun-sim equal MESSAGE_S DEVICES ITEMS ITEM_S";
const JOBS: usize = 1000;
const SEED: u64 = 0;

fn main() {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let numbers: Option<Vec<f64>> = words.iter().skip(1).map(|word| word.parse().ok()).collect();
    match (words.first().map(String::as_str), numbers.as_deref()) {
        (Some("uniform"), _) => show_campaign(Spread::Uniform),
        (Some("log-uniform"), _) => show_campaign(Spread::LogUniform),
        (Some("large"), Some(&[message_s, devices, length_s, ref failure_interval_s @ ..])) => {
            let failure_interval_s = failure_interval_s.first().copied();
            show_job(
                message_s,
                Scenario::large(SEED, devices as usize, length_s, failure_interval_s),
            );
        }
        (Some("equal"), Some(&[message_s, devices, items, item_s])) => {
            let devices = vec![Device::steady(1.0 / item_s); devices as usize];
            show_job(message_s, Scenario::new(items as u64, devices));
        }
        _ => {
            eprintln!("{USAGE}");
            std::process::exit(2);
        }
    }
}

fn show_job(message_s: f64, scenario: Scenario) {
    let round = &Scenario { message_s, ..scenario }.run()[0];
    println!("time_s: {}\nefficiency: {}", round.time_s, round.efficiency);
    println!("messages: {}\nrecalls: {}", round.messages, round.recalls);
    println!("failures: {}", round.failures.iter().sum::<u64>());
}

fn show_campaign(spread: Spread) {
    let jobs = workload(SEED, JOBS, spread);
    for strategy in [Strategy::Static, Strategy::Dynamic, Strategy::Rescue, Strategy::Planner] {
        show_batch(&jobs, strategy);
    }
    show_pool(&jobs);
}

fn show_batch(jobs: &[Job], strategy: Strategy) {
    let show = |name: &str, value: f64| println!("{strategy:?}, {name}: {value}");
    let outcomes = submit_all(jobs, strategy);
    let over_oracle = |time_s: fn(&Outcome) -> f64, part| {
        quantile(
            outcomes.iter().zip(jobs).map(|(outcome, job)| time_s(outcome) / job.oracle_s()),
            part,
        )
    };
    let count = |holds: fn(&Outcome) -> bool| {
        outcomes.iter().filter(|outcome| holds(outcome)).count() as f64
    };
    show("median time over the oracle's", over_oracle(|outcome| outcome.time_s, 0.5));
    show("90th percentile", over_oracle(|outcome| outcome.time_s, 0.9));
    show("99th percentile", over_oracle(|outcome| outcome.time_s, 0.99));
    show("median, had the requests been enough", over_oracle(|outcome| outcome.unhindered_s, 0.5));
    show("lost to walltime", count(|outcome| outcome.is_lost_to_walltime));
    show("lost to memory", count(|outcome| outcome.is_lost_to_memory));
    show("submitted again", count(|outcome| outcome.resubmissions > 0));
    show("first asked for too little memory", count(|outcome| outcome.memory_asked < 1.0));
    show(
        "median time asked, over the oracle's",
        quantile(outcomes.iter().map(|f| f.time_asked), 0.5),
    );
    show(
        "median memory asked, over the peak",
        quantile(outcomes.iter().map(|f| f.memory_asked), 0.5),
    );
}

fn show_pool(jobs: &[Job]) {
    let show = |name: &str, value: f64| println!("Pool, {name}: {value}");
    let runs: Vec<_> = jobs.iter().map(follow_deadline).collect();
    let ends = || runs.iter().map(|run| run.time_part);
    let changes = || runs.iter().map(|run| run.changes.len() as f64);
    let reverses =
        |changes: &[Reason]| changes.windows(2).any(|pair| pair == [Reason::Release, Reason::Grow]);
    show("late", ends().filter(|part| *part > 1.0).count() as f64);
    show("latest end, over the deadline", quantile(ends(), 1.0));
    show("median end", quantile(ends(), 0.5));
    show("median node time, over the work", quantile(runs.iter().map(|j| j.node_time), 0.5));
    show("median changes", quantile(changes(), 0.5));
    show("most changes", quantile(changes(), 1.0));
    show("took a release back", runs.iter().filter(|j| reverses(&j.changes)).count() as f64);
}
