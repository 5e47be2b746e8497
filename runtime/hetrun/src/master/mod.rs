//! Rank 0: reads the input, plans the job, leads it and writes the result.

pub(crate) mod cluster;
pub(crate) mod ending;
mod lead;
mod plan;

use std::path::PathBuf;
use std::time::Instant;

use hetrun_core::{Layout, Master};
use hetrun_device::Scope;
use rayon::prelude::*;
use serde_json::json;

use self::cluster::Cluster;
use self::ending::{Deadline, Ending, Outcome, Stop, into_error, state_of};
use self::lead::Lead;
use crate::checkpoint::{self, Axis, Checkpoint, Identity};
use crate::comm::Comm;
use crate::comm::packet::{Assignment, Down, Hello};
use crate::error::{Halt, cannot};
use crate::session::Rank;
use crate::view::console::{self, Console};
use crate::view::events::EventLog;
use crate::view::metrics::Metrics;
use crate::view::report::{self, DeviceReport, Report};
use crate::view::{self, format};
use crate::worker::logs::Logs;
use crate::{App, Error, Job, OutputFile, RunOptions, rank, reduce};

/// A cautious guess at how fast all ranks together can save.
const SAVE_BYTES_PER_S: f64 = 1e8;

/// `hetrun devices`.
pub(crate) fn list(rank: &mut Rank, options: &RunOptions, as_json: bool) -> Result<(), Halt> {
    cluster::start_survey(&mut rank.comm, &rank.hellos, Some(Scope::All))?;
    let hosts = cluster::collect_hosts(&mut rank.comm, &rank.hellos)?;
    let cluster = Cluster::place(hosts, &options.devices)?;
    Ok(console::print(&view::devices::describe(&cluster, &options.devices, as_json))?)
}

/// Leads a job from its input to its result.
pub(crate) fn run<A: App>(rank: &mut Rank, app: &A, options: &RunOptions) -> Result<(), Halt> {
    let Rank { comm, hellos, started } = rank;
    options.check()?;
    let survey = |comm: &mut Comm| cluster::start_survey(comm, hellos, options.devices.scope());
    let (job, context) = comm.attend(|| app.prepare(options), survey)??;
    let report_file = check_paths(options, &job.files)?;
    let mut cluster = Cluster::place(cluster::collect_hosts(comm, hellos)?, &options.devices)?;
    let schedule = plan::schedule(options, &cluster)?;
    let identity = Identity::new(A::NAME, &job, options.is_reproducible());
    let axis = match &options.checkpoint {
        Some(root) => comm.attend(|| checkpoint::examine(root, &identity), |_| Ok(()))??,
        None => None,
    };
    let layout = plan::layout(&job, options, &cluster, axis)?;
    if options.partition().is_some_and(|wanted| Axis::from(wanted) != layout.partition.into()) {
        cluster
            .warnings
            .push("--partition is passed over: the checkpoint is cut another way".into());
    }

    // Nothing is written before this point, so bad input leaves no trace.
    Logs::check(options)?;
    let take_folder = |comm: &mut Comm| claim(comm, &identity, Some(layout), options);
    let checkpoint = if options.takes_over() { None } else { take_folder(comm)? };
    let log = open_log(options, hellos)?;
    let mut console =
        Console::new(options, layout.shape.items as f64 * layout.shape.outputs as f64);
    introduce(&job, &cluster, &mut console);
    let mut report = Report::new(A::NAME, &identity, &layout, &schedule, &hellos[0]);

    let input_bytes = job.input.len();
    for (rank, devices) in cluster.by_rank(comm.size()).into_iter().enumerate() {
        comm.send_down(rank, Down::Assign(Assignment { layout, input_bytes, devices }));
    }
    let (mut crew, _) = rank::start_crew(comm, options, Some(job.input))?;
    let devices = cluster.devices.len();
    let mut lead = Lead {
        has_reported: vec![false; comm.size()],
        comm,
        cluster: &cluster,
        layout,
        master: Master::new(schedule, devices, layout.work()),
        checkpoint,
        log,
        console,
        records: vec![Default::default(); devices],
        own: Vec::new(),
        started: Instant::now(),
        signal: None,
        warnings: 0,
    };
    if options.takes_over() {
        lead.await_workers(&mut crew)?;
        lead.checkpoint = take_folder(lead.comm)?;
    }
    let save_s = layout.node_sum_bytes(devices, 0, 1) as f64 / SAVE_BYTES_PER_S;
    let outcome = lead.run_round(&mut crew, &Deadline::new(options, *started, save_s));
    let dismissed = lead.dismiss(&mut crew, || match &outcome {
        Ok(None) => Down::Dismiss,
        Ok(Some(stop)) => Down::Stop(stop.patience_s()),
        Err(_) => Down::Stop(0.0),
    });
    let mut outcome = outcome.and_then(|stop| dismissed.map(|()| stop).map_err(into_error));
    let mut compute_s = lead.started.elapsed().as_secs_f64();
    if outcome == Ok(None) {
        let result = collect(&mut lead).and_then(|sum| {
            compute_s = lead.started.elapsed().as_secs_f64();
            let threads = cluster.hosts[0].threads();
            Ok(lead
                .comm
                .attend(|| finish(app, context, sum.values(), &layout, threads), |_| Ok(()))??)
        });
        outcome = result.map(|result| report.result = result).map(|()| None).map_err(into_error);
    }
    fill_report(&mut report, &lead, &outcome, options, compute_s);
    report.wall_s = started.elapsed().as_secs_f64();
    if outcome == Ok(None) {
        lead.console.note(&report.table());
        outcome = console::print(&report.result_lines()).map(|()| None);
    }
    if let Some(file) = report_file.filter(|_| outcome != Ok(Some(Stop::HandOver))) {
        let written = report::write(&report, &file);
        outcome = outcome.and_then(|stop| written.map(|()| stop));
    }
    let Lead { checkpoint, mut log, console, comm, .. } = lead;
    drop(console);
    let (wall_s, metrics) = (report.wall_s, &report.metrics);
    Ending { checkpoint, log: &mut log, hellos, lost_ranks: comm.lost(), wall_s, metrics }
        .record(outcome)
}

