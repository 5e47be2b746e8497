//! Says in plain words what limited a run, and what to change.

use hetrun_engine::checkpoint::status::State;
use hetrun_engine::os::format::count;

use super::costs::{Cause, Costs, Laggard};
use super::gpu_waits;
use super::run::{Device, Run};
use super::text::{percent, seconds};

/// A loss below this part of the wall time is not what limited a run.
const NOTABLE: f64 = 0.1;
/// A run shorter than this has nothing to gain.
const SHORT_S: f64 = 1.0;
/// Chunks shorter than this cost more to hand out than they should.
const SHORT_CHUNK_S: f64 = 1e-3;
/// Likewise for rounds.
const SHORT_ROUND_S: f64 = 0.05;
const CAUSE_CHARS_MAX: usize = 300;

pub(super) struct Diagnosis {
    pub(super) finding: String,
    pub(super) advice: String,
    pub(super) costs: Option<Costs>,
}

pub(super) fn diagnose(run: &Run) -> Diagnosis {
    let costs = Costs::of(run);
    let (mut finding, mut advice) = match &costs {
        Some(costs) if run.is_map() => explain_tasks(run, costs),
        Some(costs) => explain(run, costs),
        None => explain_without_shares(run),
    };
    let wall = seconds(run.wall_s.0);
    match run.state {
        State::Done => {}
        State::Running => {
            finding = format!("The log ends after {wall}, before its job did.");
            advice = "The job is still running, or it was killed. With --checkpoint, the same \
                      command continues it."
                .into();
        }
        State::Stopped => {
            let by = run.cause.as_ref().map_or(String::new(), |it| format!(" by {}", brief(it)));
            let stop = format!("It was stopped{by} before its end; the same command continues it.");
            advice = format!("{advice} {stop}");
        }
        State::Failed if run.is_map() && run.done() > 1.0 - 1e-9 && run.result["failed"] != 0 => {
            let cause = run.cause.as_deref().map_or("tasks failed".into(), brief);
            finding = format!("This run ended after {wall}, but {cause}.");
            advice = "Faults lists the first ones; --log-dir keeps all that they print.".into();
        }
        State::Failed => {
            let cause = run.cause.as_ref().or(run.faults.first().map(|fault| &fault.text));
            let cause = cause.map_or(String::new(), |cause| format!(": {}", brief(cause)));
            finding = format!("This run failed after {wall}{cause}.");
            advice = "Remove that cause and run it again. With --checkpoint, what it saved is \
                      kept; --log-dir keeps what the workers print."
                .into();
        }
    }
    Diagnosis { finding, advice, costs }
}

/// The first line of a cause, which may be a compiler's whole log.
fn brief(cause: &str) -> String {
    let line = cause.lines().next().unwrap_or_default().trim_end_matches('.');
    line.chars().take(CAUSE_CHARS_MAX).collect()
}

const ADVICE_ON_FAULTS: &str = "Remove the cause that is listed under Faults.";

fn explain_without_shares(run: &Run) -> (String, String) {
    let (wall, faults) = (seconds(run.wall_s.0), run.faults.len());
    let finding = match (faults, run.metrics.time_lost_s.0) {
        (0, _) => format!("This run took {wall}, with no fault."),
        (_, 0.0) => format!("This run took {wall}, with {}.", count(faults, "fault")),
        (_, lost_s) => format!(
            "This run took {wall}, with {}; its workers lost {}.",
            count(faults, "fault"),
            seconds(lost_s)
        ),
    };
    let more = if run.app == "exec" || run.devices.iter().any(|device| device.label == "exec") {
        "hetrun cannot see inside the programs of exec, so it cannot tell what limited them."
    } else if run.devices.iter().any(|device| device.share.is_some()) {
        "No device committed any work in it."
    } else {
        "An event log does not say who computed what; draw the file of --report to see what \
         limited the run."
    };
    (finding, if faults > 0 { format!("{ADVICE_ON_FAULTS} {more}") } else { more.into() })
}

fn explain(run: &Run, costs: &Costs) -> (String, String) {
    let wall_s = run.wall_s.0;
    let Some((cause, cost_s)) = costs.largest_loss().filter(|loss| loss.1 >= NOTABLE * wall_s)
    else {
        let part = percent(costs.of_cause(Cause::Computing) / wall_s);
        return (
            format!(
                "The devices' speed limited this run: {part} of its {} went into computing.",
                seconds(wall_s)
            ),
            "To finish sooner, add nodes or GPUs; hetrun plan predicts the gain.".into(),
        );
    };
    let (subject, detail, advice) = describe(run, costs, cause);
    let cost = format!("{} of its {}", seconds(cost_s), seconds(wall_s));
    let finding = match cost_s > costs.of_cause(Cause::Computing) {
        true => format!("{subject} limited this run, and took {cost}{detail}."),
        false => format!("{subject} held this run back most, by {cost}{detail}."),
    };
    let is_fixed_cost = matches!(cause, Cause::StartUp | Cause::WorkerStart | Cause::Outside);
    match wall_s < SHORT_S && is_fixed_cost {
        true => (finding, "The job is too short for more devices to help.".into()),
        false => (finding, advice),
    }
}

