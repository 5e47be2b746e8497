//! Signals all that a process has started, whatever groups and sessions they have moved to.

use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal};

use super::proc;

/// Makes this process the parent of any descendant whose own parent dies.
pub fn adopt_orphans() -> std::io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

pub fn signal_descendants(signals: &[Signal]) {
    for pid in descendants() {
        signals.iter().for_each(|signal| _ = process::kill_process(pid, *signal));
    }
}

/// Waits for all descendants to end by themselves, for `timeout` at most.
pub fn await_descendants(timeout: Duration) {
    let is_alive = |pid: &Pid| proc::state_of(pid.as_raw_pid() as u32).is_some_and(|it| it != 'Z');
    let started = Instant::now();
    while descendants().iter().any(is_alive) && started.elapsed() < timeout {
        std::thread::sleep(timeout / 100);
    }
}

fn descendants() -> Vec<Pid> {
    let (mut family, mut next) = (vec![std::process::id()], 0);
    while let Some(parent) = family.get(next) {
        family.extend(proc::children(*parent).unwrap_or_default());
        next += 1;
    }
    family[1..].iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())).collect()
}
