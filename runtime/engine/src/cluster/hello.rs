//! How a rank introduces itself, and how it is told to look for GPUs.

use std::env;

use hetrun_device::{DriverScope, VISIBLE_DEVICES};
use serde::{Deserialize, Serialize};

use crate::comm::launcher;
use crate::os::proc;

/// A rank's first packet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub(crate) version: String,
    pub(crate) arguments: Vec<std::ffi::OsString>,
    /// Whether the rank's command allows other ranks other arguments.
    pub(crate) may_differ: bool,
    pub(crate) host: String,
    pub(crate) sees_no_cpu_list: bool,
    pub(crate) pid: u32,
    pub(crate) visible_devices: Option<String>,
    /// The same variable in the process that started the rank on its node.
    pub(crate) launchers_visible_devices: Option<String>,
    /// A digest of all else that decides which GPUs the rank sees.
    pub gpu_access: u64,
}

impl Hello {
    pub(crate) fn own() -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            arguments: std::env::args_os().skip(1).collect(),
            may_differ: false,
            host: proc::host(),
            sees_no_cpu_list: launcher::sees_no_cpu_list(),
            pid: std::process::id(),
            visible_devices: std::env::var(VISIBLE_DEVICES).ok(),
            launchers_visible_devices: launcher::own_variable(VISIBLE_DEVICES),
            gpu_access: hetrun_device::gpu_access(),
        }
    }
}

/// How to look for GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Search {
    pub(crate) scope: DriverScope,
    /// Whether a GPU is of use only if hetrun can compile for it.
    pub(crate) needs_compiler: bool,
    pub(crate) visible_devices: Option<String>,
}
