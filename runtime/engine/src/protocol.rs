//! What ranks send to each other. All traffic is between the master and one other rank.

use std::ops::Range;

use hetrun_core::memory_guard::{Reading, Remedy};
use hetrun_core::timeline::{Activity, Span};
use hetrun_core::{DeviceId, Error, Fault, Layout, ToAgent, ToMaster, WorkerState};
use hetrun_device::{DeviceSpec, GpuStats, Keep, OffloadStats, Receipt};
use serde::{Deserialize, Serialize};

use crate::checkpoint::saver::SaveLocation;
use crate::cluster::hello::{Hello, Search};
use crate::cluster::survey::Survey;
use crate::comm::frame::Packet;
use crate::comm::link::Link;
use crate::job::input::InputInfo;
use crate::job::round::RoundHeader;
use crate::job::store::StoreInfo;
use crate::worker::footprint::Footprint;
use crate::worker::local_output::Address;

/// One rank's end of the link that carries these packets.
pub type Comm = Link<Up, Down>;

/// From a rank to the master.
#[derive(Debug, Serialize, Deserialize)]
pub enum Up {
    Hello(Hello),
    /// If the drivers are slow, a second one follows with the GPUs, perhaps while the job runs.
    Survey(Survey),
    /// Whether the rank needs the input file, and cannot see it.
    LacksInput(bool),
    Agent(DeviceId, ToMaster),
    /// In a job with a store: where a device has just committed. Its agent's message follows.
    Committed(DeviceId, Address),
    /// The same from a GPU that has room for the store: what it has committed.
    Receipt(DeviceId, Receipt),
    /// Where the store of this round lies, which a GPU has returned.
    Returned(u32, Address),
    /// A device's worker has failed. Its agent's message follows.
    WorkerFailed(DeviceId, Failure, FailureEvidence),
    /// A device has been at some of these units for so many seconds, and has no time limit.
    SlowUnits(DeviceId, Range<u64>, f64),
    /// This share of this round is now on disk for a device, or else why it is not.
    Saved(DeviceId, u32, Result<f64, Error>),
    /// Memory is running low for a device.
    Memory(DeviceId, Alarm),
    /// The rank got this signal, and is stopping already.
    Signalled(String),
    /// An input file has changed, or a late GPU's sums have no room. The rank has ended its workers, and is saving what came before.
    CannotGoOn(Error),
    /// A message of a command that runs no app, in that command's own encoding.
    Tool(Vec<u8>),
    /// A line for the event log.
    Event(String),
    /// What a device has done, by this rank's clock.
    Trace(DeviceId, Vec<(Activity, Span)>),
    /// Asks for the master's time, or tells what has come of asking.
    Time(Option<Offset>),
    /// The memory that the rank held just before it ended its workers.
    Footprint(Footprint),
    /// The rank's workers are gone, and after a stop its last save is over.
    Totals(Vec<(DeviceId, DeviceTotals)>),
    /// The rank's last packet of an app that runs as a library call.
    Left,
}

impl Packet for Up {
    fn host(&self) -> Option<&str> {
        if let Self::Hello(hello) = self { Some(&hello.host) } else { None }
    }

    fn signal(&self) -> Option<&str> {
        if let Self::Signalled(name) = self { Some(name) } else { None }
    }
}

impl Packet for Down {}

/// From the master to a rank.
#[derive(Debug, Serialize, Deserialize)]
pub enum Down {
    /// The master accepts this rank's arguments, and says whether it may widen its binding.
    Agreed {
        may_widen: bool,
    },
    /// Look at the node, and at its GPUs unless an earlier rank sees the same.
    Survey(Option<Search>),
    /// The rank will get these GPUs, so it may open them already.
    Open(Vec<DeviceSpec>),
    /// The node has listed its GPUs late. These devices are new, or have other cores from now on.
    Join(Vec<(DeviceId, DeviceSpec)>),
    /// The input follows, and then the first round.
    Assign(Box<Assignment>),
    /// Whether the broadcast of the input file follows.
    SendsInput(bool),
    /// The broadcast of this round's state follows. The local outputs of the last one are spent.
    /// One GPU may keep the job's store in this round.
    Round(RoundHeader, Option<(DeviceId, Keep)>),
    Agent(DeviceId, ToAgent),
    /// Save checkpoints here from now on.
    SaveTo(SaveLocation),
    /// As [`Up::Tool`].
    Tool(Vec<u8>),
    /// Give the workers this many seconds to finish their chunks, save, and send the totals.
    Stop(f64),
    /// All is committed: end the workers, and send the totals.
    Dismiss,
    /// The same, after a last save.
    SaveAndDismiss,
    /// The reduce follows.
    Reduce,
    /// Send the rest of the trace, and compare the clocks.
    AskTime,
    /// The master's, in seconds.
    Time(f64),
    /// The library call is over.
    Leave,
}

/// A rank's part in the job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub(crate) layout: Layout,
    pub(crate) input: InputInfo,
    pub(crate) store: Option<StoreInfo>,
    pub(crate) devices: Vec<(DeviceId, DeviceSpec)>,
    /// Whether the job begins without the node's GPUs, so that [`Down::Join`] may follow.
    pub(crate) awaits_gpus: bool,
    pub(crate) neighbours: Neighbours,
}

/// What one device did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeviceTotals {
    /// In rounds.
    pub(crate) share: f64,
    pub(crate) chunks: u64,
    pub(crate) restarts: u32,
    /// The work that failures threw away, and the waits for new workers.
    pub(crate) lost_s: f64,
    /// The work that was computed and not counted, once the worker has been ended.
    pub(crate) discarded_s: Option<f64>,
    /// For how long the mean thread had nothing to do while others computed.
    pub(crate) idle_s: f64,
    pub(crate) state: WorkerState,
    pub(crate) peak_memory_bytes: u64,
    pub(crate) offload: Option<OffloadStats>,
    pub(crate) gpu: GpuStats,
    /// Its local output, if that is the whole sum.
    pub(crate) complete: Option<Address>,
}

/// The end of one worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// In Unix seconds.
    pub time: f64,
    pub pid: Option<u32>,
    pub cause: String,
}

/// What a worker's end says about its work.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FailureEvidence {
    pub(crate) fault: Fault,
    /// The unit that it was probing, and the item that it had come to.
    pub(crate) probed: Option<(u64, usize)>,
}

/// What the job has on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Neighbours {
    /// The process IDs of its ranks.
    pub(crate) ranks: Vec<u32>,
    pub(crate) devices: usize,
    /// How long the whole job takes to save and stop.
    pub(crate) stopping_s: f64,
    /// The master's copy of the sums, which it may take there while the workers compute.
    pub(crate) result_bytes: f64,
}

/// What a guard has decided, and on what grounds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Alarm {
    pub(crate) remedy: Remedy,
    pub(crate) reading: Reading,
    /// Whether the limit is all the memory that the machine has.
    pub(crate) is_machine: bool,
}

/// By how much the master's clock was ahead of a rank's, when the rank's showed `at_s`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Offset {
    pub(crate) at_s: f64,
    pub(crate) least_s: f64,
    pub(crate) most_s: f64,
}

impl Offset {
    pub(crate) fn middle_s(&self) -> f64 {
        (self.least_s + self.most_s) / 2.0
    }
}
