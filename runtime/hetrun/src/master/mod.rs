//! Rank 0: reads the input, plans the job, drives the master's state machine and writes the result.

pub(crate) mod cluster;
mod plan;

use std::time::Instant;

use hetrun_core::{Layout, Master, Schedule};
use hetrun_device::Scope;
use rayon::prelude::*;
use serde_json::json;

use self::cluster::Cluster;
use crate::comm::Comm;
use crate::comm::packet::{Assignment, Down, Totals, Up};
use crate::crew::Crew;
use crate::error::{Halt, cannot};
use crate::session::Rank;
use crate::view::console::{self, Console};
use crate::view::events::{Emitter, EventLog};
use crate::view::report::{DeviceReport, Report};
use crate::view::{self, format};
use crate::{App, Error, Job, OutputFile, RunOptions, rank, reduce};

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
    let report_file = options.report.as_deref().map(OutputFile::new).transpose()?;
    let (job, context) = std::thread::scope(|scope| {
        let reading = scope.spawn(|| app.prepare(options));
        cluster::start_survey(comm, hellos, options.devices.scope())?;
        Ok::<_, Halt>(reading.join().expect("a panic aborts the job")?)
    })?;
    let cluster = Cluster::place(cluster::collect_hosts(comm, hellos)?, &options.devices)?;
    let schedule = plan::schedule(options, &cluster)?;
    let layout = plan::layout(&job, options, &cluster)?;

    // Nothing is written before this point, so bad input leaves no trace.
    let mut log = EventLog::open(options.events.as_deref())?;
    for (rank, hello) in hellos.iter().enumerate() {
        log.record_for(rank, &hello.host, "rank_started", json!({"pid": hello.pid}));
    }
    let mut console = Console::new(options, layout.shape);
    introduce(&job, &cluster, &mut console);
    let mut report = Report::new(A::NAME, &job, &layout, &schedule, &hellos[0]);
    let mut lead = Lead { comm, cluster: &cluster, layout, log, console };
    let outcome = lead.compute(job, schedule, options, &mut report).and_then(|sum| {
        report.result = finish(app, context, sum.values(), &layout, cluster.hosts[0].threads())?;
        report.wall_s = started.elapsed().as_secs_f64();
        lead.console.note(&report.table());
        console::print(&report.result_lines())?;
        Ok(report_file.map_or(Ok(()), |file| report.write(&file))?)
    });
    lead.close(&outcome, *started);
    outcome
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

/// The master while the job runs.
struct Lead<'a> {
    comm: &'a mut Comm,
    cluster: &'a Cluster,
    layout: Layout,
    log: EventLog,
    console: Console,
}

impl Lead<'_> {
    /// From the assignments to the end of the reduce.
    fn compute(
        &mut self,
        job: Job,
        schedule: Schedule,
        options: &RunOptions,
        report: &mut Report,
    ) -> Result<reduce::Sum, Halt> {
        let (layout, input_bytes) = (self.layout, job.input.len());
        for (rank, devices) in self.cluster.by_rank(self.comm.size()).into_iter().enumerate() {
            self.comm.send_down(rank, Down::Assign(Assignment { layout, input_bytes, devices }));
        }
        let events = Emitter::new(options);
        let (mut crew, outputs) = rank::start_crew(self.comm, &events, Some(job.input))?;
        let started = Instant::now();
        let devices = self.cluster.devices.len();
        let mut master = Master::new(schedule, devices, layout.units(), layout.grain_units());
        self.run_round(&mut master, &mut crew, &events)?;

        let (own, totals) = crew.dismiss();
        self.comm.send_up(Up::Totals(totals));
        let totals = self.gather_totals()?;
        let complete = totals.iter().find_map(|(_, totals)| totals.complete.as_ref());
        let sum = reduce::collect(self.comm, &own, outputs, complete)?;
        let compute_s = started.elapsed().as_secs_f64();
        let describe =
            |(id, totals)| DeviceReport::new(self.cluster, id, totals, master.status(id));
        report.set_devices(totals.into_iter().map(describe).collect(), compute_s);
        Ok(sum)
    }

    fn run_round(
        &mut self,
        master: &mut Master,
        crew: &mut Crew,
        events: &Emitter,
    ) -> Result<(), Halt> {
        let started = Instant::now();
        master.start_round(0.0);
        loop {
            self.comm.pump()?;
            let now_s = started.elapsed().as_secs_f64();
            while let Some((_, packet)) = self.comm.take_up() {
                match packet {
                    Up::Agent(device, message) => master.handle_message(now_s, device, message),
                    Up::Event(line) => self.log.append(&line),
                    other => unreachable!("{other:?} came while the devices were computing"),
                }
            }
            while let Some((device, message)) = master.poll_message() {
                self.comm
                    .send_down(self.cluster.devices[device].rank, Down::Agent(device, message));
            }
            self.log.progress(now_s, master.done());
            self.console.progress(now_s, master.done());
            if master.is_round_done() {
                (1..self.comm.size()).for_each(|rank| self.comm.send_down(rank, Down::Dismiss));
                return Ok(());
            }
            crew.step(self.comm, events)?;
            crew.sleep(self.comm);
        }
    }

    fn gather_totals(&mut self) -> Result<Vec<(usize, Totals)>, Halt> {
        let by_rank = self.comm.gather(|packet| match packet {
            Up::Totals(totals) => Some(totals),
            Up::Event(line) => {
                self.log.append(&line);
                None
            }
            _ => None,
        })?;
        let mut totals = by_rank.concat();
        totals.sort_by_key(|(device, _)| *device);
        Ok(totals)
    }

    /// Logs the events that are still queued, and the job's end.
    fn close(mut self, outcome: &Result<(), Halt>, started: Instant) {
        while let Some((_, packet)) = self.comm.take_up() {
            if let Up::Event(line) = packet {
                self.log.append(&line);
            }
        }
        let mut fields = json!({"state": "done", "wall_s": started.elapsed().as_secs_f64()});
        if let Err(Halt::Error(error)) = outcome {
            fields["state"] = "failed".into();
            fields["cause"] = error.to_string().into();
        }
        self.log.record("job_finished", fields);
    }
}
