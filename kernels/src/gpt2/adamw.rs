//! AdamW with PyTorch's defaults, on the master or on the GPU that keeps the store.

use std::cell::RefCell;

use hetrun::{Error, Launch, Pass, RoundResult, Store, Tensor};
use rayon::prelude::*;

use super::cpu::wide;
use super::ops::Outcome;

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;
/// The values that a thread takes at a time.
const PIECE_VALUES: usize = 1 << 15;

/// Calls `work` with the gradient of so many parameters, from `first` on.
fn with_gradient<T>(
    result: &RoundResult<'_>,
    first: usize,
    count: usize,
    work: impl FnOnce(&[f64]) -> T,
) -> Result<T, Error> {
    thread_local!(static GRADIENT: RefCell<Vec<f64>> = const { RefCell::new(Vec::new()) });
    GRADIENT.with_borrow_mut(|gradient| {
        gradient.resize(count, 0.0);
        result.read_sum(first, gradient).map(|()| work(gradient))
    })
}

/// The kernel for [`Step::take_on_gpu`].
pub fn gpu_source() -> String {
    let [mean_gain, square_gain] = gains();
    let constants = [
        ("MEAN_GAIN", mean_gain),
        ("SQUARE_GAIN", square_gain),
        ("SQUARE_DECAY", BETAS[1] as f32),
        ("EPSILON", EPSILON),
    ];
    let define = |(name, value)| format!("#define ADAMW_{name} {value:e}f\n");
    constants.map(define).concat() + "#line 1\n" + include_str!("adamw.c")
}

/// The weight of a new gradient in each of the two moments.
fn gains() -> [f32; 2] {
    BETAS.map(|beta| (1.0 - beta) as f32)
}

pub struct Step {
    clipping: f32,
    shrinking: f32,
    /// The rate, corrected for the first moment's start from zero.
    rate: f32,
    /// The same correction for the root of the second.
    spread: f32,
}

impl Step {
    /// For the step of this `number`, from 1.
    pub fn new(number: u32, rate: f64, weight_decay: f64, norm: f64, norm_max: f64) -> Self {
        let [first, second] = BETAS.map(|beta| 1.0 - beta.powf(number.into()));
        Self {
            clipping: if norm_max > 0.0 { (norm_max / (norm + 1e-6)).min(1.0) as f32 } else { 1.0 },
            shrinking: (1.0 - rate * weight_decay) as f32,
            rate: (rate / first) as f32,
            spread: second.sqrt().recip() as f32,
        }
    }

    fn apply(&self, gradient: &[f64], [weights, means, squares]: [&mut [f32]; 3]) {
        let Self { clipping, shrinking, rate, spread } = *self;
        let [mean_gain, square_gain] = gains();
        wide(
            #[inline(always)]
            move || {
                for (((weight, mean), square), grad) in
                    weights.iter_mut().zip(means).zip(squares).zip(gradient)
                {
                    let grad = *grad as f32 * clipping;
                    *mean += mean_gain * (grad - *mean);
                    *square = BETAS[1] as f32 * *square + square_gain * grad * grad;
                    *weight =
                        *weight * shrinking - rate * (*mean / (square.sqrt() * spread + EPSILON));
                }
            },
        );
    }

    /// Changes the store.
    pub fn take(&self, result: &RoundResult<'_>, parameters: usize) -> Result<(), Error> {
        store_of(result).update([0, parameters, 2 * parameters], parameters, |first, state| {
            with_gradient(result, first, state[0].len(), |gradient| self.apply(gradient, state))
        })
    }

    /// The same on a GPU, whose `store` is the weights and the two moments.
    pub fn take_on_gpu(&self, pass: &mut Pass<'_>, gradient: Tensor, store: &[Tensor]) -> Outcome {
        let &[weights, means, squares] = store else {
            return Err("the store is not AdamW's".into());
        };
        let tensors = [gradient, weights, means, squares].map(Into::into);
        let numbers = [self.clipping, self.shrinking, self.rate, self.spread].map(Into::into);
        let arguments = [&tensors[..], &[weights.values().into()], &numbers].concat();
        pass.launch("adamw", Launch::covering(weights.values()), &arguments)
    }

    /// Gives the `weights` that the step would lead to, from `first` on.
    pub fn foresee(
        &self,
        result: &RoundResult<'_>,
        parameters: usize,
        first: usize,
        weights: &mut [f32],
    ) -> Result<(), Error> {
        weights.par_chunks_mut(PIECE_VALUES).enumerate().try_for_each(|(index, weights)| {
            let (first, count) = (first + index * PIECE_VALUES, weights.len());
            let (mut means, mut squares) = (vec![0.0; count], vec![0.0; count]);
            let mut state = [&mut *weights, &mut means, &mut squares];
            for (part, values) in state.iter_mut().enumerate() {
                store_of(result).read(part * parameters + first, values)?;
            }
            with_gradient(result, first, count, |gradient| self.apply(gradient, state))?;
            let is_finite = weights.iter().all(|weight| weight.is_finite());
            let cause = "the last step makes the weights NaN or infinite; try a lower --lr";
            is_finite.then_some(()).ok_or_else(|| Error::diverged(cause))
        })
    }
}

fn store_of<'a>(result: &RoundResult<'a>) -> &'a Store {
    result.store.expect("the master has the store")
}
