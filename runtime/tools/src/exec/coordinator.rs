//! The master under `exec`: the rendezvous, the restarts and the exit barrier.

use std::time::{Duration, Instant};

use hetrun_core::group::{Decision, Group, Positions, assign_positions};
use hetrun_core::{Error, WorkerState};
use hetrun_device::{OffloadStats, VISIBLE_DEVICES};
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
use super::state::folder;
use super::state::keeper::Keeper;
use crate::programs::{GRACE, unpack};

/// How long workers that have saved may take to exit by themselves.
const EXIT_S: f64 = 5.0;
/// The end of the walltime that is kept for ending the programs and the job.
const END_S: f64 = 3.0;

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
    #[serde(skip_serializing_if = "Option::is_none")]
    offload: Option<OffloadStats>,
}

struct GroupCoordinator<'a, 'b> {
    comm: &'a mut Comm,
    local: &'a mut LocalWorkers<'b>,
    log: EventLog,
    group: Group,
    keeper: Keeper,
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
    let saves_in = checkpoint.as_ref().map(|it| (it.root(), it.generation()));
    let find = || saves_in.map(|(root, _)| folder::find(root)).transpose();
    let (found, damaged) = comm.keep_alive_or_exit(find, |_| Ok(()))??.unwrap_or_default();
    damaged.iter().for_each(|what| stdio::warning(&format!("{what}; an earlier state serves")));
    let log = setup::open_log(options, hellos)?;
    cluster.warnings.iter().for_each(|warning| stdio::warning(warning));
    let notes = idle::notes(&cluster, options);
    notes.iter().filter(|_| !options.quiet).for_each(|note| stdio::notice(note));
    let results = assign_workers(comm, &cluster, hellos, &roles, options);
    let roles = results.iter().map(|result| result.role.clone()).collect();
    let keeper = Keeper::new(roles, saves_in, found, options);
    if let (Some(step), false) = (keeper.step(), options.quiet) {
        stdio::notice(&format!("continuing from a checkpoint at step {step}"));
    }
    let restarts = checkpoint.as_ref().map_or(0, Checkpoint::restarts);
    let exit_timeout_s = exec.exit_timeout.unwrap_or(f64::INFINITY);
    let group = Group::new(results.len(), restarts, options.max_restarts, exit_timeout_s);
    let mut coordinator = GroupCoordinator {
        comm,
        local,
        log,
        group,
        keeper,
        results,
        clock: Clock::start(),
        signal: None,
        lost_s: 0.0,
    };
    let mut deadline = Deadline::new(options, *started, GRACE.as_secs_f64());
    let outcome = coordinator.supervise(checkpoint.as_mut(), &mut deadline);
    // `mpirun` may kill this rank before the programs have gone, though all is saved.
    if let (Ok(Some(stop @ Stop::Signal(_))), Some(checkpoint)) = (&outcome, &mut checkpoint)
        && coordinator.keeper.is_on_disk()
    {
        checkpoint.announce(|status| stop.mark(status));
    }
    let cleared = coordinator
        .clear(Duration::from_secs_f64((deadline.left_s() / 2.0).clamp(0.0, GRACE.as_secs_f64())));
    let saved = cleared.and_then(|_| coordinator.write_last_copy(&deadline));
    let mut outcome = outcome.and_then(|stop| saved.map(|()| stop));
    if outcome == Ok(None) {
        outcome = coordinator.keeper.check_last_copy().map(|()| None);
    }
    if let (Some(checkpoint), Some(step)) = (&mut checkpoint, coordinator.keeper.saved_step()) {
        checkpoint.announce(|status| status.saved_step = Some(step));
    }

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
            ("HETRUN_OFFLOAD", options.given_offload_options().to_string()),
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
            node_workers: cluster.devices.iter().filter(|it| it.host == device.host).count(),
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
            offload: None,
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
        deadline: &mut Deadline,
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
            self.keeper.handle_time(self.clock.now_s(), &mut self.log)?;
            let saving_s = self.keeper.last_copy_s() + self.keeper.last_write_s();
            deadline.set_stopping_s(GRACE.as_secs_f64() + saving_s);
            let stop =
                self.signal.take().map(Stop::Signal).or(deadline.check(checkpoint.as_deref())?);
            match (stop, &decision) {
                (Some(stop), None) => return self.save_and_stop(stop, deadline),
                (Some(stop), Some(it)) if *it != Decision::Succeed => return Ok(Some(stop)),
                _ => {}
            }
            match decision {
                Some(Decision::Succeed) => return Ok(None),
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

    /// Has the workers that save their state copy their next step and exit. Those that cannot do so
    /// in time lose what they have done since the last copy. The job may also be done meanwhile.
    fn save_and_stop(&mut self, stop: Stop, deadline: &Deadline) -> Outcome {
        self.keeper.begin_stop();
        let now_s = self.clock.now_s();
        if matches!(stop, Stop::Signal(_) | Stop::Pause) {
            // SIGKILL may follow at any time.
            self.keeper.write(now_s);
        }
        let left_s = deadline.left_s();
        let last_s = now_s + (left_s - self.keeper.last_write_s() - END_S).max(left_s / 2.0);
        let patience_s = if stop == Stop::Walltime { f64::MAX } else { self.keeper.patience_s() };
        let mut until_s = last_s.min(now_s + patience_s);
        while self.keeper.awaits_last_copy() || self.keeper.awaits_exits() {
            let now_s = self.clock.now_s();
            if self.keeper.has_stopped_workers() {
                until_s = until_s.min(now_s + EXIT_S);
            }
            if now_s > until_s {
                break;
            }
            for report in self.receive()? {
                let RankMessage::Ended { attempt, worker, failure } = report else { continue };
                if failure.is_some() {
                    return Ok(Some(stop));
                }
                if !self.keeper.has_stopped_workers()
                    && self.group.handle_end(now_s, attempt, worker, true)
                        == Some(Decision::Succeed)
                {
                    return Ok(None);
                }
            }
            self.keeper.handle_time(self.clock.now_s(), &mut self.log)?;
        }
        Ok(Some(stop))
    }

    /// Waits until the latest copy is on disk. A write that fails is tried once more, since its
    /// failure has made room.
    fn write_last_copy(&mut self, deadline: &Deadline) -> Result<(), Error> {
        let mut has_failed = false;
        while !self.keeper.is_on_disk() {
            if !self.comm.lost().is_empty() || self.comm.has_failed_rank() {
                return Err(Error::failure(self.keeper.failure("a rank is lost")));
            }
            if deadline.left_s() < END_S / 3.0 {
                stdio::warning(&self.keeper.failure("the walltime is over"));
                break;
            }
            self.keeper.write(self.clock.now_s());
            self.receive()?;
            if let Some(Err(why)) = self.keeper.poll_write(self.clock.now_s(), &mut self.log)
                && std::mem::replace(&mut has_failed, true)
            {
                return Err(Error::failure(why));
            }
        }
        Ok(())
    }

    fn send_keepers_orders(&mut self) {
        for (worker, order) in self.keeper.take_orders() {
            let message = MasterMessage::State(worker, order);
            self.comm.send_down(self.results[worker].rank, message.packet());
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
        self.keeper.begin_attempt();
        self.send_keepers_orders();
        self.comm
            .send_to_all(|| MasterMessage::Start { attempt, endpoint: endpoint.clone() }.packet());
        Ok(())
    }

    fn clear(&mut self, grace: Duration) -> Result<Option<Endpoint>, Error> {
        self.send_keepers_orders();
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
        self.keeper.end_attempt(self.clock.now_s(), &mut self.log);
        Ok(fresh)
    }

    /// Serves this rank's own workers, sleeps, and returns what the ranks have reported.
    fn receive(&mut self) -> Result<Vec<RankMessage>, Error> {
        self.send_keepers_orders();
        self.local.step(self.comm)?;
        self.local.sleep(self.comm);
        self.comm.pump().map_err(into_error)?;
        let mut reports = Vec::new();
        while let Some((_, packet)) = self.comm.take_up() {
            match packet {
                Up::Event(line) => self.log.append(&line),
                Up::Signalled(name) => self.signal = Some(name),
                Up::Tool(report) => match unpack(&report) {
                    RankMessage::State(worker, report) => {
                        self.keeper.handle_report(self.clock.now_s(), worker, report);
                    }
                    RankMessage::Offload(worker, stats) => {
                        self.results[worker].offload.get_or_insert_default().add(&stats);
                    }
                    report => {
                        if let RankMessage::Ended { worker, failure, .. } = &report {
                            match failure {
                                Some(it) => self.results[*worker].failures.push(it.clone()),
                                None => self.keeper.handle_end(*worker),
                            }
                        }
                        reports.push(report);
                    }
                },
                other => unreachable!("{other:?} came under exec"),
            }
        }
        Ok(reports)
    }
}
