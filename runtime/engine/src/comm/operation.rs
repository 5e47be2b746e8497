//! A [`Join`] as MPI's type and operation.

use std::ffi::{c_int, c_void};

use hetrun_core::Join;
use mpi::collective::{SystemOperation, UnsafeUserOperation};
use mpi::datatype::UserDatatype;
use mpi::ffi::{self, MPI_Datatype, MPI_Op};
use mpi::traits::{AsRaw, Equivalence};

/// Call this on stored values before MPI joins them, and again afterwards. Some MPIs compare
/// unsigned numbers as if they were signed, so a maximum is taken of signed ones in the same order.
pub(super) fn toggle_order(values: &mut [f64], join: Join) {
    if join == Join::MaxBits {
        values.iter_mut().for_each(|value| *value = f64::from_bits(value.to_bits() ^ 1 << 63));
    }
}

/// Joins records, after [`toggle_order`]. It must outlive the reduction that uses it.
pub(super) struct Operation {
    pub(super) record: MPI_Datatype,
    pub(super) handle: MPI_Op,
    /// Those two, where they are not MPI's own.
    _made: Option<(UserDatatype, UnsafeUserOperation)>,
}

impl Operation {
    pub(super) fn of(join: Join) -> Self {
        let (record, operation) = match join {
            Join::AddFloats => (f64::equivalent_datatype(), SystemOperation::sum()),
            Join::AddBits => (u64::equivalent_datatype(), SystemOperation::sum()),
            Join::MaxBits => (i64::equivalent_datatype(), SystemOperation::max()),
            Join::Best(_) => return Self::for_records(join, join_records::<true>),
            Join::Shifted(_) => return Self::for_records(join, join_records::<false>),
        };
        Self { record: record.as_raw(), handle: operation.as_raw(), _made: None }
    }

    fn for_records(join: Join, function: mpi::collective::UnsafeUserFunction) -> Self {
        let record = UserDatatype::contiguous(join.width() as i32, &u64::equivalent_datatype());
        // SAFETY: the function is only ever used with this type, and does not unwind.
        let operation = unsafe { UnsafeUserOperation::commutative(function) };
        Self {
            record: record.as_raw(),
            handle: operation.as_raw(),
            _made: Some((record, operation)),
        }
    }
}

/// # Safety
///
/// Only MPI may call this, with `count` records of the type that [`Operation::for_records`] made.
unsafe extern "C" fn join_records<const IS_BEST: bool>(
    from: *mut c_void,
    to: *mut c_void,
    count: *mut c_int,
    record: *mut MPI_Datatype,
) {
    // SAFETY: both buffers hold that many bytes, and do not overlap. MPI's own need not be aligned.
    let (record_bytes, from, to) = unsafe {
        let mut record_bytes = 0;
        ffi::MPI_Type_size(*record, &raw mut record_bytes);
        let bytes = *count as usize * record_bytes as usize;
        let from: &[u8] = std::slice::from_raw_parts(from.cast(), bytes);
        (record_bytes as usize, from, std::slice::from_raw_parts_mut(to.cast::<u8>(), bytes))
    };
    let width = record_bytes / size_of::<f64>();
    let join = if IS_BEST { Join::Best(width / 2) } else { Join::Shifted(width) };
    let mut sums: Vec<f64> = bytemuck::pod_collect_to_vec(to);
    join.apply(&mut sums, &bytemuck::pod_collect_to_vec(from));
    to.copy_from_slice(bytemuck::cast_slice(&sums));
}
