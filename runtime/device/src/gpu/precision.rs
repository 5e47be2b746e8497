//! How exactly a GPU multiplies matrices.

use hetrun_core::Error;

/// The precision of the factors in [`Pass::multiply`](crate::Pass::multiply). Sums are always in `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// IEEE single precision.
    #[default]
    F32,
    /// An NVIDIA GPU rounds the factors to 11 significant bits, for its tensor cores. A CPU keeps to
    /// `f32`. A GPU that lacks TF32 is left out, and so is any GPU under `--reproducible`.
    Tf32,
}

/// With these variables, cuBLAS would choose another precision than the one that it is asked for.
pub const PRECISION_VARIABLES: [&str; 2] =
    ["NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION"];

pub(crate) fn lacks_tf32(cause: &str) -> Error {
    Error::unsupported(format!("the GPU cannot compute in tf32: {cause}; use f32 on this GPU"))
}
