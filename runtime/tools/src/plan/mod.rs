//! `hetrun plan`: predicts a job's time and memory, and proposes what to ask a batch system for.

pub(crate) mod evidence;
#[cfg(test)]
mod fuzz;
pub(crate) mod menu;
pub(crate) mod proposal;
pub(crate) mod show;

use hetrun_core::perf_model::{self, Allocation, GPU_COST_CORES, Offer, Prediction, Size};
use hetrun_core::{Error, Layout, Partition};
use hetrun_device::Request;
use hetrun_engine::cluster::placement::{Cluster, Host};
use hetrun_engine::job::app::AnyApp;
use hetrun_engine::job::description::Job;
use hetrun_engine::job::options::{ProgressStyle, RunOptions};
use hetrun_engine::job::values::{count, walltime};
use hetrun_engine::master::{plan, probe, setup, survey};
use hetrun_engine::os::halt::Halt;
use hetrun_engine::os::stdio;
use hetrun_engine::rank::session::Rank;
use hetrun_engine::rank::steps;
use hetrun_engine::records::history::profile::{FirstNode, Hardware, Subject};

use self::evidence::Evidence;
use self::proposal::Proposal;

/// Predicts a job's time and memory, and proposes resources
#[derive(Clone, Debug, clap::Args)]
pub struct PlanOptions {
    /// Pick the cheapest allocation that ends within this time
    #[arg(long, value_name = "[[HH:]MM:]SS", value_parser = walltime)]
    deadline: Option<f64>,

    /// Consider only this many nodes
    #[arg(long, value_name = "N", value_parser = count::<1>)]
    nodes: Option<usize>,

    /// Consider at most this many nodes
    #[arg(long, value_name = "N", default_value = "64", value_parser = count::<1>)]
    #[arg(conflicts_with = "nodes")]
    max_nodes: usize,

    /// Consider only nodes with this many cores [default: up to those of earlier runs]
    #[arg(long, value_name = "N", value_parser = count::<1>)]
    ncpus: Option<usize>,

    /// Consider only nodes with this many GPUs [default: likewise]
    #[arg(long, value_name = "N", value_parser = count::<0>)]
    ngpus: Option<usize>,

    /// What a GPU costs, in cores
    #[arg(long, value_name = "CORES", default_value_t = GPU_COST_CORES, value_parser = cost)]
    gpu_cost: f64,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn cost(text: &str) -> Result<f64, &'static str> {
    let cost = text.parse().ok().filter(|cost| (0.0..=1e6).contains(cost));
    cost.ok_or("expected a number from 0 to 1e6")
}

/// All that the user is told.
struct Plan {
    subject: Subject,
    size: Size,
    /// The past runs that it rests on.
    runs: usize,
    has_probed: bool,
    /// On the devices at hand, if the job can use them.
    at_hand: Option<(Allocation, Prediction)>,
    /// Those worth showing, from the slowest to the fastest.
    offers: Vec<Offer>,
    /// One of them. If there is none, a note says why.
    choice: Option<Offer>,
    /// For the choice.
    proposal: Option<Proposal>,
    deadline_s: Option<f64>,
    is_far: bool,
    notes: Vec<String>,
}

/// This rank's part in planning a job that has `options`.
pub(crate) fn run(
    rank: &mut Rank,
    app: &dyn AnyApp,
    wishes: &PlanOptions,
    options: &RunOptions,
) -> Result<(), Halt> {
    // A probe must not touch the job's logs or its checkpoint.
    let mut for_probe = options.clone();
    (for_probe.events, for_probe.log_dir, for_probe.checkpoint) = (None, None, None);
    for_probe.progress = ProgressStyle::None;
    if !rank.comm.is_master() {
        return steps::follow(&mut rank.comm, &for_probe);
    }
    let Rank { comm, hellos, .. } = rank;
    // The app's context holds memory in a real run, and so it does in the probe.
    let (mut job, mut prepared) = setup::prepare(comm, hellos, app, options)?;
    job.objection
        .iter()
        .for_each(|why| stdio::warning(&format!("the job would be refused: {why}")));
    let (cluster, layout, obstacle) =
        settle(survey::collect_hosts(comm, hellos)?, &mut job, options)?;
    let subject = Subject::new(app.name(), &job, &layout, options);
    let mut evidence =
        comm.keep_alive_during(|| Evidence::gather(&subject, options), |_| Ok(()))?;

    let devices = Hardware::list(&cluster);
    if !evidence.has_run_on(&devices) {
        match &obstacle {
            None => {
                if !options.quiet {
                    stdio::notice("no run of this kind is known on these devices; probing");
                }
                let probed = Subject { checkpointed: false, ..subject.clone() };
                let store = setup::make_store(&mut rank.comm, &job, &mut *prepared)?;
                let profile =
                    probe::run(rank, &mut job, store, probed, &cluster, layout, &for_probe)?;
                evidence.add_probe(profile)?;
            }
            Some(error) if evidence.runs() == 0 => {
                let text =
                    format!("no run of this kind is known, and no probe can run here: {error}");
                return Err(Error::failure(text).into());
            }
            Some(_) => {}
        }
    }
    let plan = make(subject, &evidence, (&cluster, obstacle), wishes, options);
    plan.notes.iter().for_each(|note| stdio::warning(note));
    Ok(stdio::print(&if wishes.json { show::json(&plan) } else { show::text(&plan) })?)
}

