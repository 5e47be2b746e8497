//! What a model registers with its device.

use hetrun_core::offload::Needs;
use serde::{Deserialize, Serialize};

use super::tensor::Tensor;
use crate::gpu::precision::Precision;

/// How the weights in a file are stored, little-endian. A device always gets `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

impl Format {
    pub(super) fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// Consecutive values in the slow tier: the files that hold a model's weights.
///
/// Its serialised form stays the same, since a checkpoint may hold it in a round's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weights {
    pub(super) start_byte: u64,
    pub(super) values: usize,
    pub(super) format: Format,
}

impl Weights {
    /// So many `values`, from this byte of the file on.
    pub fn new(start_byte: u64, values: usize, format: Format) -> Self {
        Self { start_byte, values, format }
    }

    /// How many values they are.
    pub fn values(self) -> usize {
        self.values
    }

    /// So many of these `values`, from `start` on.
    ///
    /// # Panics
    ///
    /// If there are fewer.
    pub fn part(self, start: usize, values: usize) -> Self {
        assert!(
            start <= self.values && values <= self.values - start,
            "a part exceeds its weights"
        );
        Self { start_byte: self.start_byte + (start * self.format.bytes()) as u64, values, ..self }
    }
}

/// A place for activations between the forward and the backward pass, in either tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Saved(pub(super) usize);

/// All the memory that a [`Model`](crate::Model) uses, so that it is counted before it is taken.
#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub(super) pass_items: usize,
    pub(super) layers: Vec<Vec<Weights>>,
    pub(super) tables: Vec<Weights>,
    pub(super) tensors: Vec<usize>,
    pub(super) saved: Vec<usize>,
    pub(super) gpu_source: String,
    pub(super) precision: Precision,
}

impl Blueprint {
    /// For passes of up to so many items, a multiple of the job's block. The more there are, the
    /// more work each copy of a layer serves.
    pub fn new(pass_items: usize) -> Self {
        let (layers, tables, tensors, saved, gpu_source, precision) = Default::default();
        Self {
            pass_items: pass_items.max(1),
            layers,
            tables,
            tensors,
            saved,
            gpu_source,
            precision,
        }
    }

    /// Registers the next layer, and returns its number. On the device its `weights` follow each
    /// other in one tensor.
    pub fn layer(&mut self, weights: &[Weights]) -> usize {
        self.layers.push(weights.into());
        self.layers.len() - 1
    }

    /// Registers a table for [`Pass::look_up`](crate::Pass::look_up). A GPU holds it if the whole model fits.
    pub fn table(&mut self, weights: Weights) {
        self.tables.push(weights);
    }

    /// Memory to compute in, which always stays on the device. At first it may hold anything.
    pub fn tensor(&mut self, values: usize) -> Tensor {
        self.tensors.push(values);
        Tensor { buffer: self.tensors.len() - 1, start: 0, values }
    }

    /// A place for up to so many `values`, which goes to the slow tier if the device has no room.
    pub fn saved(&mut self, values: usize) -> Saved {
        self.saved.push(values);
        Saved(self.saved.len() - 1)
    }

    /// The kernels for [`Pass::launch`](crate::Pass::launch).
    pub fn gpu_source(&mut self, source: impl Into<String>) {
        self.gpu_source = source.into();
    }

    /// The precision of the products. The default is `f32`.
    pub fn precision(&mut self, precision: Precision) {
        self.precision = precision;
    }

    pub(super) fn layer_bytes(&self) -> Vec<usize> {
        (0..self.layers.len()).map(|layer| self.layer_values(layer) * size_of::<f32>()).collect()
    }

    /// The memory that it asks for, given its [`Self::layer_bytes`].
    pub(super) fn needs<'a>(&self, layer_bytes: &'a [usize]) -> Needs<'a> {
        let bytes = |values: &[usize]| values.iter().sum::<usize>() * size_of::<f32>();
        Needs { layer_bytes, working_bytes: bytes(&self.tensors), saved_bytes: bytes(&self.saved) }
    }

    pub(super) fn layer_values(&self, layer: usize) -> usize {
        self.layers[layer].iter().map(|weights| weights.values).sum()
    }
}
