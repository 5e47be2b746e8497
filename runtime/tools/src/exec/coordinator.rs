//! The master under `exec`: the rendezvous, the restarts and the exit barrier.

use std::time::{Duration, Instant};

use hetrun_core::group::{Decision, Group, Positions, assign_positions};
use hetrun_core::{Error, WorkerState};
use hetrun_device::VISIBLE_DEVICES;
use hetrun_engine::checkpoint;
use hetrun_engine::checkpoint::generation::Checkpoint;
use hetrun_engine::checkpoint::identity::Identity;
use hetrun_engine::cluster::hello::Hello;
use hetrun_engine::cluster::placement::{Cluster, Placed};
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::ending::{Deadline, Ending, Outcome, Stop, deliver, state_of};
use hetrun_engine::master::{setup, survey};
use hetrun_engine::os::clock::Clock;
use hetrun_engine::os::halt::{Halt, into_error};
use hetrun_engine::os::{random, stdio};
use hetrun_engine::protocol::{Comm, Failure, Up};
use hetrun_engine::rank::session::Rank;
use hetrun_engine::records::events::EventLog;
use hetrun_engine::records::metrics::Metrics;
use hetrun_engine::records::{idle, report};
use hetrun_engine::worker::logs::Logs;
use serde::Serialize;
use serde_json::json;

use super::ExecOptions;
use super::gpus::{local_groups, visible_gpus};
use super::local_workers::LocalWorkers;
use super::messages::{Endpoint, MasterMessage, RankMessage, WorkerAssignment};
use crate::programs::{GRACE, unpack};

/// One worker's result.
#[derive(Serialize)]
struct WorkerResult {
    global_rank: usize,
    role: String,
    rank: usize,
    host: String,
    device: String,
    state: WorkerState,
    failures: Vec<Failure>,
}

struct GroupCoordinator<'a, 'b> {
    comm: &'a mut Comm,
    local: &'a mut LocalWorkers<'b>,
    log: EventLog,
    group: Group,
    results: Vec<WorkerResult>,
    clock: Clock,
    signal: Option<String>,
    /// From each failure until the next attempt was started.
    lost_s: f64,
}

pub(super) fn run(
    rank: &mut Rank,
    local: &mut LocalWorkers<'_>,
    exec: &ExecOptions,
    options: &RunOptions,
) -> Result<(), Halt> {
    let Rank { comm, hellos, started, .. } = rank;
    options.check()?;
    let [report_file, _] = setup::check_paths(options, &[])?;
    survey::start_survey_for_programs(comm, hellos, options.devices.scope())?;
    let cluster = Cluster::place(survey::collect_hosts(comm, hellos)?, &options.devices)?;
    comm.send_to_all(|| MasterMessage::TellRole.packet());
    local.step(comm)?;
    let roles = comm.gather(|up| {
        let Up::Tool(report) = up else { return None };
        if let RankMessage::Role(role) = unpack(&report) { Some(role) } else { None }
    })?;
    let identity = Identity { app: "exec".into(), ..Identity::default() };
    options.checkpoint.as_ref().map(|root| checkpoint::examine(root, &identity)).transpose()?;

    Logs::check(options)?;
    let mut checkpoint = setup::claim(comm, &identity, None, options)?;
    let log = setup::open_log(options, hellos)?;
    cluster.warnings.iter().for_each(|warning| stdio::warning(warning));
    let notes = idle::notes(&cluster, options);
    notes.iter().filter(|_| !options.quiet).for_each(|note| stdio::notice(note));
    let results = assign_workers(comm, &cluster, hellos, &roles, options);
    let restarts = checkpoint.as_ref().map_or(0, Checkpoint::restarts);
    let exit_timeout_s = exec.exit_timeout.unwrap_or(f64::INFINITY);
    let group = Group::new(results.len(), restarts, options.max_restarts, exit_timeout_s);
    let mut coordinator = GroupCoordinator {
        comm,
        local,
        log,
        group,
        results,
        clock: Clock::start(),
        signal: None,
        lost_s: 0.0,
    };
    let deadline = Deadline::new(options, *started, GRACE.as_secs_f64());
    let outcome = coordinator.supervise(checkpoint.as_mut(), &deadline);
    // `mpirun` may kill this rank before the programs have gone, and there is nothing to save.
    if let (Ok(Some(stop @ Stop::Signal(_))), Some(checkpoint)) = (&outcome, &mut checkpoint) {
        checkpoint.announce(|status| stop.mark(status));
    }
    let cleared = coordinator
        .clear(Duration::from_secs_f64((deadline.left_s() / 2.0).clamp(0.0, GRACE.as_secs_f64())));
    let mut outcome = outcome.and_then(|stop| cleared.map(|_| stop));

    let (state, wall_s) = (state_of(&outcome), started.elapsed().as_secs_f64());
    let metrics = Metrics::new(
        state,
        &[coordinator.group.restarts()],
        options.max_restarts,
        coordinator.lost_s,
    );
    if let Some(file) = report_file.filter(|_| outcome != Ok(Some(Stop::HandOver))) {
        let fields = json!({"version": 1, "app": "exec", "state": state, "wall_s": wall_s, "workers": coordinator.results, "metrics": metrics});
        let written = deliver(coordinator.comm, &deadline, move || report::write(&fields, &file));
        outcome = outcome.and_then(|stop| written.map(|later| stop.or(later)));
    }
    Ending {
        checkpoint,
        log: &mut coordinator.log,
        hellos,
        deadline: &deadline,
        wall_s,
        metrics: &metrics,
    }
    .record(coordinator.comm, outcome)
}

