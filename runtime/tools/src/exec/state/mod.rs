//! The state that workers save through `hetrun.torch.Checkpoint`. To hetrun it is named bytes.
//!
//! A *copy* is the state of all workers at one step. Each worker's part lies in one of two `slots`
//! of memory, which its rank owns and which therefore outlive the worker. On each rank a `holder`
//! answers the worker, and writes its part to the `folder`. On the master the `keeper` decides when.
//!
//! **All workers copy at the same step.** A worker asks its holder after every step, and usually
//! hears at once to go on. When a copy is due:
//!
//! 1. The keeper has every holder stop answering, and tell the last step that it has let pass.
//! 2. The keeper orders the copy for the first step after the highest of those.
//!
//! No worker has passed that step. The holders answer for the workers in 1, so a worker that is
//! held never waits for one that needs it in a collective.
//!
//! **One whole copy always stays.** A new copy goes to the slots that the *kept* copy does not use.
//! That is the copy that is being written to disk, or else the latest whole one. So a worker that
//! dies in mid-copy spoils nothing, and a slow disk never makes a worker wait.

pub(super) mod folder;
pub(super) mod holder;
pub(super) mod keeper;
pub(super) mod messages;
mod slots;
mod writes;