/// Under `map`, the tasks are the user's, and hetrun can only keep the slots busy.
fn explain_tasks(run: &Run, costs: &Costs) -> (String, String) {
    let (wall_s, part) = (run.wall_s.0, |cause| costs.of_cause(cause) / run.wall_s.0);
    let busy = percent(run.efficiency.unwrap_or_default().0);
    let finding = format!("This run took {}, and its slots were {busy} busy.", seconds(wall_s));
    let longest_s = run.result["longest_s"].as_f64().unwrap_or(0.0);
    let advice = if part(Cause::Waiting) < NOTABLE {
        "To finish sooner, add nodes or GPUs.".into()
    } else if longest_s >= costs.of_cause(Cause::Waiting) {
        format!(
            "Slots waited for the last tasks, and the longest took {}; put long tasks first in \
             the table, or use fewer devices.",
            seconds(longest_s)
        )
    } else {
        "The tasks are too short to keep them busy; give each task more work.".into()
    };
    (finding, advice)
}

/// What a loss is called, what more there is to say of it, and the remedy.
fn describe(run: &Run, costs: &Costs, cause: Cause) -> (&'static str, String, String) {
    let plain = |subject, advice: &str| (subject, String::new(), advice.into());
    match (cause, costs.laggard) {
        (Cause::SlowDevice, Some(Laggard { device, peer, ratio })) => (
            "A slow device",
            format!(
                ": {} ran at {} of the rate of {}",
                run.device_name(device),
                percent(ratio),
                run.device_name(peer)
            ),
            format!(
                "Unless its items cost more, look for another program or for throttling on {}.",
                run.devices[device].host
            ),
        ),
        (Cause::Faults, _) => {
            let first = run.faults.first().map(|fault| {
                let place = fault.device.map_or("the job".into(), |id| run.device_name(id));
                format!(": the first was of {place}, {}", brief(&fault.text))
            });
            let advice = match (&first, run.state) {
                (Some(_), _) => ADVICE_ON_FAULTS,
                (None, State::Stopped) => "The stop cut chunks short; a longer run loses no more.",
                (None, _) => "Workers were replaced to free their memory; give the job more.",
            };
            let subject = if first.is_some() { "Faults" } else { "Lost work" };
            (subject, first.unwrap_or_default(), advice.into())
        }
        (Cause::HandOvers, _) => plain(
            "Handing over sums",
            "The output is large for so few items; try --partition output, or fewer devices.",
        ),
        (Cause::LayerWaits, _) => plain(
            "Waiting for layers",
            "Raise --device-memory or the batch size, or set --tensor-offload-num-prefetch-layers \
             to auto.",
        ),
        (Cause::HostWaits, _) => gpu_waits::describe_host_waits(run),
        (Cause::BusWaits, _) => gpu_waits::describe_bus_waits(run),
        (Cause::StartUp, _) => plain(
            "Start-up",
            "That is MPI's start and reading the input, which more devices do not shorten; put \
             the input on a faster disk or in a binary format, or give each job more work.",
        ),
        (Cause::WorkerStart, _) => plain(
            "Starting the workers",
            "They open their devices and compile their kernels. The next run finds those in the \
             cache; for a short job, try --devices cpu.",
        ),
        (Cause::Reduce, _) => plain(
            "The reduce",
            "It grows with the output and the ranks; use fewer ranks, such as one for each node.",
        ),
        (Cause::Step, _) => plain(
            "The app's work between rounds",
            "The master does that alone; give each round more work, or use fewer devices.",
        ),
        (Cause::Finish, _) => plain(
            "Writing the result",
            "More devices do not shorten that; write a binary format such as .npy, or to a \
             faster disk.",
        ),
        (Cause::Outside, _) => plain(
            "Start-up and writing the result",
            "More devices do not shorten those; use binary formats or a faster disk.",
        ),
        _ => plain("Idle time on the devices", advice_on_idling(run)),
    }
}

fn advice_on_idling(run: &Run) -> &'static str {
    let sum = |of: fn(&Device) -> f64| run.devices.iter().map(of).sum::<f64>();
    let chunk_s =
        sum(|it| it.busy_s.unwrap_or_default().0) / sum(|it| it.chunks.unwrap_or(0) as f64);
    let round_s = run.wall_s.0 / f64::from(run.rounds.unwrap_or(1));
    if run.schedule.as_deref().is_some_and(|name| name != "dynamic") && run.devices.len() > 1 {
        "The work was not split by their speed; use --schedule dynamic, without --weights."
    } else if run.has_option("--chunk") && chunk_s < SHORT_CHUNK_S {
        "The chunks are too short to be worth handing out; leave out --chunk."
    } else if run.has_option("--chunk") {
        "The chunks are too long to share out evenly; leave out --chunk."
    } else if run.rounds.is_some_and(|rounds| rounds > 1) && round_s < SHORT_ROUND_S {
        "The rounds are too short to keep them busy; give each more work, or use fewer devices."
    } else {
        "There was too little work to keep them all busy; use fewer devices, or give the job more."
    }
}
