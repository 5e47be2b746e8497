//! A program in a worker, and the kernel that it makes with some rows.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::OnceLock;

use hetrun_core::Error;
use hetrun_device::{Arithmetic, GpuKernel, Kernel, Launch, Tile};

use crate::native::{Native, Operands, nan_index};
use crate::program::Program;
use crate::source::Source;
use crate::{generate, gpu};

/// A program with its code. A process may hold any number of them.
pub struct Loaded {
    program: Program,
    gpu_source: String,
    /// Only a CPU device asks for it, so that a GPU's node needs no C compiler.
    native: OnceLock<Native>,
}

impl Program {
    /// Generates the GPU source. The CPU's code is compiled when a CPU device first prepares for it.
    pub fn load(self) -> Result<Loaded, Error> {
        let gpu_source = generate::for_gpu(&self, &Source::parse(&self.text, &self.name)?);
        Ok(Loaded { program: self, gpu_source, native: OnceLock::new() })
    }
}

impl Loaded {
    /// What was loaded.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The kernel for these rows, which costs a few comparisons. The rows must be aligned as `real`
    /// is, and the targets must be as many as the program was checked with.
    pub fn kernel<'a>(
        &'a self,
        items: &'a [u8],
        targets: &'a [u8],
    ) -> Result<impl Kernel + 'a, Error> {
        Ok(WithRows { operands: Operands::new(&self.program, items, targets)?, loaded: self })
    }

    /// As [`Self::kernel`], for a kernel that owns its code.
    pub fn into_kernel<'a>(
        self,
        items: &'a [u8],
        targets: &'a [u8],
    ) -> Result<impl Kernel + 'a, Error> {
        Ok(WithRows { operands: Operands::new(&self.program, items, targets)?, loaded: self })
    }
}

struct WithRows<'a, L> {
    loaded: L,
    /// Checked against the program of `loaded`.
    operands: Operands<'a>,
}

impl<L: Borrow<Loaded>> WithRows<'_, L> {
    fn program(&self) -> &Program {
        &self.loaded.borrow().program
    }
}

impl<L: Borrow<Loaded> + Sync> Kernel for WithRows<'_, L> {
    fn prepare_cpu(&self) -> Result<(), String> {
        let Loaded { program, native, .. } = self.loaded.borrow();
        if native.get().is_none() {
            let _ = native.set(Native::load(program).map_err(|error| error.to_string())?);
        }
        Ok(())
    }

    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        let Loaded { program, native, .. } = self.loaded.borrow();
        let native = native.get().expect("the CPU device has prepared it");
        // SAFETY: `prepare_cpu` loaded the code from this program, and the operands were made for it.
        unsafe { native.add(program, &self.operands, items, tile) }
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        Some(self)
    }
}

impl<L: Borrow<Loaded>> GpuKernel for WithRows<'_, L> {
    fn source(&self) -> String {
        self.loaded.borrow().gpu_source.clone()
    }

    fn params(&self) -> &[u8] {
        self.operands.targets()
    }

    fn items(&self, items: Range<usize>) -> &[u8] {
        self.operands.items(items)
    }

    fn launch(&self, outputs: usize) -> Launch {
        gpu::launch(self.program().is_scatter(), outputs)
    }

    fn arithmetic(&self) -> Arithmetic {
        self.program().math().on_gpus()
    }

    fn failure(&self) -> Option<fn(usize) -> String> {
        self.program().is_scatter().then_some(nan_index)
    }
}
