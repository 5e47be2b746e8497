//! The steps that every rank takes in a job, the master included.

use super::devices::Crew;
use super::input::share_bytes;
use super::mirror::Mirror;
use super::reduce;
use super::workers::Workers;
use crate::cluster::survey;
use crate::comm::link::Comm;
use crate::job::input::Input;
use crate::job::options::RunOptions;
use crate::job::round::Head;
use crate::job::store::Store;
use crate::os::halt::Halt;
use crate::os::signals;
use crate::protocol::{Down, Up};
use crate::records::trace::clocks;
use crate::records::trace::recorder::Recorder;

/// Does as the master says, from the survey to the job's end.
pub fn follow(comm: &mut Comm, options: &RunOptions) -> Result<(), Halt> {
    answer_survey(comm)?;
    let mut crew = start_crew(comm, options, None, None)?;
    obey(comm, &mut crew)
}

/// Works until the master ends the job, or lets the crew leave.
pub(crate) fn obey(comm: &mut Comm, crew: &mut Crew<'_>) -> Result<(), Halt> {
    // After a collective that the master has called off, this rank can still save what it has.
    let unless_abandoned = |outcome, comm: &Comm| match outcome {
        Err(Halt::Error(_)) if comm.is_abandoned() => Ok(()),
        outcome => outcome,
    };
    loop {
        comm.pump()?;
        match crew.step(comm) {
            None => crew.sleep(comm),
            Some(Down::Round(head)) => unless_abandoned(begin_round(comm, crew, head, None), comm)?,
            Some(Down::Reduce) => {
                crew.trace(Recorder::begin_reduce);
                unless_abandoned(reduce::contribute(comm, crew), comm)?;
                crew.trace(Recorder::end_reduce);
            }
            Some(Down::AskTime) => {
                crew.trace(|recorder| recorder.send(comm));
                clocks::ask(comm)?;
            }
            Some(Down::Leave) => return Ok(()),
            Some(other) => unreachable!("{other:?} came while the devices were computing"),
        }
    }
}

pub fn answer_survey(comm: &mut Comm) -> Result<(), Halt> {
    let Down::Survey(search) = comm.wait(Comm::take_down)? else { unreachable!("out of turn") };
    let survey = survey::take(comm, search)?;
    comm.send_up(Up::Survey(survey));
    Ok(())
}

/// Takes this rank's assignment, the input and the store, which the master passes in.
pub(crate) fn start_crew<'a>(
    comm: &mut Comm,
    options: &'a RunOptions,
    input: Option<Input>,
    store: Option<&Store>,
) -> Result<Crew<'a>, Halt> {
    // The master may be preparing for long. The crew takes the signal itself, once there is one.
    let mut has_told = comm.is_master();
    let order = comm.wait(|comm| {
        if let Some(name) = signals::latest().filter(|_| !has_told) {
            comm.send_up(Up::Signalled(name.into()));
            has_told = true;
        }
        comm.take_down()
    })?;
    let Down::Assign(assignment) = order else { unreachable!("out of turn") };
    let (is_needed, is_on_disk) =
        (!assignment.devices.is_empty(), assignment.layout.shape.is_on_disk);
    let (input, watched) = assignment.input.take(comm, input, is_needed)?;
    let mirror =
        assignment.store.map(|offer| Mirror::take(comm, (&offer, store), is_needed, is_on_disk));
    let workers =
        Workers::Processes { input, store: mirror.transpose()?, neighbours: assignment.neighbours };
    let crew = Crew::new(assignment.layout, assignment.devices, workers, options);
    Ok(crew.map_err(|error| error.at(comm.place()))?.watching(watched))
}

/// Takes a round's state, which the master passes in.
pub(crate) fn begin_round(
    comm: &mut Comm,
    crew: &mut Crew<'_>,
    head: Head,
    state: Option<&[u8]>,
) -> Result<(), Halt> {
    let state = share_bytes(comm, state, head.state_bytes, crew.local_outputs().next().is_some())?;
    crew.store().map(|store| store.renew(comm)).transpose()?;
    Ok(crew.begin_round(head, state).map_err(|error| error.at(comm.place()))?)
}
