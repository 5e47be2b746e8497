//! What a device offers a model that can trade memory for speed.

use super::blueprint::Blueprint;

/// Tells [`Model::fit`](crate::Model::fit) which blueprints a device has room for.
pub struct Room<'a> {
    pub(super) is_gpu: bool,
    pub(super) is_reproducible: bool,
    pub(super) is_offloaded: bool,
    pub(super) allows: &'a dyn Fn(&Blueprint) -> bool,
}

impl Room<'_> {
    /// Whether the device is a GPU.
    pub fn is_gpu(&self) -> bool {
        self.is_gpu
    }

    /// Whether the job is reproducible. The model's choice must then change no bit.
    pub fn is_reproducible(&self) -> bool {
        self.is_reproducible
    }

    /// Whether offload is on even for the model's least blueprint.
    pub fn is_offloaded(&self) -> bool {
        self.is_offloaded
    }

    /// Whether `larger` may take the place of the least blueprint. It must not switch offload on.
    /// With offload on, it must leave half of the device's memory for resident layers.
    pub fn allows(&self, larger: &Blueprint) -> bool {
        (self.allows)(larger)
    }
}
