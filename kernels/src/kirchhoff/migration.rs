//! The tables and the traces that the CPU and GPU kernels share.

use super::floors::Floors;
use super::operator::Operator;
use super::traces::Traces;
use crate::simd::Isa;

/// What a worker computes with.
pub struct Migration<'a> {
    pub isa: Isa,
    pub operator: Operator,
    pub traces: Traces<'a>,
    pub floors: Floors,
    pub gpu_tables: Vec<f32>,
}
