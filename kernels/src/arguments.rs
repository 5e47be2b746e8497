//! Checks of the command line that several apps share.

use std::fmt::Display;
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hetrun::Error;

/// Up to here, an `f32` holds every index exactly.
pub const AXIS_POINTS_MAX: usize = 1 << 24;

pub fn axis_points(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=AXIS_POINTS_MAX).contains(count));
    count.ok_or(format!("expected whole numbers from 1 to {AXIS_POINTS_MAX}"))
}

pub fn number_in(text: &str, range: RangeInclusive<f64>) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or(format!("expected a number from {} to {}", range.start(), range.end()))
}

/// Turns the cause of a refusal into bad input that names the user's file.
pub fn in_file<C: Display>(path: &Path) -> impl Fn(C) -> Error {
    move |cause| Error::input(format!("{}: {cause}", path.display()))
}

pub fn cannot_read(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::input(format!("cannot read {}: {cause}", path.display()))
}

pub fn cannot_write(path: &Path, cause: impl Display) -> Error {
    Error::input(format!("cannot write {}: {cause}", path.display()))
}

/// The one of `formats`, which are two or more, whose extension an output's name has.
pub fn output_format<T: Copy>(path: &Path, formats: &[(&str, T)]) -> Result<T, Error> {
    let extension = path.extension().unwrap_or_default();
    let found = formats.iter().find(|(name, _)| extension.eq_ignore_ascii_case(name));
    found.map(|(_, format)| *format).ok_or_else(|| {
        let mut names: Vec<_> = formats.iter().map(|(name, _)| format!(".{name}")).collect();
        let last = names.pop().unwrap_or_default();
        cannot_write(path, format!("the name must end in {} or {last}", names.join(", ")))
    })
}

/// Whether `path` leads to the same file as one of `inputs`.
pub fn is_among(path: &Path, inputs: &[&Path]) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(path).is_some_and(|own| inputs.iter().any(|input| identity(input) == Some(own)))
}
