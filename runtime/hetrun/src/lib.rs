//! Runs one sum, `out[j] = Σ_i f(in[i], j)`, on every CPU core and GPU of an MPI job.
//!
//! There are two ways to use it:
//!
//! - **Inside a program of your own.** Open a [`Runtime`] on a communicator, and give it a [`Sum`]
//!   with a closure or with C source. The program keeps its `main`, its MPI and its signals. See `docs/library.md`.
//! - **As the program.** Implement [`App`] and hand it to [`main`]. The program then takes all the run
//!   options, and its workers are processes, so that it survives crashes, hangs and GPU faults. See
//!   `docs/apps.md`.

mod array;
mod call;
mod callback;
mod chunk;
mod input;
mod runtime;
mod sum;
mod totals;

pub use array::Array;
#[doc(hidden)]
pub use call::context::CallContext;
#[doc(hidden)]
pub use call::resident::Registration;
pub use chunk::{Chunk, Real, Terms, Value};
#[doc(hidden)]
pub use hetrun_core::ItemCosts;
pub use hetrun_core::{Error, ErrorKind, Reduction};
#[doc(hidden)]
pub use hetrun_device::Arithmetic;
pub use hetrun_device::{
    Argument, Blueprint, Format, GpuKernel, Kernel, Launch, LayerGuard, Matrix, Model, Optimiser,
    Pass, Precision, Room, Saved, SlowTier, Tensor, Tile, Weights, cached, layered,
};
pub use hetrun_engine::job::app::App;
pub use hetrun_engine::job::description::Job;
#[doc(hidden)]
pub use hetrun_engine::job::extents::{Extent, Extents};
pub use hetrun_engine::job::options::RunOptions;
pub use hetrun_engine::job::output_file::OutputFile;
pub use hetrun_engine::job::round::{Round, RoundResult, SavedRound};
pub use hetrun_engine::job::store::Store;
#[doc(hidden)]
pub use hetrun_engine::job::watch::file_and_part;
#[doc(hidden)]
pub use hetrun_engine::os::cancel::cancellation_point;
#[doc(hidden)]
pub use hetrun_engine::os::halt::defect;
#[doc(hidden)]
pub use hetrun_engine::os::spool::{cannot_spool, spool_file};
pub use hetrun_engine::session::{Session, main};
#[doc(hidden)]
pub use hetrun_engine::worker::sources::serve_if_worker;
pub use input::Input;
/// The MPI bindings whose communicators [`Runtime::on`] takes.
pub use mpi;
pub use runtime::Runtime;
pub use sum::Sum;
pub use totals::Totals;
