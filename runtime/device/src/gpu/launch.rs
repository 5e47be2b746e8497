//! Fits the threads that a kernel asks for to the limits of a device.

use hetrun_core::Error;

/// The group size where the kernel leaves the choice: large enough to hide latency on any GPU.
const GROUP_THREADS: usize = 256;

/// How many threads run a [`GpuKernel`](crate::GpuKernel).
///
/// A job with few outputs cannot fill a GPU with one thread for each. Its launch may then have
/// *copies*, each with sums of its own at `sums + copy * output_count`, which hetrun joins. The
/// kernel divides its items among them. There are never more copies than blocks of items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch(Geometry);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Geometry {
    Groups { groups: usize, group_threads: usize, has_copies: bool },
    Threads { threads: usize, array_bytes: usize },
}

/// What a device allows one compiled kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchLimits {
    pub(crate) group_threads_max: usize,
    pub(crate) groups_max: usize,
    /// The bytes that the private arrays of a whole group may have.
    pub(crate) group_array_bytes_max: usize,
    /// The threads that keep the whole device busy.
    pub(crate) filling_threads: usize,
    /// The parameters that the kernel declares, where the driver refuses more.
    pub(crate) parameters_max: usize,
}

/// The threads of one launch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LaunchGrid {
    pub(crate) groups: usize,
    pub(crate) group_threads: usize,
}

impl Launch {
    /// `groups` blocks (CUDA) or work-groups (OpenCL), of `group_threads` each.
    pub fn new(groups: usize, group_threads: usize) -> Self {
        Self(Geometry::Groups { groups, group_threads, has_copies: false })
    }

    /// Those groups once for each copy, with as many copies as fill the device.
    pub fn copied(mut self) -> Self {
        if let Geometry::Groups { has_copies, .. } = &mut self.0 {
            *has_copies = true;
        }
        self
    }

    /// `threads` for each copy, in groups of a size that suits the device. There may be more
    /// threads than that: always enough to fill the device.
    pub fn covering(threads: usize) -> Self {
        Self::covering_with_arrays(threads, 0)
    }

    /// The same, where each thread has private arrays of so many bytes.
    #[doc(hidden)]
    pub fn covering_with_arrays(threads: usize, array_bytes: usize) -> Self {
        Self(Geometry::Threads { threads, array_bytes })
    }

    /// The copies that would fill the device.
    pub(crate) fn copies(self, limits: &LaunchLimits) -> usize {
        let threads = match self.0 {
            Geometry::Groups { has_copies: false, .. } => return 1,
            Geometry::Groups { groups, group_threads, .. } => groups.saturating_mul(group_threads),
            Geometry::Threads { threads, .. } => threads,
        };
        (limits.filling_threads / threads.max(1)).max(1)
    }

    pub(crate) fn grid(self, copies: usize, limits: &LaunchLimits) -> Result<LaunchGrid, Error> {
        let LaunchLimits { group_threads_max, groups_max, filling_threads, .. } = *limits;
        let (groups, group_threads) = match self.0 {
            Geometry::Groups { groups, group_threads, .. } => {
                (groups.saturating_mul(copies), group_threads)
            }
            Geometry::Threads { threads, array_bytes } => {
                let fitting = limits.group_array_bytes_max / array_bytes.max(1);
                let group_threads = GROUP_THREADS.min(group_threads_max).min(fitting).max(1);
                let threads = threads.saturating_mul(copies).max(filling_threads);
                (threads.div_ceil(group_threads), group_threads)
            }
        };
        if !(1..=group_threads_max).contains(&group_threads) || !(1..=groups_max).contains(&groups)
        {
            return Err(Error::failure(format!(
                "the kernel wants {groups} groups of {group_threads} threads, and the device \
                 allows it 1 to {groups_max} groups of 1 to {group_threads_max}"
            )));
        }
        Ok(LaunchGrid { groups, group_threads })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: LaunchLimits = LaunchLimits {
        group_threads_max: 64,
        groups_max: 1000,
        group_array_bytes_max: 8000,
        filling_threads: 4096,
        parameters_max: 9,
    };

    #[test]
    fn few_outputs_fill_the_device_through_copies() {
        let fit = |launch: Launch| {
            let copies = launch.copies(&LIMITS);
            launch.grid(copies, &LIMITS).map(|grid| (copies, grid.groups, grid.group_threads))
        };
        assert_eq!(fit(Launch::covering(100)), Ok((40, 64, 64)));
        assert_eq!(fit(Launch::covering(6401)), Ok((1, 101, 64)));
        assert_eq!(fit(Launch::covering_with_arrays(100, 500)), Ok((40, 256, 16)));
        assert_eq!(fit(Launch::new(3, 32)), Ok((1, 3, 32)));
        assert_eq!(fit(Launch::new(3, 32).copied()), Ok((42, 126, 32)));
        assert!(fit(Launch::new(3, 128)).unwrap_err().to_string().contains("of 1 to 64"));
    }
}
