//! `hetrun ep`: the NAS Parallel Benchmarks' EP, which makes Gaussian pairs by the polar method.

mod cpu;
mod generator;
mod gpu;
mod tally;
#[cfg(test)]
mod tests;

use std::ops::Range;

use hetrun::{App, Error, GpuKernel, ItemCosts, Job, Kernel, RunOptions, Tile};
use serde_json::{Value, json};

use self::tally::Tally;
use crate::simd::Isa;

/// The relative error that the benchmark allows in each sum.
const TOLERANCE: f64 = 1e-8;

/// Runs the NAS EP benchmark, and checks it against the published sums
#[derive(Debug, clap::Args)]
pub struct Ep {
    /// The size: 2^24, 2^25, 2^28, 2^30, 2^32 or 2^36 pairs
    #[arg(long, ignore_case = true)]
    class: Class,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
#[value(rename_all = "UPPER")]
enum Class {
    S,
    W,
    A,
    B,
    C,
    D,
}

impl Class {
    /// The number of pairs and the sums that NPB 3.4.1 gives.
    fn published(self) -> (usize, [f64; 2]) {
        match self {
            Self::S => (1 << 24, [-3.247_834_652_034_74e3, -6.958_407_078_382_297e3]),
            Self::W => (1 << 25, [-2.863_319_731_645_753e3, -6.320_053_679_109_499e3]),
            Self::A => (1 << 28, [-4.295_875_165_629_892e3, -1.580_732_573_678_431e4]),
            Self::B => (1 << 30, [4.033_815_542_441_498e4, -2.660_669_192_809_235e4]),
            Self::C => (1 << 32, [4.764_367_927_995_374e4, -8.084_072_988_043_731e4]),
            Self::D => (1 << 36, [1.982_481_200_946_593e5, -1.020_596_636_361_769e5]),
        }
    }
}

impl App for Ep {
    const NAME: &'static str = "ep";

    type Context = ();

    fn prepare(&self, _: &RunOptions) -> Result<(Job, ()), Error> {
        Isa::choose()?;
        let (class, (pairs, _)) = (format!("{:?}", self.class), self.class.published());
        let job = Job::new(pairs / cpu::ITEM_PAIRS, tally::OUTPUTS, Vec::new())
            .costs(ItemCosts::Even)
            .whole_output()
            .bound(tally::BOUND)
            .note(format!("class {class}: 2^{} pairs", pairs.ilog2()))
            .parameter("--class", class);
        Ok((job, ()))
    }

    fn kernel<'a>(&'a self, _: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        Ok(Pairs { isa: Isa::choose()? })
    }

    fn finish(&self, (): (), sum: &[f64]) -> Result<Value, Error> {
        let (tally, (_, published)) = (Tally::from_outputs(sum), self.class.published());
        let sums @ [sx, sy] = tally.sums();
        let agrees = |at: usize| (sums[at] / published[at] - 1.0).abs() <= TOLERANCE;
        if !(agrees(0) && agrees(1) && sum.iter().all(|value| value.is_finite())) {
            let [x, y] = published;
            return Err(Error::failure(format!(
                "class {:?} is not verified: sx is {sx} and sy is {sy}, but the published sums \
                 are {x} and {y}",
                self.class
            )));
        }
        let pairs: u64 = tally.counts.iter().sum();
        Ok(json!({"sx": sx, "sy": sy, "verified": true, "pairs": pairs, "counts": tally.counts}))
    }
}

struct Pairs {
    isa: Isa,
}

impl Kernel for Pairs {
    /// The sums are exact, so they need not be added block by block to be reproducible.
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        tile.add(0, &cpu::tally(self.isa, items).to_outputs());
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        Some(self)
    }
}
