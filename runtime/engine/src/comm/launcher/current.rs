//! The `mpirun` or `srun` that started this process, as the environment and `/proc` show it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use hetrun_core::Error;
use rustix::fs::{Mode, OFlags};

use super::table::{INSIDE_SRUN, LAUNCHERS, Launcher, SIGNAL_PATIENCE_S, SRUN, UNKNOWN};
use crate::comm::implementation::{self, is_built_for_open_mpi};
use crate::os::proc;

/// The prefixes of the variables that tie a process to its launcher.
const PREFIXES: [&str; 10] = [
    crate::job::launch_settings::VARIABLE,
    "OMPI_",
    "PMIX_",
    "PMI_",
    "HYDI_",
    "HYDRA_",
    "MPI_LOCAL",
    "ORTE_",
    "PRTE_",
    "PALS_",
];
/// The longest wait for a launcher to start the other ranks of this node.
const SIBLINGS_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for each of those ranks to count them too.
const SIBLINGS_PAUSE: Duration = Duration::from_millis(200);

/// The launcher of which this process is a rank.
pub(crate) static CURRENT: LazyLock<Option<&Launcher>> = LazyLock::new(|| {
    let found = LAUNCHERS.into_iter().chain([&UNKNOWN]).find(|kind| is_any_set(kind.signs))?;
    match found == &SRUN {
        true if is_any_set(INSIDE_SRUN) => Some(&UNKNOWN),
        true if is_at_sruns_prompt() => None,
        _ => Some(found),
    }
});

fn is_any_set(names: &[&str]) -> bool {
    names.iter().any(|name| env::var_os(name).is_some())
}

fn number(names: &[&str]) -> Option<usize> {
    names.iter().find_map(|name| env::var(name).ok()?.parse().ok())
}

/// The shell of `srun -n4 --pty bash` is task 0 of 4, but a command typed there has no peers.
fn is_at_sruns_prompt() -> bool {
    let mut in_task = proc::ancestors().take_while(|pid| is_in_rank(*pid, &SRUN));
    is_any_set(&["SLURM_PTY_PORT"]) && in_task.any(proc::is_interactive_shell)
}

/// Whether the process has this one's place in the job, as a wrapper script does.
fn is_in_rank(pid: u32, launcher: &Launcher) -> bool {
    let mut names = launcher.signs.iter().chain(launcher.rank);
    names.all(|name| proc::variable(pid, name) == env::var(name).ok())
}

/// The launcher's process on this node.
pub(crate) fn local_launcher() -> Option<u32> {
    let launcher = (*CURRENT)?;
    proc::ancestors().find(|pid| !is_in_rank(*pid, launcher))
}

/// The number of ranks that the launcher says it started.
pub fn size() -> Option<usize> {
    number((*CURRENT)?.size)
}

/// How many of those are on this node.
pub fn local_size() -> Option<usize> {
    number((*CURRENT)?.local_size)
}

/// The rank that the launcher says this is.
pub fn rank() -> Option<usize> {
    number((*CURRENT)?.rank)
}

fn may_have_peers() -> bool {
    CURRENT.is_some() && size() != Some(1)
}

/// Whether the launcher offers MPI a way to find the other ranks.
fn has_pmi() -> bool {
    is_any_set(&["PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"])
}

/// Whether a job must start MPI. Under an `srun` with no PMI, Open MPI would only abort, with the
/// advice to build it anew. That is left to [`mismatch`].
pub fn needs_mpi() -> bool {
    may_have_peers() && !(*CURRENT == Some(&SRUN) && !has_pmi() && is_built_for_open_mpi())
}

/// How long a chunk may take to finish after a signal.
pub fn signal_patience_s() -> f64 {
    CURRENT.map_or(SIGNAL_PATIENCE_S, |launcher| launcher.signal_patience_s)
}

/// Whether other ranks are known to exist.
pub fn has_peers() -> bool {
    size() > Some(1) || local_size() > Some(1) || rank() > Some(0)
}

/// Whether other ranks may wait for this one in `MPI_Init`.
pub fn may_be_awaited() -> bool {
    may_have_peers() && has_pmi()
}

