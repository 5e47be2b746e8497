//! Makes a plan: prepares the job, probes it if no run like it is known, and picks an allocation.

use hetrun_core::perf_model::{self, Allocation, Extrapolation, Offer, Prediction, Size};
use hetrun_core::{Error, Layout, Partition};
use hetrun_device::DeviceRequest;
use hetrun_engine::cluster::placement::{Cluster, Host};
use hetrun_engine::job::app::AnyApp;
use hetrun_engine::job::description::Job;
use hetrun_engine::job::options::{ProgressStyle, RunOptions};
use hetrun_engine::master::{plan, probe, setup, survey};
use hetrun_engine::os::halt::Halt;
use hetrun_engine::os::stdio;
use hetrun_engine::rank::session::Rank;
use hetrun_engine::rank::steps;
use hetrun_engine::records::history::profile::{FirstNode, Hardware, Subject};

use super::past_runs::PastRuns;
use super::proposal::Proposal;
use super::{PlanOptions, candidates};

/// All that the user is told.
pub(crate) struct Plan {
    pub(super) subject: Subject,
    pub(super) size: Size,
    /// The past runs that it rests on.
    pub(super) runs: usize,
    pub(super) has_probed: bool,
    /// On the devices at hand, if the job can use them.
    pub(super) at_hand: Option<(Allocation, Prediction)>,
    /// Those worth showing, from the slowest to the fastest.
    pub(super) offers: Vec<Offer>,
    /// One of them. If there is none, a note says why.
    pub(super) choice: Option<Offer>,
    /// For the choice.
    pub(crate) proposal: Option<Proposal>,
    pub(super) deadline_s: Option<f64>,
    pub(super) is_far: bool,
    pub(crate) notes: Vec<String>,
}

/// The devices at hand, and the job's layout on them. A login node may lack the GPUs or the memory
/// for the job: then these are as near as it gets.
struct Setting {
    cluster: Cluster,
    layout: Layout,
    /// What is lacking, if the job cannot run here.
    obstacle: Option<Error>,
}

/// This rank's part in planning a job that has `options`. Only the master gets the plan.
pub(crate) fn make(
    rank: &mut Rank,
    app: &dyn AnyApp,
    constraints: &PlanOptions,
    options: &RunOptions,
) -> Result<Option<Plan>, Halt> {
    // A probe must not touch the job's logs or its checkpoint.
    let mut for_probe = options.clone();
    (for_probe.events, for_probe.log_dir, for_probe.checkpoint) = (None, None, None);
    for_probe.progress = ProgressStyle::None;
    if !rank.comm.is_master() {
        return steps::follow(&mut rank.comm, &for_probe).map(|()| None);
    }
    let Rank { comm, hellos, .. } = rank;
    // The app's context holds memory in a real run, and so it does in the probe.
    let (mut job, mut prepared) = setup::prepare(comm, app, options, |comm, _| {
        survey::start_survey(comm, hellos, options.devices.scope())
    })?;
    job.objection
        .iter()
        .for_each(|why| stdio::warning(&format!("the job would be refused: {why}")));
    let Setting { cluster, layout, obstacle } =
        find_setting(survey::collect_hosts(comm, hellos)?, &mut job, options)?;
    let subject = Subject::new(app.name(), &job, &layout, options);
    let mut past_runs =
        comm.keep_alive_during(|| PastRuns::gather(&subject, options), |_| Ok(()))?;

    let devices = Hardware::list(&cluster);
    if !past_runs.has_run_on(&devices) {
        match &obstacle {
            None => {
                if !options.quiet {
                    stdio::notice("no run of this kind is known on these devices; probing");
                }
                let probed = Subject { checkpointed: false, ..subject.clone() };
                let store = setup::make_store(&mut rank.comm, &job, &mut *prepared)?;
                let profile =
                    probe::run(rank, &mut job, store, probed, &cluster, layout, &for_probe)?;
                past_runs.add_probe(profile)?;
            }
            Some(error) if past_runs.runs() == 0 => {
                let text =
                    format!("no run of this kind is known, and no probe can run here: {error}");
                return Err(Error::failure(text).into());
            }
            Some(_) => {}
        }
    }
    Ok(Some(choose(subject, &past_runs, &cluster, obstacle, constraints, options)))
}

fn find_setting(hosts: Vec<Host>, job: &mut Job, options: &RunOptions) -> Result<Setting, Error> {
    let (mut cluster, mut obstacle) = match Cluster::place(hosts.clone(), &options.devices) {
        Ok(cluster) => (cluster, None),
        Err(error) => (Cluster::place(hosts, &DeviceRequest::Auto)?, Some(error)),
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
    Ok(Setting { cluster, layout, obstacle })
}

fn choose(
    subject: Subject,
    past_runs: &PastRuns,
    cluster: &Cluster,
    obstacle: Option<Error>,
    constraints: &PlanOptions,
    options: &RunOptions,
) -> Plan {
    let (size, devices, node) = (past_runs.size(), Hardware::list(cluster), FirstNode::of(cluster));
    let mut notes = past_runs.notes();
    let mut extrapolations = Vec::new();

    let model = past_runs.model(|then| devices.iter().any(|now| now.is_same_model(then)));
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
    let kinds = candidates::node_kinds(past_runs.all_runs(), &node, &devices, &options.devices);
    let all = candidates::offers(&kinds, past_runs, in_batch, constraints, &options.devices);
    let choice = perf_model::choose(&all, constraints.deadline).copied();
    if let Some(chosen) = choice {
        extrapolations.push(model.extrapolation(&size, &chosen.allocation));
        if constraints.deadline.is_some_and(|deadline_s| !chosen.meets(deadline_s)) {
            notes.push("no allocation on offer meets the deadline; the nearest is proposed".into());
        }
    } else {
        notes.push(format!(
            "nothing is proposed: {}",
            candidates::why_none(constraints, &options.devices)
        ));
    }
    let untimed_cpu = kinds.iter().find(|kind| !past_runs.has_timed_cpu(&kind.cpu));
    notes.extend(untimed_cpu.filter(|_| options.devices != DeviceRequest::Gpu).map(|kind| {
        format!("this job has not been timed on {}, so another CPU's rate stands in", kind.cpu)
    }));
    extrapolations.retain(|extrapolation| extrapolation.is_far());
    extrapolations.dedup();
    notes.extend(extrapolations.iter().map(far_note));
    let proposal =
        choice.map(|chosen| Proposal::new(&chosen, &in_batch(&chosen.allocation), constraints));
    Plan {
        subject,
        size,
        runs: past_runs.runs(),
        has_probed: past_runs.has_probed(),
        at_hand: at_hand.map(|prediction| (here, prediction)),
        offers: candidates::shortlist(&all, choice),
        choice,
        proposal,
        deadline_s: constraints.deadline,
        is_far: !extrapolations.is_empty(),
        notes,
    }
}

fn far_note(Extrapolation { dimension, factor }: &Extrapolation) -> String {
    let (times, side) = if *factor > 1.0 { (*factor, "more") } else { (1.0 / factor, "less") };
    let side = if side == "less" && *dimension != "work" { "fewer" } else { side };
    format!(
        "this prediction is far outside the history, with {times:.0} times {side} {dimension} than \
         any run that it rests on"
    )
}
