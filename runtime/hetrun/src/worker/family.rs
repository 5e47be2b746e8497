//! Signals all that a process has started, whatever groups and sessions they have moved to.

use std::fs;

use rustix::process::{self, Pid, Signal};

/// Makes this process the parent of any descendant whose own parent dies.
pub(crate) fn adopt_orphans() -> std::io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

pub(crate) fn signal_descendants(signals: &[Signal]) {
    let mut family = vec![process::getpid()];
    let mut next = 0;
    while let Some(parent) = family.get(next) {
        let tasks = fs::read_dir(format!("/proc/{}/task", parent.as_raw_pid()))
            .into_iter()
            .flatten()
            .flatten();
        let lists: Vec<String> = tasks
            .filter_map(|task| fs::read_to_string(task.path().join("children")).ok())
            .collect();
        family.extend(
            lists
                .iter()
                .flat_map(|l| l.split_whitespace())
                .filter_map(|p| Pid::from_raw(p.parse().ok()?)),
        );
        next += 1;
    }
    for (pid, signal) in family[1..].iter().flat_map(|pid| signals.iter().map(move |s| (pid, s))) {
        let _ = process::kill_process(*pid, *signal);
    }
}