/// Why ranks that MPI has left each in a world of its own must not go on, each with the whole job.
pub fn mismatch(world_size: usize) -> Option<Error> {
    let launcher = CURRENT.filter(|_| world_size == 1)?;
    let started = match size() {
        Some(1) => return None,
        Some(size) => format!("{size} ranks"),
        None if has_peers() => "several ranks".into(),
        None if launcher == &UNKNOWN => "this rank".into(),
        None => return None,
    };
    let sign = launcher.signs.iter().find(|name| is_any_set(&[name]))?;
    let mpirun = implementation::own_mpirun().map(|path| format!(" ({})", path.display()));
    Some(Error::input(format!(
        "{} has started {started} (it has set {sign}), but MPI finds no other rank: this program \
         was built for {}{}; {}",
        launcher.name,
        implementation::name(),
        mpirun.unwrap_or_default(),
        launcher.remedy
    )))
}

/// Whether this is the one rank that reports a [`mismatch`]. Where the launcher gives no size,
/// rank 0 may have no way to know of it.
pub fn reports_mismatch() -> bool {
    let first_to_know = usize::from(size().is_none() && *CURRENT != Some(&UNKNOWN));
    rank().is_none_or(|rank| rank == first_to_know)
}

/// Where ranks outnumber cores, Open MPI would hand the core to a worker for a whole time slice at
/// each probe that finds nothing. hetrun sleeps or yields by itself when it waits.
///
/// # Safety
///
/// No other thread may be running, since this changes the environment.
pub unsafe fn keep_core_when_idle() {
    const SETTING: &str = "OMPI_MCA_mpi_yield_when_idle";
    if may_have_peers() && !is_any_set(&[SETTING]) {
        // SAFETY: the caller has no other thread.
        unsafe { env::set_var(SETTING, "0") };
    }
}

/// The `--mpi` of `srun` that suits the MPI of this program.
pub fn pmi() -> &'static str {
    if is_built_for_open_mpi() { "pmix" } else { "pmi2" }
}

/// For a process that will start no MPI: whether it is to do its command. Of the copies that a
/// launcher has started, only rank 0 is. A command in a rank's script is that script's own.
///
/// Returns once the process may exit.
pub fn claim_command() -> bool {
    let parent = std::os::unix::process::parent_id();
    let Some(launcher) = CURRENT.filter(|_| has_peers() && local_launcher() == Some(parent)) else {
        return true;
    };
    if launcher.minds_early_exit {
        let started = Instant::now();
        let is_starting =
            || proc::children(parent).is_some_and(|all| Some(all.len()) < local_size());
        while is_starting() && started.elapsed() < SIBLINGS_TIMEOUT {
            thread::sleep(SIBLINGS_PAUSE / 10);
        }
        thread::sleep(SIBLINGS_PAUSE);
    }
    rank().is_none_or(|rank| rank == 0)
}

/// The variables that a child process must not see, lest it take itself for this rank.
pub fn variables() -> impl Iterator<Item = OsString> {
    let starts = || PREFIXES.iter().chain(SRUN.signs).chain(UNKNOWN.signs);
    let names = env::vars_os().map(|(name, _)| name);
    names.filter(move |name| starts().any(|p| name.as_encoded_bytes().starts_with(p.as_bytes())))
}

/// A variable as the launcher's process on this node has it. A batch system starts that process,
/// whereas the launcher may give its ranks the variables of the first node.
pub fn own_variable(name: &str) -> Option<String> {
    proc::variable(local_launcher()?, name)
}

/// The terminal on which the launcher shows this rank's stderr, which is itself always a pipe.
pub fn terminal() -> Option<File> {
    rank()?;
    let stderr = fs::read_link(format!("/proc/{}/fd/2", proc::mpirun()?)).ok()?;
    let name =
        stderr.to_str().filter(|n| n.starts_with("/dev/pts/") || n.starts_with("/dev/tty"))?;
    let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(name, flags, Mode::empty()).ok().map(File::from)
}
