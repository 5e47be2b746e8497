//! `--deadline`: the host file is a pool, of which the core's scaler chooses the hosts to use.

use std::path::Path;

use hetrun_core::scaling::{Change, JobProgress, Reason, Scaler};
use hetrun_engine::checkpoint::lease;
use hetrun_engine::cluster::host_file::ListedHost;
use hetrun_engine::os::{format, stdio};
use hetrun_engine::records::events::EventLog;
use serde_json::json;

use super::host_tracker::HostTracker;
use super::job::LaunchedJob;
use super::mpirun::RankLayout;

pub(super) struct Pool {
    scaler: Scaler,
    /// The healthy hosts at the last look.
    names: Vec<String>,
    /// The job that is being measured, and the time of its latest report.
    followed: Option<(String, f64)>,
    is_quiet: bool,
    has_warned: bool,
}

impl Pool {
    pub(super) fn new(deadline_s: f64, min_nodes: usize, is_quiet: bool) -> Self {
        let scaler = Scaler::new(deadline_s, min_nodes);
        Self { scaler, names: Vec::new(), followed: None, is_quiet, has_warned: false }
    }

    /// Those of the `healthy` hosts that the job is to run on.
    pub(super) fn choose(&mut self, mut healthy: Vec<ListedHost>) -> Vec<ListedHost> {
        self.names = healthy.iter().map(|host| host.name.clone()).collect();
        let chosen = self.scaler.nodes(&self.names);
        healthy.retain(|host| chosen.contains(&host.name));
        healthy
    }

    /// Reads how `job` is doing, which may change the choice.
    pub(super) fn follow(
        &mut self,
        job: &LaunchedJob,
        root: &Path,
        tracker: &HostTracker,
        now_s: f64,
        log: &mut EventLog,
    ) {
        let Some(mut progress) = job.status(root).and_then(|own| lease::pace(root, own.generation))
        else {
            return;
        };
        match self.followed.replace((job.id.clone(), progress.time_s)) {
            Some((id, time_s)) if id == job.id && time_s == progress.time_s => return,
            Some((id, _)) if id == job.id => {}
            _ => self.scaler.handle_start((now_s - job.launched_s - progress.time_s).max(0.0)),
        }
        let RankLayout::Hosts(hosts) = &job.layout else { return };
        let Some(rates) = rates_by_entry(&progress, hosts, tracker) else { return };
        progress.rates = rates;
        if let Some(change) = self.scaler.observe(now_s, &progress, &self.names) {
            self.announce(&change, hosts.len(), log);
        }
        if let Some(overrun_s) = self.scaler.overrun_s()
            && !std::mem::replace(&mut self.has_warned, true)
        {
            let overrun = format::duration(overrun_s);
            stdio::warning(&format!("these hosts will miss the deadline by about {overrun}"));
            log.record("deadline_at_risk", json!({"overrun_s": overrun_s}));
        }
    }

    fn announce(&self, change: &Change, hosts_before: usize, log: &mut EventLog) {
        let Change { reason, added, released, before_s, after_s } = change;
        let fields = json!({"reason": reason, "added": added, "released": released, "left_before_s": before_s, "left_after_s": after_s});
        log.record("hosts_chosen", fields);
        let why = match reason {
            Reason::Grow => "the deadline needs more hosts".into(),
            Reason::Release => "the deadline needs fewer hosts".into(),
            Reason::Migrate => format!("leaving {}, where work has been slow", released.join(", ")),
        };
        if !self.is_quiet {
            let hosts = format::count(hosts_before + added.len() - released.len(), "host");
            let after = format::duration(*after_s);
            stdio::notice(&format!("{why}; moving to {hosts}, with about {after} to go"));
        }
    }
}

/// The job knows its nodes by their own names, and the host file may have several for one node.
fn rates_by_entry(
    progress: &JobProgress,
    hosts: &[ListedHost],
    tracker: &HostTracker,
) -> Option<Vec<(String, f64)>> {
    let rate = |host: &ListedHost| {
        let own = tracker.own_name(&host.name)?;
        let aliases = hosts.iter().filter(|other| tracker.own_name(&other.name) == Some(own));
        let (_, rate) = progress.rates.iter().find(|(name, _)| name == own)?;
        Some((host.name.clone(), rate / aliases.count() as f64))
    };
    hosts.iter().map(rate).collect()
}
