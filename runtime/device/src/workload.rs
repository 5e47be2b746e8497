//! What a worker computes, paired with the kind of device that can compute it.

use std::ops::Range;

use hetrun_core::{Chunk, Error, Layout};

use crate::offload::device::LayerDevice;
use crate::offload::keeping::Receipt;
use crate::offload::model::Model;
use crate::partial::Partial;
use crate::progress::Progress;
use crate::sum::cpu::queue::Queue;
use crate::sum::device::Device;
use crate::sum::kernel::Kernel;

/// A kernel or a model, on its device. The methods are those of [`Device`].
pub enum Workload<'a> {
    /// A kernel, on a CPU or a GPU.
    Sum(&'a mut dyn Kernel, &'a mut dyn Device),
    /// A model, on the device that was opened for its weights.
    Model(&'a mut dyn Model, &'a mut LayerDevice),
}

impl Workload<'_> {
    /// Gives a round's `state` to the kernel or model, and gets the device ready for that round.
    pub fn begin(&mut self, state: &[u8], layout: Layout) -> Result<(), Error> {
        match self {
            Self::Sum(kernel, device) => {
                kernel.start_round(state).map_err(Error::failure)?;
                device.begin(*kernel, layout)
            }
            Self::Model(model, device) => {
                model.start_round(state).map_err(Error::failure)?;
                device.begin(*model, state, layout)
            }
        }
    }

    /// As [`Device::add_ahead`].
    pub fn add(
        &mut self,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<Chunk, Error> {
        match self {
            Self::Sum(kernel, device) => device.add_ahead(*kernel, chunk, partial, progress),
            Self::Model(model, device) => {
                device.add(*model, chunk, partial, progress).map(|()| chunk.clone())
            }
        }
    }

    /// As [`Device::items_under_way`].
    pub fn items_under_way(&self) -> Option<Range<usize>> {
        let Self::Sum(_, device) = self else { return None };
        device.items_under_way()
    }

    /// As [`Device::finish`].
    pub fn finish(&mut self, partial: &mut Partial<'_>, progress: &Progress) -> Result<(), Error> {
        let Self::Sum(kernel, device) = self else { return Ok(()) };
        device.finish(*kernel, partial, progress)
    }

    /// Whether this round's items go through a [`Queue`], and not through [`Self::add`].
    pub fn is_queued(&self) -> bool {
        matches!(self, Self::Sum(_, device) if device.queue_pool().is_some())
    }

    /// Gives `serve` the queue of such a round.
    pub fn with_queue<T>(
        &self,
        layout: Layout,
        is_first_round: bool,
        progress: &Progress,
        serve: impl FnOnce(&Queue<'_, '_>) -> T,
    ) -> T {
        let Self::Sum(kernel, device) = self else { unreachable!("a model has no queue") };
        let pool = device.queue_pool().expect("the round is queued");
        Queue::open(pool, &**kernel, layout, is_first_round, progress, serve)
    }

    /// As [`Device::cuts_chunks`].
    pub fn cuts_chunks(&self) -> bool {
        matches!(self, Self::Sum(_, device) if device.cuts_chunks())
    }

    /// As [`Device::finish_and_hand_over`]. A GPU that could keep a job's store says what it has handed over.
    pub fn hand_over(
        &mut self,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<Option<Receipt>, Error> {
        match self {
            Self::Sum(kernel, device) => {
                device.finish_and_hand_over(*kernel, partial, progress).map(|()| None)
            }
            Self::Model(_, device) => device.hand_over(partial),
        }
    }

    /// As [`Device::discard`].
    pub fn discard(&mut self) {
        match self {
            Self::Sum(_, device) => device.discard(),
            Self::Model(_, device) => device.discard(),
        }
    }

    /// The device, if this is a model.
    pub fn layers(&mut self) -> Option<&mut LayerDevice> {
        if let Self::Model(_, device) = self { Some(device) } else { None }
    }

    /// As [`Device::on_each_thread`].
    pub fn on_each_thread(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        match self {
            Self::Sum(_, device) => device.on_each_thread(work),
            Self::Model(_, device) => device.on_each_thread(work),
        }
    }
}
