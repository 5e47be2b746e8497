//! A sum as one rank describes it, without the types of its values.

use std::sync::Arc;

use hetrun_compiler::{Caller, Precision, RunTime};
use hetrun_core::{Error, FixedPoint, Fold};
use hetrun_engine::job::description::OUTPUTS_MAX;
use hetrun_engine::os::shared_buffer::SharedBuffer;

use super::resident::Registration;

/// Which ranks hold the rows.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(crate) enum Place {
    Everywhere,
    Root,
    Spread,
}

/// The items or the targets that one rank passes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalRows<'a> {
    pub(crate) place: Place,
    pub(crate) bytes: &'a [u8],
    /// The size of one value, and the values in a row.
    pub(crate) value_bytes: usize,
    pub(crate) width: usize,
    /// The number of rows, if they have no values.
    pub(crate) indices: Option<usize>,
    pub(crate) registration: Option<&'a Registration>,
    /// The buffer that `bytes` are, if the caller has put them where workers can map them.
    pub(crate) shared: Option<&'a Arc<SharedBuffer>>,
}

impl LocalRows<'_> {
    pub(crate) fn row_bytes(&self) -> usize {
        if self.indices.is_some() { 0 } else { self.width.saturating_mul(self.value_bytes) }
    }

    /// Call [`Settings::check`] first.
    pub(crate) fn count(&self) -> usize {
        self.indices.unwrap_or_else(|| self.bytes.len() / self.row_bytes())
    }

    /// `noun` is what one row is called.
    fn check(&self, noun: &str) -> Result<(), Error> {
        let (width, article) = (self.width, if noun == "item" { "an" } else { "a" });
        if width == 0 || self.value_bytes == 0 {
            return Err(Error::input(format!("{article} {noun} must have a size")));
        }
        match self.bytes.len() / self.value_bytes {
            values if values % width == 0 => Ok(()),
            values => Err(Error::input(format!(
                "{values} values are not a whole number of {noun}s of {width}"
            ))),
        }
    }
}

/// A callback's twin for GPUs. Its `Debug` form is part of a checkpoint's identity.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) enum GpuSource<'a> {
    Term(&'a str),
    Scatter(&'a str),
}

/// What only a sum from source has, besides its text and its targets.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SourceOptions {
    /// Each as `NAME=VALUE`.
    pub(crate) parameters: Vec<String>,
    pub(crate) strict_math: bool,
    pub(crate) fast_math: bool,
    pub(crate) values: Option<usize>,
    pub(crate) has_indices: bool,
    pub(crate) dimensions: Option<usize>,
    pub(crate) run_time: RunTime,
    pub(crate) caller: Caller,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings<'a> {
    pub(crate) items: LocalRows<'a>,
    pub(crate) targets: Option<LocalRows<'a>>,
    pub(crate) outputs: usize,
    /// The name of the outputs' type.
    pub(crate) output_type: &'static str,
    pub(crate) fold: Fold,
    pub(crate) item_outputs: usize,
    pub(crate) is_tiled: bool,
    pub(crate) is_for_root: bool,
    pub(crate) bound: Option<f64>,
    pub(crate) state: &'a [u8],
    pub(crate) gpu: Option<GpuSource<'a>>,
    /// The term and its type `real`, in place of a callback.
    pub(crate) source: Option<(&'a str, Precision)>,
    pub(crate) source_options: SourceOptions,
    pub(crate) name: &'a str,
    pub(crate) step: Option<u64>,
    /// Tells one kernel from another, for their rates. A callback's may differ between ranks.
    pub(crate) kind: u64,
}

impl Settings<'_> {
    /// Refuses what this rank alone can see to be wrong.
    pub(crate) fn check(&self, is_reproducible: bool) -> Result<(), Error> {
        self.items.check("item")?;
        self.targets.iter().try_for_each(|rows| rows.check("target"))?;
        let sizes = [self.outputs, self.item_outputs, self.items.indices.unwrap_or(0)];
        let complaint = if self.outputs == 0 && self.item_outputs == 0 && self.targets.is_none() {
            "the sum has no outputs".into()
        } else if sizes.iter().any(|count| *count > OUTPUTS_MAX) {
            format!("the sum has more than the limit of {OUTPUTS_MAX} items or outputs")
        } else if let Some(misfit) = self.misfit() {
            misfit
        } else if self.item_outputs > 0 && matches!(self.gpu, Some(GpuSource::Term(_))) {
            "item outputs need GPU source that defines scatter, not term".into()
        } else if self.bound.is_some_and(|bound| !FixedPoint::BOUNDS.contains(&bound)) {
            "the bound must lie between 1e-20 and 1e30".into()
        } else if is_reproducible
            && self.source.is_none()
            && self.bound.is_none()
            && !self.fold.is_exact()
        {
            "the option reproducible needs the sum's bound".into()
        } else {
            return Ok(());
        };
        Err(Error::input(complaint))
    }

    /// Says which setting is for a source though the sum has a callback, or the reverse.
    fn misfit(&self) -> Option<String> {
        if self.source.is_none() {
            let options = &self.source_options;
            let for_sources = [
                ("targets", self.targets.is_some()),
                ("parameters", !options.parameters.is_empty()),
                ("strict_math or fast_math", options.strict_math || options.fast_math),
                ("values or indices", options.values.is_some() || options.has_indices),
                ("settings, arrays, a cut-off or a period", *options != SourceOptions::default()),
                (
                    "a reduction other than the sum, minimum or maximum",
                    !self.fold.reduction.is_plain(),
                ),
            ];
            let (name, _) = for_sources.into_iter().find(|setting| setting.1)?;
            return Some(format!("only a sum from source can have {name}"));
        }
        let for_callbacks = [
            ("item outputs", self.item_outputs > 0),
            ("a state; give it targets, settings or arrays", !self.state.is_empty()),
            ("gpu_term or gpu_scatter, since the source runs on GPUs too", self.gpu.is_some()),
        ];
        let (name, _) = for_callbacks.into_iter().find(|setting| setting.1)?;
        Some(format!("a sum from source cannot have {name}"))
    }

    /// Whether each kind of device may round the result in its own way. Math functions do, and so
    /// may a callback and its GPU source.
    pub(crate) fn is_rounded(&self) -> bool {
        self.source.is_some() || !self.fold.is_exact()
    }

    /// Whether the items and the targets are one registered array.
    pub(crate) fn has_one_array(&self) -> bool {
        let identity =
            |rows: LocalRows<'_>| Some((std::ptr::from_ref(rows.registration?), rows.width));
        identity(self.items).is_some() && identity(self.items) == self.targets.and_then(identity)
    }
}
