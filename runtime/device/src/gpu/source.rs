//! The text that a GPU's compiler gets.

use hetrun_core::{Join, Layout, Number, Reduction};

use super::arithmetic::Arithmetic;

/// Whether the user wants to see what the compiler says about a kernel that it accepts.
pub(super) fn shows_compiler_log() -> bool {
    std::env::var_os("HETRUN_COMPILER_LOG").is_some_and(|value| !value.is_empty())
}

/// A kernel's source behind the prelude, and the settings that the prelude reads.
pub(crate) fn full_source(source: &str, layout: &Layout, arithmetic: Arithmetic) -> String {
    let fold = layout.shape.fold;
    let flags = [
        ("REPRODUCIBLE", layout.reproducible.into()),
        ("ITEM_OUTPUTS", layout.shape.item_outputs),
        ("HETRUN_SIGNED", (fold.number == Number::Signed).into()),
        ("HETRUN_UNSIGNED", (fold.number == Number::Unsigned).into()),
        ("HETRUN_RANKED", (fold.join() == Join::MaxBits).into()),
        ("HETRUN_MIN", (fold.reduction != Reduction::Max).into()),
    ];
    let mut text: String =
        flags.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
    if let Some(fixed) = layout.fixed_point() {
        // Both are powers of two, which hexadecimal literals give exactly.
        let (limit, scale) = (fixed.limit().log2().round(), -fixed.quantum().log2().round());
        text += &format!("#define SUM_LIMIT 0x1p{limit}f\n#define SUM_SCALE 0x1p{scale}f\n");
    }
    arithmetic.heading() + &text + include_str!("prelude.h") + source
}
