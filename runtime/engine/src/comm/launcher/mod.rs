//! The `mpirun` or `srun` that started this process.

mod binding;
mod current;
pub mod table;

pub use self::binding::{binder, sees_no_cpu_list, settle_binding};
pub use self::current::*;
