//! How messages spell the options of a sum.

use std::fmt::Display;

use hetrun_core::Reduction;
use serde::{Deserialize, Serialize};

/// Who states the sum. This decides the spelling of its options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Caller {
    /// `hetrun kernel`, whose options are such as `--fast-math`.
    Command,
    /// A program that links the library, whose options are such as `fast_math`.
    #[default]
    Library,
    /// The Python package, whose options are such as `math="fast"`.
    Python,
}

impl Caller {
    /// The option that the library calls `name`.
    pub(crate) fn option(self, name: &str) -> String {
        match self {
            Self::Command => format!("--{}", name.replace('_', "-")),
            Self::Python if name.ends_with("_math") => {
                format!("math=\"{}\"", name.trim_end_matches("_math"))
            }
            Self::Library | Self::Python => name.into(),
        }
    }

    /// As [`Self::option`], with the `placeholder` that the command's help shows for its value.
    pub(crate) fn option_with(self, name: &str, placeholder: &str) -> String {
        match self {
            Self::Command => format!("{} {placeholder}", self.option(name)),
            Self::Library => name.into(),
            Self::Python => format!("{name}={placeholder}"),
        }
    }

    /// What the command's `option` gives the source, as `NAME` or as `NAME=VALUE`.
    pub(crate) fn named(self, option: &str, name: impl Display) -> String {
        match (self, option) {
            (Self::Command, _) => format!("--{option} {name}"),
            (Self::Python, "set" | "array") => format!("the keyword {name}"),
            (_, "param") => format!("parameter {name}"),
            (_, "set") => format!("setting {name}"),
            _ => format!("{option} {name}"),
        }
    }

    pub(crate) fn parameter(self, parameter: impl Display) -> String {
        self.named("param", parameter)
    }

    pub(crate) fn reduction(self, reduction: Reduction) -> String {
        let name = format!("{reduction:?}");
        let typed = name.to_lowercase().replace('(', ":").replace(')', "");
        match self {
            Self::Command => format!("--reduce {typed}"),
            Self::Python => format!("reduce=\"{typed}\""),
            Self::Library => format!("the reduction {name}"),
        }
    }

    /// What to do about a name that the source does not declare.
    pub(crate) fn undeclared_hint(self) -> &'static str {
        match self {
            Self::Command => "; if it is a constant, give it with --param or --set",
            Self::Library => "; if it is a constant, give it as a parameter or a setting",
            Self::Python => "; if it is a constant, give it as a keyword of the call",
        }
    }
}
