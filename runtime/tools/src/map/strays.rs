//! The processes of a task whose runner has been killed. The rank inherits them, and ends them.

use std::io;

use hetrun_engine::os::descendants::adopt_orphans;
use hetrun_engine::os::proc;
use rustix::process::{self, Pid, Signal, WaitOptions};

#[derive(Default)]
pub(super) struct Strays {
    /// The children that the rank had before any task, such as the `tee` of `2> >(tee log)`.
    others: Vec<u32>,
}

fn children() -> Vec<u32> {
    proc::children(std::process::id()).unwrap_or_default()
}

impl Strays {
    pub(super) fn adopt() -> io::Result<Self> {
        adopt_orphans().map(|()| Self { others: children() })
    }

    /// Kills the children that are no `runners`, whose own children then take their place. Tells
    /// whether there were none.
    pub(super) fn sweep(&self, runners: &[u32]) -> bool {
        let mut strays = children();
        strays.retain(|pid| !runners.contains(pid) && !self.others.contains(pid));
        for pid in strays.iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())) {
            let _ = process::kill_process(pid, Signal::KILL);
            let _ = process::waitpid(Some(pid), WaitOptions::NOHANG);
        }
        strays.is_empty()
    }
}
