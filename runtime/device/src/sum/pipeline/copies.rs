//! Joins the copies of an output on the GPU, so that one crosses the bus.

use hetrun_core::{Error, Join, Layout};

use crate::gpu::arithmetic::Arithmetic;
use crate::gpu::driver::{Driver, LaunchArgument};
use crate::gpu::launch::Launch;
use crate::gpu::modules::Modules;
use crate::gpu::source::full_source;

/// The host joins so many sums in less time than a launch takes.
const HOST_SUMS_MAX: usize = 4096;
/// The copies that one thread joins. Many copies of few outputs then still take many threads.
const FAN_IN: usize = 32;

/// Its source depends on the job's fold alone, so one compilation serves all kernels.
pub(super) struct CopyJoiner<D: Driver> {
    modules: Modules<D>,
    /// The words in a record, once the round's source is loaded.
    record_words: Option<usize>,
}

impl<D: Driver> CopyJoiner<D> {
    pub(super) fn new() -> Self {
        Self { modules: Modules::new(), record_words: None }
    }

    /// Prepares for a round that may have so many sums beyond those of the first copy.
    pub(super) fn begin(&mut self, driver: &D, layout: &Layout, sums: usize) -> Result<(), Error> {
        self.record_words = None;
        if sums > HOST_SUMS_MAX {
            let join = layout.shape.fold.join();
            let source = format!(
                "#define RECORD_WORDS {}\n#define KEEPS_BEST {}\n#define IS_SHIFTED {}\n{}",
                join.width(),
                u8::from(matches!(join, Join::Best(_))),
                u8::from(matches!(join, Join::Shifted(_))),
                include_str!("copies.c")
            );
            self.modules.load(driver, full_source(&source, layout, Arithmetic::Strict))?;
            self.record_words = Some(join.width());
        }
        Ok(())
    }

    /// Queues the joins that are worth a launch, and returns the copies that are left to the host.
    pub(super) fn join(
        &mut self,
        driver: &D,
        sums: &D::Buffer,
        outputs: usize,
        mut copies: usize,
    ) -> Result<usize, Error> {
        let Some(records) = self.record_words.map(|words| outputs / words) else {
            return Ok(copies);
        };
        while (copies - 1) * outputs > HOST_SUMS_MAX {
            let kept = copies.div_ceil(FAN_IN);
            let (function, limits) = self.modules.function(driver, "join_copies")?;
            let arguments = [
                LaunchArgument::Buffer(sums),
                LaunchArgument::Count(kept * records),
                LaunchArgument::Count(copies * records),
            ];
            driver.launch(
                function,
                Launch::covering(kept * records).grid(1, limits)?,
                &arguments,
            )?;
            copies = kept;
        }
        Ok(copies)
    }
}