/// Refuses a report or an event log that cannot be written, or that would harm another file.
pub(crate) fn check_paths(
    options: &RunOptions,
    others: &[PathBuf],
) -> Result<Option<OutputFile>, Error> {
    let mut others = others.to_vec();
    let mut check = |flag: &str, path: &PathBuf| {
        let file = OutputFile::new(path)?;
        if others.iter().any(|other| file.collides_with(other)) {
            return Err(Error::input(format!(
                "{flag} names {}, which the job uses already",
                path.display()
            )));
        }
        others.push(path.clone());
        Ok(file)
    };
    options.events.as_ref().map(|path| check("--events", path)).transpose()?;
    options.report.as_ref().map(|path| check("--report", path)).transpose()
}

/// Takes the checkpoint folder, if the job has one.
pub(crate) fn claim(
    comm: &mut Comm,
    job: &Identity,
    layout: Option<Layout>,
    options: &RunOptions,
) -> Result<Option<Checkpoint>, Halt> {
    let Some(root) = &options.checkpoint else {
        return Ok(None);
    };
    comm.attend(|| Checkpoint::claim(root, job, layout, options), |_| Ok(()))?.map(Some)
}

pub(crate) fn open_log(options: &RunOptions, hellos: &[Hello]) -> Result<EventLog, Error> {
    let mut log = EventLog::open(options.events.as_deref())?;
    for (rank, hello) in hellos.iter().enumerate() {
        log.record_for(rank, &hello.host, "rank_started", json!({"pid": hello.pid}));
    }
    Ok(log)
}

/// Joins the inherited sums and all local outputs.
fn collect(lead: &mut Lead<'_>) -> Result<reduce::Sum, Halt> {
    let inherited = match &mut lead.checkpoint {
        Some(checkpoint) => lead.comm.attend(|| checkpoint.take_sums(), |_| Ok(()))??,
        None => None,
    };
    let complete = lead.records.iter().find_map(|record| record.totals.complete.as_ref());
    reduce::collect(lead.comm, &lead.own, lead.layout.shape.outputs, complete, inherited)
}

fn fill_report(
    report: &mut Report,
    lead: &Lead<'_>,
    outcome: &Outcome,
    options: &RunOptions,
    compute_s: f64,
) {
    let devices = lead.records.iter().enumerate().map(|(id, record)| {
        DeviceReport::new(
            lead.cluster,
            id,
            &record.totals,
            lead.master.status(id),
            record.failures.clone(),
        )
    });
    report.set_devices(devices.collect(), compute_s);
    report.state = state_of(outcome);
    report.resumed_share =
        lead.checkpoint.as_ref().map_or(0.0, |checkpoint| checkpoint.inherited_share);
    let restarts: Vec<u32> = lead.records.iter().map(|record| record.totals.restarts).collect();
    let lost_s = lead.records.iter().map(|record| record.totals.lost_s).sum();
    report.metrics = Metrics::new(report.state, &restarts, options.max_restarts, lost_s);
}

fn introduce(job: &Job, cluster: &Cluster, console: &mut Console) {
    job.notes.iter().for_each(|note| console.note(note));
    job.warnings.iter().chain(&cluster.warnings).for_each(|warning| console.warn(warning));
    let specs = || cluster.devices.iter().map(|device| &device.spec);
    let threads = specs().filter(|spec| spec.gpu.is_none()).map(|spec| spec.threads).sum();
    let on_api = |kind, noun| (specs().filter(|spec| spec.kind() == kind).count(), noun);
    let parts = [(threads, "CPU thread"), on_api("cuda", "GPU"), on_api("opencl", "OpenCL device")];
    let parts = parts.iter().filter(|part| part.0 > 0).map(|part| format::count(part.0, part.1));
    let nodes = format::count(cluster.hosts.len(), "node");
    console.note(&format!("running on {nodes}: {}", parts.collect::<Vec<_>>().join(", ")));
}

/// Checks the sum and has the app write it, on all the threads that the job has here.
fn finish<A: App>(
    app: &A,
    context: A::Context,
    sum: &[f64],
    layout: &Layout,
    threads: usize,
) -> Result<serde_json::Value, Error> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(cannot("start threads"))?.install(|| {
        if let Some(fixed) = layout.fixed_point().filter(|_| layout.reproducible) {
            let is_invalid = |value: &f64| value.is_nan() || value.abs() > fixed.limit();
            if let Some(output) = sum.par_iter().position_first(is_invalid) {
                return Err(Error::failure(format!(
                    "output {output} is NaN or beyond the bound that the app declared"
                )));
            }
        }
        app.finish(context, sum)
    })
}
