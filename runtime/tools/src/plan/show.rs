//! A plan for people, and for programs. `docs/planning.md` explains each field.

use hetrun_core::Error;
use hetrun_core::perf_model::{Allocation, Estimate, Offer, Prediction};
use hetrun_engine::os::{format, stdio};
use serde_json::{Value, json};

use super::planner::Plan;
use super::proposal::Proposal;

/// Raise this when a field changes its meaning or goes.
const VERSION: u32 = 1;

/// Prints the plan, and its notes as warnings.
pub(crate) fn print(plan: &Plan, as_json: bool) -> Result<(), Error> {
    plan.notes.iter().for_each(|note| stdio::warning(note));
    stdio::print(&if as_json { json(plan) } else { text(plan) })
}

fn with_bar(estimate: &Estimate, show: fn(f64) -> String) -> String {
    format!("{} ({} to {})", show(estimate.value), show(estimate.low()), show(estimate.high()))
}

fn cost(core_s: f64) -> String {
    let hours = core_s / 3600.0;
    format!("{hours:.*}", (2.0 - hours.log10().floor()).clamp(0.0, 9.0) as usize)
}

fn text(plan: &Plan) -> String {
    let Plan { subject, size, .. } = plan;
    let basis = match (plan.runs, plan.has_probed) {
        (0, _) => "a probe".into(),
        (runs, true) => format::count(runs, "earlier run") + " and a probe",
        (runs, false) => format::count(runs, "earlier run"),
    };
    let about = if size.rounds_deviation > 0.0 { "about " } else { "" };
    let mut text = format!(
        "{}: {}, {}, {about}{}; from {basis}\n",
        subject.app,
        format::count(subject.items as usize, "item"),
        format::count(subject.outputs as usize, "output"),
        format::count(size.rounds.round() as usize, "round"),
    );
    if let Some((on, here)) = &plan.at_hand {
        let [start, work, reduce, finish] =
            [here.start_s, here.work_s, here.reduce_s, here.finish_s].map(format::time);
        text += &format!(
            "\nhere, on {} with {}:\n  time    {}: {start} to start and read, {work} of work, \
             {reduce} to reduce, {finish} to write\n  memory  {}\n",
            format::count(on.nodes, "node"),
            format::threads_and_gpus(on.cpu_threads, on.gpus),
            with_bar(&here.wall_s, format::time),
            with_bar(&here.memory_bytes, format::bytes),
        );
    }
    if let Some(proposal) = &plan.proposal {
        let header = ["", "nodes", "ncpus", "ngpus", "time", "core-hours", "memory a node", ""];
        let rows = plan.offers.iter().map(|offer| row(plan, offer));
        text += &format!("\n{}\n\n{}\n", format::table(header, rows), request(proposal));
    }
    text
}

fn row(plan: &Plan, offer: &Offer) -> [String; 8] {
    let is_late = plan.deadline_s.is_some_and(|deadline_s| !offer.meets(deadline_s));
    [
        if Some(*offer) == plan.choice { "*" } else { "" }.into(),
        offer.allocation.nodes.to_string(),
        offer.allocation.cores().to_string(),
        offer.allocation.gpus.to_string(),
        with_bar(&offer.prediction.wall_s, format::time),
        cost(offer.cost_core_s),
        with_bar(&offer.prediction.memory_bytes, format::bytes),
        if is_late { "may be late" } else { "" }.into(),
    ]
}

fn request(Proposal { nodes, ncpus, ngpus, memory_bytes, walltime_s }: &Proposal) -> String {
    let (mib, hours, minutes) = (memory_bytes >> 20, walltime_s / 3600, walltime_s / 60 % 60);
    format!(
        "* hetrun pbs --nodes {nodes} --ncpus {ncpus} --ngpus {ngpus} --mem {mib}mb \
         --walltime {hours:02}:{minutes:02}:00"
    )
}

/// The fields of a prediction. All are null if there is none.
fn fields(found: Option<(Allocation, Prediction)>) -> Value {
    let of = |pick: fn(Allocation, Prediction) -> Value| found.map(|(on, all)| pick(on, all));
    json!({
        "nodes": of(|on, _| on.nodes.into()),
        "ncpus": of(|on, _| on.cores().into()),
        "ngpus": of(|on, _| on.gpus.into()),
        "predicted_wall_s": of(|_, all| all.wall_s.value.into()),
        "wall_range_s": of(|_, all| json!([all.wall_s.low(), all.wall_s.high()])),
        "predicted_memory_bytes": of(|_, all| (all.memory_bytes.value as u64).into()),
        "memory_range_bytes":
            of(|_, all| json!([all.memory_bytes.low() as u64, all.memory_bytes.high() as u64])),
        "phases": of(|_, Prediction { start_s, work_s, reduce_s, finish_s, .. }| {
            json!({"start_s": start_s, "work_s": work_s, "reduce_s": reduce_s, "finish_s": finish_s})
        }),
    })
}

fn joined(parts: impl IntoIterator<Item = Value>) -> Value {
    let objects = parts.into_iter().filter_map(|part| part.as_object().cloned());
    Value::Object(objects.flatten().collect())
}

fn json(plan: &Plan) -> String {
    let offer = |offer: &Offer| {
        let own = json!({
            "cost_core_hours": offer.cost_core_s / 3600.0,
            "meets_deadline": plan.deadline_s.map(|deadline_s| offer.meets(deadline_s)),
            "chosen": Some(*offer) == plan.choice,
        });
        joined([fields(Some((offer.allocation, offer.prediction))), own])
    };
    let job = json!({
        "version": VERSION,
        "app": plan.subject.app,
        "items": plan.subject.items,
        "outputs": plan.subject.outputs,
        "rounds": plan.size.rounds,
        "runs": plan.runs,
        "probed": plan.has_probed,
    });
    let advice = json!({
        "offers": plan.offers.iter().map(offer).collect::<Vec<_>>(),
        "proposal": plan.proposal,
        "far_outside_history": plan.is_far,
        "notes": plan.notes,
    });
    format!("{:#}\n", joined([job, fields(plan.at_hand), advice]))
}
