//! Tells the site's `mpirun`, `mpiexec` or `srun` what to start, in its own words.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io};

use hetrun_core::Error;
use hetrun_engine::cluster::batch::{allocation, environment};
use hetrun_engine::cluster::host_file::ListedHost;
use hetrun_engine::comm::launcher::table::{LAUNCHERS, Launcher, OPEN_MPI_4, SRUN};
use hetrun_engine::comm::{implementation, launcher};
use hetrun_engine::os::files::find_program;

use super::LaunchOptions;
use super::process_group::{ProcessGroup, Query, QueryOutput, ask};

/// The launchers that are looked for on the `PATH`, in this order.
const PROGRAMS: [&str; 3] = ["mpirun", "mpiexec", "srun"];
/// The most hosts that are probed at once.
const PROBES_MAX: usize = 32;
const PROBE_TRIES: usize = 4;
/// Prints a host's own name, if it can see the program `$0` and the folder `$1`.
const PROBE: &str = r#"if test -x "$0" && test -d "$1"; then uname -n; else echo "it cannot see $0 or $1" >&2; exit 1; fi"#;

/// Where to start a job.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum RankLayout {
    /// Wherever `mpirun` puts so many ranks.
    Ranks(usize),
    Hosts(Vec<ListedHost>),
}

impl RankLayout {
    /// Whether the two differ in the order of their hosts at most.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Hosts(own), Self::Hosts(others)) => {
                BTreeSet::from_iter(own) == BTreeSet::from_iter(others)
            }
            _ => self == other,
        }
    }
}

pub(super) struct Mpirun<'a> {
    program: PathBuf,
    kind: &'static Launcher,
    /// The words of every start: hetrun's own, and the user's.
    own: Vec<String>,
    users: &'a [OsString],
    /// The variables of every start.
    settings: Vec<(&'static str, &'static str)>,
}

/// Refuses a launcher that `launch` would refuse. One that does not run here may do so in the job.
pub(crate) fn check_mpirun(program: &Path) -> Result<(), Error> {
    match ask(program, &["--version"]) {
        Ok(QueryOutput { code: 0, stdout, stderr }) => {
            recognise(program, &(stdout + &stderr)).map(drop)
        }
        _ => Ok(()),
    }
}

fn recognise(program: &Path, banner: &str) -> Result<&'static Launcher, Error> {
    LAUNCHERS.into_iter().find(|kind| (kind.is_banner)(banner)).ok_or_else(|| {
        let known = LAUNCHERS.map(|kind| kind.name).join(", ");
        Error::input(format!(
            "{} is a launcher that hetrun does not know: to --version it says {:?}; \
             give --mpirun one of these: {known}",
            program.display(),
            first_line(banner).unwrap_or_default()
        ))
    })
}

/// The option with which `srun` joins the ranks, unless the user or the site has chosen one.
fn srun_pmi(srun: &Path, users: &[OsString]) -> Option<String> {
    let is_given = users.iter().any(|word| word.as_encoded_bytes().starts_with(b"--mpi"));
    if is_given || env::var_os("SLURM_MPI_TYPE").is_some() {
        return None;
    }
    let beside = Some(srun.with_file_name("scontrol")).filter(|path| path.is_file());
    let config = ask(&beside.unwrap_or("scontrol".into()), &["show", "config"]).ok()?.stdout;
    let line = config.lines().find(|line| line.starts_with("MpiDefault "))?;
    let is_unset = ["none", "(null)"].contains(&line.split_once('=')?.1.trim());
    is_unset.then(|| format!("--mpi={}", launcher::pmi()))
}

/// Where hetrun and its MPI are installed together, as by the wheel, another MPI's launcher may
/// come first on the `PATH`. Otherwise the site's choice on the `PATH` wins.
fn default_launcher() -> Option<PathBuf> {
    let own = implementation::own_mpirun();
    let beside = env::current_exe().ok().map(|program| program.with_file_name("mpirun"));
    let mut names = PROGRAMS.into_iter().map(PathBuf::from);
    let on_path = names.find(|name| find_program(name, &["PATH"]).is_some());
    beside.filter(|path| Some(path) == own.as_ref()).or(on_path).or(own)
}

impl<'a> Mpirun<'a> {
    pub(super) fn find(options: &'a LaunchOptions) -> Result<Self, Error> {
        let program = options.mpirun.clone().or_else(default_launcher).ok_or(Error::input(
            "there is no mpirun, mpiexec or srun on the PATH; load your MPI's module, or give --mpirun",
        ))?;
        let QueryOutput { stdout, stderr, .. } = ask(&program, &["--version"])
            .map_err(|cause| Error::input(format!("cannot run {}: {cause}", program.display())))?;
        let kind = recognise(&program, &(stdout + &stderr))?;
        let (users, path) =
            (&options.mpirun_arg[..], find_program(&program, &["PATH"]).unwrap_or_default());
        // hetrun pins each thread itself, to the cores that the job was given.
        let own = kind.options.iter().chain(kind.unbound(&path, users));
        let mut own: Vec<String> = own.map(|word| String::from(*word)).collect();
        own.extend((kind == &SRUN).then(|| srun_pmi(&path, users)).flatten());
        // After a rank's death, nothing is worth the two seconds for which Open MPI 4 would wait.
        // But `qdel` signals `mpirun` too, and the ranks need them to save.
        let wait_s = if environment::batch_job_id().is_some() { "1" } else { "0" };
        let wait = (kind == &OPEN_MPI_4).then_some(("OMPI_MCA_odls_base_sigkill_timeout", wait_s));
        let settings = kind.oversubscription(&path, users).into_iter().chain(wait);
        let settings = settings.filter(|(name, _)| env::var_os(name).is_none()).collect();
        Ok(Self { program, kind, own, users, settings })
    }

