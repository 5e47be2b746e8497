//! A model of one layer, whose products are exact.

use std::io::Write;
use std::ops::Range;

use hetrun_core::{Chunk, Layout, Partition, Shape};
use hetrun_device::{
    Blueprint, Format, Gpu, LayerDevice, Model, OffloadSettings, Partial, Pass, Progress, SlowTier,
    Tensor, Weights, Workload, start_pool,
};

use crate::outcome::Outcome;

const ITEMS: usize = 5;
/// Two rows of three.
const WEIGHTS: [f32; 6] = [1.0, 2.0, 3.0, 10.0, 20.0, 30.0];

/// Item `i` adds the row `[i, 1]` times the weights.
struct Linear {
    blueprint: Blueprint,
    input: Tensor,
    output: Tensor,
}

impl Model for Linear {
    fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    fn pass(&self, items: Range<usize>, pass: &mut Pass<'_>) -> Result<(), String> {
        // A model may put the device's error in words of its own.
        pass.write(self.input, &[items.start as f32, 1.0])
            .map_err(|_| "the input was not taken")?;
        let mut layer = pass.forward(0)?;
        let weights = layer.weights().matrix(3);
        layer.multiply(self.output, self.input.matrix(2), weights)?;
        layer.add_tensor(0, self.output)
    }
}

pub fn a_pass_multiplies_by_its_layer(gpu: Option<&Gpu>) -> Outcome {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytemuck::cast_slice(&WEIGHTS))?;
    let mut blueprint = Blueprint::new(1);
    blueprint.layer(&[Weights::new(0, WEIGHTS.len(), Format::F32)]);
    let mut model = Linear { input: blueprint.tensor(2), output: blueprint.tensor(3), blueprint };
    let settings = OffloadSettings {
        is_forced: true,
        pins_memory: true,
        depth: None,
        budget_bytes: None,
        soft_limit_bytes: None,
    };
    let (pool, weights) = (start_pool(1, 1 << 20, |_| {})?, SlowTier::new(vec![file])?);
    let mut device = LayerDevice::open(pool, gpu, weights, false, settings)?;
    let mut workload = Workload::Model(&mut model, &mut device);

    let shape = Shape { block_items: 1, granule_outputs: 3, ..Shape::new(ITEMS, 3) };
    let layout =
        Layout { shape, partition: Partition::Input, reproducible: false, chunk_items: None };
    let mut sums = [f64::NAN; 3];
    let mut partial = Partial::new(&mut sums, None);
    workload.begin(&[], layout)?;
    workload.add(&Chunk { items: 0..ITEMS, outputs: 0..3 }, &mut partial, &Progress::default())?;
    workload.hand_over(&mut partial, &Progress::default())?;
    // The items' numbers add up to 10, so the sum is [10, 5] times the weights.
    match sums {
        [60.0, 120.0, 180.0] => Ok(()),
        _ => Err(format!("the model's sums are {sums:?}").into()),
    }
}
