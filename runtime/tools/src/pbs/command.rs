//! `hetrun pbs`: prints a job script, or submits it.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hetrun_core::{Error, cannot};
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::job::values;
use hetrun_engine::os::stdio;

use super::header::Script;
use super::qsub::{self, Dialect};
use super::request::{Job, Request};
use super::script::Writer;
use super::site::Settings;
use crate::launch::mpirun;

/// Prints or submits a batch job that continues itself until it is done
#[derive(Debug, clap::Args)]
pub struct PbsOptions {
    /// Submit the script and print the job's ID, in place of the script
    #[arg(long)]
    pub(super) submit: bool,

    /// The nodes [default: by `hetrun plan`, as for --ncpus, --ngpus, --mem and --walltime]
    #[arg(long, value_name = "N", value_parser = values::count::<1>)]
    pub(super) nodes: Option<usize>,

    /// The memory of each node, as in 4gb or 200MiB
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    pub(super) mem: Option<u64>,

    /// The walltime of each job. One that needs more saves, and submits the next
    #[arg(long, value_name = "[[HH:]MM:]SS", value_parser = values::walltime)]
    pub(super) walltime: Option<f64>,

    /// Plan for the cheapest allocation that ends within this time
    #[arg(long, value_name = "[[HH:]MM:]SS", value_parser = values::walltime)]
    pub(super) deadline: Option<f64>,

    /// The site's settings [default: $HETRUN_PBS_CONFIG, or /etc/hetrun/pbs.toml]
    #[arg(long, value_name = "F.toml")]
    config: Option<PathBuf>,

    #[command(flatten)]
    settings: Settings,
}

fn memory(text: &str) -> Result<u64, &'static str> {
    // A bare number is bytes to PBS, and megabytes to Slurm.
    values::size(text)
        .ok()
        .filter(|bytes| *bytes >= 1 << 20)
        .ok_or("expected a size from 1mb, such as 4gb")
}

/// For a job of `app` with these `words`, which gave `options`.
pub(crate) fn run(
    own: &PbsOptions,
    app: &str,
    words: &[OsString],
    options: &RunOptions,
) -> Result<(), Error> {
    let settings = own.settings.clone().complete(own.config.as_deref())?;
    settings.mpirun.as_deref().map(mpirun::check_mpirun).transpose()?;
    // The job's launch gives it a checkpoint folder, if the user has not.
    let mut in_job = options.clone();
    in_job.checkpoint.get_or_insert_default();
    in_job.check()?;
    let job = Job { app, words, options };
    let request = Request::new(own, &settings, &job)?;
    let writer = Writer {
        dialect: settings.dialect.unwrap_or_else(Dialect::detect),
        request: &request,
        settings: &settings,
        job: &job,
        program: &env::current_exe().map_err(cannot("find this program"))?,
        folder: &working_folder()?,
    };
    writer.check()?;
    let text = writer.write();
    if !own.submit {
        return stdio::print(&text);
    }
    let id = qsub::submit(&Script::new(text.as_bytes()), &writer.name(), writer.folder);
    stdio::print(&(id.map_err(|refusal| Error::failure(refusal.text))? + "\n"))
}

/// By the shell's name for it if that is right, since other nodes may mount it elsewhere behind a link.
fn working_folder() -> Result<PathBuf, Error> {
    let identity = |path: &Path| path.metadata().ok().map(|folder| (folder.dev(), folder.ino()));
    let real = env::current_dir().map_err(cannot("find the current folder"))?;
    let named = env::var_os("PWD").map(PathBuf::from);
    Ok(named.filter(|path| path.is_absolute() && identity(path) == identity(&real)).unwrap_or(real))
}
