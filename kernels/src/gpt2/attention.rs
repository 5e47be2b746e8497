//! Causal attention on a CPU. A thread takes one head of one window, in bands of queries.

use rayon::prelude::*;

use super::config::Sizes;
use super::cpu::{exp, largest, sum_of, wide};

/// A band sees only the keys up to its last query, which halves the work of a long window.
const BAND_ROWS: usize = 48;

/// What the products of queries and keys are multiplied by.
pub fn scale(head: usize) -> f32 {
    (head as f32).sqrt().recip()
}

/// A matrix within a slice.
#[derive(Clone, Copy)]
struct View<'a> {
    values: &'a [f32],
    sizes: [usize; 2],
    strides: [usize; 2],
}

impl<'a> View<'a> {
    fn new(values: &'a [f32], sizes: [usize; 2], pitch: usize) -> Self {
        Self { values: &values[..(sizes[0] - 1) * pitch + sizes[1]], sizes, strides: [pitch, 1] }
    }

    fn rows(self, start: usize, end: usize) -> Self {
        Self::new(
            &self.values[start * self.strides[0]..],
            [end - start, self.sizes[1]],
            self.strides[0],
        )
    }

    fn transposed(self) -> Self {
        let (Self { sizes: [rows, columns], .. }, [down, along]) = (self, self.strides);
        Self { sizes: [columns, rows], strides: [along, down], ..self }
    }
}

/// Sets the start of `result` to `factor × left × right`, or adds that.
fn multiply(result: &mut [f32], adds: bool, factor: f32, left: View<'_>, right: View<'_>) {
    let ([m, k], n) = (left.sizes, right.sizes[1]);
    assert!(k == right.sizes[0] && m * n <= result.len());
    let ([a_down, a_along], [b_down, b_along]) =
        (left.strides.map(|it| it as isize), right.strides.map(|it| it as isize));
    // SAFETY: a view's slice holds all of its matrix, and the result has just been found long enough.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            m, n, k, result.as_mut_ptr(), 1, n as isize, adds, left.values.as_ptr(), a_along, a_down,
            right.values.as_ptr(), b_along, b_down, 1.0, factor, false, false, false, gemm::Parallelism::None,
        );
    };
}

/// One head of one window.
struct AttentionHead<'a> {
    queries: View<'a>,
    keys: View<'a>,
    values: View<'a>,
    /// Where it starts in a tensor with one width of columns.
    start: usize,
}

impl AttentionHead<'_> {
    /// Calls `work` with each band's first and last row, and its weights of the keys up to there.
    fn for_each_band(&self, mut work: impl FnMut(usize, usize, &[f32])) {
        let [rows, size] = self.queries.sizes;
        let mut weights = vec![0.0; BAND_ROWS.min(rows) * rows];
        for start in (0..rows).step_by(BAND_ROWS) {
            let end = rows.min(start + BAND_ROWS);
            let weights = &mut weights[..(end - start) * end];
            multiply(
                weights,
                false,
                scale(size),
                self.queries.rows(start, end),
                self.keys.rows(0, end).transposed(),
            );
            wide(
                #[inline(always)]
                || {
                    for (query, row) in (start..).zip(weights.chunks_mut(end)) {
                        let most = largest(&row[..=query]);
                        for weight in row.iter_mut() {
                            *weight = exp(*weight - most);
                        }
                        row[query + 1..].fill(0.0);
                        let factor = sum_of([row], |[weight]| weight).recip();
                        row.iter_mut().for_each(|weight| *weight *= factor);
                    }
                },
            );
            work(start, end, weights);
        }
    }
}

/// Has `work` fill `PARTS` matrices for each head, and lays those side by side in the rows of `output`.
fn for_each_head<const PARTS: usize>(
    sizes: &Sizes,
    window_rows: usize,
    output: &mut [f32],
    qkv: &[f32],
    work: impl Fn(&AttentionHead<'_>, [&mut [f32]; PARTS]) + Sync,
) {
    let (width, heads, size, rows) =
        (sizes.width, sizes.heads, sizes.width / sizes.heads, window_rows);
    let compute = |index: usize| {
        let (first_row, column) = (index / heads * rows, index % heads * size);
        let part = |part| {
            View::new(&qkv[(3 * first_row + part) * width + column..], [rows, size], 3 * width)
        };
        let head = AttentionHead {
            queries: part(0),
            keys: part(1),
            values: part(2),
            start: first_row * width + column,
        };
        let mut parts = [(); PARTS].map(|()| vec![0.0; rows * size]);
        work(&head, parts.each_mut().map(|part| &mut part[..]));
        parts
    };
    let results: Vec<_> =
        (0..output.len() / (PARTS * width * rows) * heads).into_par_iter().map(compute).collect();
    output.par_chunks_mut(PARTS * width).enumerate().for_each(|(row, output)| {
        for (index, own) in output.chunks_mut(size).enumerate() {
            let parts = &results[row / rows * heads + index % heads];
            own.copy_from_slice(&parts[index / heads][row % rows * size..][..size]);
        }
    });
}

pub fn forward(sizes: &Sizes, window_rows: usize, output: &mut [f32], qkv: &[f32]) {
    for_each_head(sizes, window_rows, output, qkv, |head, [output]| {
        head.for_each_band(|start, end, weights| {
            let (weights, values) =
                (View::new(weights, [end - start, end], end), head.values.rows(0, end));
            multiply(&mut output[start * values.sizes[1]..], false, 1.0, weights, values);
        });
    });
}

/// Sets the `gradient` of `qkv` from the `upstream` one of the output.
pub fn backward(
    sizes: &Sizes,
    window_rows: usize,
    gradient: &mut [f32],
    qkv: &[f32],
    upstream: &[f32],
) {
    for_each_head(sizes, window_rows, gradient, qkv, |head, [of_queries, of_keys, of_values]| {
        let (upstream, size) = (
            View::new(&upstream[head.start..], head.queries.sizes, sizes.width),
            head.queries.sizes[1],
        );
        let mut of_scores = Vec::new();
        head.for_each_band(|start, end, weights| {
            let (upstream, band) = (upstream.rows(start, end), [end - start, end]);
            multiply(of_values, true, 1.0, View::new(weights, band, end).transposed(), upstream);
            of_scores.resize(weights.len(), 0.0);
            multiply(&mut of_scores, false, 1.0, upstream, head.values.rows(0, end).transposed());
            for (gradient, weights) in of_scores.chunks_mut(end).zip(weights.chunks(end)) {
                let level = sum_of([gradient, weights], |[grad, weight]| grad * weight);
                gradient
                    .iter_mut()
                    .zip(weights)
                    .for_each(|(grad, weight)| *grad = weight * (*grad - level));
            }
            let of_scores = View::new(&of_scores, band, end);
            multiply(
                &mut of_queries[start * size..],
                false,
                scale(size),
                of_scores,
                head.keys.rows(0, end),
            );
            multiply(
                of_keys,
                true,
                scale(size),
                of_scores.transposed(),
                head.queries.rows(start, end),
            );
        });
    });
}
