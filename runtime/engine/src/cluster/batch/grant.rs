//! What a batch job has on one host.

use std::collections::HashMap;

use hetrun_device::LimitSource;
use serde::{Deserialize, Serialize};

use super::environment::key;

/// What the job has on a host, as far as it is known.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostGrant {
    pub(super) host: String,
    pub(super) cores: usize,
    pub(super) source: LimitSource,
    pub(super) gpus: Option<usize>,
    pub(super) memory_bytes: Option<u64>,
    /// Whether no other job can run on the host, whatever this one asked for.
    pub(super) is_exclusive: bool,
}

impl HostGrant {
    pub(super) fn new(host: String, cores: usize, source: LimitSource) -> Self {
        Self { host, cores, source, gpus: None, memory_bytes: None, is_exclusive: false }
    }
}

/// One grant for each host, from one for each chunk.
pub(super) fn by_host(chunks: Vec<HostGrant>) -> HashMap<String, HostGrant> {
    let mut all: HashMap<String, HostGrant> = HashMap::new();
    for chunk in chunks {
        let join = |own: &mut HostGrant| {
            own.cores = own.cores.saturating_add(chunk.cores);
            own.gpus = own.gpus.zip(chunk.gpus).map(|(a, b)| a.saturating_add(b));
            own.memory_bytes =
                own.memory_bytes.zip(chunk.memory_bytes).map(|(a, b)| a.saturating_add(b));
        };
        all.entry(key(&chunk.host)).and_modify(join).or_insert(chunk);
    }
    all
}
