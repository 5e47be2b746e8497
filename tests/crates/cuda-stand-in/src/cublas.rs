//! cuBLAS's single-precision product, as its manual defines it. A handle is a box with its stream.

#![allow(non_snake_case)]

use crate::api::{Out, check, export, in_context, put};
use crate::context::Work;
use crate::memory::Memory;
use crate::status::{Outcome, Status};
use crate::streams::DEFAULT;

/// A matrix that is stored by columns, and its sizes after any transposing.
#[derive(Clone, Copy)]
struct Operand {
    address: u64,
    sizes: [usize; 2],
    pitch: usize,
    is_transposed: bool,
}

impl Operand {
    fn new(address: u64, operation: i32, [rows, columns, pitch]: [i32; 3]) -> Outcome<Self> {
        let stored_rows = if operation == 0 { rows } else { columns };
        check((0..=1).contains(&operation) && rows > 0 && columns > 0 && pitch >= stored_rows)?;
        let sizes = [rows as usize, columns as usize];
        Ok(Self { address, sizes, pitch: pitch as usize, is_transposed: operation == 1 })
    }

    fn place(self, row: usize, column: usize) -> usize {
        if self.is_transposed { column + row * self.pitch } else { row + column * self.pitch }
    }

    fn bytes(self, memory: &mut Memory) -> Outcome<&mut [[u8; 4]]> {
        let values = self.place(self.sizes[0] - 1, self.sizes[1] - 1) + 1;
        Ok(memory.range(self.address, 4 * values)?.as_chunks_mut().0)
    }
}

/// `c = alpha a b + beta c`.
pub struct Product {
    operands: [Operand; 3],
    alpha: f32,
    beta: f32,
}

impl Product {
    pub fn run(&self, memory: &mut Memory) -> Outcome {
        let [a, b, c] = self.operands;
        let (left, right) = (a.bytes(memory)?.to_vec(), b.bytes(memory)?.to_vec());
        let (result, value) = (c.bytes(memory)?, f32::from_ne_bytes);
        for (i, j) in (0..c.sizes[0]).flat_map(|i| (0..c.sizes[1]).map(move |j| (i, j))) {
            let term = |k| value(left[a.place(i, k)]) * value(right[b.place(k, j)]);
            let (sum, own) = ((0..a.sizes[1]).map(term).sum::<f32>(), &mut result[c.place(i, j)]);
            let kept = if self.beta == 0.0 { 0.0 } else { self.beta * value(*own) };
            *own = (self.alpha * sum + kept).to_ne_bytes();
        }
        Ok(())
    }
}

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
            Operand::new(a, a_operation, [m, k, a_pitch])?,
            Operand::new(b, b_operation, [k, n, b_pitch])?,
            Operand::new(c, 0, [m, n, c_pitch])?,
        ];
        in_context(|call| {
            call.log(format_args!("cublasSgemm stream={stream} m={m} n={n} k={k}"));
            call.context.streams.push(stream, Work::Product(Product { operands, alpha, beta })).map(drop)
        })
    }
}
