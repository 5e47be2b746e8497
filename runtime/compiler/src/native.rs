//! The user's kernel on the CPU: built by the system's C compiler for this node, and loaded.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;

use hetrun_core::{Error, cannot, cut};
use hetrun_device::Tile;
use libloading::Library;

use crate::lanes::Lanes;
use crate::program::Program;
use crate::source::Source;
use crate::{cc, generate};

/// No kernel reads `errno` or the floating-point flags, and keeping them would rule out vectors.
const FLAGS: &str =
    "-O3 -shared -fPIC -fvisibility=hidden -fno-math-errno -fno-trapping-math -Wl,-z,defs";
const NATIVE_FLAGS: &str = if cfg!(target_arch = "x86_64") {
    "-march=native -mprefer-vector-width=512"
} else {
    "-mcpu=native"
};
/// The outputs in one call, so that their sums stay in the first cache.
const PIECE_OUTPUTS: usize = 2048;

/// `hetrun_add` in `cpu.c`.
type Add = unsafe extern "C" fn(*const u8, i64, *const u8, i64, i64, *mut f64) -> i64;

pub fn nan_index(item: usize) -> String {
    format!("scatter passed NaN to add as an index, for item {item} (counted from 0)")
}

/// The loops around the user's function, as a shared library.
pub fn compile(program: &Program, source: &Source<'_>) -> Result<Vec<u8>, Error> {
    let math = program.math().flags(source, program.is_scatter());
    let lanes = Lanes::of(program, source);
    let flags = format!("{FLAGS} {NATIVE_FLAGS} {math} {}", lanes.flags());
    cc::run(&flags, &[&generate::for_cpu(program, source, &lanes)], source, program.caller)
}

/// Rows that have the alignment and the shape that a program's loops assume.
pub struct Operands<'a> {
    items: &'a [u8],
    item_bytes: usize,
    targets: &'a [u8],
}

impl<'a> Operands<'a> {
    pub fn new(program: &Program, items: &'a [u8], targets: &'a [u8]) -> Result<Self, Error> {
        let (real_bytes, item_bytes) = (program.precision().bytes(), program.item_bytes());
        let is_aligned =
            |rows: &[u8]| rows.is_empty() || rows.as_ptr().addr().is_multiple_of(real_bytes);
        let fits = items.len().is_multiple_of(item_bytes)
            && targets.len() == program.targets() * program.target_bytes();
        match fits && is_aligned(items) && is_aligned(targets) {
            true => Ok(Self { items, item_bytes, targets }),
            false => Err(Error::input(format!(
                "the rows of {} lack the size or the alignment that it was compiled for",
                program.name
            ))),
        }
    }

    pub fn items(&self, items: Range<usize>) -> &'a [u8] {
        &self.items[items.start * self.item_bytes..items.end * self.item_bytes]
    }

    pub fn targets(&self) -> &'a [u8] {
        self.targets
    }
}

pub struct Native {
    add: Add,
    _library: Library,
    /// `dlopen` knows a library by its path, which holds this file's descriptor. If that were closed
    /// before the library, the next kernel could get the same path, and with it this kernel's code.
    _file: File,
}

thread_local! {
    static SUMS: RefCell<Vec<f64>> = RefCell::default();
}

impl Native {
    pub fn load(program: &Program) -> Result<Self, Error> {
        let code = compile(program, &Source::parse(&program.text, &program.name)?)?;
        let load = || -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
            let (file, path) = cc::in_memory(&code)?;
            // SAFETY: the library is `cpu.c` around the user's own code, which they asked to have
            // run, and it runs in a worker process. `Add` is the type of this function there.
            unsafe {
                let library = Library::new(path)?;
                let add = *library.get::<Add>(b"hetrun_add".as_slice())?;
                Ok(Self { add, _library: library, _file: file })
            }
        };
        // Before gcc 13, a library with fast math makes the thread that loads it flush subnormal
        // numbers to zero for good. So that thread must not be one that computes other kernels.
        let loaded = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, load)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        loaded.map_err(cannot("load the compiled kernel"))
    }

    /// # Safety
    ///
    /// This code must have been loaded from `program`, and the `operands` made for it.
    pub unsafe fn add(
        &self,
        program: &Program,
        operands: &Operands<'_>,
        items: Range<usize>,
        tile: &mut Tile<'_>,
    ) {
        let (outputs, is_scatter) = (tile.outputs(), program.is_scatter());
        assert!(
            outputs.end <= program.sums() && (!is_scatter || outputs.len() == program.sums()),
            "the tile does not fit the program"
        );
        let call = |items: Range<usize>, first: usize, sums: &mut [f64]| {
            let [count, first_output, output_count] =
                [items.len(), first, sums.len()].map(|n| n as i64);
            let (rows, targets) =
                (operands.items(items.clone()).as_ptr(), operands.targets.as_ptr());
            // SAFETY: the operands are aligned, and have the rows and columns that the loops were
            // compiled for. `sums` has these outputs, which for a scatter are all, and its count
            // of misses.
            let bad_item = unsafe {
                (self.add)(rows, count, targets, first_output, output_count, sums.as_mut_ptr())
            };
            usize::try_from(bad_item).map_or(Ok(()), |item| Err(nan_index(items.start + item)))
        };
        let piece_outputs = if is_scatter { outputs.len() } else { PIECE_OUTPUTS };
        let step =
            if program.is_reproducible() { program.block_items() } else { items.len().max(1) };
        let outcome = match tile.plain_sums().filter(|_| is_scatter) {
            // Without a pass over the outputs, a call for one item is cheap.
            Some(sums) => call(items, 0, sums),
            None => SUMS.with_borrow_mut(|sums| {
                for first in outputs.clone().step_by(piece_outputs) {
                    for own in cut(items.clone(), step) {
                        sums.clear();
                        sums.resize(piece_outputs.min(outputs.end - first), 0.0);
                        call(own, first, sums)?;
                        tile.add(first, sums);
                    }
                }
                Ok(())
            }),
        };
        outcome.unwrap_or_else(|cause| tile.fail(cause));
    }
}
