//! The master under `map`, from reading the table to writing the results.

use std::path::PathBuf;
use std::time::Instant;

use hetrun_core::Error;
use hetrun_engine::checkpoint;
use hetrun_engine::checkpoint::generation::Checkpoint;
use hetrun_engine::checkpoint::identity::Identity;
use hetrun_engine::checkpoint::names::JOURNAL;
use hetrun_engine::checkpoint::status::{JobStatus, State};
use hetrun_engine::cluster::placement::Cluster;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::job::output_file::OutputFile;
use hetrun_engine::master::ending::{Deadline, Ending, Outcome, Stop, deliver};
use hetrun_engine::master::{setup, survey};
use hetrun_engine::os::files::find_program;
use hetrun_engine::os::format::count;
use hetrun_engine::os::halt::Halt;
use hetrun_engine::os::stdio;
use hetrun_engine::protocol::{Comm, Up};
use hetrun_engine::rank::session::Rank;
use hetrun_engine::records::console::Console;
use hetrun_engine::records::{idle, report};
use serde_json::json;

use super::command;
use super::dispatcher::{Dispatcher, Heard, LAPSE_S};
use super::journal::{self, Inheritance, Journal, Keys};
use super::local_slots::LocalSlots;
use super::logs;
use super::messages::{MasterMessage, Notice};
use super::options::MapOptions;
use super::queue::Queue;
use super::results::Results;
use super::slots::Slots;
use super::summary::Summary;
use super::table::{Programs, Table};
use crate::programs::GRACE;

/// A job whose input has been found sound. No file has been touched.
struct Input {
    table: Table,
    keys: Keys,
    identity: Identity,
    results: Results,
    report: Option<OutputFile>,
}

pub(super) fn run(
    rank: &mut Rank,
    local: &mut LocalSlots<'_>,
    map: &MapOptions,
    options: &RunOptions,
) -> Result<(), Halt> {
    let Rank { comm, hellos, started, .. } = rank;
    options.check()?;
    let Input { table, keys, identity, results, report } =
        setup::read_input(comm, options, *started, || Input::read(map, options))?;
    survey::start_survey_for_programs(comm, hellos, options.devices.scope())?;
    let cluster = Cluster::place(survey::collect_hosts(comm, hellos)?, &options.devices)?;
    let slots = Slots::new(&cluster, comm.size(), map.threads_per_task, "--threads-per-task")?;
    assign(comm, local, &slots, &table)?;

    let mut log = setup::open_log(options, hellos)?;
    let mut checkpoint = setup::claim(comm, &identity, None, options)?;
    let open = || Journal::open(keys, options.checkpoint.as_deref(), options.attempt.as_ref());
    let (mut journal, found) = comm.keep_alive_during(open, |_| Ok(()))??;
    let mut console = Console::for_tasks(options, table.len());
    if let Some(folder) = &options.log_dir
        && let Some(aside) =
            comm.keep_alive_during(|| logs::claim(folder, table.hashes()), |_| Ok(()))??
    {
        let aside = aside.display();
        console.warn(&format!(
            "the table or the command has changed, so its old logs are now in {aside}"
        ));
    }
    cluster.warnings.iter().chain(&slots.warnings).for_each(|warning| console.warn(warning));
    idle::notes(&cluster, options).iter().for_each(|note| console.note(note));
    introduce(&mut console, &table, &journal, &found, &cluster, &slots);
    if let Some(checkpoint) = &mut checkpoint {
        checkpoint.announce(|status| status.saved = journal.share());
        let fields =
            json!({"generation": checkpoint.generation(), "resumed_share": journal.share()});
        log.record("generation_started", fields);
    }

    let deadline = Deadline::new(options, *started, GRACE.as_secs_f64());
    let mut summary = Summary::new(&cluster, &slots.by_device, table.len(), journal.share());
    let rows = (0..table.len() as u32).filter(|row| !journal.has_result(*row));
    let queue = Queue::new(rows, &slots.counts());
    let dispatcher = Dispatcher {
        comm,
        local,
        cluster: &cluster,
        table: &table,
        journal: &mut journal,
        summary: &mut summary,
        console: &mut console,
        log: &mut log,
        queue,
        max_restarts: options.max_restarts,
        began: Instant::now(),
        heard: Heard::default(),
    };
    let (outcome, are_tasks_gone) =
        lead(dispatcher, checkpoint.as_mut(), &deadline, &found, *started);
    console.erase_bar();

    let mut outcome =
        save(comm, &mut journal, checkpoint.as_mut(), &deadline, outcome, are_tasks_gone);
    let (counts, rows) = ([journal.succeeded, journal.failed], table.len());
    if outcome == Ok(None) {
        outcome = deliver(comm, &deadline, move || results.write(&table, &journal));
    }
    let wall_s = started.elapsed().as_secs_f64();
    if outcome == Ok(None) {
        console.note(&summary.table(wall_s));
        outcome = check_all_succeeded(counts[1], rows, map, options).map(|()| None);
    }
    let metrics = summary.metrics(&outcome, options.max_restarts);
    if let Some(file) = report.filter(|_| outcome != Ok(Some(Stop::HandOver))) {
        let fields = summary.report(&outcome, counts, wall_s, &metrics);
        let written = deliver(comm, &deadline, move || report::write(&fields, &file));
        outcome = outcome.and_then(|stop| written.map(|later| stop.or(later)));
    }
    Ending { checkpoint, log: &mut log, hellos, deadline: &deadline, wall_s, metrics: &metrics }
        .record(comm, outcome)
}

