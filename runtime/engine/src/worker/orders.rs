//! What a rank and its worker say to each other.

use hetrun_core::timeline::{Activity, Span};
use hetrun_core::{Compute, Error, Layout, Unfinished};
use hetrun_device::{DeviceSpec, DriverScope, Inventory, Keep, Receipt};
use serde::{Deserialize, Serialize};

use super::local_output::PartialSlots;
use super::part::Part;
use super::source_kernel::KernelInfo;
use crate::job::options::SumOptions;
use crate::os::shared_buffer::BufferInfo;

/// A compiler's log is cut to this, so that it fits one message.
const CAUSE_CHARS_MAX: usize = 8000;

/// Set in a child, to the process ID of its rank.
pub(crate) const PARENT_VARIABLE: &str = "HETRUN_WORKER_OF";

/// From a rank to its child, which answers each with one [`Reply`] unless it says otherwise here.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// List the GPUs. [`Reply::SlowDrivers`] may come before the answer.
    Probe { scope: DriverScope, needs_compiler: bool },
    /// Make a context on this device's GPU, for a start that is to follow. Not answered.
    Open(Box<DeviceSpec>),
    /// Open the device for an app's kernel. A file for each of these extents, the rest of the input,
    /// the worker's status and any store come with this. The first round follows, and one answer
    /// serves for both.
    Start(Box<DeviceSpec>, Vec<std::ops::Range<usize>>),
    /// Open the device for one kernel after another. The worker's status comes with this. Not answered.
    StartLasting(Box<DeviceSpec>, SumOptions),
    /// From now on, compute with this kernel, whose files come with it. Not answered.
    Load(KernelInfo),
    /// Compute this at once, into the buffer that comes with it.
    Part(Box<Part>, BufferInfo),
    /// The sum is over, so free the memory that it took. Not answered.
    Rest,
    /// Begin a round, whose state and sums come with this. Only the first of a sum is answered.
    Round(Layout, Option<Keep>),
    /// Add some units to the partial. With slots, begin a new partial there.
    Compute(Compute, Option<PartialSlots>),
    /// Complete the partial in its target slot.
    HandOver,
    /// Put the store that the GPU keeps, which is that of this round, where the master finds it.
    ReturnStore(u32),
    /// The command that started this child takes over its socket, and has messages of its own.
    Tool,
}

/// From a child to its rank.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Inventory(Inventory),
    /// The drivers have not listed their GPUs at once.
    SlowDrivers,
    Done,
    /// The same for an order in a round: what is left of it, and under `--trace` its chunks and copies.
    Worked(Unfinished, Vec<(Activity, Span)>),
    /// The same for the hand-over of a GPU that has room for the job's store, which it may have returned.
    Receipt {
        receipt: Receipt,
        has_store: bool,
        journal: Vec<(Activity, Span)>,
    },
    /// The round whose store it has returned, unless it has none.
    Store(Option<u32>),
    /// A message of the command that has taken over the socket.
    Tool(Vec<u8>),
    /// The child's last words.
    Failed(Error),
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        let short: String = error.to_string().chars().take(CAUSE_CHARS_MAX).collect();
        Self::Failed(Error::new(error.kind(), short))
    }
}
