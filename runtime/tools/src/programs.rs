//! What `exec` and `map` share to run a user's programs.
//!
//! Each program is the child of a *subreaper* (`PR_SET_CHILD_SUBREAPER`): a process that inherits
//! all that the program leaves running, and ends it.

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{env, io};

use hetrun_device::Gpu;
use hetrun_engine::os::codec::decode;
use hetrun_engine::os::descendants::adopt_orphans;
use hetrun_engine::worker::stop_signals;
use rustix::process::{self, Pid, WaitOptions};
use serde::de::DeserializeOwned;

/// The time between SIGTERM and SIGKILL for a program that is told to end.
pub(crate) const GRACE: Duration = Duration::from_secs(10);
/// The same for what it leaves behind, and for a program whose rank has died.
pub(crate) const ORPHAN_GRACE: Duration = Duration::from_secs(1);
/// How long the news of a signal to the whole job may take to reach a subreaper.
pub(crate) const STOP_WAIT: Duration = Duration::from_secs(1);
/// How long a program may take to go after SIGKILL. One that holds much GPU memory takes seconds.
pub(crate) const KILL_TIMEOUT_S: f64 = 60.0;

/// Makes this child of a rank a subreaper. Returns a socket that is readable when a child has ended.
pub(crate) fn become_subreaper() -> io::Result<UnixStream> {
    // This process must outlive its rank, to clean up.
    process::set_parent_process_death_signal(None)?;
    stop_signals::ignore()?;
    adopt_orphans()?;
    let (child_ends, writer) = UnixStream::pair()?;
    signal_hook::low_level::pipe::register(libc::SIGCHLD, writer)?;
    child_ends.set_nonblocking(true)?;
    Ok(child_ends)
}

/// Collects the children that have ended. Returns the status of `main` if it was one, and whether
/// any are left.
pub(crate) fn reap(main: Option<Pid>) -> (Option<ExitStatus>, bool) {
    let mut found = None;
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if Some(pid) == main => {
                found = Some(ExitStatus::from_raw(status.as_raw()))
            }
            Ok(Some(_)) => {}
            Ok(None) => return (found, true),
            Err(_) => return (found, false),
        }
    }
}

/// The variables for a program with so many `threads`, but for those that the user has set.
pub(crate) fn default_variables(threads: usize) -> impl Iterator<Item = (&'static str, String)> {
    // Python holds back what it prints to a pipe or a file, and loses that when a signal ends it.
    let defaults = [("OMP_NUM_THREADS", threads), ("PYTHONUNBUFFERED", 1)].into_iter();
    defaults.filter(|(name, _)| !is_set_by_user(name)).map(|(name, it)| (name, it.to_string()))
}

/// PBS sets `OMP_NUM_THREADS` in every job, to the same as `NCPUS`.
fn is_set_by_user(name: &str) -> bool {
    let is_under_pbs = name == "OMP_NUM_THREADS" && env::var_os("PBS_JOBID").is_some();
    env::var_os(name).is_some_and(|value| !is_under_pbs || Some(value) != env::var_os("NCPUS"))
}

/// The entry of `CUDA_VISIBLE_DEVICES` that chooses a CUDA device.
pub(crate) fn cuda_name(gpu: &Gpu) -> String {
    let listed = gpu.visible_devices.as_ref().and_then(|list| list.split(',').nth(gpu.ordinal));
    listed.map_or(gpu.ordinal.to_string(), String::from)
}

/// The message in a packet or a reply.
pub(crate) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> T {
    decode(bytes).expect("all ranks have the same version, and all run the same command")
}
