//! `hetrun coulomb`: the electrostatic potential of a molecule on a grid, every pair evaluated.

mod cpu;
mod dx;
mod gpu;
mod grid;
mod pqr;
mod system;

use std::ops::Range;
use std::path::{Path, PathBuf};

use hetrun::{App, Error, GpuKernel, ItemCosts, Job, Kernel, OutputFile, RunOptions, Tile};
use serde_json::{Value, json};

use self::grid::{Grid, GridOptions};
use self::system::System;
use crate::arguments::{cannot_write, is_among, number_in, output_format};
use crate::formats::npy;
use crate::formats::table::count;
use crate::simd::Isa;

/// e²/(4π ε₀ k) in kelvin ångströms, from the 2018 CODATA constants.
const COULOMB_K_ANGSTROM: f64 = 167_100.946_898;

/// Maps the electrostatic potential of a molecule, in kT/e
#[derive(Debug, clap::Args)]
pub struct Coulomb {
    /// The atoms and their charges; may be gzipped
    #[arg(value_name = "IN.pqr")]
    input: PathBuf,

    /// The map, as OpenDX or as a NumPy array [default: IN.dx in the current folder]
    #[arg(short, long, value_name = "OUT.dx|OUT.npy")]
    output: Option<PathBuf>,

    /// Replace a file that has the map's default name
    #[arg(long)]
    overwrite: bool,

    #[command(flatten)]
    grid: GridOptions,

    /// The relative permittivity
    #[arg(long, default_value = "1", value_parser = factor, allow_negative_numbers = true)]
    dielectric: f64,

    /// The T of kT/e, in kelvin
    #[arg(long, default_value = "298.15", value_name = "K")]
    #[arg(value_parser = factor, allow_negative_numbers = true)]
    temperature: f64,

    #[command(flatten)]
    choice: pqr::Choice,
}

fn factor(text: &str) -> Result<f64, String> {
    number_in(text, 1e-6..=1e6)
}

#[derive(Clone, Copy)]
enum Format {
    Dx,
    Npy,
}

/// What the master needs to write the map.
pub struct Map {
    file: OutputFile,
    format: Format,
    grid: Grid,
    /// Turns a sum into kT/e.
    scale: f64,
    result: Value,
}

impl Coulomb {
    fn output_path(&self) -> PathBuf {
        self.output.clone().unwrap_or_else(|| {
            let name = Path::new(self.input.file_name().unwrap_or_default());
            let is_compressed = name.extension().is_some_and(|extension| extension == "gz");
            if is_compressed { name.with_extension("") } else { name.into() }.with_extension("dx")
        })
    }

    fn open_output(&self, options: &RunOptions) -> Result<(OutputFile, Format), Error> {
        let path = self.output_path();
        let format = output_format(&path, &[("dx", Format::Dx), ("npy", Format::Npy)])?;
        if is_among(&path, &[&self.input]) {
            return Err(cannot_write(&path, "it is the input"));
        }
        let file = match self.output.is_some() || self.overwrite {
            true => OutputFile::new(&path)?,
            false => OutputFile::with_default_name(&path, options)?,
        };
        Ok((file, format))
    }
}

impl App for Coulomb {
    const NAME: &'static str = "coulomb";

    type Context = Map;

    fn prepare(&self, options: &RunOptions) -> Result<(Job, Map), Error> {
        Isa::choose()?;
        if self.input.is_dir() {
            return Err(Error::input(format!(
                "{} is a folder, not a PQR file",
                self.input.display()
            )));
        }
        let (file, format) = self.open_output(options)?;
        let atoms = &pqr::read(&self.input, &self.choice)?;
        let grid = self.grid.around(atoms)?;
        let packed = system::pack(atoms, &grid, options.is_reproducible());
        // The rounding drops the sum's own error, and adding zero turns -0 into 0.
        let net_charge = (atoms.iter().map(|a| a.charge).sum::<f64>() * 1e6).round() / 1e6 + 0.0;

        let (name, [nx, ny, nz]) = (self.input.display(), grid.counts);
        let mut job = Job::new(atoms.len(), grid.points(), packed.bytes)
            .block(system::BLOCK_ATOMS)
            .costs(ItemCosts::Even)
            .granule(packed.granule)
            .bound(packed.bound)
            .describe_output(format!("a grid of {nx} x {ny} x {nz} points (see --spacing)"))
            .file(&self.input)
            .output(&file)
            .fingerprint(bytemuck::cast_slice(atoms))
            .parameter("the grid", grid)
            .parameter("--dielectric", self.dielectric)
            .parameter("--temperature", self.temperature)
            .note(format!("{name}: {}, net charge {net_charge:+}", count(atoms.len(), "atom")))
            .note(format!("{}: {grid}", self.output_path().display()));
        if packed.unit_charge == 0.0 {
            job = job.warning(format!("all charges in {name} are zero, so the map is zero"));
        }
        let scale = packed.unit_charge * COULOMB_K_ANGSTROM / (self.dielectric * self.temperature);
        let result = json!({"atoms": atoms.len(), "net_charge": net_charge});
        Ok((job, Map { file, format, grid, scale, result }))
    }

    fn kernel<'a>(&'a self, input: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        Ok(Potential { system: System::unpack(input), isa: Isa::choose()? })
    }

    fn finish(&self, map: Map, sum: &[f64]) -> Result<Value, Error> {
        map.file.write(|file| match map.format {
            Format::Dx => dx::write(file, &map.grid, sum, map.scale),
            Format::Npy => npy::write_f32(file, map.grid.counts, sum, map.scale),
        })?;
        Ok(map.result)
    }
}

struct Potential<'a> {
    system: System<'a>,
    isa: Isa,
}

impl Kernel for Potential<'_> {
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        cpu::add(self.isa, self.system.params, &self.system.atoms[items], tile);
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        Some(&self.system)
    }
}
