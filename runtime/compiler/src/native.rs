//! The user's kernel on the CPU: built by the system's C compiler for this node, and loaded.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;

use hetrun_core::{Error, Join, cannot, cut};
use hetrun_device::Tile;
use libloading::Library;

use crate::cpu::lanes::Lanes;
use crate::operands::Operands;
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
/// The outputs in one call, so that their sums stay in the cache. Fewer, if they have many words.
const PIECE_OUTPUTS: usize = 2048;
const PIECE_WORDS_MAX: usize = 1 << 16;

/// `hetrun_add` in `add.c`.
type Add = unsafe extern "C" fn(
    *const u8,
    *const u8,
    i64,
    i64,
    *const u8,
    i64,
    i64,
    *mut f64,
    *mut u32,
) -> i64;

/// The loops around the user's function, as a shared library.
pub fn compile(program: &Program, source: &Source<'_>) -> Result<Vec<u8>, Error> {
    // `add` must see a NaN, and the other reductions begin at infinity.
    let needs_nan = program.is_scatter() || program.reducer.join() != Join::AddFloats;
    let math = program.math().flags(source, needs_nan);
    let lanes = Lanes::of(program, source);
    let flags = format!("{FLAGS} {NATIVE_FLAGS} {math} {}", lanes.flags());
    cc::run(&flags, &[&generate::for_cpu(program, source, &lanes)], source, program.caller)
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
            // SAFETY: the library is hetrun's loops around the user's own code, which they asked to have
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
        let (all, words) = (tile.outputs(), program.reducer.words());
        let fits = match program.needs_whole_output() {
            true => all == (0..program.sums()),
            false => all.end <= program.sums() && all.start % words == 0 && all.end % words == 0,
        };
        assert!(fits, "the tile does not fit the program");
        let call = |items: Range<usize>, first_word: usize, stored: &mut [f64]| {
            let [first_item, count, first, outputs] =
                [items.start, items.len(), first_word / words, stored.len() / words]
                    .map(|n| n as i64);
            let [constants, rows, resident] =
                [operands.constants(), operands.items(items), operands.resident()]
                    .map(<[u8]>::as_ptr);
            let (stored, mut failures) = (stored.as_mut_ptr(), 0);
            // SAFETY: the operands are aligned, and have the rows and columns that the loops were
            // compiled for. `stored` has the words of these outputs or items, and for a scatter
            // those of all outputs and its count of misses.
            let item = unsafe {
                let failures = &raw mut failures;
                (self.add)(
                    constants, rows, first_item, count, resident, first, outputs, stored, failures,
                )
            };
            if failures == 0 { Ok(()) } else { Err(program.failure(failures, item as usize)) }
        };
        let piece_words = match program.is_scatter() {
            true => all.len(),
            false => PIECE_OUTPUTS.min(PIECE_WORDS_MAX / words) * words,
        };
        let step =
            if program.is_reproducible() { program.block_items() } else { items.len().max(1) };
        let is_rounded = program.reducer.join() == Join::AddFloats && tile.plain_sums().is_none();
        let [stored, item_outputs] = tile.stored(items.start);
        let outcome = if program.has_item_outputs() {
            call(items.clone(), 0, &mut item_outputs[..items.len() * words])
        } else if is_rounded {
            SUMS.with_borrow_mut(|sums| {
                for piece in cut(all, piece_words) {
                    for own in cut(items.clone(), step) {
                        sums.clear();
                        sums.resize(piece.len(), 0.0);
                        call(own, piece.start, sums)?;
                        tile.add(piece.start, sums);
                    }
                }
                Ok(())
            })
        } else {
            let mut pieces = all.step_by(piece_words).zip(stored.chunks_mut(piece_words));
            pieces.try_for_each(|(first, stored)| call(items.clone(), first, stored))
        };
        outcome.unwrap_or_else(|cause| tile.fail(cause));
    }
}