/// Tells every rank which workers it runs.
fn assign_workers(
    comm: &mut Comm,
    cluster: &Cluster,
    hellos: &[Hello],
    roles: &[String],
    options: &RunOptions,
) -> Vec<WorkerResult> {
    let groups = local_groups(cluster, hellos);
    let roles_of = |group: &Vec<&Placed>| group.iter().map(|device| &*roles[device.rank]).collect();
    let all_positions = assign_positions(&groups.iter().map(roles_of).collect::<Vec<_>>());
    let run_id = options.attempt.as_ref().map(|attempt| attempt.launch_id().to_owned());
    let run_id = run_id.unwrap_or_else(random::id);
    let (mut assignments, mut results) = (vec![Vec::new(); comm.size()], Vec::new());
    for (device, positions) in groups.iter().flatten().zip(all_positions) {
        let (role, spec, worker) = (&roles[device.rank], &device.spec, positions.global.rank);
        let mut variables = rank_variables(positions);
        let more = [
            ("ROLE_NAME", role.clone()),
            ("TORCHELASTIC_MAX_RESTARTS", options.max_restarts.to_string()),
            ("TORCHELASTIC_RUN_ID", run_id.clone()),
            ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
            ("HETRUN_DEVICE", spec.label()),
        ];
        let more = more
            .into_iter()
            .chain(visible_gpus(&groups[positions.group.rank]).map(|list| (VISIBLE_DEVICES, list)));
        variables.extend(more.map(|(name, value)| (name.into(), value)));
        let (name, cpus) = (format!("{role}{}", positions.role.rank), spec.cpus.clone());
        assignments[device.rank].push(WorkerAssignment {
            worker,
            name,
            cpus,
            threads: spec.threads,
            variables,
        });
        results.push(WorkerResult {
            global_rank: worker,
            role: role.clone(),
            rank: device.rank,
            host: cluster.host_name(device).into(),
            device: spec.label(),
            state: WorkerState::Unknown,
            failures: Vec::new(),
        });
    }
    let is_one_node = cluster.hosts.len() == 1;
    for (rank, assignments) in assignments.into_iter().enumerate() {
        comm.send_down(rank, MasterMessage::Assign { assignments, is_one_node }.packet());
    }
    results
}

fn rank_variables(Positions { global, local, group, role }: Positions) -> Vec<(String, String)> {
    let pairs = [("", global), ("LOCAL_", local), ("GROUP_", group), ("ROLE_", role)].map(
        |(prefix, position)| {
            [
                (format!("{prefix}RANK"), position.rank.to_string()),
                (format!("{prefix}WORLD_SIZE"), position.size.to_string()),
            ]
        },
    );
    pairs.concat()
}

