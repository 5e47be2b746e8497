//! The steps that every rank takes in a job, the master included.

use hetrun_core::{DeviceId, WorkerState};
use hetrun_device::Keep;

use super::devices::LocalDevices;
use super::gpu_start::GpuStart;
use super::input::share_bytes;
use super::mirror::Mirror;
use super::reduce;
use super::workers::{GuestWorkers, Workers};
use crate::job::input::JobInput;
use crate::job::options::RunOptions;
use crate::job::round::RoundHeader;
use crate::job::store::Store;
use crate::os::caller;
use crate::os::halt::{Halt, into_error};
use crate::protocol::{Assignment, Comm, Down, Up};
use crate::records::trace::clocks;
use crate::records::trace::recorder::Recorder;

/// Does as the master says, from the survey to the job's end.
pub fn follow(comm: &mut Comm, options: &RunOptions) -> Result<(), Halt> {
    let gpus = GpuStart::begin(comm)?;
    let mut local = start_devices(comm, options, gpus, None, None, None)?;
    obey(comm, &mut local)
}

/// The same for an app in a library call, up to [`Down::Leave`]. The master tells of any failure.
pub(crate) fn follow_guest(
    comm: &mut Comm,
    options: &RunOptions,
    workers: GuestWorkers<'_>,
) -> Result<(), Halt> {
    while let Down::Assign(assignment) = await_order(comm, &mut GpuStart::default())? {
        let (gpus, guest) = (GpuStart::default(), Some(workers));
        let taken = take_assignment(comm, options, *assignment, gpus, None, None, guest);
        if let Ok(mut local) = comm.agree(taken.map_err(into_error)) {
            // Every rank has heard of a round that could not begin, and the master now ends the job.
            while obey(comm, &mut local).is_err() {
                comm.pump()?;
            }
            break;
        }
    }
    comm.send_up(Up::Left);
    Ok(())
}

/// Works until the master ends the job, or a library call is over.
pub fn obey(comm: &mut Comm, local: &mut LocalDevices<'_>) -> Result<(), Halt> {
    // After a collective that the master has called off, this rank can still save what it has.
    let unless_abandoned = |outcome, comm: &Comm| match outcome {
        Err(Halt::Error(_)) if comm.is_abandoned() => Ok(()),
        outcome => outcome,
    };
    loop {
        comm.pump()?;
        match local.step(comm) {
            None => local.sleep(comm),
            Some(Down::Round(header, keeper)) => {
                unless_abandoned(begin_round(comm, local, header, keeper, None), comm)?
            }
            Some(Down::Reduce) => {
                local.trace(Recorder::begin_reduce);
                unless_abandoned(reduce::contribute(comm, local), comm)?;
                local.trace(Recorder::end_reduce);
            }
            Some(Down::AskTime) => {
                local.trace(|recorder| recorder.send(comm));
                clocks::ask(comm)?;
            }
            Some(Down::Leave) => return Ok(()),
            Some(other) => unreachable!("{other:?} came while the devices were computing"),
        }
    }
}

/// Looks at the node and its GPUs, for a command that starts no workers on them.
pub fn answer_survey(comm: &mut Comm) -> Result<(), Halt> {
    GpuStart::begin(comm)?.finish(comm)
}

/// Takes this rank's assignment, the input and the store, which the master passes in.
pub(crate) fn start_devices<'a>(
    comm: &mut Comm,
    options: &'a RunOptions,
    mut gpus: GpuStart,
    input: Option<JobInput>,
    store: Option<&Store>,
    guest: Option<GuestWorkers<'a>>,
) -> Result<LocalDevices<'a>, Halt> {
    let Down::Assign(assignment) = await_order(comm, &mut gpus)? else {
        unreachable!("out of turn")
    };
    let taken = take_assignment(comm, options, *assignment, gpus, input, store, guest);
    if guest.is_some() { Ok(comm.agree(taken.map_err(into_error))?) } else { taken }
}

/// Waits for what follows the master's preparations, and opens GPUs meanwhile.
fn await_order(comm: &mut Comm, gpus: &mut GpuStart) -> Result<Down, Halt> {
    // The master may be preparing for long. Once the devices exist, they take the signal themselves.
    let mut has_told = comm.is_master();
    comm.wait(|comm| {
        if let Some(name) = caller::latest_signal().filter(|_| !has_told) {
            comm.send_up(Up::Signalled(name.into()));
            has_told = true;
        }
        gpus.poll(comm);
        match comm.take_down()? {
            Down::Open(specs) => {
                gpus.open(specs);
                None
            }
            order => Some(order),
        }
    })
}

fn take_assignment<'a>(
    comm: &mut Comm,
    options: &'a RunOptions,
    assignment: Assignment,
    gpus: GpuStart,
    input: Option<JobInput>,
    store: Option<&Store>,
    guest: Option<GuestWorkers<'a>>,
) -> Result<LocalDevices<'a>, Halt> {
    // The master runs a GPU beside other ranks only if none of them sees it, and then it has looked.
    let awaits_gpus = assignment.awaits_gpus
        && (!comm.is_master() || gpus.has_search() || !assignment.devices.is_empty());
    let (is_needed, is_on_disk) =
        (!assignment.devices.is_empty() || awaits_gpus, assignment.layout.shape.is_on_disk);
    let (input, watched) = assignment.input.take(comm, input, is_needed)?;
    let input = if guest.is_some() { input.without_padding()? } else { input };
    let mirror =
        assignment.store.map(|offer| Mirror::take(comm, &offer, store, is_needed, is_on_disk));
    let workers = Workers::Processes {
        input,
        store: mirror.transpose()?,
        neighbours: assignment.neighbours,
        guest,
    };
    let local = LocalDevices::new(assignment.layout, assignment.devices, workers, options);
    Ok(local
        .map_err(|error| error.at(comm.place()))?
        .watching(watched)
        .starting_from(gpus, awaits_gpus))
}

/// Takes a round's state, which the master passes in.
pub(crate) fn begin_round(
    comm: &mut Comm,
    local: &mut LocalDevices<'_>,
    header: RoundHeader,
    keeper: Option<(DeviceId, Keep)>,
    state: Option<&[u8]>,
) -> Result<(), Halt> {
    let taken = take_round(comm, local, header, keeper, state);
    if comm.has_heartbeats() {
        return taken;
    }
    // In a library call no rank can end the job by itself. The local outputs may be of two rounds
    // now, so they are not saved.
    Ok(comm
        .agree(taken.map_err(into_error))
        .inspect_err(|_| local.dismiss(WorkerState::Stopped, comm))?)
}

fn take_round(
    comm: &mut Comm,
    local: &mut LocalDevices<'_>,
    header: RoundHeader,
    keeper: Option<(DeviceId, Keep)>,
    state: Option<&[u8]>,
) -> Result<(), Halt> {
    let state = share_bytes(comm, state, header.state_bytes, local.needs_state())?;
    let has_new_weights = keeper.is_none_or(|(_, keep)| !keep.follows_on);
    local.store().filter(|_| has_new_weights).map(|store| store.renew(comm)).transpose()?;
    local.entrust(keeper);
    Ok(local.begin_round(header, state).map_err(|error| error.at(comm.place()))?)
}
