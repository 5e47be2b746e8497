//! What a job says of the hardware that it leaves idle, once however many nodes it has.

use crate::cluster::batch::allocation;
use crate::cluster::placement::Cluster;
use crate::job::options::RunOptions;

/// The cluster's own notes, and one on the batch job's nodes that have no rank.
pub fn notes(cluster: &Cluster, options: &RunOptions) -> Vec<String> {
    let used = cluster.hosts.len();
    // `hetrun launch` says itself why it leaves a host out.
    let granted = options.attempt.is_none().then(allocation::node_count).flatten();
    let note = granted.filter(|granted| 2 * used <= *granted).map(|granted| {
        format!(
            "using {used} of the job's {granted} nodes: the others have no rank; \
             start one on each, as hetrun launch does"
        )
    });
    cluster.notes.iter().cloned().chain(note).collect()
}
