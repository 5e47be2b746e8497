//! Starts and ends the site's `mpirun`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use super::LaunchOptions;
use super::hosts::Host;
use crate::Error;

/// How long an `mpirun` gets to end its ranks before it is killed. One with a silent node never does.
const END_GRACE: Duration = Duration::from_millis(300);
/// The most hosts that are probed at once.
const PROBES_MAX: usize = 32;
/// Prints a host's own name, if it can see the program `$0` and the folder `$1`.
const PROBE: &str = r#"if test -x "$0" && test -d "$1"; then uname -n; else echo "it cannot see $0 or $1" >&2; exit 1; fi"#;

/// Where to start a job.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Allocation {
    /// Wherever `mpirun` puts so many ranks.
    Ranks(usize),
    Hosts(Vec<Host>),
}

impl Allocation {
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
    options: &'a LaunchOptions,
    is_open_mpi: bool,
}

impl<'a> Mpirun<'a> {
    pub(super) fn find(options: &'a LaunchOptions) -> Result<Self, Error> {
        let banner = Command::new(&options.mpirun).arg("--version").stdin(Stdio::null()).output();
        let banner = banner.map_err(|cause| {
            Error::input(format!("cannot run {}: {cause}", options.mpirun.display()))
        })?;
        let banner = String::from_utf8_lossy(&banner.stdout);
        Ok(Self { options, is_open_mpi: banner.contains("Open MPI") || banner.contains("OpenRTE") })
    }

    fn command(&self, allocation: &Allocation) -> Command {
        let mut command = Command::new(&self.options.mpirun);
        // The master needs no core of its own. And after a rank's death, nothing is worth the
        // two seconds for which Open MPI would wait. But `qdel` signals `mpirun` too, and the ranks
        // need them to save.
        let wait_s = if crate::view::report::batch_job_id().is_some() { "1" } else { "0" };
        let settings = [
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
            ("OMPI_MCA_odls_base_sigkill_timeout", wait_s),
        ];
        command.envs(
            settings
                .into_iter()
                .filter(|(name, _)| self.is_open_mpi && env::var_os(name).is_none()),
        );
        command.args(&self.options.mpirun_arg);
        match allocation {
            Allocation::Ranks(ranks) => command.args(["-np", &ranks.to_string()]),
            Allocation::Hosts(hosts) => {
                let list: Vec<_> =
                    hosts.iter().map(|host| format!("{}:{}", host.name, host.slots)).collect();
                let ranks: usize = hosts.iter().map(|host| host.slots).sum();
                command.args([
                    if self.is_open_mpi { "-H" } else { "-hosts" },
                    &list.join(","),
                    "-np",
                    &ranks.to_string(),
                ])
            }
        };
        // SAFETY: the closure makes two system calls, which are safe between a fork and an exec.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGTTOU, libc::SIG_IGN);
                Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?)
            })
        };
        // In a group of its own, it does not get the Ctrl-C that asks the launch to stop cleanly.
        command.process_group(0).stdin(Stdio::null());
        command
    }

    pub(super) fn start(&self, allocation: &Allocation, words: &[OsString]) -> io::Result<Running> {
        self.command(allocation).args(shield(words)).spawn().map(Running)
    }

    /// Runs a trivial job on each host. Returns each one's own name, or why it is of no use.
    pub(super) fn probe(
        &self,
        names: &[String],
        seen: [&Path; 2],
        timeout: Duration,
    ) -> Vec<Result<String, String>> {
        let start = |name: &String| {
            let mut command =
                self.command(&Allocation::Hosts(vec![Host { name: name.clone(), slots: 1 }]));
            let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
            command
                .args(["sh", "-c", PROBE])
                .args(seen)
                .stdout(stdout.try_clone()?)
                .stderr(stderr.try_clone()?);
            Ok::<_, io::Error>((Running(command.spawn()?), stdout, stderr))
        };
        let text = |mut file: std::fs::File| {
            let mut text = String::new();
            let _ = file.rewind().and_then(|()| file.take(4096).read_to_string(&mut text));
            text
        };
        let mut answers = Vec::new();
        for batch in names.chunks(PROBES_MAX) {
            let (probes, deadline): (Vec<_>, _) =
                (batch.iter().map(start).collect(), Instant::now() + timeout);
            for probe in probes {
                answers.push(probe.map_err(|cause| cause.to_string()).and_then(
                    |(probe, stdout, stderr)| match probe.wait_until(deadline) {
                        Some(0) => {
                            Ok(text(stdout).lines().last().unwrap_or_default().trim().into())
                        }
                        Some(code) => {
                            let said = text(stderr);
                            let first =
                                said.lines().find(|line| line.contains(char::is_alphabetic));
                            Err(first.map_or(format!("mpirun exited with {code}"), |line| {
                                line.trim().into()
                            }))
                        }
                        None => Err(format!("it gave no answer in {} s", timeout.as_secs())),
                    },
                ));
            }
        }
        answers
    }
}

/// The same command, with no word that `mpirun` takes for its own. It would run all that follows a
/// lone colon as a second program, and Open MPI obeys `--mca` and the like wherever they stand.
fn shield(words: &[OsString]) -> Vec<OsString> {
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

/// An `mpirun`. Dropping it ends it, with its whole process group.
pub(super) struct Running(Child);

impl Running {
    pub(super) fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Its exit status as a shell would give it, once it has ended. It stays a zombie until it
    /// is dropped, so that its group's ID cannot pass to another.
    pub(super) fn poll(&self) -> Option<i32> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status =
            rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.0)), options).ok()??;
        status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
    }

    fn wait_until(&self, deadline: Instant) -> Option<i32> {
        while self.poll().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
        self.poll()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let pid = Pid::from_child(&self.0);
        let _ = rustix::process::kill_process(pid, Signal::TERM);
        self.wait_until(Instant::now() + END_GRACE);
        let _ = rustix::process::kill_process_group(pid, Signal::KILL);
        let _ = self.0.wait();
    }
}
