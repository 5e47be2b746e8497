//! A kernel whose terms are exact, so that a lost, doubled or stale byte changes the result.

use std::ops::Range;

use hetrun_core::Number;
use hetrun_device::{GpuKernel, Identity, Kernel, Launch, Tile};

/// An item of this value gives NaN.
pub const POISON: i32 = 9999;

/// How the GPU's threads divide the work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    Covering,
    Fixed,
    Scatter,
}

#[derive(Clone)]
pub struct Probe {
    pub style: Style,
    pub number: Number,
    pub item_words: usize,
    pub items: Vec<i32>,
    /// The first word is their number.
    pub params: Vec<i32>,
    /// Put before the GPU source.
    pub preamble: &'static str,
    /// That of the items, if they may stay on a GPU.
    pub identity: Option<Identity>,
}

impl Probe {
    pub fn new(items: usize, item_words: usize) -> Self {
        let words =
            (0..items * item_words).map(|word| (word * 7919 % 2003) as i32 - 1001).collect();
        Self {
            style: Style::Covering,
            number: Number::Float,
            item_words,
            items: words,
            params: vec![2, 5],
            preamble: "",
            identity: None,
        }
    }

    /// A term's bits, as the job's kind of number.
    pub fn term(&self, item: usize, output: usize) -> u64 {
        let value = self.items[(item + 1) * self.item_words - 1];
        let whole = i64::from(value) * (output % 7 + 1) as i64
            + i64::from(self.params[self.params.len() - 1])
            + item as i64 % 3;
        match self.number {
            Number::Float if value == POISON => f64::NAN.to_bits(),
            Number::Float => (whole as f64 * 0.375).to_bits(),
            _ => (whole as u64).wrapping_mul(0x1_0000_0001),
        }
    }
}

impl Kernel for Probe {
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        for item in items {
            tile.outputs()
                .for_each(|output| tile.add_bits(output, &[self.term(item, output)], |bits| bits));
            let own: Vec<f64> =
                (0..tile.item_outputs()).map(|k| f64::from_bits(self.term(item, k))).collect();
            tile.set_item(item, &own);
        }
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        Some(self)
    }
}

impl GpuKernel for Probe {
    fn source(&self) -> String {
        let Self { preamble, item_words, style, .. } = self;
        let settings = format!(
            "#define ITEM_WORDS {item_words}\n#define STYLE {}\n#define POISON {POISON}",
            *style as u8
        );
        format!("{preamble}\n{settings}\n{}", include_str!("probe.c"))
    }

    fn params(&self) -> &[u8] {
        bytemuck::cast_slice(&self.params)
    }

    fn items(&self, items: Range<usize>) -> &[u8] {
        bytemuck::cast_slice(
            &self.items[items.start * self.item_words..items.end * self.item_words],
        )
    }

    fn resident_item_bytes(&self) -> Option<usize> {
        self.identity.map(|_| self.item_words * size_of::<i32>())
    }

    fn identities(&self) -> [Identity; 2] {
        [self.identity.unwrap_or(Identity::ONLY); 2]
    }

    fn launch(&self, outputs: usize) -> Launch {
        match self.style {
            Style::Covering => Launch::covering(outputs),
            Style::Fixed => Launch::new(outputs.div_ceil(64), 64),
            Style::Scatter => Launch::covering(64),
        }
    }
}
