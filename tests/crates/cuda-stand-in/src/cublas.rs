//! The exported entry points of cuBLAS. A handle is a box with its settings.

#![allow(non_snake_case)]

use crate::api::{Out, export, in_context, put};
use crate::context::Work;
use crate::gemm::{Operand, Product};
use crate::status::{Outcome, Status, check};
use crate::streams::DEFAULT;

/// `CUBLAS_DEFAULT_MATH` and `CUBLAS_TF32_TENSOR_OP_MATH`.
const DEFAULT_MATH: i32 = 0;
const TF32_MATH: i32 = 3;

pub struct Handle {
    stream: usize,
    is_tf32: bool,
}

export! {
    fn cublasCreate_v2(out: Out<Option<Box<Handle>>>) {
        in_context(|_| put(out, Some(Box::new(Handle { stream: DEFAULT, is_tf32: false }))))
    }
    fn cublasDestroy_v2(handle: Option<Box<Handle>>) {
        check(handle.is_some())
    }
    fn cublasSetStream_v2(handle: Option<&mut Handle>, stream: usize) {
        handle.map(|handle| handle.stream = stream).ok_or(Status::InvalidValue)
    }
    fn cublasSetMathMode(handle: Option<&mut Handle>, mode: i32) {
        check([DEFAULT_MATH, TF32_MATH].contains(&mode))?;
        handle.map(|handle| handle.is_tf32 = mode == TF32_MATH).ok_or(Status::InvalidValue)
    }
    fn cublasSgemm_v2(
        handle: Option<&Handle>, a_operation: i32, b_operation: i32, m: i32, n: i32, k: i32,
        alpha: Option<&f32>, a: u64, a_pitch: i32, b: u64, b_pitch: i32,
        beta: Option<&f32>, c: u64, c_pitch: i32,
    ) {
        let (Some(&Handle { stream, is_tf32 }), Some(&alpha), Some(&beta)) = (handle, alpha, beta) else {
            return Err(Status::InvalidValue);
        };
        let operands = [
            Operand::new(a, a_operation, m, k, a_pitch)?,
            Operand::new(b, b_operation, k, n, b_pitch)?,
            Operand::new(c, 0, m, n, c_pitch)?,
        ];
        let is_tf32 = std::env::var("NVIDIA_TF32_OVERRIDE").map_or(is_tf32, |value| value != "0");
        in_context(|call| {
            let is_tf32 = is_tf32 && call.settings.capability >= 80;
            call.log(format_args!("cublasSgemm stream={stream} m={m} n={n} k={k} tf32={is_tf32}"));
            let product = Product { operands, alpha, beta, is_tf32 };
            call.context.streams.push(stream, Work::Product(product)).map(drop)
        })
    }
}
