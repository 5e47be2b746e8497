//! What a program implements to run as a job.

use hetrun_core::Error;
use hetrun_device::Kernel;

use super::description::Job;
use super::options::RunOptions;
use super::round::{Round, RoundResult, SavedRound};
use super::store::Store;

/// One kind of job: how to read its input, compute its terms and write its result.
///
/// Every rank and every worker is the same program with the same arguments, so each has its own
/// equal copy of the app.
pub trait App: Sync {
    /// The name in reports.
    const NAME: &'static str;

    /// What [`Self::prepare`] keeps for [`Self::finish`].
    type Context: Send;

    /// Reads and checks the input. Runs once, on the master.
    fn prepare(&self, options: &RunOptions) -> Result<(Job, Self::Context), Error>;

    /// Makes the kernel from the bytes given to [`Job::new`]. Runs in each worker, where `input`
    /// starts on a page boundary. After an [`Error::input`] the device is left out; after any
    /// other error its worker is started again.
    fn kernel<'a>(&'a self, input: &'a [u8]) -> Result<impl Kernel + 'a, Error>;

    /// May refuse to continue from the round that the job's checkpoint holds, for a reason that
    /// [`Job::parameter`] cannot express. Runs on the master, before the checkpoint is touched.
    fn check_saved_round(&self, saved: &SavedRound) -> Result<(), Error> {
        let _ = saved;
        Ok(())
    }

    /// Gives the job's store its values for the first round, in place of zeros. Runs once, on the
    /// master, if the job has a [`Job::store`].
    fn fill_store(&self, context: &Self::Context, store: &Store) -> Result<(), Error> {
        let _ = (context, store);
        Ok(())
    }

    /// Takes a round's result, and gives the next round if there is to be one. Runs on the master,
    /// as [`Self::finish`] does, which follows the last round. See [`Job::first_round`].
    fn next_round(
        &self,
        context: &mut Self::Context,
        result: RoundResult<'_>,
    ) -> Result<Option<Round>, Error> {
        let _ = (context, result);
        Ok(None)
    }

    /// Writes the output, and returns a JSON object for stdout and the report. Runs once, on the
    /// master, inside a rayon pool over the cores that the job has there.
    fn finish(&self, context: Self::Context, sum: &[f64]) -> Result<serde_json::Value, Error>;
}

/// An [`App`] of any type, so that the master's code is compiled once for all apps.
pub trait AnyApp: Sync {
    fn name(&self) -> &'static str;
    fn prepare(&self, options: &RunOptions) -> Result<(Job, Box<dyn PreparedApp + '_>), Error>;
    fn check_saved_round(&self, saved: &SavedRound) -> Result<(), Error>;
}

/// An app together with its [`App::Context`].
pub trait PreparedApp: Send {
    fn fill_store(&self, store: &Store) -> Result<(), Error>;
    fn next_round(&mut self, result: RoundResult<'_>) -> Result<Option<Round>, Error>;
    fn finish(self: Box<Self>, sum: &[f64]) -> Result<serde_json::Value, Error>;
}

impl<A: App> AnyApp for A {
    fn name(&self) -> &'static str {
        A::NAME
    }

    fn prepare(&self, options: &RunOptions) -> Result<(Job, Box<dyn PreparedApp + '_>), Error> {
        let (job, context) = App::prepare(self, options)?;
        Ok((job, Box::new(Prepared { app: self, context })))
    }

    fn check_saved_round(&self, saved: &SavedRound) -> Result<(), Error> {
        App::check_saved_round(self, saved)
    }
}

struct Prepared<'a, A: App> {
    app: &'a A,
    context: A::Context,
}

impl<A: App> PreparedApp for Prepared<'_, A> {
    fn fill_store(&self, store: &Store) -> Result<(), Error> {
        self.app.fill_store(&self.context, store)
    }

    fn next_round(&mut self, result: RoundResult<'_>) -> Result<Option<Round>, Error> {
        self.app.next_round(&mut self.context, result)
    }

    fn finish(self: Box<Self>, sum: &[f64]) -> Result<serde_json::Value, Error> {
        self.app.finish(self.context, sum)
    }
}
