//! How messages spell the options of a sum.

use std::fmt::Display;

use hetrun_core::Reduction;
use serde::{Deserialize, Serialize};

/// Who states the sum. This decides nothing but the spelling of its options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Caller {
    /// `hetrun kernel`, whose options are such as `--fast-math`.
    Command,
    /// A program that links the library, whose options are such as `fast_math`.
    #[default]
    Library,
}

impl Caller {
    /// The option that the library calls `name`.
    pub(crate) fn option(self, name: &str) -> String {
        match self {
            Self::Command => format!("--{}", name.replace('_', "-")),
            Self::Library => name.into(),
        }
    }

    /// As [`Self::option`], with the `placeholder` that the command's help shows for its value.
    pub(crate) fn option_with(self, name: &str, placeholder: &str) -> String {
        match self {
            Self::Command => format!("{} {placeholder}", self.option(name)),
            Self::Library => name.into(),
        }
    }

    /// What the command's `option` gives the source, as `NAME` or as `NAME=VALUE`.
    pub(crate) fn named(self, option: &str, name: impl Display) -> String {
        match (self, option) {
            (Self::Command, _) => format!("--{option} {name}"),
            (Self::Library, "param") => format!("parameter {name}"),
            (Self::Library, "set") => format!("setting {name}"),
            (Self::Library, _) => format!("{option} {name}"),
        }
    }

    pub(crate) fn parameter(self, parameter: impl Display) -> String {
        self.named("param", parameter)
    }

    pub(crate) fn reduction(self, reduction: Reduction) -> String {
        let name = format!("{reduction:?}");
        match self {
            Self::Command => {
                format!("--reduce {}", name.to_lowercase().replace('(', ":").replace(')', ""))
            }
            Self::Library => format!("the reduction {name}"),
        }
    }

    /// What to do about a name that the source does not declare.
    pub(crate) fn undeclared_hint(self) -> &'static str {
        match self {
            Self::Command => "; if it is a constant, give it with --param or --set",
            Self::Library => "; if it is a constant, give it as a parameter or a setting",
        }
    }
}
