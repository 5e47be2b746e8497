//! The dialect of the library's `gpu_term` and `gpu_scatter`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use hetrun_device::{Contents, GpuKernel, Identity, Launch};

const LOOPS: &str = include_str!("function.c");
/// The threads that share one copy of the output in a scatter.
const SCATTER_THREADS: usize = 256;

/// Source for GPUs alone, with its own types for an item and for the state, and the data for it.
///
/// The source is neither checked nor rewritten. `docs/library.md` gives the function's signature.
#[derive(Clone, Copy, Debug)]
pub struct GpuFunction<'a> {
    /// Defines `term` or `scatter`, and `Item` and `State` where the sum has them.
    pub source: &'a str,
    /// Whether it is `scatter` that the loops call.
    pub is_scatter: bool,
    /// The bytes of the `State`, or none.
    pub state: &'a [u8],
    /// The bytes of all items.
    pub items: &'a [u8],
    /// The size of an `Item`, or zero if items are just numbered.
    pub item_bytes: usize,
    /// False if the sum has item outputs only, so that `add` must do nothing.
    pub has_outputs: bool,
}

impl GpuKernel for GpuFunction<'_> {
    fn source(&self) -> String {
        let settings = [
            ("SCATTER", self.is_scatter.into()),
            ("ITEM_BYTES", self.item_bytes),
            ("HAS_STATE", (!self.state.is_empty()).into()),
            ("HAS_OUTPUTS", self.has_outputs.into()),
        ];
        let defines = settings.map(|(name, value)| format!("#define HETRUN_{name} {value}\n"));
        format!(
            "{}{}#line 1 \"the GPU source\"\n{}\n#line 1 \"hetrun's loops\"\n{LOOPS}",
            defines.concat(),
            include_str!("function.h"),
            self.source
        )
    }

    fn params(&self) -> &[u8] {
        self.state
    }

    fn items(&self, items: Range<usize>) -> &[u8] {
        &self.items[items.start * self.item_bytes..items.end * self.item_bytes]
    }

    fn resident_item_bytes(&self) -> Option<usize> {
        Some(self.item_bytes)
    }

    /// The caller may have changed anything since its last sum of this source.
    fn identities(&self) -> [Identity; 2] {
        let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(self.source);
        [Identity { id, contents: Contents::Unknown }; 2]
    }

    fn launch(&self, outputs: usize) -> Launch {
        Launch::covering(if self.is_scatter { SCATTER_THREADS } else { outputs })
    }
}
