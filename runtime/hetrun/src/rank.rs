//! The steps that every rank takes in a job, the master included.

use std::fs::File;
use std::io::Write;

use crate::comm::Comm;
use crate::comm::packet::{Down, Up};
use crate::crew::Crew;
use crate::error::{Halt, cannot};
use crate::shared::memory_file;
use crate::{RunOptions, reduce, survey};

/// The bytes of input in one MPI call.
const SEGMENT_BYTES: usize = 4 << 20;

/// Does as the master says, from the survey to the reduce.
pub(crate) fn follow(comm: &mut Comm, options: &RunOptions) -> Result<(), Halt> {
    answer_survey(comm)?;
    let (mut crew, outputs) = start_crew(comm, options, None)?;
    loop {
        comm.pump()?;
        if let Some(own) = crew.step(comm) {
            return reduce::contribute(comm, &own, outputs);
        }
        crew.sleep(comm);
    }
}

pub(crate) fn answer_survey(comm: &mut Comm) -> Result<(), Halt> {
    let Down::Survey(scope) = comm.wait(Comm::take_down)? else { unreachable!("out of turn") };
    let survey = survey::take(comm, scope)?;
    comm.send_up(Up::Survey(survey));
    Ok(())
}

/// Takes this rank's assignment and the input, which the master passes in, and starts the workers.
/// Also returns the length of the output.
pub(crate) fn start_crew<'a>(
    comm: &mut Comm,
    options: &'a RunOptions,
    input: Option<Vec<u8>>,
) -> Result<(Crew<'a>, usize), Halt> {
    let Down::Assign(assignment) = comm.wait(Comm::take_down)? else { unreachable!("out of turn") };
    let keeps_input = !assignment.devices.is_empty();
    let input = share_input(comm, input, assignment.input_bytes, keeps_input)?;
    let outputs = assignment.layout.shape.outputs;
    Ok((Crew::start(comm, assignment, input, options)?, outputs))
}

fn share_input(
    comm: &mut Comm,
    input: Option<Vec<u8>>,
    bytes: usize,
    is_kept: bool,
) -> Result<File, Halt> {
    let no_memory = cannot("hold the input in memory");
    let mut file = memory_file("hetrun-input", 0).map_err(&no_memory)?;
    let mut segment = Vec::new();
    for part in hetrun_core::cut(0..bytes, SEGMENT_BYTES) {
        segment.resize(part.len(), 0);
        if let Some(input) = &input {
            segment.copy_from_slice(&input[part]);
        }
        comm.broadcast(&mut segment)?;
        if is_kept {
            file.write_all(&segment).map_err(&no_memory)?;
        }
    }
    Ok(file)
}
