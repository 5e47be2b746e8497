//! The single-precision matrix product, as cuBLAS's manual defines it.

use crate::memory::Memory;
use crate::status::{Outcome, check};

/// A matrix that is stored by columns, and its sizes after any transposing.
#[derive(Clone, Copy)]
pub struct Operand {
    address: u64,
    sizes: [usize; 2],
    pitch: usize,
    is_transposed: bool,
}

impl Operand {
    pub fn new(address: u64, operation: i32, rows: i32, columns: i32, pitch: i32) -> Outcome<Self> {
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
    pub operands: [Operand; 3],
    pub alpha: f32,
    pub beta: f32,
    /// Whether the values of `a` and `b` are rounded as tensor cores round them.
    pub is_tf32: bool,
}

/// The nearest number with 10 bits after the point, of two the one further from zero.
fn to_tf32(value: f32) -> f32 {
    if value.is_nan() { value } else { f32::from_bits((value.to_bits() + 0x1000) & !0x1fff) }
}

impl Product {
    pub fn run(&self, memory: &mut Memory) -> Outcome {
        let [a, b, c] = self.operands;
        let value = f32::from_ne_bytes;
        let mut factors = |operand: Operand| -> Outcome<Vec<f32>> {
            let all = operand.bytes(memory)?.iter().map(|bytes| value(*bytes));
            Ok(all.map(|own| if self.is_tf32 { to_tf32(own) } else { own }).collect())
        };
        let (left, right) = (factors(a)?, factors(b)?);
        let result = c.bytes(memory)?;
        for (i, j) in (0..c.sizes[0]).flat_map(|i| (0..c.sizes[1]).map(move |j| (i, j))) {
            let term = |k| left[a.place(i, k)] * right[b.place(k, j)];
            let (sum, own) = ((0..a.sizes[1]).map(term).sum::<f32>(), &mut result[c.place(i, j)]);
            let kept = if self.beta == 0.0 { 0.0 } else { self.beta * value(*own) };
            *own = (self.alpha * sum + kept).to_ne_bytes();
        }
        Ok(())
    }
}
