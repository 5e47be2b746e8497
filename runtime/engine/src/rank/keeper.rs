//! An agent's part while its GPU keeps a job's store.

use hetrun_core::{DeviceId, UnitSet};
use hetrun_device::{Handed, Keep, Receipt};

use crate::protocol::{Comm, Up};
use crate::worker::local_output::LocalOutput;

/// How far the store has come that a stopping job has asked for.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum LastReturn {
    #[default]
    Unasked,
    Awaited,
    /// It has come, or cannot.
    Over,
}

#[derive(Default)]
pub(super) struct Keeper {
    /// For the current round.
    pub(super) order: Option<Keep>,
    /// That of the hand-over which is about to be committed, and whether the store has come with it.
    pub(super) receipt: Option<(Receipt, bool)>,
    pub(super) last_return: LastReturn,
    /// Whether the worker is to be replaced for its memory, once it has given up the store.
    pub(super) awaits_renewal: bool,
}

impl Keeper {
    /// Commits `units` in this `round` of a job with a store, and tells the master where their sums are.
    pub(super) fn commit(
        &mut self,
        device: DeviceId,
        round: u32,
        units: UnitSet,
        output: &mut LocalOutput,
        comm: &mut Comm,
    ) {
        let receipt = self.receipt.take();
        match receipt.as_ref().map(|(receipt, _)| &receipt.handed) {
            Some(Handed::Nothing | Handed::Summary(_)) => output.count(units),
            None | Some(Handed::Sums | Handed::KeptSums) => {
                output.commit(units);
                output.address().into_iter().for_each(|at| comm.send_up(Up::Committed(device, at)));
            }
        }
        if let Some((receipt, has_store)) = receipt {
            comm.send_up(Up::Receipt(device, receipt));
            if has_store {
                comm.send_up(Up::Returned(round, output.store_address()));
            }
        }
    }
}
