//! A built-in app as a call of a runtime.

use hetrun_core::Error;
use hetrun_engine::master::guest::{Guest, GuestApp, Launch};
use hetrun_engine::os::isolation::FloatEnvironment;
use hetrun_engine::rank::workers::GuestWorkers;
use hetrun_engine::worker::program::WorkerProgram;

use super::Runtime;
use crate::call::context::CallContext;

impl Runtime {
    /// Runs the `app` that rank 0 passes, and no other rank does. Its workers are the `hetrun`
    /// command beside this library, with these `arguments`. They end with the call.
    /// All ranks get the app's result.
    #[doc(hidden)]
    pub fn run_app(
        &mut self,
        app: Option<&dyn GuestApp>,
        arguments: &[&str],
    ) -> Result<Vec<f64>, Error> {
        let _arithmetic = FloatEnvironment::hold();
        let CallContext { comm, options, pool, log, opened, .. } = &mut self.context;
        let stop = self.launched.as_ref().and_then(|launched| launched.due_stop(None));
        let program =
            comm.agree(stop.map_or_else(WorkerProgram::command, |it| Err(it.to_error())))?;
        let launch = self.launched.as_ref().map(|launched| launched as &dyn Launch);
        let workers = GuestWorkers { pool, program, arguments };
        let mut warnings = Vec::new();
        let outcome =
            Guest { comm, options, log, opened: *opened, workers, launch }.run(app, &mut warnings);
        self.context.warn(warnings);
        outcome
    }
}