    fn command(&self, layout: &RankLayout) -> Command {
        let mut command = Command::new(&self.program);
        command.envs(self.settings.iter().copied());
        for name in self.kind.unset {
            command.env_remove(name);
        }
        command.args(&self.own);
        match layout {
            // The user's words may say where these go, and the later of two options counts.
            RankLayout::Ranks(ranks) => {
                let nodes = allocation::listed_hosts().map_or(1, |hosts| hosts.len().max(1));
                command.args((self.kind.count)(*ranks, nodes)).args(self.users)
            }
            RankLayout::Hosts(hosts) => {
                let slots: Vec<_> = hosts.iter().map(|host| (&*host.name, host.slots)).collect();
                command.args(self.users).args((self.kind.place)(&slots))
            }
        };
        command
    }

    pub(super) fn start(
        &self,
        layout: &RankLayout,
        words: &[OsString],
    ) -> io::Result<ProcessGroup> {
        let mut command = self.command(layout);
        let mut running =
            ProcessGroup::start(command.args(escape_words(words)).stdin(open_input()))?;
        running.may_hide_loss = self.kind.may_hide_loss;
        Ok(running)
    }

    /// Runs a trivial job on each host. Returns each one's own name, or why it is of no use.
    pub(super) fn probe(
        &self,
        names: &[String],
        seen: [&Path; 2],
        timeout: Duration,
    ) -> Vec<Result<String, Error>> {
        let start = |name: &String| {
            let mut command =
                self.command(&RankLayout::Hosts(vec![ListedHost { name: name.clone(), slots: 1 }]));
            Query::start(command.args(["sh", "-c", PROBE]).args(seen).stdin(open_input()), timeout)
        };
        let judge = |answer: io::Result<QueryOutput>| match answer
            .map_err(|cause| Error::failure(cause.to_string()))?
        {
            QueryOutput { code: 0, stdout, .. } if !stdout.is_empty() => {
                Ok(stdout.lines().last().unwrap_or_default().trim().into())
            }
            QueryOutput { code, stderr, .. } => Err(Error::failure(
                first_line(&stderr).unwrap_or(&format!("mpirun exited with {code}")),
            )),
        };
        let mut answers = Vec::new();
        for batch in names.chunks(PROBES_MAX) {
            let probes: Vec<_> = batch.iter().map(start).collect();
            for (name, probe) in batch.iter().zip(probes) {
                let mut answer = probe.and_then(Query::finish);
                for _ in 1..PROBE_TRIES {
                    if answer.as_ref().is_ok_and(is_race_in_launcher) {
                        answer = start(name).and_then(Query::finish);
                    }
                }
                answers.push(judge(answer));
            }
        }
        answers
    }
}

/// A launcher's stdin: a pipe that stays open and empty. Hydra passes an end-of-file on to the job,
/// and dies of SIGPIPE if the job has ended by then. The ranks put `/dev/null` in its place.
fn open_input() -> Stdio {
    Stdio::piped()
}

/// Whether a probe has failed through no fault of its host: an Open MPI 4 that ends may remove the
/// folder in which another is just making its own.
fn is_race_in_launcher(answer: &QueryOutput) -> bool {
    answer.code != 0 && answer.stderr.contains("orte_session_dir")
}

fn first_line(text: &str) -> Option<&str> {
    text.lines().find(|line| line.contains(char::is_alphabetic)).map(str::trim)
}

/// The same command, with no word that `mpirun` takes for its own. It would run all that follows a
/// lone colon as a second program, and Open MPI obeys `--mca` and the like wherever they stand.
fn escape_words(words: &[OsString]) -> Vec<OsString> {
    let is_taken = |word: &OsString| {
        let name = word.to_str().and_then(|word| word.strip_prefix('-')).unwrap_or_default();
        let name = name.trim_start_matches('-');
        word == ":" || name.ends_with("mca") || ["am", "tune", "app", "configfile"].contains(&name)
    };
    if !words.iter().any(is_taken) {
        return words.to_vec();
    }
    // Each word gets a mark in front, which the shell takes off again.
    let unmark = r#"for word do shift; set -- "$@" "${word#+}"; done; exec "$@""#;
    let marked = words.iter().map(|word| OsString::from_iter(["+".as_ref(), word.as_os_str()]));
    ["sh", "-c", unmark, "sh"].into_iter().map(OsString::from).chain(marked).collect()
}