impl Input {
    fn read(map: &MapOptions, options: &RunOptions) -> Result<Self, Error> {
        if map.log_limit.is_some() && options.log_dir.is_none() {
            return Err(Error::input("--log-limit needs --log-dir DIR"));
        }
        let table = Table::open(&map.table, &map.program, &map.dialect, Programs::Required)?;
        let program = table.program();
        program.as_deref().map(command::check_program).transpose()?;
        let mut files: Vec<PathBuf> = vec![map.table.clone()];
        files.extend(program.and_then(|name| find_program(name.as_ref(), &["PATH"])));
        // The program may be an interpreter, and its script or its data an argument.
        files.extend(map.program[1..].iter().map(PathBuf::from).filter(|path| path.is_file()));
        files.extend(options.checkpoint.iter().map(|root| root.join(JOURNAL)));
        let results = Results::new(map, &table, &files)?;
        files.push(map.output.clone());
        let [report, _] = setup::check_paths(options, &files)?;
        // The table is no part of this, since each result names its own row.
        let words: Vec<_> = map.program.iter().map(|word| word.to_string_lossy()).collect();
        let parameters = [("the command".into(), json!(words).to_string())].into();
        let identity = Identity { app: "map".into(), parameters, ..Identity::default() };
        let keys = Keys::new(table.hashes());
        if let Some(root) = &options.checkpoint {
            let state = JobStatus::read(root).map_or(State::Running, |status| status.state);
            // A command whose tasks have all failed may be corrected, since nothing is lost.
            let may_differ = state != State::Running && journal::lacks_successes(root)?;
            let mut expected = identity.clone();
            if may_differ && let Some(saved) = options.last_parameters() {
                expected.parameters = saved;
            }
            checkpoint::examine(root, &expected)?;
            journal::examine(root, &keys, state == State::Done)?;
        }
        Ok(Self { table, keys, identity, results, report })
    }
}

/// Gives each rank its slots, and waits until all have found the program.
fn assign(
    comm: &mut Comm,
    local: &mut LocalSlots<'_>,
    slots: &Slots,
    table: &Table,
) -> Result<(), Halt> {
    for (rank, slots) in slots.by_rank.iter().cloned().enumerate() {
        comm.send_down(rank, MasterMessage::Assign { slots, program: table.program() }.packet());
    }
    local.step(comm)?;
    comm.gather(|up| matches!(up, Up::Tool(_)).then_some(())).map(drop)
}

