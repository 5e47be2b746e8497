//! A caller's GPU source, inside the loops of `gpu.c`.

use std::ops::Range;

use hetrun_device::{GpuKernel, Launch};

use super::sum::{GpuSource, Settings};

/// The threads that share one copy of the output in a scatter.
const SCATTER_THREADS: usize = 256;

pub(super) struct OnGpu<'a> {
    pub(super) source: GpuSource<'a>,
    pub(super) settings: &'a Settings<'a>,
    pub(super) input: &'a [u8],
    pub(super) item_bytes: usize,
}

impl GpuKernel for OnGpu<'_> {
    fn source(&self) -> String {
        let (GpuSource::Term(text) | GpuSource::Scatter(text)) = self.source;
        let numbers = [
            ("SCATTER", matches!(self.source, GpuSource::Scatter(_)).into()),
            ("ITEM_BYTES", self.item_bytes),
            ("HAS_STATE", (!self.settings.state.is_empty()).into()),
            ("HAS_OUTPUTS", (self.settings.outputs > 0).into()),
        ];
        let defines: String = numbers
            .iter()
            .map(|(name, value)| format!("#define HETRUN_{name} {value}\n"))
            .collect();
        defines
            + &include_str!("gpu.c").replace(
                "HETRUN_SOURCE",
                &format!("#line 1 \"the GPU source\"\n{text}\n#line 1 \"hetrun's loops\""),
            )
    }

    fn params(&self) -> &[u8] {
        self.settings.state
    }

    fn items(&self, items: Range<usize>) -> &[u8] {
        &self.input[items.start * self.item_bytes..items.end * self.item_bytes]
    }

    fn launch(&self, outputs: usize) -> Launch {
        Launch::covering(if let GpuSource::Scatter(_) = self.source {
            SCATTER_THREADS
        } else {
            outputs
        })
    }
}
