//! The steps of `hetrun pbs`: check the options, have the job planned, and write its script.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hetrun_core::{Error, cannot};
use hetrun_engine::os::{format, stdio};

use super::PbsOptions;
use super::resources::Resources;
use super::script::Writer;
use super::site::SiteSettings;
use crate::batch::header::Script;
use crate::batch::qsub::{self, Dialect};
use crate::job_command::JobCommand;
use crate::launch::check_mpirun;
use crate::map;
use crate::plan::{Plan, PlanOptions, Proposal};

/// A job whose options have been checked, and whose script has yet to be written.
pub(crate) struct Submission {
    own: PbsOptions,
    settings: SiteSettings,
    job: JobCommand,
}

impl Submission {
    pub(crate) fn new(own: PbsOptions, job: JobCommand) -> Result<Self, Error> {
        let settings = own.settings.clone().complete(own.config.as_deref())?;
        settings.mpirun.as_deref().map(check_mpirun).transpose()?;
        job.check_restartable()?;
        // The job's launch gives it a checkpoint folder, if the user has not.
        let mut in_job = job.options.clone();
        in_job.checkpoint.get_or_insert_default();
        in_job.check()?;
        let least_gpus = job.options.devices.gpus_needed();
        if let Some(ngpus) = settings.ngpus.filter(|ngpus| *ngpus < least_gpus) {
            let needed = format::count(least_gpus, "GPU");
            return Err(Error::input(format!("--devices needs {needed}, but --ngpus is {ngpus}")));
        }
        // A module may bring the program, and only the job loads those.
        let program = job.program.as_ref().filter(|_| settings.modules.is_empty());
        let located = program.map_or(Ok(()), |program| program.locate().map(drop));
        match located.and(job.map.as_ref().map_or(Ok(()), map::check_ahead)) {
            // A script that is only printed may be meant for another machine, with other files.
            Err(error) if !own.submit => stdio::warning(&error.to_string()),
            outcome => outcome?,
        }
        let submission = Self { own, settings, job };
        if submission.own.deadline.is_some() && submission.plan_options().is_none() {
            return Err(Error::input(
                "--deadline has no effect without a plan, which is not made for exec, map or a \
                 program, nor where --nodes, --ncpus, --mem and --walltime are all given",
            ));
        }
        Ok(submission)
    }

    /// The constraints on the job's plan, if one is needed and can be made.
    pub(crate) fn plan_options(&self) -> Option<PlanOptions> {
        (!self.has_all_figures() && self.job.is_app()).then(|| PlanOptions {
            deadline: self.own.deadline,
            nodes: self.own.nodes,
            ncpus: self.settings.ncpus,
            ngpus: self.settings.ngpus,
            ..PlanOptions::default()
        })
    }

    /// Prints or submits the script. `plan` is the outcome of planning, if that was tried.
    pub(crate) fn finish(&self, plan: Option<Result<Plan, Error>>) -> Result<(), Error> {
        let Self { own, settings, job } = self;
        let proposal = self.proposal(plan)?;
        let resources = Resources::new(own, settings, &job.options, proposal.as_ref());
        proposal.iter().for_each(|proposal| resources.compare(proposal, settings));
        if !job.options.quiet && !self.has_all_figures() {
            let source = if proposal.is_some() { "by the plan" } else { "by default" };
            stdio::notice(&format!("asking for {resources}, {source} where you gave no figure"));
        }
        let writer = Writer {
            dialect: settings.dialect.unwrap_or_else(Dialect::detect),
            resources: &resources,
            settings,
            job,
            program: &env::current_exe().map_err(cannot("find this program"))?,
            folder: &working_folder()?,
        };
        writer.check()?;
        let text = writer.write();
        if !own.submit {
            return stdio::print(&text);
        }
        let id = qsub::submit(&Script::new(text.as_bytes()), &writer.name(), writer.folder);
        stdio::print(&(id.map_err(|refusal| Error::failure(refusal.text))? + "\n"))
    }

    fn has_all_figures(&self) -> bool {
        self.own.nodes.is_some()
            && self.settings.ncpus.is_some()
            && self.own.mem.is_some()
            && self.own.walltime.or(self.job.options.walltime).is_some()
    }

    /// What the plan proposes. Where there is nothing, the user is told why.
    fn proposal(&self, plan: Option<Result<Plan, Error>>) -> Result<Option<Proposal>, Error> {
        let cause = match plan {
            None => {
                if !self.has_all_figures() && self.job.program.is_none() {
                    stdio::warning(&format!("a program under {} cannot be planned", self.job.app));
                }
                return Ok(None);
            }
            Some(Ok(Plan { proposal: Some(proposal), notes, .. })) => {
                notes.iter().for_each(|note| stdio::warning(note));
                return Ok(Some(proposal));
            }
            Some(Ok(plan)) => plan.notes.join("; "),
            // A script that is only printed may be meant for another machine, where the input is.
            Some(Err(error)) if error.is_input() && self.own.submit => return Err(error),
            Some(Err(error)) => error.to_string(),
        };
        stdio::warning(&format!("the job cannot be planned: {cause}"));
        Ok(None)
    }
}

/// The current folder, as `$PWD` names it if that is right. The name may pass through a link, behind
/// which other nodes mount the folder elsewhere.
fn working_folder() -> Result<PathBuf, Error> {
    let identity = |path: &Path| path.metadata().ok().map(|folder| (folder.dev(), folder.ino()));
    let real = env::current_dir().map_err(cannot("find the current folder"))?;
    let named = env::var_os("PWD").map(PathBuf::from);
    Ok(named.filter(|path| path.is_absolute() && identity(path) == identity(&real)).unwrap_or(real))
}
