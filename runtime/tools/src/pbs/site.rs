//! The settings of `hetrun pbs` that stay the same from job to job, and their files.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use hetrun_core::Error;
use hetrun_engine::job::values::{self, count};
use hetrun_engine::os::files;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::batch::qsub::Dialect;
use crate::batch::quote::read_directive;

const SITE_FILE: &str = "/etc/hetrun/pbs.toml";

/// Each is an option, and a key of the file. `docs/pbs.md` lists them.
#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SiteSettings {
    /// The cores of each node
    #[arg(long, value_name = "N", value_parser = count::<1>)]
    #[serde(deserialize_with = "from_count::<1, _>")]
    pub(super) ncpus: Option<usize>,

    /// The GPUs of each node
    #[arg(long, value_name = "N", value_parser = count::<0>)]
    #[serde(deserialize_with = "from_count::<0, _>")]
    pub(super) ngpus: Option<usize>,

    /// The queue
    #[arg(long, value_name = "Q")]
    pub(super) queue: Option<Word>,

    /// The account to charge
    #[arg(long, value_name = "A")]
    pub(super) account: Option<Word>,

    /// A module to load in the job; may be repeated
    #[arg(long = "module", value_name = "M")]
    pub(super) modules: Vec<Word>,

    /// One more #PBS line, as in --directive='-m ae'; may be repeated
    #[arg(long = "directive", value_name = "D", allow_hyphen_values = true)]
    pub(super) directives: Vec<DirectiveLine>,

    /// The batch system [default: that of the qsub on the PATH, or openpbs]
    #[arg(long)]
    pub(super) dialect: Option<Dialect>,

    /// The most jobs that may follow the first [default: 10]
    #[arg(long, value_name = "N")]
    pub(super) max_resubmits: Option<u32>,

    /// The MPI launcher [default: mpirun, or else mpiexec or srun]
    #[arg(long, value_name = "PROGRAM")]
    pub(super) mpirun: Option<PathBuf>,

    /// One more word for mpirun; may be repeated
    #[arg(long = "mpirun-arg", value_name = "WORD", allow_hyphen_values = true)]
    pub(super) mpirun_args: Vec<String>,

    /// The longest walltime that a plan may ask for.
    #[arg(skip)]
    #[serde(deserialize_with = "from_time")]
    pub(super) max_walltime: Option<f64>,
}

impl SiteSettings {
    /// These settings over those of the user's file, over those of the site's.
    pub(super) fn complete(self, config: Option<&Path>) -> Result<Self, Error> {
        let set = |name| {
            env::var_os(name).filter(|value: &OsString| !value.is_empty()).map(PathBuf::from)
        };
        let site = match config.map(PathBuf::from).or(set("HETRUN_PBS_CONFIG")) {
            Some(path) => read(&path, true)?,
            None => read(Path::new(SITE_FILE), false)?,
        };
        let home = set("XDG_CONFIG_HOME").or(set("HOME").map(|home| home.join(".config")));
        let user = home.map(|home| read(&home.join("hetrun/pbs.toml"), false)).transpose()?;
        Ok(self.over(user.unwrap_or_default().over(site)))
    }

    fn over(self, other: Self) -> Self {
        Self {
            ncpus: self.ncpus.or(other.ncpus),
            ngpus: self.ngpus.or(other.ngpus),
            queue: self.queue.or(other.queue),
            account: self.account.or(other.account),
            modules: [other.modules, self.modules].concat(),
            directives: [other.directives, self.directives].concat(),
            dialect: self.dialect.or(other.dialect),
            max_resubmits: self.max_resubmits.or(other.max_resubmits),
            mpirun: self.mpirun.or(other.mpirun),
            mpirun_args: [other.mpirun_args, self.mpirun_args].concat(),
            max_walltime: self.max_walltime.or(other.max_walltime),
        }
    }
}

fn read(path: &Path, must_exist: bool) -> Result<SiteSettings, Error> {
    let name = path.display();
    let bytes = match files::read_small(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound && !must_exist => Vec::new(),
        other => other.map_err(|cause| Error::input(format!("cannot read {name}: {cause}")))?,
    };
    let at = |offset: usize, cause: &str| {
        let line = 1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count();
        Error::input(format!("{name}, line {line}: {}", cause.trim_end()))
    };
    let text =
        str::from_utf8(&bytes).map_err(|error| at(error.valid_up_to(), "it is not UTF-8"))?;
    toml::from_str(text)
        .map_err(|error| at(error.span().map_or(0, |span| span.start), error.message()))
}

/// A number of nodes, cores or GPUs.
fn from_count<'a, const LEAST: usize, D: Deserializer<'a>>(
    from: D,
) -> Result<Option<usize>, D::Error> {
    count::<LEAST>(&i64::deserialize(from)?.to_string()).map(Some).map_err(D::Error::custom)
}

fn from_time<'a, D: Deserializer<'a>>(from: D) -> Result<Option<f64>, D::Error> {
    let text = String::deserialize(from)
        .or(Err(D::Error::custom(r#"expected a time in quotes, such as "24:00:00""#)))?;
    values::walltime(&text).map(Some).map_err(D::Error::custom)
}

/// Text that fits on one line.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Word(pub(super) String);

impl TryFrom<String> for Word {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.trim().is_empty() || text.contains(char::is_control) {
            true => Err("expected one line of text, without control characters"),
            false => Ok(Self(text)),
        }
    }
}

impl std::str::FromStr for Word {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.to_owned().try_into()
    }
}

/// A whole line for the top of the script.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct DirectiveLine(pub(super) String);

impl TryFrom<String> for DirectiveLine {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let Word(text) = text.try_into()?;
        let (prefix, rest) = match text.trim().strip_prefix("#SBATCH") {
            Some(rest) => ("#SBATCH", rest.trim()),
            None => ("#PBS", text.trim().trim_start_matches("#PBS").trim()),
        };
        // A backslash at the end would join the next line to this one.
        match read_directive(rest).filter(|(_, rest)| !rest.ends_with('\\')) {
            Some((_, rest)) if rest.starts_with('-') => Ok(Self(format!("{prefix} {rest}"))),
            Some(_) => Err("expected options of qsub, such as '-l place=excl'"),
            None => Err("a quote is left open, or a backslash ends the line"),
        }
    }
}

impl std::str::FromStr for DirectiveLine {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.to_owned().try_into()
    }
}
