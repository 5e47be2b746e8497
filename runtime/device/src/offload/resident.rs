//! A model that fits a GPU whole: its tables stay there beside its layers, and so do a trained
//! model's gradient and the rest of its store.
//!
//! The manager sees all of these as working memory, in a blueprint without layers.

use hetrun_core::{Error, Layout, cut};

use super::accumulator::Accumulator;
use super::blueprint::{Blueprint, Format, Weights};
use super::executor::Executor;
use super::gradient::Gradient;
use super::tensor::Tensor;
use crate::partial::Partial;

/// How much of a model stays on the device.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    /// The layers and the tables.
    Weights,
    /// Also the gradient.
    Gradient,
    /// Also the whole store, so that the model's optimiser can take the step there.
    Store,
}

pub(super) struct Resident {
    /// What the manager is to follow.
    pub(super) blueprint: Blueprint,
    /// The weights that each tensor holds.
    regions: Vec<(Vec<Weights>, Tensor)>,
    pub(super) layers: Vec<Tensor>,
    pub(super) gradient: Option<Gradient>,
    /// The store in parts as long as its weights, which are the first. Empty unless all of it is here.
    pub(super) store: Vec<Tensor>,
}

impl Resident {
    /// None if the model's layers do not allow that `extent`.
    pub(super) fn new(model: &Blueprint, layout: &Layout, extent: Extent) -> Option<Self> {
        let blueprint = Blueprint { layers: Vec::new(), ..model.clone() };
        let (regions, layers, store) = Default::default();
        let mut own = Self { blueprint, regions, layers, gradient: None, store };
        let weights = layout.shape.weight_values;
        if extent != Extent::Weights {
            if !(1..=layout.shape.outputs).contains(&weights) {
                return None;
            }
            own.place(&[Weights::new(0, weights, Format::F32)]);
        }
        let tables: Vec<_> = model.tables.iter().map(|table| own.place(&[*table])).collect();
        own.layers = model.layers.iter().map(|layer| own.place(layer)).collect();
        if extent != Extent::Weights {
            let all = own.regions[0].1;
            let tables = tables.iter().filter(|table| table.buffer == all.buffer);
            let tables = tables.map(|table| table.range()).collect();
            own.gradient = Some(Gradient::new(&mut own.blueprint, layout, tables));
        }
        if extent == Extent::Store {
            // A step would not reach a copy of some weights.
            let [(_, all)] = own.regions[..] else { return None };
            // OpenCL limits a buffer to a quarter of the device's memory.
            let rest = cut(weights..layout.shape.store_values, weights);
            let rest = rest.map(|part| own.blueprint.tensor(part.len()));
            own.store = [all].into_iter().chain(rest).collect();
        }
        Some(own)
    }

    /// Adds the kernels that it needs to its blueprint, which may include an optimiser's `step`.
    pub(super) fn with_kernels(mut self, step: Option<String>) -> Self {
        let step = step.filter(|_| !self.store.is_empty());
        let model = std::mem::take(&mut self.blueprint.gpu_source);
        let sources = [include_str!("resident.c"), &step.unwrap_or_default(), &model];
        self.blueprint.gpu_source = sources.join("\n#line 1\n");
        self
    }

    /// Whether `other` has the same buffers, for the same weights.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.blueprint == other.blueprint && self.regions == other.regions
    }

    fn place(&mut self, pieces: &[Weights]) -> Tensor {
        self.find(pieces).unwrap_or_else(|| {
            let tensor = self.blueprint.tensor(pieces.iter().map(|piece| piece.values).sum());
            self.regions.push((pieces.into(), tensor));
            tensor
        })
    }

    /// Where `pieces` lie on the device, if they follow each other within one table or the store.
    pub(super) fn find(&self, pieces: &[Weights]) -> Option<Tensor> {
        let end = |piece: &Weights| piece.part(piece.values, 0).start_byte;
        let (first, last) = (pieces.first()?, pieces.last()?);
        let follows = |pair: &[Weights]| {
            end(&pair[0]) == pair[1].start_byte && pair[0].format == pair[1].format
        };
        let within = |(region, tensor): &(Vec<Weights>, Tensor)| {
            let [region] = &region[..] else { return None };
            let bytes = first.start_byte.checked_sub(region.start_byte)? as usize;
            let is_aligned =
                region.format == first.format && bytes.is_multiple_of(first.format.bytes());
            let values = pieces.iter().map(|piece| piece.values).sum();
            (is_aligned && end(last) <= end(region))
                .then(|| tensor.part(bytes / first.format.bytes(), values))
        };
        pieces.windows(2).all(follows).then(|| self.regions.iter().find_map(within))?
    }

    /// Copies the weights from the slow tier, or even the `whole_store`. If the buffers `are_new`, it
    /// also touches the gradient's, since OpenCL finds out only then that it has no room.
    pub(super) fn load(
        &mut self,
        executor: &mut dyn Executor,
        whole_store: bool,
        are_new: bool,
    ) -> Result<(), Error> {
        self.regions.iter().try_for_each(|(pieces, tensor)| executor.upload(*tensor, pieces))?;
        for (index, part) in self.store.iter().enumerate().skip(1).filter(|_| whole_store) {
            let start_byte = (index * self.store[0].values * size_of::<f32>()) as u64;
            executor.upload(*part, &[Weights::new(start_byte, part.values, Format::F32)])?;
        }
        let untouched = self.gradient.as_ref().filter(|_| are_new);
        untouched.map_or(Ok(()), |gradient| executor.set(gradient.tensor(), None))
    }

    /// Copies the store to the host.
    pub(super) fn read_store(
        &self,
        executor: &mut dyn Executor,
        values: &mut [f32],
    ) -> Result<(), Error> {
        let mut nothing = Partial::new(&mut [], None);
        let mut sums = Accumulator::new(&mut nothing, None);
        executor.enter()?;
        let places = values.chunks_mut(self.store[0].values);
        self.store
            .iter()
            .zip(places)
            .try_for_each(|(part, own)| executor.read(*part, own, &mut sums))?;
        executor.finish(&mut sums).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use hetrun_core::{Partition, Shape};

    use super::*;

    #[test]
    fn only_a_layer_that_lies_within_a_table_shares_its_memory() {
        let table = Weights::new(100, 50, Format::F16);
        let mut blueprint = Blueprint::new(1);
        blueprint.table(table);
        blueprint.layer(&[table.part(10, 5), table.part(15, 35)]);
        blueprint.layer(&[table.part(45, 5), table.part(10, 9)]);
        blueprint.layer(&[Weights::new(180, 11, Format::F16)]);
        blueprint.layer(&[Weights::new(101, 2, Format::F16)]);
        blueprint.layer(&[Weights::new(100, 3, Format::F32)]);
        let (shape, partition) = (Shape::new(1, 1), Partition::Input);
        let layout = Layout { shape, partition, reproducible: false, chunk_items: None };
        let resident = Resident::new(&blueprint, &layout, Extent::Weights).unwrap();
        assert_eq!(resident.layers[0], Tensor { buffer: 0, start: 10, values: 40 });
        assert_eq!(resident.blueprint.tensors, [50, 14, 11, 2, 3]);
    }
}
