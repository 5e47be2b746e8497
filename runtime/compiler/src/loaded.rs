//! A program in a worker, and the kernel that it makes with some rows.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::OnceLock;

use hetrun_core::Error;
use hetrun_device::{Arithmetic, GpuKernel, Identity, Kernel, Launch, Tile};

use crate::generate;
use crate::gpu::rows::{self, RowLoops};
use crate::native::Native;
use crate::operands::Operands;
use crate::program::Program;
use crate::source::Source;

/// A program with its code. A process may hold any number of them.
pub struct Loaded {
    rounds: Vec<Code>,
}

/// The code of one round.
struct Code {
    program: Program,
    gpu_loops: RowLoops,
    gpu_source: String,
    /// Only a CPU device asks for it, so that a GPU's node needs no C compiler.
    native: OnceLock<Native>,
}

impl Program {
    /// Generates the GPU source. The CPU's code is compiled when a CPU device first prepares for it.
    pub fn load(self) -> Result<Loaded, Error> {
        let source = Source::parse(&self.text, &self.name)?;
        let code = |program: Self| {
            let gpu_loops = RowLoops::of(&program, &source);
            let gpu_source = generate::for_gpu(&program, &source, &gpu_loops);
            Code { program, gpu_loops, gpu_source, native: OnceLock::new() }
        };
        Ok(Loaded { rounds: self.rounds().into_iter().map(code).collect() })
    }
}

impl Loaded {
    /// What was loaded.
    pub fn program(&self) -> &Program {
        &self.rounds[0].program
    }

    /// The kernel for the items, the targets and the constants, which costs a few comparisons.
    ///
    /// The constants must be those that this program has made, and with a cut-off so must the rows:
    /// see [`Program::bind`]. The rows must be aligned as `real` is. A round's state, if there is
    /// one, is [`Program::peaks`]. The `identities` tell a GPU whether it has the two tables already.
    pub fn kernel<'a>(
        &'a self,
        operands: [&'a [u8]; 3],
        identities: [Identity; 2],
    ) -> Result<impl Kernel + 'a, Error> {
        Ok(WithRows {
            operands: Operands::new(self.program(), operands)?,
            loaded: self,
            identities,
        })
    }

    /// As [`Self::kernel`], for the one kernel of a job, which owns its code.
    pub fn into_kernel(self, operands: [&[u8]; 3]) -> Result<impl Kernel + '_, Error> {
        let operands = Operands::new(self.program(), operands)?;
        Ok(WithRows { operands, loaded: self, identities: [Identity::ONLY; 2] })
    }
}

struct WithRows<'a, L> {
    loaded: L,
    /// Checked against the program of `loaded`.
    operands: Operands<'a>,
    identities: [Identity; 2],
}

impl<L: Borrow<Loaded>> WithRows<'_, L> {
    fn code(&self) -> &Code {
        &self.loaded.borrow().rounds[self.operands.round()]
    }

    fn program(&self) -> &Program {
        &self.code().program
    }
}

impl<L: Borrow<Loaded> + Sync> Kernel for WithRows<'_, L> {
    fn prepare_cpu(&self) -> Result<(), String> {
        let Code { program, native, .. } = self.code();
        if native.get().is_none() {
            let _ = native.set(Native::load(program).map_err(|error| error.to_string())?);
        }
        Ok(())
    }

    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        match state {
            [] => Ok(()),
            peaks => self.operands.set_peaks(self.loaded.borrow().program(), peaks),
        }
    }

    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        // A short sum may skip `prepare_cpu` once the first round has run.
        if let Err(cause) = self.prepare_cpu() {
            return tile.fail(cause);
        }
        let Code { program, native, .. } = self.code();
        let native = native.get().expect("it has just been prepared");
        // SAFETY: `prepare_cpu` loaded the code from this program, and the operands were made for it.
        unsafe { native.add(program, &self.operands, items, tile) }
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        Some(self)
    }
}

impl<L: Borrow<Loaded>> GpuKernel for WithRows<'_, L> {
    fn source(&self) -> String {
        self.code().gpu_source.clone()
    }

    fn params(&self) -> &[u8] {
        self.operands.constants()
    }

    fn targets(&self) -> &[u8] {
        self.operands.resident()
    }

    fn identities(&self) -> [Identity; 2] {
        self.identities
    }

    fn has_one_round(&self) -> bool {
        self.identities[0] == Identity::ONLY && self.loaded.borrow().rounds.len() == 1
    }

    fn resident_item_bytes(&self) -> Option<usize> {
        Some(self.operands.item_bytes())
    }

    fn items(&self, items: Range<usize>) -> &[u8] {
        self.operands.items(items)
    }

    fn launch(&self, outputs: usize) -> Launch {
        self.code().gpu_loops.launch(self.program(), outputs)
    }

    fn entry(&self, outputs: usize) -> &'static str {
        self.code().gpu_loops.entry(self.program(), outputs)
    }

    fn copy_items(&self, outputs: usize) -> Option<f64> {
        self.code().gpu_loops.copy_items(self.program(), outputs)
    }

    fn arithmetic(&self) -> Arithmetic {
        self.program().math().on_gpus()
    }

    fn may_fail(&self) -> bool {
        rows::may_fail(self.program())
    }

    fn failure(&self, word: u64) -> String {
        rows::failure(self.program(), word)
    }
}
