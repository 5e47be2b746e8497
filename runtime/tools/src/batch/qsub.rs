//! Tells which batch system is here, and hands it a script.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use hetrun_engine::cluster::batch::{client, environment};
use hetrun_engine::os::{files, stdio};

use super::header::Script;

const TIMEOUT: Duration = Duration::from_secs(120);
/// How OpenPBS's `qsub` exits at a limit such as `max_queued`.
const TOO_MANY_JOBS: i32 = 38;

/// OpenPBS says `pbs_version = 23.06.06`, and Torque `Version: 6.1.2`.
static BANNER: LazyLock<String> =
    LazyLock::new(|| client::ask("qstat", &["--version"]).unwrap_or_default().to_lowercase());

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Dialect {
    /// OpenPBS and PBS Professional
    #[value(name = "openpbs", alias = "pbspro")]
    #[serde(alias = "pbspro")]
    OpenPbs,
    Torque,
    /// The PBS directives that Slurm reads
    Slurm,
}

impl Dialect {
    /// That of the commands on the `PATH`, and OpenPBS's if they do not tell.
    pub(crate) fn detect() -> Self {
        let is_slurm = match client::find("qsub") {
            // Slurm's `qsub` is a Perl script, which has no option that names it.
            Some(qsub) => files::read_small(&qsub).is_ok_and(|text| {
                text.starts_with(b"#!") && text.windows(9).any(|w| w == b"use Slurm")
            }),
            None => client::find("sbatch").is_some(),
        };
        if is_slurm {
            return Self::Slurm;
        }
        if BANNER.contains("version:") { Self::Torque } else { Self::OpenPbs }
    }

    /// PBS has had that attribute since version 19, and refuses one that it does not know.
    pub(crate) fn can_tolerate_node_failures(self) -> bool {
        let major = || {
            let mut numbers =
                BANNER.split_once("pbs_version")?.1.split(|c: char| !c.is_ascii_digit());
            numbers.find_map(|number| number.parse::<u32>().ok())
        };
        self == Self::OpenPbs && major().is_none_or(|major| major >= 19)
    }
}

/// What was said against a script.
pub(crate) struct Refusal {
    pub(crate) text: String,
    /// Whether the user has as many jobs as the queue or the server allows.
    pub(crate) is_full: bool,
}

impl From<String> for Refusal {
    fn from(text: String) -> Self {
        Self { text, is_full: false }
    }
}

/// Whether a variable describes the current job, so that the next must not inherit it.
fn is_of_this_job(name: &str) -> bool {
    let settings = [
        "SLURM_CONF",
        "PBS_CONF",
        "PBS_SERVER",
        "PBS_DEFAULT",
        "PBS_EXEC",
        "PBS_HOME",
        "PBS_DPREFIX",
    ];
    let is_setting = settings.iter().any(|setting| name.starts_with(setting));
    let others = [
        "NCPUS",
        "OMP_NUM_THREADS",
        "TMPDIR",
        "CUDA_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "GPU_DEVICE_ORDINAL",
    ];
    (name.starts_with("SLURM") || name.starts_with("PBS_") || others.contains(&name)) && !is_setting
}

fn submitter(script: &Script) -> Option<PathBuf> {
    let names = if script.is_for_sbatch() { ["sbatch", "qsub"] } else { ["qsub", "sbatch"] };
    names.into_iter().find_map(client::find)
}

/// Submits `script` from `folder`, and returns the job's ID or what was said against it. The job's
/// logs may be called after `name`.
pub(crate) fn submit(script: &Script, name: &str, folder: &Path) -> Result<String, Refusal> {
    let program = submitter(script).ok_or("there is no qsub on the PATH".to_owned())?;
    // Slurm's `qsub` passes the script's path through a shell, so no user's text may be in it.
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || "._-".contains(*c);
    let name: String = name.chars().filter(is_plain).take(200).collect();
    let name = if name.starts_with(char::is_alphanumeric) { &name } else { "hetrun" };
    let unwritable = |cause| format!("cannot write the script in {}: {cause}", folder.display());
    let apart =
        tempfile::Builder::new().prefix(".hetrun-").tempdir_in(folder).map_err(unwritable)?;
    fs::write(apart.path().join(name), script.bytes()).map_err(unwritable)?;

    let mut command = Command::new(&program);
    command.arg(Path::new(apart.path().file_name().unwrap_or_default()).join(name));
    command.current_dir(folder).env("PWD", folder);
    // This becomes the next job's `PBS_O_PATH`, which may be its only way to find `qsub`.
    let mut path: Vec<_> = env::var_os("PATH").iter().flat_map(env::split_paths).collect();
    if let Some(own) = program.parent().filter(|own| !path.iter().any(|other| other == own)) {
        path.push(own.into());
        command.envs(env::join_paths(path).map(|path| ("PATH", path)));
    }
    if environment::batch_job_id().is_some() {
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_of_this_job))
        {
            command.env_remove(name);
        }
    }
    let shown = program.file_name().unwrap_or_default().display();
    let answer = client::run(&mut command, TIMEOUT).map_err(|cause| format!("{shown}: {cause}"))?;
    if !answer.status.success() {
        let said = answer.stdout + &answer.stderr;
        // Torque's words, and Slurm's.
        let limits = ["Maximum number of jobs", "MaxSubmitJob"];
        return Err(Refusal {
            text: format!("{shown} failed ({}):\n{}", answer.status, said.trim_end()),
            is_full: answer.status.code() == Some(TOO_MANY_JOBS)
                || limits.iter().any(|words| said.contains(words)),
        });
    }
    answer.stderr.lines().for_each(|line| stdio::notice(&format!("{shown} says: {line}")));
    // `sbatch` puts some words before it.
    let words = answer.stdout.lines().last().unwrap_or_default().split_whitespace();
    let mut ids = words.filter(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    Ok(ids.next().unwrap_or(answer.stdout.trim()).into())
}

/// Takes a job back, and tells whether that worked.
pub(crate) fn withdraw(id: &str) -> bool {
    client::ask(if environment::is_slurm() { "scancel" } else { "qdel" }, &[id]).is_some()
}
