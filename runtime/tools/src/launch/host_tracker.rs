//! Which hosts a launch may use now: those in the host file, less those that have failed a probe or gone silent.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use hetrun_core::Error;
use hetrun_engine::checkpoint::status::JobStatus;
use hetrun_engine::cluster::host_file::ListedHost;
use hetrun_engine::os::{proc, stdio};
use hetrun_engine::records::events::EventLog;
use serde_json::json;

use super::host_list::HostList;
use super::mpirun::Mpirun;

pub(super) struct HostTracker {
    host_list: HostList,
    listed: Vec<ListedHost>,
    /// The latest reading. It counts once the next agrees, since an editor may be halfway through.
    reading: Result<Vec<ListedHost>, Error>,
    has_warned: bool,
    /// What each host that has answered a probe calls itself.
    own_names: BTreeMap<String, String>,
    /// A host stays here until it leaves the file.
    bad: BTreeSet<String>,
    /// What a host must be able to see: the program and the checkpoint folder.
    seen: [PathBuf; 2],
    timeout: Duration,
}

impl HostTracker {
    pub(super) fn new(
        host_list: HostList,
        seen: [PathBuf; 2],
        timeout: Duration,
    ) -> Result<Self, Error> {
        let listed = host_list.read()?;
        if listed.is_empty() {
            return Err(Error::input(format!("{host_list} names no host")));
        }
        let (own_names, bad) = Default::default();
        Ok(Self {
            host_list,
            reading: Ok(listed.clone()),
            listed,
            has_warned: false,
            own_names,
            bad,
            seen,
            timeout,
        })
    }

    /// Reads the file again, probes the hosts that are new, and returns the healthy ones.
    pub(super) fn healthy(&mut self, mpirun: &Mpirun<'_>, log: &mut EventLog) -> Vec<ListedHost> {
        let reading = self.host_list.read();
        let is_settled = std::mem::replace(&mut self.reading, reading.clone()) == reading;
        match reading {
            Ok(listed) if is_settled => (self.listed, self.has_warned) = (listed, false),
            Err(cause) if is_settled && !std::mem::replace(&mut self.has_warned, true) => {
                stdio::warning(&format!("the hosts stay as they are: {cause}"));
            }
            _ => {}
        }
        let listed: BTreeSet<&String> = self.listed.iter().map(|host| &host.name).collect();
        self.bad.retain(|name| listed.contains(name));
        self.own_names.retain(|name, _| listed.contains(name));
        let is_new =
            |name: &&String| !self.bad.contains(*name) && !self.own_names.contains_key(*name);
        let new: Vec<String> = listed.into_iter().filter(is_new).cloned().collect();
        let answers = mpirun.probe(&new, [&self.seen[0], &self.seen[1]], self.timeout);
        for (name, answer) in new.into_iter().zip(answers) {
            match answer {
                Ok(own_name) => drop(self.own_names.insert(name, own_name)),
                Err(cause) => self.exclude(name, &cause.to_string(), log),
            }
        }
        self.listed.iter().filter(|host| !self.bad.contains(&host.name)).cloned().collect()
    }

    /// What a host that has answered its probe calls itself.
    pub(super) fn own_name(&self, name: &str) -> Option<&String> {
        self.own_names.get(name)
    }

    /// Excludes the hosts that the master found silent. If its report is doubtful, all are probed again.
    pub(super) fn after_loss(&mut self, status: Option<&JobStatus>, log: &mut EventLog) {
        let lost = status.map_or(&[][..], |status| &status.lost_hosts);
        let blamed = self.own_names.iter().filter(|(_, own)| lost.contains(own));
        let blamed: Vec<String> = blamed.map(|(name, _)| name.clone()).collect();
        // A master that blames all the others may be the one that was cut off. And a rank that
        // froze on the master's own host says nothing against that host.
        let is_credible = status.is_some_and(|status| {
            let hears_others = blamed.len() + 1 < self.own_names.len();
            !lost.contains(&status.master_host)
                && (hears_others || status.master_host == proc::host())
        });
        if blamed.is_empty() || !is_credible {
            return self.own_names.clear();
        }
        blamed.into_iter().for_each(|name| self.exclude(name, "it went silent", log));
    }

    /// Probes all hosts again, and tells whether any has failed since the last time.
    pub(super) fn finds_loss(&mut self, mpirun: &Mpirun<'_>, log: &mut EventLog) -> bool {
        let earlier = std::mem::take(&mut self.own_names);
        self.healthy(mpirun, log);
        earlier.keys().any(|name| self.bad.contains(name))
    }

    fn exclude(&mut self, name: String, cause: &str, log: &mut EventLog) {
        stdio::warning(&format!("{name} is left out: {cause}"));
        log.record("host_excluded", json!({"name": name, "cause": cause}));
        self.own_names.remove(&name);
        self.bad.insert(name);
    }
}