/// The devices at hand and the job's layout. A login node may lack the GPUs or the memory for the
/// job: then these are as near as it gets, and the error says what is lacking.
fn settle(
    hosts: Vec<Host>,
    job: &mut Job,
    options: &RunOptions,
) -> Result<(Cluster, Layout, Option<Error>), Error> {
    let (mut cluster, mut obstacle) = match Cluster::place(hosts.clone(), &options.devices) {
        Ok(cluster) => (cluster, None),
        Err(error) => (Cluster::place(hosts, &Request::Auto)?, Some(error)),
    };
    if job.needs_one_kind && options.is_reproducible() {
        cluster.keep_one_kind();
    }
    job.shape.is_on_disk = plan::needs_disk(job, options, &cluster);
    let layout = plan::layout(job, options, &cluster, None).or_else(|error| {
        obstacle.get_or_insert(error);
        cluster.hosts.iter_mut().for_each(|host| host.node.memory_bytes = None);
        plan::layout(job, options, &cluster, None)
    })?;
    Ok((cluster, layout, obstacle))
}

fn make(
    subject: Subject,
    evidence: &Evidence,
    (cluster, obstacle): (&Cluster, Option<Error>),
    wishes: &PlanOptions,
    options: &RunOptions,
) -> Plan {
    let (size, devices, node) = (evidence.size(), Hardware::list(cluster), FirstNode::of(cluster));
    let mut notes = evidence.notes();
    let mut extrapolations = Vec::new();

    let model = evidence.model(|then| devices.iter().any(|now| now.is_same_model(then)));
    let processors = devices.iter().map(|device| (device.processor(), 1));
    let useful: Vec<_> = processors.filter(|(own, _)| model.rate(&size, *own).is_some()).collect();
    let here = node.allocation(cluster.hosts.len());
    let at_hand = model.predict_for(&size, &here, &useful).filter(|_| obstacle.is_none());
    extrapolations.extend(at_hand.map(|_| model.extrapolation(&size, &here)));
    notes.extend(obstacle.map(|error| format!("the job cannot run here: {error}")));

    let free_bytes = cluster.hosts[0].node.memory_bytes.unwrap_or(0) as f64;
    let in_batch = |on: &Allocation| {
        // Where a lone CPU device keeps one copy of the output, several keep three each if they can.
        let takes_copies = size.partition == Partition::Output
            && options.partition().is_none()
            && (on.nodes * on.devices() > 1 || on.gpus > 0)
            && 3.0 * 8.0 * size.outputs < free_bytes;
        let partition = if takes_copies { Partition::Both } else { size.partition };
        Size { is_saved: subject.saves_sums(), partition, ..size }
    };
    let kinds = menu::node_kinds(evidence.all_runs(), (&node, &devices), &options.devices);
    let all = menu::offers(&kinds, evidence, in_batch, wishes, &options.devices);
    let choice = perf_model::choose(&all, wishes.deadline).copied();
    if let Some(chosen) = choice {
        extrapolations.push(model.extrapolation(&size, &chosen.allocation));
        if wishes.deadline.is_some_and(|deadline_s| !chosen.meets(deadline_s)) {
            notes.push("no allocation on offer meets the deadline; the nearest is proposed".into());
        }
    } else {
        notes.push(format!("nothing is proposed: {}", menu::why_none(wishes, &options.devices)));
    }
    let stranger = kinds.iter().find(|kind| !evidence.has_timed_cpu(&kind.cpu));
    notes.extend(stranger.filter(|_| options.devices != Request::Gpu).map(|kind| {
        format!("this job has not been timed on {}, so another CPU's rate stands in", kind.cpu)
    }));
    extrapolations.retain(|extrapolation| extrapolation.is_far());
    extrapolations.dedup();
    notes.extend(extrapolations.iter().map(show::far_note));
    let proposal =
        choice.map(|chosen| Proposal::new(&chosen, &in_batch(&chosen.allocation), wishes));
    Plan {
        subject,
        size,
        runs: evidence.runs(),
        has_probed: evidence.has_probed(),
        at_hand: at_hand.map(|prediction| (here, prediction)),
        offers: menu::shortlist(&all, choice),
        choice,
        proposal,
        deadline_s: wishes.deadline,
        is_far: !extrapolations.is_empty(),
        notes,
    }
}
