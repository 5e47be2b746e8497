//! The CPU's loops around a user's function.

pub mod lanes;

/// Each part leaves itself out where the form does not need it.
pub const LOOPS: &str = concat!(
    include_str!("vectors.c"),
    include_str!("panel.c"),
    include_str!("folds.c"),
    include_str!("scatter.c"),
    include_str!("outputs.c"),
    include_str!("near.c"),
    include_str!("add.c"),
);
