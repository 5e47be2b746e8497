//! What an app gives a device to compute with.

use std::borrow::Cow;
use std::ops::Range;

use super::tile::Tile;
use crate::gpu::arithmetic::Arithmetic;
use crate::gpu::launch::Launch;
use crate::offload::model::Model;

/// Computes the terms of a job's sum.
pub trait Kernel: Sync {
    /// Adds the terms of `items` to each output of `tile`, on the calling thread.
    ///
    /// In a reproducible job `items` starts at a multiple of the job's block. Call [`Tile::add`]
    /// with the sum of each block, computed in a way that depends on nothing but the block and
    /// the output.
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>);

    /// The same sum for GPUs, if the app has one.
    fn gpu(&self) -> Option<&dyn GpuKernel> {
        None
    }

    /// Does what only a CPU device needs, such as compiling, before each of its rounds. After an
    /// error the device is left out of the job.
    fn prepare_cpu(&self) -> Result<(), String> {
        Ok(())
    }

    /// Takes in a round's state, before any of its terms. A worker may miss rounds, and a new one
    /// begins with the current round. `state` has no particular alignment.
    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        let _ = state;
        Ok(())
    }

    /// The model that [`layered`](crate::layered) has wrapped, which a worker runs in place of this.
    #[doc(hidden)]
    fn as_model(&mut self) -> Option<&mut dyn Model> {
        None
    }
}

/// Tells a GPU whether it may hold an array already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Arrays with the same number take each other's place on the device.
    pub id: u64,
    /// What is known of its bytes.
    pub contents: Contents,
}

/// How a GPU knows that its copy of an array is still right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// The bytes never change.
    Fixed,
    /// The bytes are the same while this number is. After a change they are compared by their hashes.
    Version(u64),
    /// They are compared by their hashes in every round.
    Unknown,
}

impl Identity {
    /// The table of a job, whose workers see no other.
    pub const ONLY: Self = Self { id: 0, contents: Contents::Fixed };
}

/// Computes the terms of a job's sum on a GPU, from one source for CUDA and OpenCL.
///
/// `docs/gpu-kernels.md` gives the entry point's signature and the macros that the source may use.
pub trait GpuKernel {
    /// The source text, which defines `KERNEL void add_items(...)`. It is asked for in each round,
    /// and compiled if it has changed.
    fn source(&self) -> String;

    /// The bytes behind the kernel's `params` argument. Each round uploads those that have changed.
    fn params(&self) -> &[u8] {
        &[]
    }

    /// The bytes behind the kernel's `items` argument.
    fn items(&self, items: Range<usize>) -> &[u8] {
        let _ = items;
        &[]
    }

    /// In place of [`Self::items`], for bytes that must be converted first.
    fn pack(&self, items: Range<usize>) -> Cow<'_, [u8]> {
        self.items(items).into()
    }

    /// The size of an item, if the items may stay in device memory from one round to the next.
    ///
    /// This promises that [`Self::pack`] gives so many bytes for each item, and the same bytes in
    /// every round. Several threads then call it, for any items. The kernel must not write to its
    /// `items`, which are aligned only as their size allows.
    fn resident_item_bytes(&self) -> Option<usize> {
        None
    }

    /// The threads that cover this many outputs.
    fn launch(&self, outputs: usize) -> Launch;

    /// Whether no later round has these items, so that they stay only for further tiles of the output.
    #[doc(hidden)]
    fn has_one_round(&self) -> bool {
        false
    }

    /// Bytes that follow [`Self::params`] in the same buffer, and change apart from them.
    #[doc(hidden)]
    fn targets(&self) -> &[u8] {
        &[]
    }

    /// Which arrays the items and the targets are. A device that serves several kernels needs this.
    #[doc(hidden)]
    fn identities(&self) -> [Identity; 2] {
        [Identity::ONLY; 2]
    }

    /// The size of an item after the source's `prepare_items`, if it has that function:
    ///
    /// ```c
    /// KERNEL void prepare_items(GLOBAL Prepared *prepared, GLOBAL const Params *params,
    ///                           GLOBAL const Item *items, i64 item_count)
    /// ```
    ///
    /// It runs before each launch, which then gets `prepared` as its items.
    #[doc(hidden)]
    fn prepared_item_bytes(&self) -> Option<usize> {
        None
    }

    /// The threads that prepare so many items.
    #[doc(hidden)]
    fn preparing_launch(&self, items: usize) -> Launch {
        Launch::covering(items)
    }

    /// The function of the source that suits this many outputs.
    #[doc(hidden)]
    fn entry(&self, outputs: usize) -> &'static str {
        let _ = outputs;
        "add_items"
    }

    /// The items that are worth a copy of this many outputs, if that is not a block. It is below 1
    /// where several copies can share an item.
    #[doc(hidden)]
    fn copy_items(&self, outputs: usize) -> Option<f64> {
        let _ = outputs;
        None
    }

    /// What the compiler may do to the source's floating-point operations.
    #[doc(hidden)]
    fn arithmetic(&self) -> Arithmetic {
        Arithmetic::Strict
    }

    /// Whether the kernel's item outputs follow a `u64` of zero, which it changes to fail the job.
    #[doc(hidden)]
    fn may_fail(&self) -> bool {
        false
    }

    /// The cause that the kernel means by that `word`.
    #[doc(hidden)]
    fn failure(&self, word: u64) -> String {
        format!("the GPU kernel has failed with the code {word}")
    }
}
