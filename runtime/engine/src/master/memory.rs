//! What the master does when a device's guard raises an alarm about memory.

use std::mem::Discriminant;

use hetrun_core::memory_guard::Remedy;
use hetrun_core::{DeviceId, Layout};
use serde_json::{Value, json};

use super::ending::Stop;
use super::plan;
use crate::cluster::hello::Hello;
use crate::cluster::placement::Cluster;
use crate::os::format;
use crate::protocol::{Alarm, Neighbours};

/// How long a job takes to notice that it must stop, and to end its chunks.
const NOTICE_S: f64 = 2.0;

/// What the job has on the node of `rank`.
pub(super) fn neighbours(
    cluster: &Cluster,
    hellos: &[Hello],
    rank: usize,
    layout: &Layout,
) -> Neighbours {
    let host = cluster.hosts.iter().position(|host| host.ranks.contains(&rank)).unwrap_or(0);
    Neighbours {
        ranks: cluster.hosts[host].ranks.iter().map(|rank| hellos[*rank].pid).collect(),
        devices: cluster.devices.iter().filter(|device| device.host == host).count(),
        stopping_s: NOTICE_S + plan::saving_s(layout, cluster),
        result_bytes: if host == 0 { 8.0 * layout.shape.values() as f64 } else { 0.0 },
    }
}

/// The alarms of a job so far.
#[derive(Default)]
pub(super) struct Alarms {
    /// The kinds of remedy that the user has been told of.
    shown: Vec<Discriminant<Remedy>>,
    pub(super) stop: Option<Stop>,
}

/// What the master says of an alarm.
pub(super) struct Response {
    /// Those of the event `memory_low`.
    pub(super) fields: Value,
    /// What follows the device's name in a warning, unless the user has been told of the like.
    pub(super) warning: Option<String>,
}

impl Alarms {
    /// Asks for a stop if only more memory will help. The job has `left_s` to go.
    pub(super) fn respond(
        &mut self,
        device: DeviceId,
        alarm: Alarm,
        left_s: f64,
        has_checkpoint: bool,
    ) -> Option<Response> {
        let Alarm { remedy, reading, is_machine } = alarm;
        let (detail, what) = match remedy {
            Remedy::Shrink(units) => (
                json!({"action": "shrink_chunks", "units": units}),
                "its chunks are made smaller".into(),
            ),
            Remedy::Replace => (
                json!({"action": "replace_worker"}),
                "its worker is replaced whenever it has grown".into(),
            ),
            Remedy::Abort => (
                json!({"action": "abort_chunk"}),
                "a new worker does its chunk again in smaller ones".into(),
            ),
            Remedy::Offload(bytes) => (
                json!({"action": "offload", "budget_bytes": bytes}),
                format!("it keeps only {} of layers in memory", format::bytes(bytes as f64)),
            ),
            Remedy::AskForMore(shortage) => {
                let bytes = shortage.needed_bytes(left_s)?;
                let needs =
                    format!("the job needs about {} on each node", format::bytes(bytes as f64));
                let can_stop = has_checkpoint && !is_machine;
                if can_stop {
                    self.stop.get_or_insert(Stop::Memory(bytes));
                }
                let action = if can_stop { "stop" } else { "none" };
                (json!({"action": action, "needs_memory_bytes": bytes}), needs)
            }
        };
        let mut fields = detail;
        fields["device"] = device.into();
        fields["limit_bytes"] = (reading.limit_bytes as u64).into();
        fields["used_bytes"] = (reading.used_bytes as u64).into();
        fields["worker_bytes"] = (reading.worker_bytes as u64).into();
        // Chunks also shrink for a moment when a worker has just taken the memory that it will keep.
        let kind = std::mem::discriminant(&remedy);
        let is_news = !matches!(remedy, Remedy::Shrink(_)) && !self.shown.contains(&kind);
        self.shown.extend(is_news.then_some(kind));
        let limit = format::bytes(reading.limit_bytes);
        let warning = is_news.then(|| format!("is near the memory limit of {limit}: {what}"));
        Some(Response { fields, warning })
    }
}
