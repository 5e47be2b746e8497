//! The options of the PQR reader.

/// The options that say which of a file's atoms are meant.
#[derive(Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Choice {
    /// Read only the MODEL with this number, or else this frame, counted from 1
    #[arg(long, value_name = "N")]
    pub(super) model: Option<u64>,

    /// Add up models and frames, as parts of one system
    #[arg(long)]
    pub(super) join: bool,

    /// The alternate location to read, such as A, or all to add them up
    #[arg(long, value_name = "LETTER|all", value_parser = Location::parse)]
    pub(super) altloc: Option<Location>,

    /// Read the charges even if they look like the occupancies of a PDB file
    #[arg(long)]
    pub(super) trust_charges: bool,
}

/// The value of `--altloc`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Location {
    Letter(u8),
    All,
}

impl Location {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text.as_bytes() {
            b"all" => Ok(Self::All),
            [letter] => Ok(Self::Letter(*letter)),
            _ => Err("expected one letter, such as A, or all"),
        }
    }
}
