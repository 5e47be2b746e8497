//! Names the GPU that waited longest for the host or for the bus, and says what to change.

use hetrun_engine::os::format;

use super::run::{Amount, Device, Run};
use super::text::percent;

/// What a loss is called, what more there is to say of it, and the remedy.
type Description = (&'static str, String, String);

pub(super) fn describe_host_waits(run: &Run) -> Description {
    let (gpu, detail) = worst(run, |device| device.host_wait_s);
    let is_beside_cpu = run.devices.iter().any(|it| it.kind == "cpu" && it.host == gpu.host);
    let advice = if is_beside_cpu {
        "The threads that feed the GPU share their node with a CPU device; try --devices gpu, \
         which leaves them its cores and its memory bandwidth."
    } else if is_training(run) {
        "The host prepares each pass and takes its gradient; raise --global-batch-size, so that \
         the GPU has more to do for each."
    } else {
        "The host could not read and pack the items fast enough; ask the batch system for more \
         cores for each GPU, and put the input on a faster disk or in a binary format."
    };
    ("GPUs waiting for the host", detail, advice.into())
}

pub(super) fn describe_bus_waits(run: &Run) -> Description {
    let (gpu, detail) = worst(run, |device| device.bus_wait_s);
    let [up, down] = [gpu.uploaded_bytes, gpu.downloaded_bytes].map(|it| it.unwrap_or_default().0);
    let advice = if is_training(run) {
        "Weights or gradients cross the bus in each step; raise --global-batch-size, or train on \
         one GPU that holds the whole model."
    } else if down > up {
        "The results are large for the work in them; give each job more items for its outputs."
    } else if run.rounds.is_some_and(|rounds| rounds > 1) {
        "If that is several times the input, then items that do not fit the GPU cross the bus in \
         each round; raise any --device-memory, add GPUs, or end other programs that use this one. \
         If not, the items take little work for their size, and --devices cpu may be as fast."
    } else {
        "The items take little work for their size; more GPUs bring more buses, and --devices cpu \
         may be as fast."
    };
    let moved = format!(", and copied {} up and {} down", format::bytes(up), format::bytes(down));
    ("GPUs waiting for the bus", detail + &moved, advice.into())
}

fn is_training(run: &Run) -> bool {
    run.command.windows(2).any(|words| words == ["gpt2", "train"])
}

/// The device with the longest such `wait`, and words on it. The run must have a device.
fn worst(run: &Run, wait: fn(&Device) -> Option<Amount>) -> (&Device, String) {
    let wait_s = |id: &usize| wait(&run.devices[*id]).unwrap_or_default().0;
    let id = (0..run.devices.len()).max_by(|a, b| wait_s(a).total_cmp(&wait_s(b))).unwrap_or(0);
    let part = (wait_s(&id) / run.devices[id].busy_s.unwrap_or_default().0).min(1.0);
    let detail = format!(": {} waited for {} of its busy time", run.device_name(id), percent(part));
    (&run.devices[id], detail)
}