fn introduce(
    console: &mut Console,
    table: &Table,
    journal: &Journal,
    found: &Inheritance,
    cluster: &Cluster,
    slots: &Slots,
) {
    let Inheritance { retried, unmatched, damaged_lines, .. } = *found;
    if damaged_lines > 0 {
        let lines = count(damaged_lines, "damaged line");
        console.warn(&format!("the checkpoint has {lines}, whose tasks run again"));
    }
    if unmatched > 0 {
        let results = count(unmatched, "result");
        console.warn(&format!(
            "dropping {results} from the checkpoint, whose rows have gone or whose cells or command have changed"
        ));
    }
    let left = table.len() - journal.succeeded - journal.failed;
    if left < table.len() || retried > 0 {
        let again = if retried > 0 {
            format!("; {retried} that had failed run again")
        } else {
            String::new()
        };
        stdio::notice(&format!(
            "continuing from a checkpoint with {} of {} done{again}",
            table.len() - left,
            count(table.len(), "task")
        ));
    }
    console.note(&format!(
        "running {} on {}, {} at a time",
        count(left, "task"),
        count(cluster.hosts.len(), "node"),
        slots.by_device.iter().sum::<usize>()
    ));
    if found.may_have_tasks && left > 0 {
        console
            .note(&format!("the last job was cut off; waiting {LAPSE_S} s for its tasks to stop"));
    }
}

/// Runs the tasks. Also tells whether all are known to have gone, those of earlier jobs too.
fn lead(
    mut dispatcher: Dispatcher<'_, '_, '_>,
    mut checkpoint: Option<&mut Checkpoint>,
    deadline: &Deadline,
    found: &Inheritance,
    started: Instant,
) -> (Outcome, bool) {
    let mut outcome = match found.may_have_tasks && !dispatcher.queue.is_done() {
        true => dispatcher.await_lapse(checkpoint.as_deref(), deadline),
        false => Ok(None),
    };
    let mut are_tasks_gone = outcome == Ok(None);
    if are_tasks_gone {
        outcome = dispatcher.dispatch(checkpoint.as_deref(), deadline);
    }
    // `mpirun` may kill this rank before the tasks have gone.
    if let (Ok(Some(stop @ Stop::Signal(_))), Some(checkpoint)) = (&outcome, &mut checkpoint) {
        checkpoint.announce(|status| {
            stop.mark(status);
            status.saved = dispatcher.journal.share();
        });
    }
    if outcome != Ok(None) {
        let left_s = deadline.left_s().max(0.0);
        let patience_s =
            outcome.iter().flatten().map(Stop::patience_s).sum::<f64>().min(left_s / 4.0);
        let grace_s = (left_s / 3.0).min(GRACE.as_secs_f64());
        let cleared = dispatcher.clear(Notice { patience_s, grace_s }, deadline);
        are_tasks_gone &= cleared == Ok(true);
        outcome = outcome.and_then(|stop| cleared.map(|_| stop));
        // If the last tasks have finished meanwhile, another job would only write the results.
        if dispatcher.queue.is_done() && matches!(outcome, Ok(Some(Stop::Walltime | Stop::File))) {
            outcome = Ok(None);
        }
    }
    dispatcher.summary.start_up_s = (dispatcher.began - started).as_secs_f64();
    dispatcher.summary.compute_s = dispatcher.began.elapsed().as_secs_f64();
    (outcome, are_tasks_gone)
}

/// Waits until the journal is on disk. A job that stops has failed without that.
fn save(
    comm: &mut Comm,
    journal: &mut Journal,
    checkpoint: Option<&mut Checkpoint>,
    deadline: &Deadline,
    outcome: Outcome,
    are_tasks_gone: bool,
) -> Outcome {
    let (Some(saver), Some(checkpoint)) = (journal.close(are_tasks_gone)?, checkpoint) else {
        return outcome;
    };
    match deliver(comm, deadline, move || saver.finish()) {
        // A job that has taken over the folder keeps its own status.
        Ok(None) if deadline.check(Some(checkpoint)).is_err() => {}
        Ok(None) => checkpoint.announce(|status| status.saved = journal.share()),
        Ok(Some(stop)) => return outcome.map(|earlier| earlier.or(Some(stop))),
        Err(cause) if matches!(outcome, Ok(Some(_))) => return Err(cause),
        Err(cause) => stdio::warning(&cause.to_string()),
    }
    outcome
}

fn check_all_succeeded(
    failed: usize,
    rows: usize,
    map: &MapOptions,
    options: &RunOptions,
) -> Result<(), Error> {
    if failed == 0 {
        return Ok(());
    }
    let again = if options.checkpoint.is_some() {
        ", and the same command runs only those again"
    } else {
        ""
    };
    Err(Error::failure(format!(
        "{failed} of {} failed; {} has each status{again}",
        count(rows, "task"),
        map.output.display()
    )))
}
