//! Runs one sum, `out[j] = Σ_i f(in[i], j)`, on every CPU core and GPU of an MPI job.
//!
//! There are two ways to use it:
//!
//! - **Inside a program of your own.** Open a [`Runtime`] on a communicator, and give it a [`Sum`]
//!   with a closure. The program keeps its `main`, its MPI and its signals. See `docs/library.md`.
//! - **As the program.** Implement [`App`] and hand it to [`main`]. The program then takes all the run
//!   options, and its workers are processes, so that it survives crashes, hangs and GPU faults. See
//!   `docs/apps.md`.

mod app;
mod batch;
mod capture;
mod checkpoint;
mod clock;
mod comm;
mod crew;
mod error;
mod exec;
mod footprint;
mod guest;
mod history;
mod input;
mod launch;
mod local_output;
mod master;
mod offload_options;
mod options;
mod output_file;
mod plan;
mod random;
mod rank;
mod reduce;
mod round;
mod session;
mod shared;
mod signals;
mod store;
mod survey;
mod trace;
mod view;
mod watch;
mod worker;

pub use app::{App, Job};
#[doc(hidden)]
pub use batch::PbsOptions;
pub use error::Error;
#[doc(hidden)]
pub use exec::ExecOptions;
pub use guest::{Chunk, Input, Runtime, Sum, Terms, Totals, Value};
pub use hetrun_core::{ErrorKind, Reduction};
#[doc(hidden)]
pub use hetrun_device::Arithmetic;
pub use hetrun_device::{
    Argument, Blueprint, Format, GpuKernel, Kernel, Launch, LayerGuard, Matrix, Model, Pass, Saved,
    SlowTier, Tensor, Tile, Weights, cached, layered,
};
#[doc(hidden)]
pub use launch::LaunchOptions;
/// The MPI bindings whose communicators [`Runtime::on`] takes.
pub use mpi;
pub use options::RunOptions;
pub use output_file::OutputFile;
#[doc(hidden)]
pub use plan::PlanOptions;
pub use round::{Round, RoundResult, SavedRound};
#[doc(hidden)]
pub use session::main_with_tools;
pub use session::{Session, main};
pub use store::Store;
#[doc(hidden)]
pub use view::page::PageOptions;