impl GroupCoordinator<'_, '_> {
    fn supervise(
        &mut self,
        mut checkpoint: Option<&mut Checkpoint>,
        deadline: &Deadline,
    ) -> Outcome {
        self.start()?;
        loop {
            let mut decision = self.group.handle_time(self.clock.now_s());
            let mut latest = String::new();
            for report in self.receive()? {
                if let (RankMessage::Ended { attempt, worker, failure }, None) = (report, &decision)
                {
                    latest = failure
                        .iter()
                        .map(|f| format!("{} failed: {}", self.name(worker), f.cause))
                        .collect();
                    decision = self.group.handle_end(
                        self.clock.now_s(),
                        attempt,
                        worker,
                        failure.is_none(),
                    );
                }
            }
            let stop =
                self.signal.take().map(Stop::Signal).or(deadline.check(checkpoint.as_deref())?);
            match decision {
                Some(Decision::Succeed) => return Ok(None),
                _ if stop.is_some() => return Ok(stop),
                Some(Decision::Restart) => {
                    let (failed, restarts) = (Instant::now(), self.group.restarts());
                    stdio::warning(&format!("{latest}; restart {restarts} of the group"));
                    self.start()?;
                    self.lost_s += failed.elapsed().as_secs_f64();
                    self.local.step(self.comm)?;
                    checkpoint
                        .iter_mut()
                        .for_each(|own| own.announce(|status| status.restarts = restarts));
                    self.log.record(
                        "group_restarted",
                        json!({"restarts": restarts, "duration_s": failed.elapsed().as_secs_f64()}),
                    );
                }
                Some(Decision::GiveUp) => {
                    return Err(Error::failure(format!(
                        "{latest}, and the group is out of restarts"
                    )));
                }
                Some(Decision::TimeOut(late)) => {
                    let (first, others) = (self.name(late[0]), late.len() - 1);
                    return Err(Error::failure(format!(
                        "{first} and {others} more were still running when --exit-timeout had passed since another succeeded"
                    )));
                }
                None => {}
            }
        }
    }

    fn name(&self, worker: usize) -> String {
        let WorkerResult { rank, host, device, .. } = &self.results[worker];
        format!("worker {worker} (device {device} on rank {rank}, {host})")
    }

    /// No program of an attempt starts before all those of the last have gone.
    fn start(&mut self) -> Result<(), Error> {
        let endpoint = self.clear(GRACE)?.ok_or(Error::failure("the rank of worker 0 is lost"))?;
        let attempt = self.group.restarts();
        self.comm
            .send_to_all(|| MasterMessage::Start { attempt, endpoint: endpoint.clone() }.packet());
        Ok(())
    }

    fn clear(&mut self, grace: Duration) -> Result<Option<Endpoint>, Error> {
        self.comm.send_to_all(|| MasterMessage::Clear(grace).packet());
        // A rank that has failed waits for the job's end, and answers nothing.
        let (mut missing, mut fresh) = (self.comm.size() - self.comm.lost().len(), None);
        while missing > 0 && !self.comm.has_failed_rank() {
            for report in self.receive()? {
                if let RankMessage::Clear { endpoint, states } = report {
                    (missing, fresh) = (missing - 1, fresh.or(endpoint));
                    states
                        .into_iter()
                        .for_each(|(worker, state)| self.results[worker].state = state);
                }
            }
        }
        Ok(fresh)
    }

    /// Serves this rank's own workers, sleeps, and returns what the ranks have reported.
    fn receive(&mut self) -> Result<Vec<RankMessage>, Error> {
        self.local.step(self.comm)?;
        self.local.sleep(self.comm);
        self.comm.pump().map_err(into_error)?;
        let mut reports = Vec::new();
        while let Some((_, packet)) = self.comm.take_up() {
            match packet {
                Up::Event(line) => self.log.append(&line),
                Up::Signalled(name) => self.signal = Some(name),
                Up::Tool(report) => {
                    let report = unpack(&report);
                    if let RankMessage::Ended { worker, failure: Some(failure), .. } = &report {
                        self.results[*worker].failures.push(failure.clone());
                    }
                    reports.push(report);
                }
                other => unreachable!("{other:?} came under exec"),
            }
        }
        Ok(reports)
    }
}
