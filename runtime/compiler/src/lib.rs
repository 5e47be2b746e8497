//! Turns a term's C source into loops for the CPU, CUDA and OpenCL. `docs/kernel-language.md`
//! describes the language.
//!
//! A kernel takes four steps, which may be in several processes:
//!
//! 1. [`check`] judges a [`Request`] and its rows, once, and gives a [`Program`]. That is plain
//!    data, which can be compared, and sent to other processes.
//! 2. [`Program::bind`] readies the values that may change from sum to sum, as plain data too.
//! 3. [`Program::load`] generates the code. A worker keeps the [`Loaded`] program between sums.
//! 4. [`Loaded::kernel`] joins it to rows and values, at no cost, and gives what a device computes with.
//!
//! Only the kernel of the last step runs the user's code in the calling process.
//!
//! ```
//! use hetrun_compiler::{Request, Rows, check};
//! use hetrun_device::{Identity, Kernel, Tile};
//!
//! let request = Request {
//!     name: "powers.c".into(),
//!     text: "real term(const real *item, long j) { return W * pow(item[0], j); }".into(),
//!     parameters: vec!["W=0.5".parse()?],
//!     outputs: Some(3),
//!     items: Rows { name: "the input".into(), count: 2, columns: 1 },
//!     ..Request::default()
//! };
//! let items: &[u8] = bytemuck::cast_slice(&[2.0, 4.0_f64]);
//! let program = check(&request, items, &[])?.program;
//! let constants = program.bind(&request.run_time, [("the input", items), ("", &[])])?.constants;
//! let loaded = program.load()?;
//! let kernel = loaded.kernel([items, &[], &constants], [Identity::ONLY; 2])?;
//! let mut sums = [0.0; 3];
//! kernel.prepare_cpu()?;
//! kernel.add(0..2, &mut Tile::new(0, &mut sums));
//! assert_eq!(sums, [1.0, 3.0, 10.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`GpuFunction`] is source in the library's dialect for GPUs alone. It has loops of its own.
//!
//! This crate is internal to hetrun and may change in any release.

mod caller;
mod cc;
mod cells;
mod check;
mod constants;
mod cpu;
mod form;
mod generate;
mod gpu;
mod integers;
mod interrupt;
mod loaded;
mod math;
mod names;
mod native;
mod operands;
mod outcome;
mod parameter;
mod passing;
mod precision;
mod program;
mod reducer;
mod request;
mod run_time;
mod scratch;
mod source;
mod table;
mod trial;

pub use caller::Caller;
pub use check::{Checked, check, check_mapped, check_source, has_output_for_each_target};
pub use constants::Bound;
pub use gpu::GpuFunction;
pub use interrupt::interruptible;
pub use loaded::Loaded;
pub use outcome::Outcome;
pub use parameter::Parameter;
pub use precision::Precision;
pub use program::Program;
pub use request::Request;
pub use run_time::{Array, RunTime, Setting};
pub use source::SOURCE_BYTES_MAX;
pub use table::{COLUMNS_MAX, Rows};
