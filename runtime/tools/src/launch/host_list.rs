//! Where a launch's hosts are listed: in a host file, or by Slurm.

use std::fmt;
use std::path::PathBuf;

use hetrun_core::Error;
use hetrun_engine::cluster::batch::allocation;
use hetrun_engine::cluster::host_file::{ListedHost, parse, read};

use super::LaunchOptions;

enum Origin {
    File(PathBuf),
    Slurm(Vec<String>),
}

/// Where the hosts are listed.
pub(super) struct HostList {
    origin: Origin,
    ranks_per_node: Option<usize>,
    /// Whether the first host gets one more for the master. All ranks of a user's program compute.
    has_master: bool,
}

impl HostList {
    /// The user's host file, or else the batch job's nodes, unless `-n` leaves it all to `mpirun`.
    pub(super) fn find(own: &LaunchOptions, has_master: bool) -> Option<Self> {
        let file = own.hostfile.clone().or_else(allocation::node_file).map(Origin::File);
        // Slurm's tasks are often just its way to count cores, and one rank can use a whole node.
        let usual = file.is_none().then_some(1);
        let origin = file.or_else(|| allocation::slurm_nodes().map(Origin::Slurm))?;
        let ranks_per_node = own.ranks_per_node.map(usize::from).or(usual);
        own.ranks.is_none().then_some(Self { origin, ranks_per_node, has_master })
    }

    pub(super) fn read(&self) -> Result<Vec<ListedHost>, Error> {
        let mut hosts = match &self.origin {
            Origin::File(path) => read(path)?,
            Origin::Slurm(names) => parse(&names.join("\n"))
                .map_err(|(_, cause)| Error::input(format!("{self}: {cause}")))?,
        };
        if let Some(ranks) = self.ranks_per_node {
            for (place, host) in hosts.iter_mut().enumerate() {
                host.slots = ranks + usize::from(place == 0 && self.has_master);
            }
        }
        Ok(hosts)
    }
}

impl fmt::Display for HostList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::File(path) => path.display().fmt(f),
            Origin::Slurm(_) => f.write_str("SLURM_JOB_NODELIST"),
        }
    }
}
