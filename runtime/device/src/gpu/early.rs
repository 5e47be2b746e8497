//! The part of opening a GPU that needs neither a kernel nor an input.

use super::identity::{Api, Gpu};
use super::{cuda, opencl};

impl Gpu {
    /// Starts the driver and creates the context, which a device that this process opens later takes
    /// over. A failure is left for that opening to report, and so is the wait for a busy card.
    pub fn open_early(&self) {
        match self.api {
            Api::Cuda => cuda::open_early(self.ordinal),
            Api::OpenCl => opencl::open_early(self.ordinal),
        }
    }
}
