//! The exported entry points of cuBLAS. A handle is a box with its stream.

#![allow(non_snake_case)]

use crate::api::{Out, export, in_context, put};
use crate::context::Work;
use crate::gemm::{Operand, Product};
use crate::status::{Outcome, Status, check};
use crate::streams::DEFAULT;

export! {
    fn cublasCreate_v2(out: Out<Option<Box<usize>>>) {
        in_context(|_| put(out, Some(Box::new(DEFAULT))))
    }
    fn cublasDestroy_v2(handle: Option<Box<usize>>) {
        check(handle.is_some())
    }
    fn cublasSetStream_v2(handle: Out<usize>, stream: usize) {
        put(handle, stream)
    }
    fn cublasSgemm_v2(
        handle: Option<&usize>, a_operation: i32, b_operation: i32, m: i32, n: i32, k: i32,
        alpha: Option<&f32>, a: u64, a_pitch: i32, b: u64, b_pitch: i32,
        beta: Option<&f32>, c: u64, c_pitch: i32,
    ) {
        let (Some(&stream), Some(&alpha), Some(&beta)) = (handle, alpha, beta) else {
            return Err(Status::InvalidValue);
        };
        let operands = [
            Operand::new(a, a_operation, m, k, a_pitch)?,
            Operand::new(b, b_operation, k, n, b_pitch)?,
            Operand::new(c, 0, m, n, c_pitch)?,
        ];
        in_context(|call| {
            call.log(format_args!("cublasSgemm stream={stream} m={m} n={n} k={k}"));
            call.context.streams.push(stream, Work::Product(Product { operands, alpha, beta })).map(drop)
        })
    }
}
